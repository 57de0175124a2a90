"""Selects pending files in priority order, for claims, broker messages and local runs."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, text

from scenetag.pipeline.db.connections import Database
from scenetag.pipeline.ledger.file_status import FileStatus
from scenetag.pipeline.ledger.source_registry import build_source_condition, get_outermost_uris

# The values of `redo` in priority order: new files precede files with outdated results.
REDO_ORDER = (False, True)
# SQL: the last read of the file `f` failed for a reason that may be transient, and concerns only some files.
IS_DEFERRED = f"status = '{FileStatus.PENDING}' AND error IS NOT NULL AND lease IS NULL"


@dataclass(frozen=True)
class Scope:
    """The files to process: a whole source, or only those of its files that have these `ids`."""

    source_uri: str
    ids: Sequence[int] | None = None
    # Lets a pass over a whole source end while some of its files stay unavailable.
    skip_deferred: bool = False

    @property
    def parameters(self) -> dict[str, Any]:
        return {"source": self.source_uri, "ids": self.ids}


def _build_pending_condition(source_uri_expression: str) -> str:
    return f"status = '{FileStatus.PENDING}' AND {build_source_condition(source_uri_expression)}"


def build_claimable_condition(scope: Scope) -> str:
    """Returns SQL: the file `f` is in `scope`, pending and not leased. Bind `scope.parameters`."""
    if scope.ids is None:
        condition = f"{_build_pending_condition(':source')} AND lease_until < now()"
        return f"{condition} AND (error IS NULL OR lease IS NOT NULL)" if scope.skip_deferred else condition
    # Only the primary key can serve this form. With statistics from before a scan, Postgres reads every pending file.
    return f"""id = ANY(:ids) AND status || '' = '{FileStatus.PENDING}' AND left(uri, length(:source)) = :source
        AND lease_until < now()"""


def build_pending_query(condition: str) -> str:
    """Returns SQL for the ids of the first :limit files with priority :redo among the pending files in `condition`."""
    # Only the index `files_pending` gives this order. With `redo = :redo`, Postgres may scan the index of all URIs.
    return (
        f"SELECT id FROM ledger.files f WHERE {condition} AND redo = ANY(ARRAY[:redo]) ORDER BY redo, uri LIMIT :limit"
    )


def list_queued_sources_with_pending_files(connection: Connection, *, redo: bool) -> list[str]:
    """Returns, in random order, the URIs of the sources for Celery workers that have pending files of this priority."""
    first_id = build_pending_query(_build_pending_condition("s.uri"))
    query = f"SELECT s.uri FROM ledger.sources s WHERE s.queued AND ({first_id}) IS NOT NULL ORDER BY random()"
    return list(connection.scalars(text(query), {"redo": redo, "limit": 1}))


def find_next_pending(database: Database, source_uris: Sequence[str], limit: int) -> tuple[str, list[int]] | None:
    """Returns a source URI and at most `limit` of its claimable file ids, without the deferred ones.

    New files of every source come first.
    """
    with database.open_transaction() as connection:
        for redo, uri in itertools.product(REDO_ORDER, source_uris):
            query = text(build_pending_query(build_claimable_condition(Scope(uri, skip_deferred=True))))
            if ids := list(connection.scalars(query, {"redo": redo, "source": uri, "limit": limit})):
                return uri, ids
    return None


def count_pending_photos(database: Database, *source_uris: str) -> int:
    query = text(f"SELECT count(*) FROM ledger.files f WHERE {_build_pending_condition(':source')}")
    with database.open_transaction() as connection:
        return sum(connection.execute(query, {"source": uri}).scalar_one() for uri in get_outermost_uris(source_uris))


def count_deferred_photos(database: Database, source_uri: str) -> tuple[int, str | None]:
    """Returns their count and one of their errors."""
    query = (
        f"SELECT count(*), min(error) FROM ledger.files f WHERE {IS_DEFERRED} AND {build_source_condition(':source')}"
    )
    with database.open_transaction() as connection:
        photo_count, error = connection.execute(text(query), {"source": source_uri}).one()
    return photo_count, error


def has_undeferred_files(connection: Connection, ids: Sequence[int]) -> bool:
    """Returns whether one of these pending files has not been deferred before."""
    query = text("SELECT EXISTS (SELECT FROM ledger.files WHERE id = ANY(:ids) AND error IS NULL)")
    return bool(connection.scalar(query, {"ids": list(ids)}))
