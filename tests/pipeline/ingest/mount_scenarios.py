"""Scenarios with real mounts. `test_mounts.py` runs this module in a private mount namespace."""

import contextlib
import shutil
import sys
from pathlib import Path

from scenetag import ServiceUnavailableError
from tests.support.samples import write_files
from tests.support.tiny_fleet import create_photo, create_photos
from tests.support.tiny_library import Disk, get_statuses, open_tiny_library

PHOTOS = create_photos(3)
STRAY_NAME, STRAY_CONTENT = create_photo(60, 60)


def get_statuses_under(library, directory):
    return {name: status for name, status in get_statuses(library, directory).items() if not name.startswith("/")}


def check_unmounted_subdirectory_keeps_its_photos_and_deletions_are_seen(library, root, disk):
    write_files(root, PHOTOS)
    library.tag_source(root)
    disk.unmount()
    (root / "100x20.jpg").unlink()
    write_files(disk.mount_point, {STRAY_NAME: STRAY_CONTENT})
    for _ in range(2):
        summary = library.tag_source(root)
        assert (summary.tagged, summary.deleted) == (6, 1)
        assert "not mounted" in summary.unreadable[f"{disk.mount_point}/"]
    shutil.rmtree(disk.mount_point)
    assert library.tag_source(root).tagged == 6
    disk.mount()
    for name in PHOTOS:
        (disk.mount_point / name).unlink()
    summary = library.tag_source(root)
    assert (summary.tagged, summary.deleted, summary.unreadable) == (2, 5, {})


def check_unmounted_root_with_a_stray_file_keeps_its_photos(library, root, disk):
    library.tag_source(disk.mount_point)
    disk.unmount()
    write_files(disk.mount_point, {STRAY_NAME: STRAY_CONTENT, "100x20.jpg": STRAY_CONTENT})
    assert [library.tag_source(disk.mount_point).deleted for _ in range(2)] == [0, 0]
    assert library.tag_source(root).deleted == 0  # An outer source that never saw the disk mounted.


def check_photos_copied_to_the_bare_mount_point_are_scanned_normally(library, root, disk):
    library.tag_source(root)
    disk.unmount()
    shutil.copytree(disk.storage, disk.mount_point, dirs_exist_ok=True)
    (disk.mount_point / "100x20.jpg").unlink()
    summary = library.tag_source(root)
    assert (summary.tagged, summary.deleted, summary.unreadable) == (2, 1, {})


def check_discarded_disk_can_be_forgotten(library, root, disk):
    write_files(root, {STRAY_NAME: STRAY_CONTENT})
    library.tag_source(root)
    disk.unmount()
    assert library.forget_photos(disk.mount_point) == 3
    summary = library.tag_source(root)
    assert (summary.tagged, summary.unreadable) == (1, {})


def check_copy_of_an_unmounted_disk_is_not_taken_for_a_move(library, root, disk):
    library.tag_source(disk.mount_point)
    shutil.copytree(disk.storage, root / "backup")
    disk.unmount()
    library.tag_source(root / "backup")
    assert len(get_statuses_under(library, root)) == 6


def check_unmounting_during_tagging_leaves_photos_pending_and_blocks_no_other(library, root, disk):
    write_files(root / "z", PHOTOS)

    def unmount_after_scan(event):
        if event.description == "Checking derived tags" and disk.is_mounted:
            disk.unmount()
            write_files(disk.mount_point, {"notes.txt": b"stray"})

    library.on_progress = unmount_after_scan
    try:
        library.tag_source(root)
    except ServiceUnavailableError as error:
        assert "is mounted" in str(error) and "Left pending: 3 photos" in str(error)
    assert sorted(get_statuses_under(library, root).values()) == ["pending"] * 3 + ["tagged"] * 3
    library.on_progress = None
    disk.mount()
    assert library.tag_source(root).tagged == 6


def main(database_url, directory):
    checks = [function for name, function in globals().items() if name.startswith("check_")]
    with open_tiny_library(database_url, batch_size=2) as library:
        for check in checks:
            base = Path(directory, check.__name__)
            with contextlib.closing(Disk(write_files(base / "storage", PHOTOS), base / "root/my disk")) as disk:
                check(library, base / "root", disk)


if __name__ == "__main__":
    main(*sys.argv[1:])
