"""Scans: compare a source's listing with the ledger, and make pending the files that are new, changed or stale."""

from collections.abc import Callable, Sequence
from datetime import datetime
from pathlib import Path

from sqlalchemy import Connection, text

from scenetag.pipeline.db.connections import Database
from scenetag.pipeline.db.locks import Lock
from scenetag.pipeline.ingest.listing import IS_MISSING, WITH_CHANGED_FILES, Listing, ScanReport
from scenetag.pipeline.ledger import file_states
from scenetag.pipeline.ledger.source_registry import RegisteredSource
from scenetag.pipeline.sources.base import SkippedEntries, Source

_SELECT_CHANGED_FILES = 'SELECT * FROM changed ORDER BY uri COLLATE "C" LIMIT :limit'


def scan_source(
    database: Database,
    registered_source: RegisteredSource,
    source: Source,
    *,
    on_chunk: Callable[[ScanReport], object] = lambda _: None,
    only_if_abandoned: bool = False,
    unless_listed_since: datetime | None = None,
    limit: int | None = None,
    excluded_directories: Sequence[Path] = (),
) -> ScanReport:
    """Commits each chunk as it is listed, so that workers can start. Scans of one source are serialized.

    With a `limit`, at most that many new and changed files become pending, and the caller calls `mark_redos`,
    so that it can give priority to the new photos of every source.
    """
    report = ScanReport(skipped_entries=SkippedEntries(excluded_directories))
    parameters = {"lock": int(Lock.SCAN), "id": registered_source.id, "since": unless_listed_since}
    with database.open_connection() as connection:
        # A detached connection is closed instead of pooled, which releases the lock.
        connection.detach()
        if not only_if_abandoned:
            connection.execute(text("SELECT pg_advisory_lock(:lock, :id)"), parameters)
        elif not (
            connection.scalar(text("SELECT pg_try_advisory_lock(:lock, :id)"), parameters)
            and connection.scalar(text("SELECT scan_wanted FROM ledger.sources WHERE id = :id"), parameters)
        ):
            return report
        listed_at = None
        # Returns no row if the source was forgotten or relocated while this scan waited for the lock.
        is_due = "SELECT (scanned_at >= :since) IS NOT TRUE FROM ledger.sources WHERE id = :id AND uri = :uri"
        if connection.scalar(text(is_due), {**parameters, "uri": registered_source.uri}):
            listed_at = _record_listing(connection, source, report, on_chunk, limit)
        if limit is None:
            report.made_pending += mark_redos(connection, registered_source, report)
            connection.execute(text("UPDATE ledger.sources SET scan_wanted = false WHERE id = :id"), parameters)
        if listed_at and (limit is None or report.made_pending < limit):
            connection.execute(
                text("UPDATE ledger.sources SET scanned_at = :at WHERE id = :id"), {**parameters, "at": listed_at}
            )
        connection.commit()
    return report


def _record_listing(
    connection: Connection,
    source: Source,
    report: ScanReport,
    on_chunk: Callable[[ScanReport], object],
    limit: int | None,
) -> datetime:
    """Returns the time at which the listing started."""
    listing = Listing(connection, source, report)
    for chunk in listing.iterate_chunks():
        parameters = {**chunk, "limit": None if limit is None else limit - report.made_pending}
        report.made_pending += file_states.upsert_listed_files(
            connection, _SELECT_CHANGED_FILES, parameters, with_clause=WITH_CHANGED_FILES
        )
        listing.record_mounts(is_finished=False)
        connection.commit()
        on_chunk(report)
    report.newly_deleted = file_states.mark_files_deleted(connection, IS_MISSING, listing.finish_listing())
    report.is_complete = True
    connection.commit()
    listing.record_mounts(is_finished=True)
    connection.commit()
    return listing.started_at


def mark_redos(connection: Connection, source: RegisteredSource, report: ScanReport, limit: int | None = None) -> int:
    """Makes pending, behind all new photos, the stale photos and then the archived ones. Returns their count."""
    count = file_states.reset_stale_files(connection, source.uri, source.models, limit)
    # A listing does not say whether an object has been restored, so each archived one is tried again.
    if report.listed:
        count += file_states.reset_archived_files(connection, source.uri, None if limit is None else limit - count)
    return count


def retry_failed_files(database: Database, source_uri: str | None) -> int:
    with database.open_transaction() as connection:
        return file_states.reset_failed_files(connection, source_uri)
