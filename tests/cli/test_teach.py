import pytest

from scenetag.pipeline.db.connections import open_database
from scenetag.pipeline.errors import InvalidQueryError, ScenetagError
from scenetag.pipeline.search import custom_tags
from scenetag.pipeline.settings import Settings
from scenetag.workers.models.backbones import SIGLIP
from scenetag.workers.search.maintenance import run_search_maintenance
from tests.support.tagged_library import execute_sql, get_file_names

pytest_plugins = ["tests.support.tagged_library"]


def list_custom_matches(library):
    rows = execute_sql(library.database, "SELECT uri, tag FROM tags WHERE kind = 'custom' AND score BETWEEN 0.5 AND 1")
    return sorted(zip((row["tag"] for row in rows), get_file_names(rows), strict=True))


def teach_tag(library, tag, text=None, example=None):
    library.api.teach_tag(tag, text=text, examples=[library.photos / example] if example else [])


def test_a_tag_is_previewed_taught_listed_and_removed(library):
    example = ("--examples", library.photos / "temple.jpg")
    preview = library("teach", "our trip", *example, "--dry-run").stdout
    assert "temple small.jpg" in preview.partition("Nearest misses")[0]
    assert list_custom_matches(library) == []
    assert library.json("teach", "our trip", *example)["photos"] == 2
    assert list_custom_matches(library) == [("our trip", "temple small.jpg"), ("our trip", "temple.jpg")]
    assert library.json("teach", "--list") == [
        {"tag": "our trip", "photos": 2, "text": None, "examples": 1, "threshold": 0.4, "current": True}
    ]
    library("teach", "Our Trip", "--remove")
    assert list_custom_matches(library) == custom_tags.list_custom_tags(library.database) == []


def test_teaching_a_name_again_replaces_it(library):
    teach_tag(library, "best", "a cup of coffee")
    assert list_custom_matches(library) == [("best", "coffee.png")]
    teach_tag(library, "Best", "a tabby cat")
    assert list_custom_matches(library) == [("Best", "cat.png"), ("Best", "猫.png")]


def test_photos_tagged_later_get_a_taught_tag(library):
    library("forget", library.photos, "--yes")
    teach_tag(library, "kitty", "a tabby cat")
    assert list_custom_matches(library) == []
    library("run", library.photos / "copies", "--models", "search")
    assert list_custom_matches(library) == [("kitty", "猫.png")]


def test_a_changed_embedding_is_scored_again(library):
    teach_tag(library, "espresso", "a cup of coffee")
    execute_sql(library.database, "UPDATE ledger.embeddings SET embedding = embedding")
    assert list_custom_matches(library) == [("espresso", "coffee.png")]
    execute_sql(library.database, "UPDATE ledger.embeddings SET embedding = embedding - embedding")
    assert list_custom_matches(library) == []


def test_taught_tags_survive_a_new_version_of_the_embeddings(library):
    teach_tag(library, "espresso", "a cup of coffee")
    teach_tag(library, "nasa", example="astronaut.png")
    expected = list_custom_matches(library)
    assert expected == [("espresso", "coffee.png"), ("nasa", "astronaut.png")]
    # As if both had been taught before an upgrade, by a model that also gave them to every other photo.
    execute_sql(
        library.database,
        """UPDATE ledger.taught_rules SET version = 'earlier', threshold = -9;
        UPDATE ledger.embeddings SET version = 'earlier' WHERE model = 'search'""",
    )
    earlier = list_custom_matches(library)
    assert len(earlier) == 14
    execute_sql(
        library.database, "UPDATE ledger.embeddings SET version = :new WHERE model = 'search'", new=SIGLIP.version
    )
    read_only = f"{library.settings.database_url.get_secret_value()}?options=-c default_transaction_read_only%3Don"
    with open_database(Settings(database_url=read_only)) as database:
        run_search_maintenance(database, library.settings)
    assert list_custom_matches(library) == earlier
    assert not any(row["current"] for row in custom_tags.list_custom_tags(library.database))
    run_search_maintenance(library.database, library.settings)
    assert list_custom_matches(library) == expected


def test_unknown_examples_and_tags_and_unusable_names_are_refused(library):
    with pytest.raises(ScenetagError, match="must be in the library"):
        teach_tag(library, "boat", example="absent.jpg")
    with pytest.raises(ScenetagError, match="no current search embedding"):
        teach_tag(library, "boat", example="broken.jpg")
    with pytest.raises(ScenetagError, match="No tag was taught"):
        custom_tags.remove_custom_tag(library.database, "cat")
    for name in (" ", "a\nb", "a|b", "x" * 65):
        with pytest.raises(InvalidQueryError):
            custom_tags.validate_tag_name(name)
