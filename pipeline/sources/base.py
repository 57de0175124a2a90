"""The interface of a photo source. Sources are read-only."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from scenetag.pipeline.errors import UnreadablePhotoError

MAX_PHOTO_BYTES = 500_000_000
MAX_PARALLEL_READS = 64
# A row of a Postgres B-tree index has at most 2,704 bytes.
MAX_URI_BYTES = 2_600


@dataclass(frozen=True)
class Entry:
    uri: str
    # An opaque version identifier, such as an ETag. It changes whenever the content may have changed.
    marker: str
    size: int


@dataclass
class SkippedEntries:
    """The entries that a listing excluded, and the file systems that it entered."""

    # Set by the caller: directories that must not be listed.
    excluded_directories: Sequence[Path] = ()
    skipped_counts: Counter[str] = field(default_factory=Counter)
    # The error message for each URI that could not be listed. No file at or under such a URI is marked as deleted.
    unreadable: dict[str, str] = field(default_factory=dict)
    # The URIs of the directory symlinks that were not followed.
    skipped_links: list[str] = field(default_factory=list)
    # The file system of the root, and of each mount point and followed symlink, by directory URI.
    filesystems: dict[str, str] = field(default_factory=dict)


class Source(Protocol):
    # Ends with a slash, and is a prefix of the URI of each of the source's photos.
    uri: str
    endpoint: str | None

    def check(self) -> None:
        """Raises ServiceUnavailableError if the source cannot be listed, without listing all of it."""

    def list_entries(self, skipped_entries: SkippedEntries) -> Iterator[Entry]:
        """Yields every file that may be a photo, in any order, and records the others in `skipped_entries`."""

    def read(self, uri: str, *, first_bytes: int | None = None) -> tuple[bytes, str]:
        """Returns the content and the marker of the version read. Raises PhotoError or ServiceUnavailableError."""


def check_size(size: int) -> None:
    if size > MAX_PHOTO_BYTES:
        raise UnreadablePhotoError(
            f"the file has {size / 1e6:,.0f} MB, over the limit of {MAX_PHOTO_BYTES // 10**6} MB"
        )
