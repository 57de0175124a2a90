"""No group of duplicates may lead a user to delete the only copy of a photo."""

import os

import pytest

from scenetag import InvalidArgumentError, Library
from tests.support.samples import upload_files, write_files
from tests.support.tiny_fleet import create_photo

PHOTO, OTHER_PHOTO = create_photo(20, 30)[1], create_photo(40, 50)[1]


@pytest.fixture
def api(database_url, tiny_components):
    with Library(database_url=database_url, components=tiny_components, threads=1) as library:
        yield library


def list_duplicate_names(api):
    return sorted(os.path.basename(duplicate.uri) for duplicate in api.find_duplicates())


def test_links_to_one_file_are_one_photo(api, tmp_path):
    photos = write_files(tmp_path / "photos", {"the original.jpg": PHOTO})
    (photos / "a.jpg").symlink_to("the original.jpg")
    (photos / "the original's hard link.jpg").hardlink_to(photos / "the original.jpg")
    (tmp_path / "albums").mkdir()
    (tmp_path / "albums/b").symlink_to(photos)
    api.tag_source(photos)
    assert api.tag_source(tmp_path / "albums").tagged == 3
    assert api.find_duplicates() == []
    api.tag_source(write_files(photos, {"copy.jpg": PHOTO}))
    assert list_duplicate_names(api) == ["copy.jpg", "the original.jpg"]


def test_files_that_were_removed_changed_or_moved_since_the_scan_are_omitted(api, tmp_path):
    photos = write_files(tmp_path / "photos", dict.fromkeys(["a.jpg", "b.jpg", "c.jpg", "d.jpg"], PHOTO))
    api.tag_source(photos)
    (photos / "a.jpg").unlink()
    (photos / "b.jpg").write_bytes(OTHER_PHOTO)
    (photos / "c.jpg").chmod(0o600)
    assert list_duplicate_names(api) == ["c.jpg", "d.jpg"]
    assert "2 files" in api.find_duplicates().notes[0]
    photos.rename(tmp_path / "moved")
    assert api.find_duplicates() == []
    assert str(photos) in api.find_duplicates().notes[0]


def test_objects_that_were_deleted_or_overwritten_since_the_scan_are_omitted(api, s3, bucket):
    upload_files(s3, bucket, dict.fromkeys(["a.jpg", "b.jpg", "c.jpg", "d.jpg"], PHOTO))
    api.tag_source(f"s3://{bucket}", endpoint_url=s3.url)
    s3.client().delete_object(Bucket=bucket, Key="a.jpg")
    upload_files(s3, bucket, {"b.jpg": OTHER_PHOTO})
    assert list_duplicate_names(api) == ["c.jpg", "d.jpg"]


@pytest.mark.parametrize("source", ["", " ", "s3://", "s3:///"])
def test_empty_source_is_rejected_by_every_query(api, tmp_path, source):
    for run_query in (api.search_photos, api.count_facets, api.find_duplicates):
        with pytest.raises(InvalidArgumentError, match="source is empty"):
            run_query(source=source)
    with pytest.raises(InvalidArgumentError, match="source is empty"):
        api.export_photos(tmp_path / "tags.csv", source=source)
