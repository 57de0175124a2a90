import graphlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from scenetag.pipeline.errors import ScenetagError
from scenetag.pipeline.tags.tag_mapping import TAG_MAPPING_FORMAT, map_scores, map_vocabulary, read_tag_mapping
from tests.support.tiny_keywords import PARENTS, build_vocabulary


def test_merged_tags_keep_the_highest_score_and_new_names_are_not_mapped_again():
    scores = {"Dog": 0.7, "beagle": 0.9, "cat": 0.6, "kite": 0.8}
    assert map_scores(scores, {"dog": "cat", "cat": "dog", "beagle": "cat", "kite": None}) == {"cat": 0.9, "dog": 0.6}


@given(st.dictionaries(st.sampled_from([*PARENTS]), st.sampled_from([None, "new", "doggy", *PARENTS])))
def test_mapped_vocabulary_has_each_resulting_name_once_and_no_cycle(mapping):
    entries = map_vocabulary(build_vocabulary(), mapping)
    parents = {entry.tag: entry.parents for entry in entries}
    assert sorted(entry.tag for entry in entries) == sorted(map_scores(dict.fromkeys(PARENTS, 1), mapping))
    assert set(graphlib.TopologicalSorter(parents).static_order()) == parents.keys()
    assert not {synonym for entry in entries for synonym in entry.synonyms} & parents.keys()


@pytest.mark.parametrize(
    "content", ["tag,new_tag\ndog,chién\nhot dog,", "\ufeffMy tags\r\nTag;New Tag\r\n\r\n Dog ;Chién\r\nhot_dog;\r\n"]
)
def test_tag_mapping_is_read_as_editors_and_spreadsheets_save_it(tmp_path, content):
    (tmp_path / "tags.csv").write_bytes(content.encode())
    assert read_tag_mapping(tmp_path / "tags.csv") == {"dog": "chién", "hot dog": None}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("tag,new_tag\ndog,a\nDog,b", "line 3: 'dog' is also"),
        ("tag,new_tag\ndog,a,b", "line 2: it has more cells"),
        ("tag,new_tag\ndog", "line 2: there is no new_tag cell"),
        ("tag,new_tag\n,a", "line 2: The tag .* is empty"),
        ("tag,new_tag\ndog,a\0", "line 2: .* printable"),
        ("category,tag\nsky,air", "no header line `tag,new_tag`"),
    ],
)
def test_invalid_tag_mapping_error_names_the_line(tmp_path, content, message):
    (tmp_path / "tags.csv").write_text(content)
    with pytest.raises(ScenetagError, match=message):
        read_tag_mapping(tmp_path / "tags.csv")


def test_written_tag_mapping_round_trips_and_contains_no_formula(tmp_path):
    mapping = {"=a": "@b", 'c,"d': None}
    with (tmp_path / "tags.csv").open("w") as file:
        TAG_MAPPING_FORMAT.write_rows(mapping, file)
    assert "'=a,'@b" in (tmp_path / "tags.csv").read_text().splitlines()
    assert read_tag_mapping(tmp_path / "tags.csv") == mapping
