"""How many photos match a query, and how many of them have each tag."""

from collections import Counter
from dataclasses import dataclass, replace

from sqlalchemy import Connection, text

from scenetag.pipeline.db.connections import Database
from scenetag.pipeline.search import tag_counts
from scenetag.pipeline.search.query import Filters, Query
from scenetag.pipeline.search.ranking import Rows, find_photos
from scenetag.pipeline.search.sampling import MAX_EXACT_MATCHES, MatchSample, sample_matches
from scenetag.pipeline.search.selection import Selection, configure_planner

# Every photo has some similarity to a query, so an embedding search is counted to this depth only.
RANKED_PHOTOS = 500
# With more, a sample is quicker than correcting the stored counts.
MAX_STALE_BLOCKS = MAX_EXACT_MATCHES // tag_counts.BLOCK_SIZE


@dataclass(frozen=True)
class Facets:
    photos: int
    # `kind`, `tag` and `photos` for each name, the commonest first. A wider group's kind is `group`.
    tags: Rows
    # The numbers are scaled from a random sample, which may lack rare tags.
    estimated: bool


def count_facets(database: Database, query: Query, *, include_groups: bool = True) -> Facets:
    ranked = find_photos(database, query, limit=RANKED_PHOTOS).photos if query.embedding else None
    with database.open_connection() as connection:
        connection.execution_options(isolation_level="REPEATABLE READ")
        configure_planner(connection)
        if ranked is not None:
            select = text("SELECT content_id FROM ledger.files WHERE id = ANY(:ids) AND content_id IS NOT NULL")
            content_ids = [*connection.scalars(select, {"ids": [photo["photo_id"] for photo in ranked]})]
            counts, estimated = _count_sample(connection, MatchSample(content_ids, len(content_ids)))
        elif (
            _selects_whole_library(connection, query.filters)
            and len(stale_blocks := tag_counts.list_stale_blocks(connection)) <= MAX_STALE_BLOCKS
        ):
            counts, estimated = tag_counts.count_library_tags(connection, stale_blocks), False
        else:
            counts, estimated = _count_sample(connection, sample_matches(Selection(connection, query, scored=False)))
    tags = tag_counts.merge_kinds(counts, include_groups=include_groups)
    return Facets(counts[tag_counts.PHOTO_TOTAL], tags, estimated)


def _count_sample(connection: Connection, sample: MatchSample) -> tuple[tag_counts.TagCounts, bool]:
    """Returns the counts of all matches, and whether they are estimates."""
    counts, sample_size = tag_counts.count_content_tags(connection, sample.content_ids), len(sample.content_ids)
    if sample_size == sample.match_count:
        return counts, False
    return Counter({key: round(count * sample.match_count / sample_size) for key, count in counts.items()}), True


def _selects_whole_library(connection: Connection, filters: Filters) -> bool:
    if replace(filters, source=None) != Filters():
        return False
    query = text("SELECT starts_with(min(uri), :source) AND starts_with(max(uri), :source) FROM ledger.files")
    return not filters.source or bool(connection.scalar(query, {"source": filters.source}))
