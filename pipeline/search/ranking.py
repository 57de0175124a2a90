"""One page of the photos that match a query, best first."""

from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, text

from scenetag.pipeline.db.connections import Database
from scenetag.pipeline.errors import InvalidQueryError
from scenetag.pipeline.search.index import INDEXED, PROBES, get_indexed_size
from scenetag.pipeline.search.query import Filters, Query
from scenetag.pipeline.search.selection import PHOTO_COLUMNS, PHOTOS, Selection
from scenetag.pipeline.search.vectors import DIMENSIONS, explain_missing_embeddings

MAX_LIMIT = 10_000
MAX_OFFSET = 10_000_000
# Under filters that keep no more photos than this, comparing them all is as quick as the index.
MAX_EXACT_PHOTOS = 6_000
# The further down the index's ranking, the more it misses. Beyond these depths the search is exact.
MAX_INDEX_RESULTS = 1_000
MAX_INDEX_CANDIDATES = 2_000

Rows = list[dict[str, Any]]


@dataclass(frozen=True)
class SearchPage:
    photos: Rows
    notes: list[str]


def find_photos(database: Database, query: Query, *, limit: int, offset: int = 0, exact: bool = False) -> SearchPage:
    """`exact` disables the vector index."""
    if not (0 < limit <= MAX_LIMIT and 0 <= offset <= MAX_OFFSET):
        raise InvalidQueryError(f"A search lists 1 to {MAX_LIMIT:,} photos. `scenetag export` has no limit.")
    with database.open_transaction() as connection:
        selection = Selection(connection, query)
        if query.embedding and (note := explain_missing_embeddings(connection, query.embedding.version)):
            selection.notes.append(note)
        if not exact and offset + limit <= MAX_INDEX_RESULTS and _should_use_index(connection, query, selection):
            nearest = _find_nearest_by_index(connection, selection, offset + limit)
            # It returns too few rows when the filters keep few of the photos nearest to the query.
            if len(nearest) == offset + limit:
                page = [photo for photo in nearest[offset:] if photo["score"] >= query.effective_min_score]
                return SearchPage(sorted(page, key=lambda photo: (-photo["score"], photo["photo_id"])), selection.notes)
        if not query.embedding:
            # Parallel workers would each read far past the few rows that a page needs.
            connection.execute(text("SET LOCAL max_parallel_workers_per_gather = 0"))
        photos = selection.fetch_rows(f"""
            SELECT {PHOTO_COLUMNS}, {selection.score} AS score {selection.rows}
            ORDER BY {selection.order} LIMIT {limit:d} OFFSET {offset:d}""")
        return SearchPage(photos, selection.notes)


def _should_use_index(connection: Connection, query: Query, selection: Selection) -> bool:
    """Uses the planner's row estimate. Counting would take as long as the search, and a wrong guess costs only time."""
    if not (query.embedding and get_indexed_size(connection, query.embedding.version)):
        return False
    if query.filters == Filters():
        return True
    (explained,) = selection.fetch_rows(f"EXPLAIN (FORMAT JSON) SELECT FROM {PHOTOS} WHERE {selection.condition}")
    return bool(explained["QUERY PLAN"][0]["Plan"]["Plan Rows"] > MAX_EXACT_PHOTOS)


def _find_nearest_by_index(connection: Connection, selection: Selection, count: int) -> Rows:
    """OFFSET 0 keeps the planner to testing candidates one by one, so that it stops at the last that is needed."""
    connection.execute(text(f"SET LOCAL ivfflat.probes = {PROBES}; SET LOCAL enable_sort = off"))
    nearest = selection.fetch_rows(f"""
        SELECT photo.*, {selection.score} AS score
        FROM (
            SELECT content_id, embedding, {INDEXED} <#> {selection.vector}::halfvec({DIMENSIONS}) AS distance
            FROM ledger.embeddings e WHERE {selection.version_condition} ORDER BY distance LIMIT {MAX_INDEX_CANDIDATES}
        ) e, LATERAL (
            SELECT {PHOTO_COLUMNS} FROM {PHOTOS} WHERE f.content_id = e.content_id AND {selection.condition} OFFSET 0
        ) photo
        ORDER BY e.distance LIMIT {count:d}""")
    connection.execute(text("SET LOCAL enable_sort = on"))
    return nearest
