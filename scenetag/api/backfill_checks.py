"""Detects the problems that raise no error by themselves, which an unattended backfill must report."""

import os
import shlex
import time
from collections.abc import Sequence

from scenetag.api.job import SourceScan
from scenetag.api.pending_photos import NO_WORKER_SECONDS, POLL_SECONDS
from scenetag.pipeline.db.connections import Database
from scenetag.pipeline.errors import ServiceUnavailableError
from scenetag.pipeline.formatting import format_count
from scenetag.pipeline.ledger import stalls
from scenetag.pipeline.ledger.pending_files import count_pending_photos
from scenetag.pipeline.ledger.source_registry import RegisteredSource
from scenetag.pipeline.ledger.worker_registry import list_live_workers
from scenetag.pipeline.sources.directory import convert_uri_to_path


def wait_for_other_scan(database: Database, source: RegisteredSource, *, stuck_seconds: float) -> None:
    """Returns when no other process scans `source`. Raises if that scan records nothing for `stuck_seconds`."""
    while session := stalls.find_scanning_session(database, source.id):
        if session.idle_seconds > stuck_seconds:
            raise ServiceUnavailableError(
                f"Another scan of {source.uri} has made no progress for {session.idle_seconds:,.0f} s. Kill its "
                f'process, or run `scenetag sql "SELECT pg_terminate_backend({session.backend_pid})"`.'
            )
        time.sleep(POLL_SECONDS)


def describe_listing_problem(database: Database, scan: SourceScan) -> str | None:
    """Returns a message if a source that has photos listed none, or if most of them have just been marked deleted."""
    uri, report = scan.source.uri, scan.report
    if not (report.is_complete and (report.newly_deleted or not report.listed)):
        return None
    kept_count = stalls.count_earlier_photos(database, uri, scan.started_at)
    if kept_count and not report.listed:
        return (
            f"{uri} lists no files, but had {format_count(kept_count, 'photo')}, whose results are kept. Check that it "
            f"is mounted and readable; if it was emptied on purpose, run `scenetag forget {shlex.quote(uri)}`."
        )
    if report.newly_deleted > kept_count:
        return (
            f"{report.newly_deleted:,} of the {report.newly_deleted + kept_count:,} photos of {uri} were not listed, "
            "and are now marked deleted. If that is unexpected, restore the files before any `scenetag forget "
            "--deleted`; the next backfill then restores their tags."
        )
    return None


def describe_unlisted_entries(database: Database, scan: SourceScan) -> str | None:
    """Returns a message if a directory or a recorded photo was not listed. A stray broken symlink hides no photo."""
    if not (reasons := scan.report.skipped_entries.unreadable):
        return None
    recorded_uris = stalls.select_uris_with_photos(database, reasons)
    uris = [uri for uri in reasons if uri in recorded_uris or os.path.isdir(convert_uri_to_path(uri))]
    if not uris:
        return None
    others = f" and {format_count(len(uris) - 1, 'other path')}" if len(uris) > 1 else ""
    return (
        f"The scan of {scan.source.uri} is incomplete. Check the mount and the permissions of {uris[0]}{others}: "
        f"{reasons[uris[0]]}."
    )


def check_workers(database: Database, source_uris: Sequence[str], *, stuck_seconds: float) -> None:
    """Raises if photos are pending and no worker can tag them.

    A worker learns of wrong credentials only from its first message, so this waits for a result or a problem.
    """
    deadline = time.monotonic() + NO_WORKER_SECONDS
    initial_count = pending_count = count_pending_photos(database, *source_uris)
    problem = None
    while pending_count:
        photos = format_count(pending_count, "photo")
        if not (workers := list_live_workers(database)):
            raise ServiceUnavailableError(f"No worker is running to tag {photos}. Start one with `scenetag worker`.")
        if all(worker["problem"] for worker in workers):
            problem = f"Worker {workers[0]['name']}: {workers[0]['problem']}"
        elif pending_count < initial_count:
            return
        if time.monotonic() > deadline:
            if not problem and stalls.is_tagging_stalled(database, stuck_seconds):
                problem = f"None has finished a photo in {stuck_seconds:,g} s. Check their logs, and restart them."
            if problem:
                raise ServiceUnavailableError(f"The workers cannot tag {photos}. {problem}")
            return
        time.sleep(POLL_SECONDS)
        pending_count = count_pending_photos(database, *source_uris)
