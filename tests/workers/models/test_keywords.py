"""The shipped vocabulary, keyword head and verifier."""

import json
import shutil
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw

import scenetag
from scenetag.pipeline.errors import ScenetagError
from scenetag.pipeline.records import Detection
from scenetag.pipeline.settings import Settings
from scenetag.workers.models.keywords.directory import VOCABULARY_FILE, KeywordModelDirectory
from scenetag.workers.models.keywords.hierarchy import IndexGroups
from scenetag.workers.models.keywords.model import KeywordModel, load_keyword_model
from scenetag.workers.models.keywords.selection import MAX_RIVALS, select_keywords
from scenetag.workers.models.objects.directory import ObjectModelDirectory
from tests.support.samples import SHARED, needs_shared, open_sample

MODEL = load_keyword_model(Settings())
VOCABULARY = MODEL.vocabulary
BREEDS = ["beagle", "pug", "poodle", "corgi", "husky"]
FORBIDDEN_WORDS = """sexy beautiful pretty ugly cute fat slim skinny muscular obese elderly pregnant disabled wheelchair
    caucasian asian hispanic ethnicity muslim jewish christian hindu hijab nun gay lesbian nude no not nobody"""


@pytest.fixture(scope="module")
def tagger():
    with scenetag.Tagger(models=["search"]) as tagger:
        yield tagger


def get_keywords(result):
    return {tag.name for tag in result.tags if tag.kind == "keyword"}


def test_vocabulary_covers_the_detector_and_has_no_judgement_of_a_person():
    assert len(VOCABULARY.tags) >= 3000
    assert set(ObjectModelDirectory.load_shipped().description["classes"]) <= set(VOCABULARY.tags)
    assert {"dog", "animal"} <= set(VOCABULARY.ancestors["beagle"])
    names = [name for entry in VOCABULARY.entries.values() for name in (entry.tag, *entry.synonyms)]
    # A fat bike is a bicycle with wide tires.
    assert [name for name in names if set(name.split()) & set(FORBIDDEN_WORDS.split())] == ["fat bike"]


@given(st.dictionaries(st.sampled_from([*BREEDS, "cat", "cow", "gorilla", "man", "dark", "beach"]), st.floats(0.6, 1)))
def test_selected_keywords_agree_with_the_vocabulary(scores):
    keywords = select_keywords(VOCABULARY, scores)
    assert bool(keywords) == bool(scores)
    for tag, score in keywords.items():
        assert all(keywords[ancestor] >= score for ancestor in VOCABULARY.ancestors[tag])
    entries = [VOCABULARY.entries[tag] for tag in keywords]
    assert max(Counter(entry.parents[0] for entry in entries if entry.is_rival).values(), default=0) <= MAX_RIVALS
    if "man" in scores:
        assert not {"gorilla", "primate", "dark"} & keywords.keys()


@given(st.lists(st.lists(st.integers(0, 5), min_size=1), min_size=1), st.integers(0, 100))
def test_group_reduction_equals_a_loop(groups, seed):
    rng = np.random.default_rng(seed)
    values, selected = rng.random((3, 6)), rng.integers(len(groups), size=(3, 4))
    expected = [[row[groups[group]].max() for group in indices] for row, indices in zip(values, selected, strict=True)]
    assert IndexGroups(groups).reduce_values(np.maximum, values, selected).tolist() == expected


def test_samples_get_specific_and_common_keywords(tagger):
    page = Image.new("RGB", (600, 800), "white")
    ImageDraw.Draw(page).text((40, 40), "Dear Sam, the meeting is on Tuesday at noon.\n" * 24, "black", font_size=24)
    photos = [*map(open_sample, ("cat.png", "coffee.png", "temple.jpg", "astronaut.png")), page]
    expected = [
        {"cat", "pet", "animal"},
        {"coffee", "cup", "drink"},
        {"building", "tree", "outdoors"},
        {"person"},
        {"text"},
    ]
    for result, tags in zip(tagger.tag_photos(photos), expected, strict=True):
        assert tags <= get_keywords(result)
        assert ("animal" in get_keywords(result)) == ("animal" in tags)


@needs_shared
def test_people_get_no_animal_keyword_at_any_skin_brightness(tagger):
    """Crops the library's largest people, and darkens them, since underexposure makes such errors more likely."""
    coco = json.loads((SHARED / "photos/library.json").read_text())
    labels = {category["id"]: category["name"] for category in coco["categories"]}
    animal_images = {
        box["image_id"] for box in coco["annotations"] if "animal" in VOCABULARY.ancestors[labels[box["category_id"]]]
    }
    people = [
        b for b in coco["annotations"] if labels[b["category_id"]] == "person" and b["image_id"] not in animal_images
    ]
    files = {image["id"]: image["file_name"] for image in coco["images"]}
    portraits = []
    for box in sorted(people, key=lambda box: -box["area"])[:10]:
        x, y, width, height = box["bbox"]
        with Image.open(SHARED / "photos/library" / files[box["image_id"]]) as photo:
            crop = photo.convert("RGB").crop((x, y, x + width, y + min(height, width)))
        portraits += [crop.point(lambda level, gamma=gamma: 255 * (level / 255) ** gamma) for gamma in (0.7, 2.2)]
    keywords = [*map(get_keywords, tagger.tag_photos(portraits))]
    assert not any("animal" in tags for tags in keywords)
    assert sum("person" in tags for tags in keywords) >= 0.9 * len(portraits)


def test_verifier_keeps_the_right_label_and_drops_a_confident_wrong_one(tagger):
    (result,) = tagger.tag_photos([open_sample("cat.png")], embeddings=True)
    proposals = {label: Detection(label, 0.95, 7, 0, 0, 1, 1) for label in ("cat", "bird", "tv", "custom class")}
    verified, empty = MODEL.verifier.verify_tags(np.stack([result.embeddings["search"]] * 2), [proposals, {}])
    assert (verified.keys(), empty) == ({"cat", "custom class"}, {})
    assert verified["custom class"] == 0.95
    assert MODEL.verifier.verify_tags(result.embeddings["search"][None], [{}]) == [{}]


def test_edited_vocabulary_is_refused_until_training(tmp_path):
    path = shutil.copytree(KeywordModelDirectory.load_shipped().path, tmp_path / "model") / VOCABULARY_FILE
    path.write_text(path.read_text() + "my new tag\n")
    with pytest.raises(ScenetagError, match="scenetag train keywords"):
        _ = KeywordModel(KeywordModelDirectory(path.parent)).vocabulary
