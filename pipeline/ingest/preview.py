"""Counts what a scan would do, without changing the ledger."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, text

from scenetag.pipeline.db.connections import Database
from scenetag.pipeline.ingest.listing import IS_MISSING, WITH_CHANGED_FILES, Listing, ScanReport
from scenetag.pipeline.ledger.source_registry import build_source_condition
from scenetag.pipeline.records import Versions
from scenetag.pipeline.sources.base import SkippedEntries, Source

# The reasons for which a photo would be read.
WORK = ("new", "changed", "stale", "archived", "pending")

# The ids of changed files go into `superseded`, so that each photo is counted once.
_COUNT_CHANGED_FILES = f"""{WITH_CHANGED_FILES}, compared AS (
        SELECT f.id, f.status FROM changed LEFT JOIN ledger.files f ON f.uri = changed.uri COLLATE "C"
    ), excluded AS (
        INSERT INTO superseded SELECT id FROM compared WHERE id IS NOT NULL
    )
    SELECT CASE WHEN status <> 'deleted' THEN 'changed' ELSE 'new' END, count(*) FROM compared GROUP BY 1"""

_COUNT_OTHER_FILES = f"""
    WITH missing AS MATERIALIZED (SELECT id FROM ledger.files f WHERE {IS_MISSING} AND status <> 'not a photo')
    SELECT 'deleted', count(*) FROM missing
    UNION ALL
    SELECT CASE status WHEN 'tagged' THEN 'stale' ELSE status END, count(*)
    FROM ledger.files f LEFT JOIN ledger.contents c ON c.id = f.content_id
    WHERE {build_source_condition(":source")} AND NOT EXISTS (SELECT FROM missing WHERE id = f.id)
      AND NOT EXISTS (SELECT FROM superseded WHERE id = f.id)
      AND (status IN ('pending', 'archived') OR status = 'tagged' AND NOT c.versions @> CAST(:versions AS jsonb))
    GROUP BY status"""


def _fetch_counts(connection: Connection, query: str, parameters: dict[str, Any]) -> dict[str, int]:
    return {row[0]: row[1] for row in connection.execute(text(query), parameters)}


def preview_scan(
    database: Database,
    source: Source,
    models: Sequence[str],
    installed_versions: Versions,
    *,
    excluded_directories: Sequence[Path] = (),
) -> dict[str, Any]:
    """Staleness is relative to `installed_versions`, which a real scan would first make current."""
    report, counts = ScanReport(skipped_entries=SkippedEntries(excluded_directories)), Counter[str]()
    with database.open_connection() as connection:
        connection.detach()
        connection.execute(text("CREATE TEMPORARY TABLE superseded (id bigint)"))
        listing = Listing(connection, source, report)
        for chunk in listing.iterate_chunks():
            counts.update(_fetch_counts(connection, _COUNT_CHANGED_FILES, chunk))
            connection.commit()
        versions = json.dumps({model: version for model, version in installed_versions.items() if model in models})
        parameters = {**listing.finish_listing(), "versions": versions}
        counts.update(_fetch_counts(connection, _COUNT_OTHER_FILES, parameters))
    return {
        "source": source.uri,
        "listed": report.listed,
        **{reason: counts[reason] for reason in (*WORK, "deleted")},
        "unreadable": report.skipped_entries.unreadable,
    }
