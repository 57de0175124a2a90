"""Counts the library's photos by source, status and model.

Each source has its own queries, grouped only by status, which Postgres can parallelize.
"""

from collections import Counter
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from sqlalchemy import Connection, text

from scenetag.pipeline.ledger.file_status import PHOTO_STATUSES, FileStatus
from scenetag.pipeline.ledger.source_registry import build_source_condition, get_outermost_uris
from scenetag.pipeline.ledger.versions import get_current_versions
from scenetag.pipeline.records import Versions

RATE_WINDOW = timedelta(minutes=2)

_COUNT_BY_STATUS = f"""
    SELECT status, count(*) AS photos,
        array_agg(date_part('epoch', now() - finished_at)) FILTER (WHERE finished_at > :since) AS ages
    FROM ledger.files f WHERE {build_source_condition(":source")} GROUP BY status"""


def _estimate_rate(ages: Sequence[float], pending_count: int) -> dict[str, Any]:
    """`ages` are the seconds since each photo finished. The oldest batch starts the interval and is not counted."""
    interval = max(ages, default=0)
    finished_count = sum(age < interval for age in ages)
    if not (pending_count and finished_count and interval > 0):
        return {"photos_per_second": None, "seconds_left": None}
    return {
        "photos_per_second": round(finished_count / interval, 2),
        "seconds_left": round(pending_count * interval / finished_count),
    }


def _count_by_model(
    connection: Connection, source_uri: str, models: Sequence[str], counts: dict[str, int], current_versions: Versions
) -> dict[str, dict[str, int]]:
    """A tagged photo has the results of every model. A pending or failed one may have those of some."""
    counts_by_model = {
        model: {"done": counts["tagged"], "pending": counts["pending"], "failed": counts["failed"]} for model in models
    }
    if counts["pending"] or counts["failed"]:
        parameters: dict[str, str | None] = {"source": source_uri}
        columns = []
        for index, model in enumerate(models):
            parameters |= {f"model_{index}": model, f"version_{index}": current_versions.get(model)}
            columns.append(f"count(*) FILTER (WHERE c.versions ->> :model_{index} = :version_{index})")
        query = f"""
            SELECT status, {", ".join(columns)} FROM ledger.files f JOIN ledger.contents c ON c.id = f.content_id
            WHERE status IN ('{FileStatus.PENDING}', '{FileStatus.FAILED}') AND {build_source_condition(":source")}
            GROUP BY status"""
        for status, *done_counts in connection.execute(text(query), parameters):
            for model, done_count in zip(models, done_counts, strict=True):
                counts_by_model[model]["done"] += done_count
                counts_by_model[model][status] -= done_count
    return counts_by_model


def count_statuses(connection: Connection) -> dict[str, Any]:
    """The transaction should be REPEATABLE READ, so that the counts are consistent while workers write."""
    since = connection.execute(text("SELECT now()")).scalar_one() - RATE_WINDOW
    query = "SELECT uri, models, date_trunc('second', scanned_at) FROM ledger.sources ORDER BY uri"
    rows = connection.execute(text(query)).all()
    current_versions, outermost_uris = get_current_versions(connection), get_outermost_uris([row.uri for row in rows])
    sources, totals, all_ages = [], Counter(dict.fromkeys(PHOTO_STATUSES, 0)), []
    for uri, models, scanned_at in rows:
        groups = connection.execute(text(_COUNT_BY_STATUS), {"source": uri, "since": since}).all()
        counts = {status: sum(group.photos for group in groups if group.status == status) for status in PHOTO_STATUSES}
        ages = [age for group in groups if group.status != FileStatus.PENDING for age in group.ages or []]
        by_model = _count_by_model(connection, uri, models, counts, current_versions)
        rate = _estimate_rate(ages, counts["pending"])
        sources.append(
            {"source": uri, "models": models, **counts, "by_model": by_model, **rate, "scanned_at": scanned_at}
        )
        if uri in outermost_uris:
            totals.update(counts)
            all_ages += ages
    return {"photos": dict(totals), **_estimate_rate(all_ages, totals["pending"]), "sources": sources}
