"""An unattended backfill reports each problem in one line, with an exit status."""

import contextlib
import errno
import os
import signal

import pytest
from sqlalchemy import text

from scenetag import Library, ScenetagError
from scenetag.api import backfill_checks
from scenetag.pipeline.db.locks import Lock
from scenetag.pipeline.ledger.worker_registry import record_heartbeat
from scenetag.workers.batch.components import Components
from tests.support.samples import upload_files, write_files
from tests.support.servers import wait_until
from tests.support.tiny_fleet import create_photos
from tests.support.tiny_library import LinkedDisk
from tests.support.tiny_model import TinyEngine, create_tiny_registry


@pytest.fixture
def open_library(database_url, tmp_path):
    with contextlib.ExitStack() as stack:
        options = {
            "components": Components(create_registry=create_tiny_registry, create_engine=TinyEngine),
            "threads": 1,
            "cache": tmp_path / "cache",
        }
        yield lambda **settings: stack.enter_context(Library(database_url=database_url, **options, **settings))


def test_missing_worker_and_failures_stored_by_workers_are_reported(fleet):
    fleet.enqueue_files({"broken.jpg": b"", **create_photos(1)})
    assert "Start one with `scenetag worker`" in fleet.run_expecting_error("backfill")
    fleet.start("worker")
    fleet.assert_finishes(1, failed=["broken.jpg"])
    first, second = fleet("backfill", status=3), fleet("backfill")
    (line,) = (first.stdout + first.stderr).splitlines()
    assert "1 photo failed" in line and "scenetag retry" in line
    assert second.stdout + second.stderr == ""


def test_failure_is_reported_once_by_any_command_and_again_if_it_recurs(open_library, tmp_path):
    library = open_library()
    assert library.tag_source(write_files(tmp_path / "photos", {"broken.jpg": b""})).newly_failed == 1
    assert library.run_backfill().sources[0].newly_failed == 0
    with pytest.raises(ScenetagError, match="is not a source"):
        library.retry_failed_photos("")
    with pytest.raises(ScenetagError, match="is not a source"):
        library.forget_photos("s3://", only_deleted=True)
    library.retry_failed_photos()
    assert [library.run_backfill().sources[0].newly_failed for _ in range(2)] == [1, 0]


def test_only_worker_with_wrong_credentials_is_reported(fleet, open_library, broker, s3, bucket):
    upload_files(s3, bucket, create_photos(1))
    fleet.enqueue_source(f"s3://{bucket}/", s3.url)
    fleet.start("worker", AWS_SECRET_ACCESS_KEY="wrong")
    fleet.wait_for_problem("SignatureDoesNotMatch")
    (error,) = open_library(broker_url=broker.url).run_backfill().errors
    assert "cannot tag 1 photo" in error and "SignatureDoesNotMatch" in error


def test_live_worker_is_reported_only_once_it_has_stalled(database, open_library, broker, tmp_path, monkeypatch):
    monkeypatch.setattr(backfill_checks, "NO_WORKER_SECONDS", 0)
    library = open_library(broker_url=broker.url)
    library.enqueue_source(write_files(tmp_path / "photos", create_photos(1)))
    record_heartbeat(database, "1@host", alive_seconds=3600)
    assert library.run_backfill().errors == []
    with database.open_transaction() as connection:
        connection.execute(text("UPDATE ledger.files SET listed_at = now() - interval '1 hour'"))
    (error,) = library.run_backfill().errors
    assert "None has finished a photo in 600 s" in error


def test_empty_listing_and_mass_deletion_are_reported(open_library, tmp_path):
    library, photos = open_library(), write_files(tmp_path / "photos", create_photos(6))
    (tmp_path / "always empty").mkdir()
    for directory in (photos, tmp_path / "always empty"):
        library.tag_source(directory)

    def delete_and_backfill(count):
        for path in sorted(photos.iterdir())[:count]:
            path.unlink()
        return "\n".join(library.run_backfill().errors)

    assert delete_and_backfill(1) == ""
    assert delete_and_backfill(3).startswith(f"3 of the 5 photos of {photos}/")
    assert delete_and_backfill(0) == ""
    for count in (2, 0):
        assert delete_and_backfill(count).startswith(f"{photos}/ lists no files, but had 2 photos")


def test_unmounted_or_unreadable_subdirectory_is_reported_and_a_broken_symlink_is_not(
    tiny_library, tmp_path, monkeypatch
):
    root = write_files(tmp_path / "photos", create_photos(1))
    (root / "broken.jpg").symlink_to("missing")
    with contextlib.closing(LinkedDisk(root / "disk", tmp_path / "state")) as disk:
        write_files(disk.storage, create_photos(2))
        tiny_library.tag_source(root)
        assert tiny_library.run_backfill().errors == []
        disk.unmount()
        (error,) = tiny_library.run_backfill().errors
        assert f"{root}/disk/: its file system is not mounted" in error
        (tmp_path / "state/mount-point").unlink()
        (error,) = tiny_library.run_backfill().errors
        assert f"{root}/disk" in error
        disk.mount()

        def scan_directory(path, scandir=os.scandir):
            if path == f"{root}/private":  # Root ignores a directory's mode.
                raise PermissionError(errno.EACCES, "Permission denied")
            return scandir(path)

        (root / "private").mkdir()
        monkeypatch.setattr(os, "scandir", scan_directory)
        (error,) = tiny_library.run_backfill().errors
        assert f"{root}/private: Permission denied" in error


def test_hung_scan_is_reported_and_blocks_no_other_source(database, open_library, tmp_path):
    library = open_library(stuck_seconds=0.1)
    for name in "ab":
        (tmp_path / name).mkdir()
        library.tag_source(tmp_path / name)
        write_files(tmp_path / name, create_photos(1))
    with database.open_transaction() as connection:
        query = "SELECT pg_advisory_xact_lock(:lock, id) FROM ledger.sources WHERE uri LIKE '%/a/'"
        connection.execute(text(query), {"lock": int(Lock.SCAN)})
        result = library.run_backfill()
    assert [f"scan of {tmp_path}/a/ has made no progress" in error for error in result.errors] == [True]
    assert [(summary.source, summary.tagged) for summary in result.sources] == [(f"{tmp_path}/b/", 1)]


@pytest.mark.parametrize("is_frozen", [False, True], ids=["hung in inference", "stopped"])
def test_hung_backfill_that_holds_the_tagging_lock_is_reported(fleet, open_library, is_frozen):
    fleet.enqueue_files(create_photos(1))
    fleet.close_gate()
    settings = {"SCENETAG_CACHE": fleet.directory / "cache", "SCENETAG_STUCK_SECONDS": 600 if is_frozen else 1}
    holder = fleet.start("backfill", SCENETAG_BROKER_URL="", **settings)
    fleet.wait_until_blocked()
    if is_frozen:
        os.kill(holder.pid, signal.SIGSTOP)
    library = open_library(stuck_seconds=5)
    (error,) = wait_until(lambda: library.run_backfill().errors)
    assert f"(process {holder.pid})" in error
