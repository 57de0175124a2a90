"""A source that is a directory of the local file system."""

import contextlib
import errno
import os
import re
import stat
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from scenetag.pipeline.errors import (
    FileReadError,
    MissingPhotoError,
    PhotoUnavailableError,
    ServiceUnavailableError,
    SourceNotFoundError,
    UnreadablePhotoError,
)
from scenetag.pipeline.sources.base import Entry, SkippedEntries, check_size
from scenetag.pipeline.sources.file_names import SYSTEM_DIRECTORY, get_skip_reason, is_system_directory
from scenetag.pipeline.sources.filesystems import MountTable

# The errors that are properties of one file. Any other, such as EIO or ESTALE, may be an outage of its file system.
_MISSING_ERRNOS = {errno.ENOENT, errno.ENOTDIR}
_PERMANENT_ERRNOS = {errno.EACCES, errno.EPERM, errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.EOVERFLOW}

# Bad sectors, and the checksum and structure errors of ext4, XFS and Btrfs. EUCLEAN exists only on Linux.
_DAMAGE_ERRNOS = {errno.EIO, errno.EBADMSG, getattr(errno, "EUCLEAN", errno.EIO)}
_MARKER = re.compile(r"(?P<size>\d+)-(?P<mtime>-?\d+)--?\d+")
_REPEATED_LINK = "looping or repeated link"


def convert_path_to_uri(path: str | Path) -> str:
    r"""Escapes each byte that is not valid UTF-8, as in `\xe9`, because Postgres stores only valid text."""
    return os.fsencode(path).decode("utf-8", "backslashreplace")


def convert_uri_to_path(uri: str) -> bytes:
    literal = uri.encode()
    if b"\\x" not in literal or os.path.lexists(literal):
        return literal
    return re.sub(rb"\\x([89a-f][0-9a-f])", lambda escape: bytes([int(escape[1], 16)]), literal)


def _build_marker(file_stat: os.stat_result) -> str:
    # ctime detects edits that preserve mtime, and a chmod that makes a failed photo readable.
    return f"{file_stat.st_size}-{file_stat.st_mtime_ns}-{file_stat.st_ctime_ns}"


def has_same_mtime(marker: str, copy_marker: str) -> bool:
    """Returns whether two markers can be those of a file and of a copy that preserved its size and mtime."""
    original, copy = (_MARKER.fullmatch(value) for value in (marker, copy_marker))
    if not (original and copy and original["size"] == copy["size"]):
        return False
    # tar, SMB and exFAT truncate a time.
    mtime = int(original["mtime"])
    return any(int(copy["mtime"]) == mtime - mtime % 10**exponent for exponent in range(10))


class DirectorySource:
    endpoint: str | None = None

    def __init__(self, uri: str) -> None:
        self.uri = uri
        self._root = os.fsdecode(convert_uri_to_path(uri))

    def check(self) -> None:
        try:
            os.scandir(self._root).close()
        except NotADirectoryError as error:
            raise ServiceUnavailableError(
                f"{self.uri[:-1]} is a file. Specify the directory that contains it."
            ) from error
        except OSError as error:
            error_type = SourceNotFoundError if error.errno == errno.ENOENT else ServiceUnavailableError
            raise error_type(
                f"Cannot open the directory {self.uri}: {error.strerror}. "
                "Check its path, its permissions, and that it is mounted. If it has moved, run `scenetag relocate`."
            ) from error

    def list_entries(self, skipped_entries: SkippedEntries) -> Iterator[Entry]:
        # Each path, with its symlinks resolved and whether it may be on another file system than its parent.
        directories = [(self._root, os.path.realpath(self._root), True)]
        visited_roots = [Path(self._root)]
        mount_table, excluded_inodes = MountTable(), _list_inodes(skipped_entries.excluded_directories)
        while directories:
            directory, real_path, is_boundary = directories.pop()
            if is_boundary or mount_table.is_mount_point(real_path):
                uri = convert_path_to_uri(os.path.join(directory, ""))
                skipped_entries.filesystems[uri] = mount_table.identify_filesystem(real_path)
            try:
                with os.scandir(directory) as listing:
                    children = sorted(listing, key=lambda child: child.name)
            except OSError as error:
                skipped_entries.unreadable[convert_path_to_uri(directory)] = str(error.strerror)
                continue
            for child in children:
                try:
                    file_stat = child.stat()
                except OSError as error:
                    skipped_entries.unreadable[convert_path_to_uri(child.path)] = str(error.strerror)
                    continue
                if stat.S_ISDIR(file_stat.st_mode):
                    is_excluded = (file_stat.st_dev, file_stat.st_ino) in excluded_inodes
                    reason = SYSTEM_DIRECTORY if is_excluded else _get_directory_skip_reason(child, visited_roots)
                    if reason == _REPEATED_LINK:
                        skipped_entries.skipped_links.append(convert_path_to_uri(child.path))
                    elif not reason and child.is_symlink():
                        directories.append((child.path, os.path.realpath(child.path), True))
                    elif not reason:
                        directories.append((child.path, os.path.join(real_path, child.name), False))
                else:
                    reason = get_skip_reason(child.name) if stat.S_ISREG(file_stat.st_mode) else "system file"
                    if not reason:
                        yield Entry(convert_path_to_uri(child.path), _build_marker(file_stat), file_stat.st_size)
                if reason:
                    skipped_entries.skipped_counts[reason] += 1

    def read(self, uri: str, *, first_bytes: int | None = None) -> tuple[bytes, str]:
        try:
            with open(convert_uri_to_path(uri), "rb") as file:
                file_stat = os.fstat(file.fileno())
                check_size(first_bytes or file_stat.st_size)
                return file.read(first_bytes or file_stat.st_size), _build_marker(file_stat)
        except OSError as error:
            self.check()
            if _is_empty_or_inaccessible(self._root):
                raise ServiceUnavailableError(
                    f"Cannot read {uri}: {error.strerror}. Check that {self.uri} is mounted."
                ) from error
            path = convert_uri_to_path(uri)
            # An unmounted disk leaves the directory of a file, or of a symlink's target, empty or inaccessible.
            if error.errno in _MISSING_ERRNOS and not _is_empty_or_inaccessible(
                os.path.dirname(os.path.realpath(path))
            ):
                raise MissingPhotoError(f"the file cannot be read: {error.strerror}") from error
            if error.errno in _PERMANENT_ERRNOS and not _is_empty_or_inaccessible(os.path.dirname(path)):
                raise UnreadablePhotoError(f"the file cannot be read: {error.strerror}") from error
            error_type = FileReadError if error.errno in _DAMAGE_ERRNOS else PhotoUnavailableError
            raise error_type(
                f"Cannot read {uri}: {error.strerror}. Check that its disk is mounted and has no errors."
            ) from error


def can_read_from_same_device(uri: str, other_uri: str) -> bool:
    """Returns whether `other_uri` is on the device of `uri`, and is readable without the page cache."""
    try:
        device = os.stat(os.path.dirname(os.path.realpath(convert_uri_to_path(uri)))).st_dev
        with open(convert_uri_to_path(other_uri), "rb") as file:
            if sys.platform == "linux":
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            return os.fstat(file.fileno()).st_dev == device and bool(file.read(1))
    except OSError:
        return False


def _is_empty_or_inaccessible(directory: str | bytes) -> bool:
    try:
        with os.scandir(directory) as listing:
            return next(listing, None) is None
    except OSError:
        return True


def _list_inodes(directories: Iterable[Path]) -> set[tuple[int, int]]:
    """Returns the device and inode numbers of the `directories` that exist, which a symlink does not change."""
    inodes = set()
    for directory in directories:
        with contextlib.suppress(OSError):
            directory_stat = directory.stat()
            inodes.add((directory_stat.st_dev, directory_stat.st_ino))
    return inodes


def _get_directory_skip_reason(directory: os.DirEntry[str], visited_roots: list[Path]) -> str | None:
    """Returns None if `directory` must be listed, and appends a followed symlink's target to `visited_roots`.

    A symlink is skipped if its target is inside a visited root or is an ancestor of the source.
    """
    if is_system_directory(directory.name):
        return SYSTEM_DIRECTORY
    if directory.is_symlink():
        target = Path(directory.path).resolve()
        if visited_roots[0].is_relative_to(target) or any(target.is_relative_to(tree) for tree in visited_roots):
            return _REPEATED_LINK
        visited_roots.append(target)
    return None
