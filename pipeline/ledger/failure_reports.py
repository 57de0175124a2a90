"""Records which failures a command has reported, so that each is reported once, also if a worker stored it."""

from datetime import datetime

from sqlalchemy import text

from scenetag.pipeline.db.connections import Database
from scenetag.pipeline.ledger.file_status import FileStatus
from scenetag.pipeline.ledger.source_registry import build_source_condition

# The row lock keeps `forget` from deleting a file before its foreign key is checked.
_MARK_REPORTED = f"""
    INSERT INTO ledger.reported_failures AS r (file_id, finished_at)
    SELECT id, finished_at FROM ledger.files f
    WHERE status = '{FileStatus.FAILED}' AND {build_source_condition(":source")} AND (finished_at < :since) IS NOT TRUE
        AND NOT EXISTS (SELECT FROM ledger.reported_failures
            WHERE file_id = f.id AND finished_at IS NOT DISTINCT FROM f.finished_at)
    ORDER BY uri FOR KEY SHARE OF f
    ON CONFLICT (file_id) DO UPDATE SET finished_at = excluded.finished_at
    WHERE r.finished_at IS DISTINCT FROM excluded.finished_at"""


def mark_failures_reported(database: Database, source_uri: str, *, since: datetime | None = None) -> int:
    """Returns how many were unreported. With `since`, earlier failures stay unreported."""
    with database.open_transaction() as connection:
        return connection.execute(text(_MARK_REPORTED), {"source": source_uri, "since": since}).rowcount
