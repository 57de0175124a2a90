"""Relocates a moved directory or bucket prefix, and detects such a move. Lists files, and reads none."""

import contextlib
import itertools
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from sqlalchemy import Connection, text

from scenetag.pipeline.db.connections import Database, disable_idle_timeout
from scenetag.pipeline.db.locks import Lock, acquire_locks
from scenetag.pipeline.errors import ScenetagError, ServiceUnavailableError, SourceNotFoundError
from scenetag.pipeline.ingest.listing import CHUNK_SIZE
from scenetag.pipeline.ledger import file_states, mounts
from scenetag.pipeline.ledger.file_states import MOVED_URI
from scenetag.pipeline.ledger.relocation import IS_MOVED, move_rows
from scenetag.pipeline.ledger.source_registry import RegisteredSource, list_sources
from scenetag.pipeline.sources import open_source
from scenetag.pipeline.sources.base import Entry, SkippedEntries, Source
from scenetag.pipeline.sources.directory import convert_uri_to_path, has_same_mtime
from scenetag.pipeline.sources.filesystems import MountTable

# The first entries of a new source that are compared with the known sources.
SAMPLE_SIZE = 5000
MAX_COMPARED_PAIRS = 20 * SAMPLE_SIZE

_CREATE_LISTING = 'CREATE TEMPORARY TABLE relocated (uri text COLLATE "C", marker text, size bigint) ON COMMIT DROP'
_INSERT_ENTRIES = """INSERT INTO relocated
    SELECT * FROM unnest(CAST(:uris AS text[]), CAST(:markers AS text[]), CAST(:sizes AS bigint[]))"""
_COMPARE_LISTING = f"""
    SELECT count(*) FILTER (WHERE f.status <> 'deleted' OR r.uri IS NOT NULL), count(r.uri),
        count(*) FILTER (WHERE r.size = f.size), count(*) FILTER (WHERE r.marker = f.marker)
    FROM ledger.files f LEFT JOIN relocated r ON r.uri = {MOVED_URI} WHERE {IS_MOVED} AND f.status <> 'not a photo'"""
_SELECT_SAME_SIZE_FILES = f"""
    SELECT f.id, f.marker, r.marker AS listed_marker FROM ledger.files f
    JOIN relocated r ON r.uri = {MOVED_URI} AND r.size = f.size WHERE {IS_MOVED}"""
_SELECT_SAME_NAME_FILES = """
    SELECT f.uri, f.marker, r.uri, r.marker FROM ledger.files f
    JOIN relocated r ON r.size = f.size AND split_part(r.uri, '/', -1) = split_part(f.uri, '/', -1)
    WHERE f.uri <> r.uri LIMIT :limit"""


@dataclass(frozen=True)
class Relocation:
    old: str
    new: str
    photos: int
    # The photos that are not at the new location. The next scan marks them deleted.
    missing: int


class _RelocationRejectedError(ScenetagError):
    """The listing of the new location does not show that the photos have moved there."""


def relocate_photos(
    database: Database, old_uri: str, new_source: Source, *, only_if_evident: bool = False
) -> Relocation:
    """Moves the rows under `old_uri` to `new_source` in one transaction.

    `only_if_evident` requires most photos to be there unchanged, and not merely copied from an unmounted disk.
    """
    parameters = {"old": old_uri, "new": new_source.uri, "lock": int(Lock.SCAN)}
    lock_scans = """SELECT pg_advisory_xact_lock(:lock, id) FROM (
        SELECT id FROM ledger.sources WHERE starts_with(uri, :old) OR starts_with(:old, uri)
            OR starts_with(uri, :new) OR starts_with(:new, uri) ORDER BY id) affected"""
    skipped_entries = SkippedEntries()
    with database.open_transaction() as connection:
        disable_idle_timeout(connection)
        connection.execute(text(lock_scans), parameters)
        _store_listing(connection, new_source.list_entries(skipped_entries))
        acquire_locks(connection, Lock.PLAN)
        photo_count, listed_count, same_size_count, same_marker_count = connection.execute(
            text(_COMPARE_LISTING), parameters
        ).one()
        if photo_count and not same_size_count:
            raise _RelocationRejectedError(
                f"{new_source.uri} has none of the photos of {old_uri} under the same name, so nothing was changed. "
                "Name the directory or prefix that replaces it."
            )
        # A rename preserves ctime, so there a new one is a sign of an edit. A copy changes that of every file.
        is_copy = 2 * same_marker_count < same_size_count
        unchanged_count = _confirm_unchanged_files(connection, parameters, is_copy=is_copy)
        if only_if_evident and (2 * unchanged_count < photo_count or (is_copy and _is_unmounted(connection, old_uri))):
            raise _RelocationRejectedError
        move_rows(connection, old_uri, new_source)
        mounts.record_mounts(connection, skipped_entries.filesystems, replace=False)
    return Relocation(old_uri, new_source.uri, photo_count, photo_count - listed_count)


def relocate_if_moved(database: Database, source: Source) -> list[Relocation]:
    """If `source` is new, relocates each known source that no longer exists and whose photos are found in it."""
    with database.open_transaction() as connection:
        registered_sources = list_sources(connection)
    if not registered_sources or source.uri in {registered.uri for registered in registered_sources}:
        return []
    sample = [*itertools.islice(source.list_entries(SkippedEntries()), SAMPLE_SIZE)]
    relocations: list[Relocation] = []
    for registered, new_uri in _find_candidate_moves(database, registered_sources, sample):
        # An inner source has moved with its outer one.
        is_moved = registered.uri.startswith(tuple(relocation.old for relocation in relocations))
        if not is_moved and _has_left(registered, new_uri):
            new_source = source if new_uri == source.uri else open_source(new_uri, source.endpoint)
            with contextlib.suppress(_RelocationRejectedError):
                relocations.append(relocate_photos(database, registered.uri, new_source, only_if_evident=True))
    return relocations


def _store_listing(connection: Connection, entries: Iterable[Entry]) -> None:
    connection.execute(text(_CREATE_LISTING))
    for chunk in itertools.batched(entries, CHUNK_SIZE):
        uris, markers, sizes = zip(*((entry.uri, entry.marker, entry.size) for entry in chunk), strict=True)
        connection.execute(text(_INSERT_ENTRIES), {"uris": [*uris], "markers": [*markers], "sizes": [*sizes]})
    connection.execute(text("ANALYZE relocated"))


def _confirm_unchanged_files(connection: Connection, parameters: Mapping[str, object], *, is_copy: bool) -> int:
    unchanged_count = 0
    rows = connection.execute(text(_SELECT_SAME_SIZE_FILES), parameters, execution_options={"yield_per": CHUNK_SIZE})
    for chunk in rows.partitions(CHUNK_SIZE):
        markers = {
            file_id: listed_marker
            for file_id, marker, listed_marker in chunk
            if marker == listed_marker or (is_copy and has_same_mtime(marker, listed_marker))
        }
        file_states.confirm_unchanged_files(connection, markers)
        unchanged_count += len(markers)
    return unchanged_count


def _find_candidate_moves(
    database: Database, registered_sources: list[RegisteredSource], sample: list[Entry]
) -> list[tuple[RegisteredSource, str]]:
    """Returns each source of which `sample` has unchanged files, outermost first, with its most likely new URI."""
    with database.open_transaction() as connection:
        _store_listing(connection, sample)
        pairs = connection.execute(text(_SELECT_SAME_NAME_FILES), {"limit": MAX_COMPARED_PAIRS}).all()
    unchanged_pairs = [
        (old_uri, new_uri)
        for old_uri, marker, new_uri, listed_marker in pairs
        if marker == listed_marker or has_same_mtime(marker, listed_marker)
    ]
    moves = []
    for registered in registered_sources:
        new_uris = Counter(
            new_uri.removesuffix(relative_path)
            for old_uri, new_uri in unchanged_pairs
            if old_uri.startswith(registered.uri)
            and new_uri.endswith("/" + (relative_path := old_uri.removeprefix(registered.uri)))
        )
        del new_uris["s3://"]
        moves += [(registered, new_uri) for new_uri, _ in new_uris.most_common(1)]
    return moves


def _has_left(registered: RegisteredSource, new_uri: str) -> bool:
    """Returns whether the source no longer exists, has no files, or is a symlink to `new_uri`."""
    if registered.uri.startswith("/") and new_uri.startswith("/"):
        old_path, new_path = (os.path.realpath(convert_uri_to_path(uri)) for uri in (registered.uri, new_uri))
        if old_path == new_path:
            return True
    try:
        source, skipped_entries = registered.open(), SkippedEntries()
        source.check()
        return next(source.list_entries(skipped_entries), None) is None and not skipped_entries.unreadable
    except ServiceUnavailableError as error:
        return isinstance(error, SourceNotFoundError)


def _is_unmounted(connection: Connection, uri: str) -> bool:
    mount_table = MountTable()
    return any(not mount_table.is_mounted(mount.filesystem) for mount in mounts.list_mounts(connection, uri))
