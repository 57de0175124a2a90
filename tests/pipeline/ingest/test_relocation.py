"""A moved directory or prefix keeps its ids and results, and no unchanged photo is read."""

import os
import shutil

import pytest

from scenetag import ScenetagError
from tests.support.samples import upload_files, write_files
from tests.support.tiny_fleet import create_photo, create_photos
from tests.support.tiny_library import count_contents, fetch_rows, get_statuses

PHOTOS = {f"trip/{name}": content for name, content in create_photos(3).items()} | dict([create_photo(50, 50)])


@pytest.fixture
def old(tiny_library, tmp_path):
    """A tagged source."""
    tiny_library.tag_source(write_files(tmp_path / "disk/old", PHOTOS))
    return tmp_path / "disk/old"


def get_ids(library, root):
    return {uri.removeprefix(f"{root}/"): key for uri, key in fetch_rows(library, "SELECT uri, id FROM photos")}


def list_source_uris(library):
    return [source.source for source in library.get_status().sources]


def move_by_copying(old, new):
    shutil.copytree(old, new)
    shutil.rmtree(old)


def move_and_leave_symlink(old, new):
    old.rename(new)
    old.symlink_to(new)


@pytest.mark.parametrize("move", [os.rename, move_by_copying, move_and_leave_symlink])
@pytest.mark.parametrize("is_explicit", [True, False])
def test_moved_directory_keeps_ids_and_is_not_read(tiny_library, old, tmp_path, move, is_explicit):
    ids, new = get_ids(tiny_library, old), tmp_path / "new_%é"
    move(old, new)
    if is_explicit:
        assert tiny_library.relocate_source(old, new).photos == 4
    summary = tiny_library.tag_source(new)
    assert (summary.tagged, summary.newly_tagged) == (4, 0)
    with pytest.raises(ScenetagError, match="has been relocated"):
        tiny_library.forget_photos(old)
    assert (get_ids(tiny_library, new), list_source_uris(tiny_library)) == (ids, [f"{new}/"])


def test_run_on_the_parent_of_a_moved_source_relocates_it_and_its_inner_source(tiny_library, old, tmp_path):
    tiny_library.tag_source(old / "trip")
    ids, new = get_ids(tiny_library, old), tmp_path / "other"
    old.parent.rename(new)
    assert tiny_library.tag_source(new).newly_tagged == 0
    assert get_ids(tiny_library, new / "old") == ids
    assert list_source_uris(tiny_library) == [f"{new}/", f"{new}/old/", f"{new}/old/trip/"]


def test_copy_or_a_minority_of_the_photos_is_not_taken_for_a_move(tiny_library, old, tmp_path):
    tiny_library.tag_source(shutil.copytree(old, tmp_path / "copy"))
    (tmp_path / "one").mkdir()
    (old / "50x50.jpg").rename(tmp_path / "one/50x50.jpg")
    shutil.rmtree(old)
    tiny_library.tag_source(tmp_path / "one")
    assert len(list_source_uris(tiny_library)) == 3


def test_edit_with_the_same_size_and_mtime_is_still_detected_after_a_rename(tiny_library, old, tmp_path):
    photo, before = old / "50x50.jpg", (old / "50x50.jpg").stat()
    photo.write_bytes(photo.read_bytes().replace(b"JFIF\0\1\1", b"JFIF\0\1\2"))
    os.utime(photo, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert tiny_library.tag_source(old.rename(tmp_path / "new")).newly_tagged == 1


def test_relocating_onto_a_known_source_merges_the_two_under_the_old_ids(tiny_library, old, tmp_path):
    ids, new = get_ids(tiny_library, old), shutil.copytree(old, tmp_path / "new")
    write_files(new, {"50x50.jpg": create_photo(51, 51)[1]})
    tiny_library.tag_source(new)
    tiny_library.relocate_source(old, new)
    assert (get_ids(tiny_library, new), list_source_uris(tiny_library)) == (ids, [f"{new}/"])
    assert tiny_library.get_photo(new / "50x50.jpg").width == 51
    assert tiny_library.tag_source(new).newly_tagged == 0


def test_subdirectory_already_marked_deleted_is_restored_as_a_source(tiny_library, old, tmp_path):
    new = (old / "trip").rename(tmp_path / "trip")
    assert tiny_library.tag_source(old).deleted == 3
    assert tiny_library.relocate_source(old / "trip", new).missing == 0
    assert set(get_statuses(tiny_library, tmp_path).values()) == {"tagged"}
    assert list_source_uris(tiny_library) == [f"{old}/", f"{new}/"]


def test_forget_of_a_path_that_became_a_symlink_keeps_the_target(tiny_library, old, tmp_path):
    new = shutil.copytree(old, tmp_path / "new")
    tiny_library.tag_source(new)
    shutil.rmtree(old)
    old.symlink_to(new)
    assert tiny_library.forget_photos(old) == 4
    assert list_source_uris(tiny_library) == [f"{new}/"]


def test_wrong_locations_are_refused_and_the_command_prints_json(tiny_library, old, tmp_path, external):
    unrelated = write_files(tmp_path / "unrelated", {"other.jpg": b"other"})
    refusals = [
        (old, unrelated, "has none of the photos"),
        (old, tmp_path / "absent", "Cannot open"),
        (unrelated, old, "No photo is recorded"),
        (old, old, "are both"),
    ]
    for source, target, message in refusals:
        with pytest.raises(ScenetagError, match=message):
            tiny_library.relocate_source(source, target)
    new = old.rename(tmp_path / "new")
    (new / "50x50.jpg").unlink()
    assert external.json("relocate", "disk/old", "new") == {
        "old": f"{old}/",
        "new": f"{new}/",
        "photos": 4,
        "missing": 1,
    }


@pytest.mark.parametrize("is_explicit", [True, False])
def test_moved_prefix_keeps_ids_and_is_not_read(tiny_library, s3, bucket, proxy, is_explicit):
    for prefix in ("old", "new"):
        upload_files(s3, bucket, {f"{prefix}/{name}": content for name, content in PHOTOS.items()})
    old, new = f"s3://{bucket}/old", f"s3://{bucket}/new"
    tiny_library.tag_source(old, endpoint_url=proxy.url)
    ids = get_ids(tiny_library, old)
    proxy.reads.clear()
    if is_explicit:
        tiny_library.relocate_source(old, new, endpoint_url=proxy.url)
    else:
        for name in PHOTOS:
            s3.client().delete_object(Bucket=bucket, Key=f"old/{name}")
    assert tiny_library.tag_source(new, endpoint_url=proxy.url).tagged == 4
    assert (get_ids(tiny_library, new), proxy.reads) == (ids, {})


def test_directory_uploaded_to_a_bucket_keeps_ids(tiny_library, old, s3, bucket):
    ids = get_ids(tiny_library, old)
    upload_files(s3, bucket, PHOTOS)
    tiny_library.relocate_source(old, f"s3://{bucket}", endpoint_url=s3.url)
    assert tiny_library.run_backfill().sources[0].tagged == 4
    assert get_ids(tiny_library, f"s3://{bucket}") == ids


def test_results_of_a_merged_deleted_file_are_erased_with_the_source(tiny_library, old, tmp_path):
    new = write_files(tmp_path / "new", dict([create_photo(60, 60)]) | {"50x50.jpg": create_photo(70, 70)[1]})
    tiny_library.tag_source(new)
    (new / "50x50.jpg").unlink()
    tiny_library.tag_source(new)
    shutil.copytree(old, new, dirs_exist_ok=True)
    tiny_library.relocate_source(old, new)
    tiny_library.forget_photos(new)
    assert count_contents(tiny_library) == 0
