"""Read-only queries for reports, and user-supplied SQL."""

import itertools
import json
from collections.abc import Sequence
from datetime import datetime
from typing import Any

import psycopg2
import psycopg2.extensions
import psycopg2.extras
from sqlalchemy import Connection, text

from scenetag.pipeline.db.connections import Database
from scenetag.pipeline.errors import PhotoNotFoundError, ScenetagError, get_first_line
from scenetag.pipeline.ledger import worker_registry
from scenetag.pipeline.ledger.file_status import PHOTO_STATUSES
from scenetag.pipeline.ledger.source_registry import build_source_condition
from scenetag.pipeline.ledger.status_counts import count_statuses

Rows = list[dict[str, Any]]

_STATUS_COUNT_COLUMNS = ", ".join(
    f"count(*) FILTER (WHERE f.status = '{status}') AS {status}" for status in PHOTO_STATUSES
)


def _fetch_rows(connection: Connection, query: str, **values: Any) -> Rows:
    return [dict(row) for row in connection.execute(text(query), values).mappings()]


def get_database_time(database: Database) -> datetime:
    with database.open_transaction() as connection:
        current_time: datetime = connection.execute(text("SELECT now()")).scalar_one()
    return current_time


def count_source_photos(database: Database, source_uri: str, since: datetime) -> dict[str, int]:
    query = f"""
        SELECT {_STATUS_COUNT_COLUMNS},
            count(*) FILTER (WHERE status = 'tagged' AND finished_at >= :since) AS newly_tagged,
            count(*) FILTER (WHERE status = 'failed' AND finished_at >= :since) AS newly_failed,
            count(*) FILTER (WHERE status = 'not a photo') AS not_photos
        FROM ledger.files f WHERE {build_source_condition(":source")}"""
    with database.open_transaction() as connection:
        return _fetch_rows(connection, query, source=source_uri, since=since)[0]


def get_library_status(database: Database) -> dict[str, Any]:
    """Returns counts and rates for the library and each source, the most frequent errors, and the live workers."""
    failures = """
        SELECT count(*) AS photos, error, min(uri) AS example FROM ledger.files WHERE status = 'failed'
        GROUP BY error ORDER BY photos DESC, error LIMIT 20"""
    with database.open_connection() as connection:
        connection.execution_options(isolation_level="REPEATABLE READ")
        report = count_statuses(connection)
        report["failures"] = _fetch_rows(connection, failures) if report["photos"]["failed"] else []
    return {**report, "workers": worker_registry.list_live_workers(database)}


def describe_photo(database: Database, candidate_uris: Sequence[str]) -> dict[str, Any]:
    """Returns the photo with the first of `candidate_uris` that exists, with all its results."""
    queries = {
        "tags": "SELECT kind, tag, score FROM public.tags WHERE photo_id = :id ORDER BY score DESC, tag",
        "groups": "SELECT kind, tag, score FROM public.tag_groups WHERE photo_id = :id ORDER BY score DESC, tag",
        "scenes": "SELECT rank, category, score FROM public.scenes WHERE photo_id = :id ORDER BY rank",
        "detections": """SELECT label, score, votes, x0, y0, x1, y1 FROM public.detections
            WHERE photo_id = :id ORDER BY score DESC""",
        "embeddings": """SELECT model, version, vector_dims(embedding) AS dimensions FROM public.embeddings
            WHERE photo_id = :id ORDER BY model""",
    }
    with database.open_transaction() as connection:
        for uri in candidate_uris:
            for photo in _fetch_rows(connection, "SELECT * FROM public.photos WHERE uri = :uri", uri=uri):
                return photo | {name: _fetch_rows(connection, query, id=photo["id"]) for name, query in queries.items()}
    raise PhotoNotFoundError(
        f"No photo is known as {candidate_uris[0]}. Tag its directory or bucket with `scenetag run` first."
    )


def run_sql(database: Database, statement: str) -> tuple[list[str], Rows, str]:
    """Runs `statement` verbatim. Returns the columns and rows of the last result, and the command status."""
    with database.open_connection() as connection:
        driver: Any = connection.execution_options(isolation_level="AUTOCOMMIT").connection.driver_connection
        vector_types = tuple(connection.scalars(text("SELECT oid FROM pg_type WHERE typname IN ('vector', 'halfvec')")))
        # Waiting in Python rather than in libpq lets Ctrl-C cancel a long query.
        psycopg2.extensions.set_wait_callback(psycopg2.extras.wait_select)
        try:
            with driver.cursor() as cursor:
                vector_to_list = psycopg2.extensions.new_type(
                    vector_types, "vector", lambda value, _: value and json.loads(value)
                )
                psycopg2.extensions.register_type(vector_to_list, cursor)
                cursor.execute(statement)
                columns = _deduplicate_column_names([column.name for column in cursor.description or []])
                rows = [dict(zip(columns, row, strict=True)) for row in cursor] if columns else []
                return columns, rows, cursor.statusmessage
        except psycopg2.Error as error:
            hint = f" {error.diag.message_hint}" if error.diag.message_hint else ""
            raise ScenetagError(f"Postgres says: {get_first_line(error)}.{hint}") from error
        finally:
            psycopg2.extensions.set_wait_callback(None)


def _deduplicate_column_names(names: list[str]) -> list[str]:
    """A join can give two columns one name. The second `uri` becomes `uri_2`, so that neither is lost."""
    distinct: list[str] = []
    for name in names:
        numbered = (f"{name}_{number}" for number in itertools.count(2))
        distinct.append(next(new for new in numbered if new not in distinct + names) if name in distinct else name)
    return distinct
