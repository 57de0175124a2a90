"""A scan marks a photo deleted only on positive evidence, and lists neither scenetag's files nor unstorable paths."""

import contextlib
import errno
import hashlib
import shutil

import pytest

from scenetag import ServiceUnavailableError
from scenetag.pipeline.sources import directory
from tests.support.samples import write_files
from tests.support.servers import wait_until
from tests.support.tiny_fleet import create_photo, create_photos
from tests.support.tiny_library import fetch_rows, get_statuses, open_tiny_library, run_in_mount_namespace

PHOTO = create_photo(100, 20)[1]


def inject_io_error(monkeypatch, path_part):
    def open_file(path, mode):
        if path_part in path:
            raise OSError(errno.EIO, "Input/output error")
        return open(path, mode)

    monkeypatch.setattr(directory, "open", open_file, raising=False)


def test_scenarios_with_real_mounts(database_url, tmp_path):
    run_in_mount_namespace("tests.pipeline.ingest.mount_scenarios", database_url, tmp_path)


def test_outer_source_keeps_what_it_skips_of_an_inner_source_and_sees_its_deletions(tiny_library, tmp_path):
    names = ["shared/a.jpg", "#snapshot/b.jpg", "emptied/c.jpg", "inner/d.jpg", "inner/gone.jpg"]
    root = write_files(tmp_path / "photos", dict.fromkeys(names, PHOTO))
    (root / "inner/link").symlink_to(root / "shared")
    for name in ("#snapshot", "emptied", "inner"):
        tiny_library.tag_source(root / name)
    (root / "emptied/c.jpg").unlink()
    (root / "inner/gone.jpg").unlink()
    tiny_library.tag_source(root)
    expected = dict.fromkeys([*names, "inner/link/a.jpg"], "tagged") | {"inner/gone.jpg": "deleted"}
    assert get_statuses(tiny_library, root) == expected


def test_removed_subdirectory_and_removed_symlink_are_deletions(tiny_library, tmp_path):
    write_files(tmp_path, dict.fromkeys(["photos/a.jpg", "photos/trip/b.jpg", "outside/c.jpg"], PHOTO))
    root = tmp_path / "photos"
    (root / "link").symlink_to(tmp_path / "outside")
    tiny_library.tag_source(root)
    shutil.rmtree(root / "trip")
    (root / "link").unlink()
    summary = tiny_library.tag_source(root)
    assert (summary.tagged, summary.deleted, summary.unreadable) == (1, 2, {})


def test_io_error_leaves_photos_pending_and_blocks_no_other(tiny_library, tmp_path, monkeypatch):
    root = tmp_path / "photos"
    write_files(root / "a", create_photos(9))
    write_files(root / "b", create_photos(2))

    with monkeypatch.context() as patch:
        inject_io_error(patch, b"/photos/a/")
        with pytest.raises(ServiceUnavailableError, match=r"Input/output error.*Left pending: 9 photos"):
            tiny_library.tag_source(root)
    assert sorted(get_statuses(tiny_library, root).values()) == ["pending"] * 9 + ["tagged"] * 2
    assert tiny_library.tag_source(root).tagged == 11


def test_io_error_fails_a_photo_only_if_it_persists_while_its_disk_is_readable(tiny_library, tmp_path, monkeypatch):
    root = write_files(tmp_path / "photos", {"a.jpg": PHOTO})
    tiny_library.tag_source(root)
    write_files(root, {"trip/damaged.jpg": PHOTO})

    def run_and_get_status(*, is_later):
        if is_later:
            earlier_times = "ARRAY(SELECT unnest(io_error_times) - interval '1 hour')"
            fetch_rows(tiny_library, f"UPDATE ledger.files SET io_error_times = {earlier_times}")
        with contextlib.suppress(ServiceUnavailableError):
            tiny_library.tag_source(root)
        return get_statuses(tiny_library, root)["trip/damaged.jpg"]

    inject_io_error(monkeypatch, b"/photos/")
    assert [run_and_get_status(is_later=True) for _ in range(3)] == ["pending"] * 3
    inject_io_error(monkeypatch, b"damaged")
    assert [run_and_get_status(is_later=False) for _ in range(3)] == ["pending"] * 3
    assert [run_and_get_status(is_later=True) for _ in range(2)] == ["pending", "failed"]
    assert tiny_library.run_backfill().errors == []
    tiny_library.retry_failed_photos()
    assert run_and_get_status(is_later=True) == "pending"


def test_worker_rescans_when_a_queued_directory_has_been_deleted(fleet):
    fleet.enqueue_files({"a/100x20.jpg": PHOTO, "gone/100x20.jpg": PHOTO})
    shutil.rmtree(fleet.directory / "photos/gone")
    fleet.start("worker")
    wait_until(lambda: not fleet.count_files("status = 'pending'"))
    assert fleet.fetch_rows("SELECT status FROM photos ORDER BY uri") == [("tagged",), ("deleted",)]


def test_caches_and_the_embedded_database_inside_a_source_are_not_listed(database_url, tmp_path):
    sha256 = hashlib.sha256(PHOTO).hexdigest()
    own_files = ["cache/features/x.jpg", "home/database/1234", f"other cache/thumbnails/{sha256[:2]}/{sha256}.jpg"]
    root = write_files(tmp_path / "user", dict.fromkeys(["home/a.jpg", "thumbnails/b.jpg", *own_files], PHOTO))
    with open_tiny_library(database_url, cache=root / "cache", home=root / "home") as library:
        library.tag_source(root)
        assert get_statuses(library, root) == {"home/a.jpg": "tagged", "thumbnails/b.jpg": "tagged"}
        assert library.preview_backfill().sources[0].new == 0


def test_path_over_the_limit_is_reported_and_the_scan_continues(tiny_library, tmp_path):
    long_name = "/".join(hashlib.sha512(bytes([index])).hexdigest() for index in range(24)) + ".jpg"
    root = write_files(tmp_path / "photos", {long_name: PHOTO, "z.jpg": PHOTO})
    summary = tiny_library.tag_source(root)
    assert summary.tagged == 1
    assert "over the limit of 2,600" in summary.unreadable[f"{root}/{long_name}"]
