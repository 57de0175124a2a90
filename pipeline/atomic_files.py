"""Writing a file so that it appears whole or not at all."""

import contextlib
import os
import stat
import uuid
from collections.abc import Iterator
from pathlib import Path

PRIVATE_MODE = 0o600


@contextlib.contextmanager
def write_atomically(path: Path, *, private: bool = False, replace: bool = True) -> Iterator[Path]:
    """Yields a path to write, which is renamed to `path` if the block raises nothing.

    The file gets PRIVATE_MODE if `private`, and otherwise the mode, group and owner of the file that it replaces.
    Without `replace`, raises FileExistsError if `path` exists when the block ends.
    """
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    previous = path.stat() if path.exists() and not private else None
    try:
        if private or previous:
            partial.touch(PRIVATE_MODE, exist_ok=False)
        yield partial
        if previous:
            _copy_permissions(previous, partial)
        if not replace:
            # Exclusive creation reserves the name also on file systems that have no hard links.
            path.touch(PRIVATE_MODE, exist_ok=False)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _copy_permissions(original: os.stat_result, path: Path) -> None:
    mode = stat.S_IMODE(original.st_mode)
    with contextlib.suppress(OSError):  # Only root may change the owner.
        os.chown(path, original.st_uid, -1)
    try:
        os.chown(path, -1, original.st_gid)
    except OSError:
        mode &= ~stat.S_IRWXG  # They would apply to another group.
    with contextlib.suppress(PermissionError):  # FAT has no modes.
        path.chmod(mode)
