"""Streams the photos that match a query, with all their results, from one snapshot."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any

from sqlalchemy import Connection, CursorResult, text

from scenetag.pipeline.db.connections import Database, disable_idle_timeout
from scenetag.pipeline.db.vector_copy import unpack_vector
from scenetag.pipeline.ledger.vocabularies import load_primary_parents
from scenetag.pipeline.records import Metadata
from scenetag.pipeline.search.query import Query
from scenetag.pipeline.search.selection import Selection
from scenetag.pipeline.search.tag_counts import list_tag_kinds

Photo = dict[str, Any]

FETCH_SIZE = 500
CONTENT_COLUMNS = (*(field.name for field in fields(Metadata)), "sha256")
SCALAR_COLUMNS = ("photo_id", "uri", "score", *CONTENT_COLUMNS, "size")

# The table, columns and order of each nested list.
_LISTS = {
    "tags": ("tags", "kind, tag, score", "score DESC, tag"),
    "groups": ("tag_groups", "kind, tag, score", "score DESC, tag"),
    "scenes": ("scenes", "rank, category, score", "rank"),
    "detections": ("detections", "label, score, votes, x0, y0, x1, y1", "score DESC"),
}
_SELECT_LIST = """(
    SELECT coalesce(json_agg(item ORDER BY {2}), '[]')
    FROM (SELECT {1} FROM ledger.{0} WHERE content_id = selected.content_id) item)"""
_SELECT_EMBEDDING = """
    (SELECT vector_send(embedding) FROM ledger.embeddings WHERE content_id = selected.content_id AND model = '{0}')
        AS "{0}_embedding",
    (SELECT version FROM ledger.embeddings WHERE content_id = selected.content_id AND model = '{0}')
        AS "{0}_version\""""


@dataclass(frozen=True)
class PhotoStream:
    """Can be iterated once."""

    # Each photo has the keys `<model>_embedding` and `<model>_version` for these.
    embedding_models: Sequence[str]
    _connection: Connection
    _result: CursorResult[Any]

    def __iter__(self) -> Iterator[Photo]:
        return ({name: _unpack_value(value) for name, value in row.items()} for row in self._result.mappings())

    def list_tag_kinds(self) -> list[str]:
        """Returns every kind in the library, including those of models that this installation lacks."""
        return list_tag_kinds(self._connection)

    def load_primary_parents(self) -> dict[tuple[str, str], str]:
        return load_primary_parents(self._connection)


@contextlib.contextmanager
def stream_photos(
    database: Database, query: Query, *, limit: int | None = None, embedding_models: Sequence[str] = ()
) -> Iterator[tuple[PhotoStream, list[str]]]:
    """Yields the photos in search order, and the notes for the user. A similarity ranking is exact here."""
    columns = [*SCALAR_COLUMNS, *(f"{_SELECT_LIST.format(*source)} AS {name}" for name, source in _LISTS.items())]
    columns += [_SELECT_EMBEDDING.format(model) for model in embedding_models]
    with database.open_transaction() as connection:
        disable_idle_timeout(connection)
        selection = Selection(connection, query)
        statement = f"""
            SELECT {", ".join(columns)} FROM (
                SELECT f.id AS photo_id, f.uri, f.size, f.content_id, {selection.score} AS score,
                    {", ".join(f"c.{name}" for name in CONTENT_COLUMNS)}
                {selection.rows} ORDER BY {selection.order} LIMIT {selection.bind_value(limit)}) selected"""
        options = {"yield_per": FETCH_SIZE}
        with connection.execute(text(statement), selection.values, execution_options=options) as result:
            yield PhotoStream(embedding_models, connection, result), selection.notes


def _unpack_value(value: Any) -> Any:
    return unpack_vector(value) if isinstance(value, memoryview | bytes) else value
