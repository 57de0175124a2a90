"""Exact tag counts: of given contents, and of the whole library from stored subtotals.

`ledger.tag_counts` holds the counts of each block of content ids, and their sum. Triggers record each changed block in
`ledger.stale_tag_counts`, which writers only insert into. A reader counts the stale blocks again and corrects the sum.
"""

import itertools
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from sqlalchemy import Connection, text

from scenetag.pipeline.db.connections import Database
from scenetag.pipeline.db.locks import Lock, acquire_locks
from scenetag.pipeline.search.selection import IN_LIBRARY, configure_planner, format_id_array
from scenetag.pipeline.tags.names import GROUP_KIND, sort_kinds

# The divisor in the triggers of migration 0006.
BLOCK_SIZE = 1024
TOTAL_BLOCK = -1
BLOCKS_PER_TRANSACTION = 8

# Photos by (tag, the comma-separated kinds that it has on the photo). A photo is under one key for each of its tags.
TagCounts = Counter[tuple[str, str]]
# The key of the number of photos, with or without tags.
PHOTO_TOTAL = ("", "")

_COUNT_CONTENT_TAGS = text(f"""
    SELECT tag, kinds, count(*) FROM unnest(CAST(:ids AS bigint[])) AS counted (id), LATERAL (
        SELECT min(tag COLLATE "C") AS tag, string_agg(kind, ',') AS kinds FROM (
            SELECT tag, kind FROM ledger.tags WHERE content_id = counted.id
            UNION ALL SELECT tag, '{GROUP_KIND}' FROM ledger.tag_groups WHERE content_id = counted.id) tag_rows
        GROUP BY lower(tag) COLLATE "C") merged
    GROUP BY tag, kinds""")

_SELECT_BLOCK_CONTENTS = text(f"""
    SELECT content_id FROM ledger.files f
    WHERE content_id >= :block * {BLOCK_SIZE} AND content_id < (:block + 1) * {BLOCK_SIZE} AND {IN_LIBRARY}""")

_STORE_COUNTS = text("""
    INSERT INTO ledger.tag_counts VALUES (:block, :counts)
    ON CONFLICT (block) DO UPDATE SET counts = excluded.counts""")

_TRY_WRITE_LOCK = text(f"""
    SELECT CASE WHEN has_table_privilege('ledger.tag_counts', 'INSERT')
        AND current_setting('transaction_read_only') = 'off'
        THEN pg_try_advisory_xact_lock({Lock.TAG_COUNTS:d}, 0) END""")


def count_content_tags(connection: Connection, content_ids: Sequence[int]) -> TagCounts:
    """`content_ids` has one item for each photo, so it repeats the id of copies."""
    rows = connection.execute(_COUNT_CONTENT_TAGS, {"ids": format_id_array(sorted(content_ids))})
    return Counter({PHOTO_TOTAL: len(content_ids)} | {(tag, kinds): count for tag, kinds, count in rows})


def merge_kinds(counts: TagCounts, *, include_groups: bool) -> list[dict[str, Any]]:
    """Returns `tag`, `kind` and `photos` for each name, in any letter case, most frequent first."""
    photos = Counter[str]()
    spellings: dict[str, set[str]] = defaultdict(set)
    kinds_by_name: dict[str, set[str]] = defaultdict(set)
    for (tag, kinds), count in counts.items():
        included = {kind for kind in kinds.split(",") if include_groups or kind != GROUP_KIND}
        if count and included and (tag, kinds) != PHOTO_TOTAL:
            photos[tag.lower()] += count
            spellings[tag.lower()].add(tag)
            kinds_by_name[tag.lower()] |= included
    return [
        {"tag": min(spellings[name]), "kind": sort_kinds(kinds_by_name[name])[0], "photos": photos[name]}
        for name in sorted(photos, key=lambda name: (-photos[name], name))
    ]


def list_stale_blocks(connection: Connection) -> list[int]:
    return [*connection.scalars(text("SELECT DISTINCT block FROM ledger.stale_tag_counts ORDER BY block"))]


def count_library_tags(connection: Connection, stale_blocks: Iterable[int]) -> TagCounts:
    """The transaction must be REPEATABLE READ, and `stale_blocks` must have been listed in it."""
    total = _load_counts(connection, TOTAL_BLOCK)
    for block in stale_blocks:
        _recount_block(connection, block, total)
    return total


def list_tag_counts(database: Database) -> list[dict[str, Any]]:
    """Returns `tag`, `kind` and the exact number of `photos` for each tag in the view `tags`."""
    refresh_tag_counts(database)
    with database.open_connection() as connection:
        connection.execution_options(isolation_level="REPEATABLE READ")
        configure_planner(connection)
        return merge_kinds(count_library_tags(connection, list_stale_blocks(connection)), include_groups=False)


def list_tag_kinds(connection: Connection) -> list[str]:
    """Returns every kind in the library. Until a refresh, it may include one whose last tag has been removed."""
    # Listed first, so that a block that is refreshed meanwhile is in the total.
    ranges = [block * BLOCK_SIZE for block in list_stale_blocks(connection)]
    kinds = {kind for _, listed in _load_counts(connection, TOTAL_BLOCK) for kind in listed.split(",")}
    query = text(f"""
        SELECT DISTINCT kind FROM unnest(CAST(:ranges AS bigint[])) first_id, LATERAL (
            SELECT DISTINCT kind FROM ledger.tags
            WHERE content_id >= first_id AND content_id < first_id + {BLOCK_SIZE}) block_kinds""")
    return sorted((kinds - {"", GROUP_KIND}).union(connection.scalars(query, {"ranges": ranges})))


def refresh_tag_counts(database: Database) -> None:
    """Stores the counts of the stale blocks. Does nothing for a read-only role, or while another process does so."""
    with database.open_transaction() as connection:
        stale_blocks = list_stale_blocks(connection)
    for blocks in itertools.batched(stale_blocks, BLOCKS_PER_TRANSACTION):
        with database.open_transaction() as connection:
            acquire_locks(connection, Lock.MIGRATION, shared=True)
            if not connection.scalar(_TRY_WRITE_LOCK):
                return
            configure_planner(connection)
            # Before counting, so that a change that commits meanwhile leaves its block stale.
            clear = text("DELETE FROM ledger.stale_tag_counts WHERE block = ANY(:blocks) RETURNING block")
            cleared_blocks = set(connection.scalars(clear, {"blocks": [*blocks]}))
            total = _load_counts(connection, TOTAL_BLOCK)
            for block in cleared_blocks:
                _store_counts(connection, block, _recount_block(connection, block, total))
            _store_counts(connection, TOTAL_BLOCK, total)


def _recount_block(connection: Connection, block: int, total: TagCounts) -> TagCounts:
    """Returns the block's current counts, and substitutes them for its stored ones in `total`."""
    counts = count_content_tags(connection, connection.scalars(_SELECT_BLOCK_CONTENTS, {"block": block}).all())
    total.update(counts)
    total.subtract(_load_counts(connection, block))
    return counts


def _load_counts(connection: Connection, block: int) -> TagCounts:
    rows = connection.scalar(text("SELECT counts FROM ledger.tag_counts WHERE block = :block"), {"block": block})
    return Counter({(tag, kinds): count for tag, kinds, count in rows or []})


def _store_counts(connection: Connection, block: int, counts: TagCounts) -> None:
    rows = [(tag, kinds, count) for (tag, kinds), count in counts.items() if count]
    connection.execute(_STORE_COUNTS, {"block": block, "counts": json.dumps(rows, separators=(",", ":"))})
