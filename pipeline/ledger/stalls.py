"""Queries that show whether scans and workers are making progress."""

from collections.abc import Collection
from datetime import datetime
from typing import NamedTuple

from sqlalchemy import text

from scenetag.pipeline.db.connections import Database
from scenetag.pipeline.db.locks import Lock
from scenetag.pipeline.ledger.file_status import FileStatus
from scenetag.pipeline.ledger.source_registry import build_source_condition


class ScanningSession(NamedTuple):
    backend_pid: int
    # 0 while it runs a statement, or if this role may not see its state.
    idle_seconds: float


def find_scanning_session(database: Database, source_id: int) -> ScanningSession | None:
    """Returns the session that holds the source's scan lock. A scan runs a statement for each chunk that it lists."""
    query = """
        SELECT pid, CASE WHEN state ^@ 'idle' THEN date_part('epoch', now() - state_change) ELSE 0 END
        FROM pg_locks l JOIN pg_stat_activity a USING (pid)
        WHERE locktype = 'advisory' AND granted AND l.database = a.datid AND a.datname = current_database()
            AND classid = :lock AND objid = :id AND objsubid = 2"""
    with database.open_transaction() as connection:
        row = connection.execute(text(query), {"lock": int(Lock.SCAN), "id": source_id}).first()
    return ScanningSession(*row) if row else None


def is_tagging_stalled(database: Database, seconds: float) -> bool:
    """Returns whether a photo has been pending for `seconds`, and none has finished in that time."""
    query = f"""
        WITH period (start) AS (SELECT now() - :seconds * interval '1 second')
        SELECT EXISTS (SELECT FROM ledger.files WHERE status = '{FileStatus.PENDING}'
                AND NOT redo AND listed_at < start)
            AND NOT EXISTS (SELECT FROM ledger.files WHERE finished_at >= start) FROM period"""
    with database.open_transaction() as connection:
        return bool(connection.scalar(text(query), {"seconds": seconds}))


def count_earlier_photos(database: Database, source_uri: str, scan_time: datetime) -> int:
    """Counts the photos that the source had before the scan at `scan_time`, and still has."""
    query = f"""
        SELECT count(*) FROM ledger.files f WHERE {build_source_condition(":source")}
            AND status NOT IN ('{FileStatus.DELETED}', '{FileStatus.NOT_A_PHOTO}')
            AND (content_id IS NOT NULL OR listed_at < :scan_time)"""
    with database.open_transaction() as connection:
        return int(connection.execute(text(query), {"source": source_uri, "scan_time": scan_time}).scalar_one())


def select_uris_with_photos(database: Database, uris: Collection[str]) -> set[str]:
    """Returns those of `uris` that are a recorded photo, or a directory above one. None needs a trailing slash."""
    query = f"""
        SELECT entry FROM unnest(CAST(:uris AS text[])) AS entry WHERE EXISTS (
            SELECT FROM ledger.files f WHERE (f.uri = entry OR {build_source_condition("(rtrim(entry, '/') || '/')")})
                AND status NOT IN ('{FileStatus.DELETED}', '{FileStatus.NOT_A_PHOTO}'))"""
    with database.open_transaction() as connection:
        return set(connection.scalars(text(query), {"uris": [*uris]}))
