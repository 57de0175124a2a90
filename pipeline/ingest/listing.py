"""Compares a source's listing with the ledger. A scan and its preview share these rules."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, text

from scenetag.pipeline.ledger import mounts
from scenetag.pipeline.ledger.file_status import FileStatus
from scenetag.pipeline.ledger.source_registry import build_source_condition, get_outermost_uris, list_sources
from scenetag.pipeline.settings import Settings
from scenetag.pipeline.sources.base import MAX_URI_BYTES, Entry, SkippedEntries, Source
from scenetag.pipeline.sources.file_names import CACHED_THUMBNAIL, is_cached_thumbnail
from scenetag.pipeline.sources.filesystems import MountTable
from scenetag.pipeline.thumbnails import get_thumbnail_directory

CHUNK_SIZE = 5000

# SQL: records a chunk in the table `listed`. `changed` has the entries that are new or have a different marker.
WITH_CHANGED_FILES = f"""
    WITH chunk AS (
        SELECT * FROM unnest(CAST(:uris AS text[]), CAST(:markers AS text[]), CAST(:sizes AS bigint[]))
        AS chunk (uri, marker, size)
    ), recorded AS (
        INSERT INTO listed SELECT uri FROM chunk
    ), changed AS (
        SELECT * FROM chunk WHERE NOT coalesce(
            (SELECT marker = chunk.marker AND status <> '{FileStatus.DELETED}' FROM ledger.files WHERE uri = chunk.uri),
            false)
    )"""

# SQL: the file `f` no longer exists. Excludes files that an overlapping scan recorded after this listing started.
IS_MISSING = f"""{build_source_condition(":source")} AND status <> '{FileStatus.DELETED}' AND listed_at < :started_at
    AND NOT EXISTS (SELECT FROM listed WHERE listed.uri = f.uri)
    AND NOT f.uri || '/' ^@ ANY(CAST(:unverified AS text[]))"""

# Whether the listing lacks most of the photos that the file system had. Later files may be on the bare mount point.
_LACKS_MOST_PHOTOS = f"""
    SELECT 2 * count(*) FILTER (WHERE listed.uri IS NULL) > count(*) FROM ledger.files f LEFT JOIN listed USING (uri)
    WHERE {build_source_condition(":uri")} AND id <= :last_file_id
        AND status NOT IN ('{FileStatus.DELETED}', '{FileStatus.NOT_A_PHOTO}')"""


def list_own_directories(settings: Settings) -> list[Path]:
    """Returns the directories that scenetag writes, which no scan enters."""
    return [settings.cache, get_thumbnail_directory(settings), settings.home / "database"]


@dataclass
class ScanReport:
    listed: int = 0
    made_pending: int = 0
    newly_deleted: int = 0
    # False if the listing was left to another scan.
    is_complete: bool = False
    skipped_entries: SkippedEntries = field(default_factory=SkippedEntries)


class Listing:
    """`connection` must be detached from its pool, so that closing it drops the temporary table."""

    def __init__(self, connection: Connection, source: Source, report: ScanReport) -> None:
        self._connection, self._source, self._report = connection, source, report
        self.started_at: datetime = connection.execute(text("SELECT clock_timestamp()")).scalar_one()
        connection.execute(text('CREATE TEMPORARY TABLE listed (uri text COLLATE "C")'))
        source_uris = (registered.uri for registered in list_sources(connection))
        self._inner_uris = [uri for uri in source_uris if uri.startswith(source.uri) and uri != source.uri]
        connection.commit()
        self._unmounted_uris: list[str] = []

    def iterate_chunks(self) -> Iterator[dict[str, Any]]:
        """Yields the parameters of WITH_CHANGED_FILES."""
        entries = filter(self._is_included, self._source.list_entries(self._report.skipped_entries))
        for batch in itertools.batched(entries, CHUNK_SIZE):
            chunk = {entry.uri: entry for entry in batch}
            self._report.listed += len(chunk)
            markers, sizes = [entry.marker for entry in chunk.values()], [entry.size for entry in chunk.values()]
            yield {"uris": list(chunk), "markers": markers, "sizes": sizes}

    def finish_listing(self) -> dict[str, Any]:
        """Returns the parameters of IS_MISSING. Call it after every chunk has been recorded."""
        self._connection.execute(text("ANALYZE listed"))
        skipped_entries = self._report.skipped_entries
        self._unmounted_uris = self._find_unmounted_directories()
        for uri in self._unmounted_uris:
            skipped_entries.unreadable[uri] = (
                "its file system is not mounted, so its photos are kept. If they are gone for good, run "
                "`scenetag forget` on this directory; if they have moved, run `scenetag relocate`"
            )
        unverified = [*skipped_entries.unreadable, *self._find_unlisted_inner_directories()]
        if not self._report.listed:  # An unmounted directory is more likely than an emptied library.
            unverified.append(self._source.uri)
        return {
            "source": self._source.uri,
            "started_at": self.started_at,
            "unverified": [f"{uri.rstrip('/')}/" for uri in unverified],
        }

    def record_mounts(self, *, is_finished: bool) -> None:
        """Only a finished listing can show that a directory's photos are on another file system now."""
        filesystems = {
            uri: filesystem
            for uri, filesystem in self._report.skipped_entries.filesystems.items()
            if not uri.startswith(tuple(self._unmounted_uris))
        }
        if is_finished and filesystems:
            obsolete = f"{build_source_condition(':source')} AND NOT uri ^@ ANY(CAST(:kept AS text[]))"
            kept = [*self._report.skipped_entries.unreadable, *self._inner_uris]
            mounts.delete_mounts(self._connection, obsolete, {"source": self._source.uri, "kept": kept})
        mounts.record_mounts(self._connection, filesystems, replace=is_finished)

    def _is_included(self, entry: Entry) -> bool:
        skipped_entries = self._report.skipped_entries
        if is_cached_thumbnail(entry.uri):
            skipped_entries.skipped_counts[CACHED_THUMBNAIL] += 1
        elif (byte_count := len(entry.uri.encode())) > MAX_URI_BYTES:
            skipped_entries.unreadable[entry.uri] = (
                f"the path has {byte_count:,} bytes, over the limit of {MAX_URI_BYTES:,}"
            )
        else:
            return True
        return False

    def _find_unmounted_directories(self) -> list[str]:
        """Returns the URIs whose file system changed during the listing, or changed before it and took the photos."""
        if not (filesystems := self._report.skipped_entries.filesystems):
            return []
        mount_table = MountTable()
        uris = [
            uri
            for uri, filesystem in filesystems.items()
            if mounts.Mount(uri, filesystem, last_file_id=0).has_changed(mount_table)
        ]
        for mount in mounts.list_mounts(self._connection, self._source.uri):
            uri = max(mount.uri, self._source.uri, key=len)
            parameters = {"uri": uri, "last_file_id": mount.last_file_id}
            if mount.has_changed(mount_table) and self._connection.scalar(text(_LACKS_MOST_PHOTOS), parameters):
                uris.append(uri)
        return get_outermost_uris(uris)

    def _find_unlisted_inner_directories(self) -> list[str]:
        """Returns the parts of inner sources that this listing found empty or skipped. Their own scans decide."""
        query = f"""SELECT uri FROM unnest(CAST(:uris AS text[])) AS inner_source (uri)
            WHERE NOT EXISTS (SELECT FROM listed f WHERE {build_source_condition("inner_source.uri")})"""
        if not self._inner_uris:
            return []
        links = [uri for uri in self._report.skipped_entries.skipped_links if uri.startswith(tuple(self._inner_uris))]
        return [*self._connection.scalars(text(query), {"uris": self._inner_uris}), *links]
