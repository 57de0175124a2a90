"""Searching a library that the real models tagged."""

import json

import pytest

from scenetag.pipeline.errors import InvalidQueryError, ScenetagError
from scenetag.pipeline.search.duplicates import find_duplicates
from scenetag.pipeline.search.query import Query, parse_filters
from scenetag.pipeline.search.ranking import find_photos
from scenetag.workers.training.features import FeatureCache
from scenetag.workers.training.siglip.datasets import read_captions
from scenetag.workers.training.siglip.evaluate import evaluate_search
from tests.support.samples import encode_image, open_sample, read_sample, write_files
from tests.support.tagged_library import HOSTILE_NAME, execute_sql, get_file_names, get_text_embedder

pytest_plugins = ["tests.support.tagged_library"]


def search_by_text(library, text, min_score=None, **filters):
    return find_photos(
        library.database, Query(parse_filters(**filters), get_text_embedder().embed_text(text), min_score), limit=20
    )


def test_a_text_finds_its_photo_without_importing_a_model_library(library):
    result = library("search", "A cup of coffee", "--json", PYTHONPROFILEIMPORTTIME=1)
    rows = json.loads(result.stdout)
    assert get_file_names(rows) == ["coffee.png"]
    assert 0.07 < rows[0]["score"] < 0.3
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert imported & {"tokenizers", "torch", "transformers", "openvino"} == {"tokenizers"}


@pytest.mark.parametrize("text", ["ein rotes Motorrad", "une moto rouge dans un garage", "一辆红色的摩托车"])
def test_a_text_may_be_in_any_language(library, text):
    assert get_file_names(search_by_text(library, text).photos)[0] == HOSTILE_NAME


def test_a_text_that_matches_nothing_lists_nothing_unless_asked_for_the_closest(library):
    assert search_by_text(library, "penguins on an iceberg").photos == []
    assert search_by_text(library, "qwertyuiop zxcvbnm").photos == []
    assert len(search_by_text(library, "penguins on an iceberg", min_score=-1).photos) == 7


def test_filters_combine_with_a_text(library):
    assert get_file_names(search_by_text(library, "a cat", source=str(library.photos / "copies")).photos) == ["猫.png"]
    assert search_by_text(library, "a cat", not_tags=["animal"]).photos == []


@pytest.mark.parametrize("text", [" ", "dog " * 64, "x" * 5000, "a\0b", "\udce9"])
def test_an_empty_overlong_or_invalid_text_is_refused(text):
    with pytest.raises(InvalidQueryError):
        get_text_embedder().embed_text(text)


def test_the_command_filters_by_tag_time_and_place(library):
    filters = ("--since", "2023", "--until", "2023-06", "--near", "-33.9,151.2", "--within", "6")
    table = library("search", "--tag", "VEHICLE", "--tag", "Motorcycle", "--not-tag", "cat", *filters).stdout
    assert table.split()[:2] == ["score", "uri"]
    assert table.splitlines()[2].endswith(HOSTILE_NAME)


def test_a_mistyped_tag_gets_a_suggestion_and_a_usage_error_exits_with_2(library):
    result = library("search", "--tag", "motorcicle", "--json")
    assert json.loads(result.stdout) == []
    assert "Did you mean 'motorcycle'?" in result.stderr
    assert "No photo matches" in result.stderr
    assert "2023-06-21" in library("search", "--since", "June", status=2).stderr


def test_like_takes_a_photo_of_the_library_and_agrees_with_the_sql_function(library):
    uri = str(library.photos / "temple.jpg")
    rows = library.json("search", "--like", uri)
    assert get_file_names(rows)[0] == "temple small.jpg"
    assert "temple.jpg" not in get_file_names(rows)
    in_sql = execute_sql(library.database, "SELECT * FROM similar_photos(:uri)", uri=uri)
    assert {row["uri"]: row["score"] for row in in_sql} == pytest.approx({row["uri"]: row["score"] for row in rows})
    assert get_file_names(in_sql)[0] == "temple small.jpg"
    with pytest.raises(ScenetagError, match="no photo with a search embedding"):
        execute_sql(library.database, "SELECT * FROM similar_photos('nowhere')")


def test_like_takes_a_local_file(library, tmp_path):
    write_files(tmp_path, {"new.jpg": encode_image(open_sample("coffee.png").rotate(5)), "notes.jpg": b"notes"})
    assert get_file_names(map(dict, library.api.search_photos(like=tmp_path / "new.jpg", limit=1))) == ["coffee.png"]
    for name, message in (("notes.jpg", "Cannot search by"), ("absent.jpg", "neither a photo of the library")):
        with pytest.raises(ScenetagError, match=message):
            library.api.search_photos(like=tmp_path / name)


def test_duplicates_groups_exact_and_near_copies_behind_the_largest(library):
    rows = library.json("search", "--duplicates")
    assert [(row["group"], name, row["exact"]) for row, name in zip(rows, get_file_names(rows), strict=True)] == [
        (1, "temple.jpg", True),
        (1, "temple small.jpg", False),
        (2, "cat.png", True),
        (2, "猫.png", True),
    ]
    for filters, min_score in ((parse_filters(tags=["cat"]), None), (parse_filters(), 1)):
        assert get_file_names(find_duplicates(library.database, filters, min_score=min_score).photos) == [
            "cat.png",
            "猫.png",
        ]


def test_the_documented_queries_find_what_they_say(library, pytestconfig):
    page = (pytestconfig.rootpath / "docs/queries.md").read_text()

    def get_documented_query(words):
        return page[page.index(words) :].split("```")[1].removeprefix("sql")

    beach = get_documented_query("Beach photos with two or more people")
    add = "INSERT INTO ledger.{} SELECT id, {} FROM ledger.contents WHERE camera IS NOT NULL"
    execute_sql(library.database, add.format("tags", "'scene', 'beach', 0.9"))
    for rank, expected in ((100, []), (101, [HOSTILE_NAME])):
        execute_sql(library.database, add.format("detections", f"{rank}, 'person', 7, 0.9, 0, 0, 1, 1"))
        assert get_file_names(execute_sql(library.database, beach)) == expected
    similar = get_documented_query("most like one photo").replace("rex.jpg", "cat.png")
    assert get_file_names(execute_sql(library.database, similar))[0] == "猫.png"


def test_eval_search_counts_the_captions_that_find_their_photo(library, tmp_path):
    captions = [(1, "a tabby cat"), (2, "a cup of coffee"), (2, "an espresso on a saucer"), (2, "a cat's face")]
    coco = {
        "images": [{"id": 1, "file_name": "cat.png"}, {"id": 2, "file_name": "coffee.png"}],
        "annotations": [{"image_id": photo, "caption": caption} for photo, caption in captions],
    }
    photos = {f"set/{name}": read_sample(name) for name in ("cat.png", "coffee.png")}
    write_files(tmp_path, {**photos, "set.json": json.dumps(coco).encode(), "boxes.json": b'{"images": []}'})
    assert evaluate_search(FeatureCache(library.settings), read_captions(tmp_path / "set")) == [
        {"photos": 2, "captions": 4, "recall_at_1": 75.0, "recall_at_5": 100.0, "recall_at_10": 100.0}
    ]
    with pytest.raises(ScenetagError, match="does not hold COCO captions"):
        read_captions(tmp_path / "boxes.json")
