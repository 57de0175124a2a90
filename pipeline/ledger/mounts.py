"""The file system of each source root, mount point and symlinked directory, as of the last scan that found it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

from sqlalchemy import Connection, text

from scenetag.pipeline.sources.base import MAX_URI_BYTES
from scenetag.pipeline.sources.directory import convert_uri_to_path
from scenetag.pipeline.sources.filesystems import MountTable

_INSERT = """
    INSERT INTO ledger.mounts AS m (uri, filesystem, last_file_id)
    SELECT *, (SELECT coalesce(max(id), 0) FROM ledger.files)
    FROM unnest(CAST(:uris AS text[]), CAST(:filesystems AS text[])) ORDER BY 1
    ON CONFLICT (uri) DO UPDATE SET filesystem = excluded.filesystem, last_file_id = excluded.last_file_id
    WHERE :replace OR m.filesystem = excluded.filesystem"""


@dataclass(frozen=True)
class Mount:
    # Ends with a slash.
    uri: str
    filesystem: str
    # A file with a greater id was first listed later, possibly while the file system was not mounted.
    last_file_id: int

    def has_changed(self, mount_table: MountTable) -> bool:
        path = os.fsdecode(convert_uri_to_path(self.uri))
        if not os.path.lexists(path.rstrip("/") or "/"):  # A removed symlink or directory is an ordinary deletion.
            return not mount_table.is_mounted(self.filesystem)
        return mount_table.identify_filesystem(path) != self.filesystem


def list_mounts(connection: Connection, uri: str) -> list[Mount]:
    """Returns the mounts that contain `uri` or are under it, outermost first."""
    query = """SELECT uri, filesystem, last_file_id FROM ledger.mounts
        WHERE starts_with(uri, :uri) OR starts_with(:uri, uri) ORDER BY uri"""
    return [Mount(*row) for row in connection.execute(text(query), {"uri": uri})]


def record_mounts(connection: Connection, filesystems: Mapping[str, str], *, replace: bool) -> None:
    """`filesystems` is by directory URI. Without `replace`, a recorded mount keeps its file system."""
    if filesystems := {uri: value for uri, value in filesystems.items() if len(uri.encode()) <= MAX_URI_BYTES}:
        parameters = {"uris": [*filesystems], "filesystems": [*filesystems.values()], "replace": replace}
        connection.execute(text(_INSERT), parameters)


def delete_mounts(connection: Connection, condition: str, parameters: Mapping[str, object]) -> None:
    """`condition` refers to the mount as `f`, so that a condition on file URIs applies."""
    connection.execute(text(f"DELETE FROM ledger.mounts f WHERE {condition}"), parameters)
