import csv

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from scenetag.pipeline.errors import ScenetagError
from scenetag.pipeline.settings import Settings
from scenetag.pipeline.tags.groups import derive_object_groups, derive_scene_groups
from scenetag.pipeline.tags.taxonomy import derive_scene_tags, load_default_mapping, read_mapping, write_mapping
from scenetag.pipeline.text_files import MAX_TEXT_BYTES
from scenetag.workers.models.scenes.directory import SceneModelDirectory
from tests.support.samples import SHARED, needs_shared


def test_mapping_covers_the_heads_365_categories_with_100_to_150_tags():
    assert sorted(load_default_mapping()) == SceneModelDirectory.load_selected(Settings()).description["categories"]
    assert len(load_default_mapping()) == 365
    assert 100 <= len(set(load_default_mapping().values()) - {""}) <= 150


@needs_shared
def test_categories_are_spelled_as_places365_spells_them():
    with (SHARED / "data/places365-categories.csv").open() as file:
        assert {row["category"] for row in csv.DictReader(file)} == load_default_mapping().keys()


def test_category_probabilities_are_summed_and_sifted_categories_give_no_tag():
    categories = ["aqueduct", "bamboo_forest", "rainforest", "beach"]
    probabilities = np.array([[0.45, 0.25, 0.2, 0.1], [0.9, 0, 0, 0.1]])
    assert derive_scene_tags(probabilities, categories, load_default_mapping()) == [{"forest": pytest.approx(0.45)}, {}]


@pytest.mark.parametrize(
    "content",
    [
        "category,tag\ncoffee_shop,café\nsky,\n",
        "\ufeffCategory;Tag;\r\nCoffee shop; Café ;\r\n;;\r\nsky;;\r\n",
        'My tags\n\n"tag"\t"category"\tnote\rcafé\tcoffee_shop\tmine\r# no sky\r\tsky\r',
    ],
)
def test_mapping_is_read_as_editors_and_spreadsheets_save_it(tmp_path, content):
    (tmp_path / "mine.csv").write_bytes(content.encode())
    assert read_mapping(tmp_path / "mine.csv") == {"coffee_shop": "café", "sky": ""}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"category,tag\nsky,\nbeech,sea", "line 3: 'beech' .* mean beach"),
        (b"category,tag\nsky,air\nsky,blue", "line 3: sky already has"),
        (b"category,tag\nsky,air,blue", "line 2: it has more cells"),
        (b"category,tag\nsky", "line 2: there is no tag cell"),
        (b"category,tag\ncoffee_shop,caf\xe9", "line 2: this is not UTF-8"),
        (b"sky,air", "no header"),
        pytest.param(b"x" * (MAX_TEXT_BYTES + 1), "too large", id="huge"),
    ],
)
def test_invalid_mapping_error_names_the_line(tmp_path, content, message):
    (tmp_path / "mine.csv").write_bytes(content)
    with pytest.raises(ScenetagError, match=message):
        read_mapping(tmp_path / "mine.csv")


@given(st.dictionaries(st.sampled_from(sorted(load_default_mapping())), st.text('aé猫,;"=@#', max_size=6)))
def test_written_mapping_round_trips_and_contains_no_formula(tmp_path, mapping):
    with (tmp_path / "mine.csv").open("w", encoding="utf-8") as file:
        write_mapping(mapping, file)
    assert read_mapping(tmp_path / "mine.csv") == mapping
    with (tmp_path / "mine.csv").open(encoding="utf-8") as file:
        assert not any(tag.startswith(("=", "@")) for _, tag in csv.reader(file))


def test_sifted_categories_count_toward_groups_and_non_scene_has_no_group():
    groups = derive_scene_groups(np.array([[0.5, 0.3, 0.1], [0, 0.2, 0.1]]), ["aqueduct", "beach", "kitchen"])
    assert groups == [{"outdoor": pytest.approx(0.8)}, {}]


def test_object_group_has_the_score_of_its_best_tag():
    tags = {"dog": 0.9, "cat": 0.8, "person": 0.99, "tennis racket": 0.85}
    assert derive_object_groups(tags) == {"animal": 0.9, "sports gear": 0.85}
