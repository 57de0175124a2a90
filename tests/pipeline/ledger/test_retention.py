"""Results, taught examples and custom heads are kept until the user or a new read replaces them."""

import pytest

from scenetag import ScenetagError
from scenetag.pipeline.db.connections import open_database
from scenetag.pipeline.ledger.versions import adopt_versions, get_current_versions
from scenetag.pipeline.settings import Settings
from scenetag.workers.models.objects.directory import ObjectModelDirectory
from scenetag.workers.models.registry import ModelRegistry
from scenetag.workers.models.scenes.directory import SceneModelDirectory
from tests.support.released_rows import populate_database
from tests.support.samples import write_files
from tests.support.tiny_fleet import create_photo, create_photos
from tests.support.tiny_library import (
    count_contents,
    fetch_rows,
    open_tiny_library,
    retire_search_embeddings,
    scan_directory,
)

PHOTOS = create_photos(3)


@pytest.fixture
def root(tiny_library, tmp_path):
    tiny_library.tag_source(write_files(tmp_path / "photos", PHOTOS))
    return tmp_path / "photos"


def edit_metadata(path):
    path.write_bytes(path.read_bytes() + b"rating")


def list_tagged_names(library, tag):
    return sorted(
        uri.rpartition("/")[2] for (uri,) in fetch_rows(library, "SELECT uri FROM tags WHERE tag = :t", t=tag)
    )


def test_chmod_and_forget_deleted_keep_the_results_of_changed_and_moved_files(tiny_library, root):
    (root / "100x20.jpg").chmod(0o600)
    edit_metadata(root / "100x21.jpg")
    (root / "100x22.jpg").rename(root / "moved.jpg")
    scan_directory(tiny_library, root)
    assert tiny_library.forget_photos(only_deleted=True) == 1
    assert list_tagged_names(tiny_library, "dog") == ["100x20.jpg", "100x21.jpg"]
    assert count_contents(tiny_library) == 3
    assert tiny_library.tag_source(root).tagged == 3
    assert count_contents(tiny_library) == 3  # The edited photo's earlier version is pruned.


def test_forget_erases_earlier_versions_of_its_own_photos_only(tiny_library, root, tmp_path):
    other = write_files(tmp_path / "other", dict([create_photo(50, 50)]))
    tiny_library.tag_source(other)
    write_files(root, dict([create_photo(60, 60)]))
    scan_directory(tiny_library, root)  # An unread file postpones pruning.
    edit_metadata(other / "50x50.jpg")
    tiny_library.tag_source(other)
    assert count_contents(tiny_library) == 5
    tiny_library.forget_photos(other)
    assert count_contents(tiny_library) == 3


def test_file_replaced_by_a_corrupt_one_loses_its_results(tiny_library, root):
    (root / "100x20.jpg").write_bytes(b"corrupt")
    assert tiny_library.tag_source(root).failed == 1
    assert list_tagged_names(tiny_library, "dog") == ["100x21.jpg", "100x22.jpg"]
    assert tiny_library.get_photo(root / "100x20.jpg").sha256 is None


def test_taught_example_survives_edits_moves_forgetting_and_a_new_model(tiny_library, root, tmp_path):
    tiny_library.teach_tag("boat", examples=[root / "100x20.jpg"])
    edit_metadata(root / "100x20.jpg")
    tiny_library.run_backfill()
    tiny_library.forget_photos(root)
    (root / "100x20.jpg").rename(root / "boat.jpg")
    tiny_library.tag_source(root)
    edit_metadata(root / "boat.jpg")
    retire_search_embeddings(tiny_library)
    assert tiny_library.run_backfill().errors == []
    (tag,) = tiny_library.list_custom_tags()
    assert (tag.examples, tag.current, list_tagged_names(tiny_library, "boat")) == (1, True, ["boat.jpg"])


def test_example_follows_its_bytes_when_another_photo_takes_its_name(tiny_library, root):
    tiny_library.teach_tag("boat", examples=[root / "100x20.jpg"])
    (root / "100x20.jpg").rename(root / "boat.jpg")
    (root / "100x21.jpg").rename(root / "100x20.jpg")
    retire_search_embeddings(tiny_library)
    tiny_library.run_backfill()
    assert list_tagged_names(tiny_library, "boat") == ["boat.jpg"]


def test_tag_that_cannot_be_refitted_is_reported_until_its_example_returns(tiny_library, root):
    tiny_library.teach_tag("boat", examples=[root / "100x20.jpg"])
    (root / "100x20.jpg").unlink()
    assert tiny_library.run_backfill().errors == []
    warning = next(result for result in tiny_library.run_checks() if result.check == "taught tags")
    assert "'boat' has no example left" in warning.message
    tiny_library.forget_photos(only_deleted=True)
    retire_search_embeddings(tiny_library)
    (error,) = tiny_library.run_backfill().errors
    assert "'boat' has no example left" in error
    write_files(root, {"restored.jpg": PHOTOS["100x20.jpg"]})
    assert tiny_library.run_backfill().errors == []
    assert list_tagged_names(tiny_library, "boat") == ["restored.jpg"]


@pytest.mark.parametrize("directory_class", [ObjectModelDirectory, SceneModelDirectory])
def test_custom_head_is_replaced_only_on_request(tiny_library, database_url, tmp_path, directory_class):
    shipped, setting = directory_class.load_shipped(), f"{directory_class.kind}_model"
    custom = directory_class.write(tmp_path / "head", shipped.description | {"new": 1}, shipped.load_weights())
    root = write_files(tmp_path / "photos", PHOTOS)
    with open_tiny_library(database_url, **{setting: custom.path}) as library:
        library.tag_source(root)
    for action in (tiny_library.run_backfill, tiny_library.preview_backfill, lambda: tiny_library.tag_source(root)):
        with pytest.raises(ScenetagError, match=f"{custom.version}.*SCENETAG_{setting.upper()}"):
            action()
    assert tiny_library.run_backfill(allow_earlier_models=True).errors == []
    assert tiny_library.run_backfill().errors == []


@pytest.mark.parametrize(("head_hash", "is_custom"), [("eea656a0a396", False), ("0123456789ab", True)])
def test_upgrade_replaces_the_shipped_head_of_a_release_but_not_a_custom_one(database_url, head_hash, is_custom):
    settings = Settings(database_url=database_url)
    set_version = f"UPDATE ledger.versions SET version = 'detr+objects-head-{head_hash}+r1' WHERE model = 'objects'"
    populate_database(settings, "0002", set_version)
    versions = ModelRegistry(settings).versions
    with open_database(settings, upgrade=True) as database:
        if is_custom:
            with pytest.raises(ScenetagError, match="SCENETAG_OBJECTS_MODEL"):
                adopt_versions(database, versions)
        else:
            adopt_versions(database, versions)
            with database.open_transaction() as connection:
                assert get_current_versions(connection) == versions


def test_upgrade_links_an_example_to_its_already_edited_file(database_url):
    edit_example = """
        INSERT INTO ledger.contents (sha256, width, height, versions) VALUES ('edited', 4, 3, '{}');
        INSERT INTO ledger.embeddings SELECT 4, model, version, embedding FROM ledger.embeddings WHERE content_id = 1;
        UPDATE ledger.files SET content_id = 4 WHERE content_id = 1"""
    populate_database(Settings(database_url=database_url), "0002", edit_example)
    with open_tiny_library(database_url) as library:
        library.migrate_database()
        assert fetch_rows(library, "SELECT sha256 FROM ledger.taught_examples WHERE generation = 1") == [("edited",)]
