"""Running a Postgres program on a data directory, also as root, which Postgres refuses to run as."""

import contextlib
import os
import pwd
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from scenetag.pipeline.errors import ScenetagError

# Root's server runs as `nobody` in a group that no account has. The kernel compares both before it
# lets one process inspect another, so other daemons that run as `nobody` have no access.
SERVER_USER, SERVER_GROUP_ID = "nobody", 65_433


@contextlib.contextmanager
def _grant_access(directory: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields the path by which the server's user reaches `directory`, and the matching `Popen` options."""
    if os.geteuid() != 0:
        yield str(directory), {}
        return
    user_id = pwd.getpwnam(SERVER_USER).pw_uid
    os.chown(directory, user_id, SERVER_GROUP_ID)
    # An inherited descriptor bypasses the parent directories' permissions, so those stay unchanged.
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        options = {"user": user_id, "group": SERVER_GROUP_ID, "extra_groups": [], "pass_fds": [descriptor]}
        yield f"/proc/self/fd/{descriptor}", options
    finally:
        os.close(descriptor)


def start_program(
    program: Path, data_directory: Path, *arguments: str, log_file: Path, lock_descriptor: int
) -> "subprocess.Popen[bytes]":
    """Starts `program` in a new session. It and its children inherit `lock_descriptor`."""
    with _grant_access(data_directory.parent) as (parent_path, options), log_file.open("ab") as output:
        try:
            return subprocess.Popen(
                [program, "-D", f"{parent_path}/{data_directory.name}", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd="/",
                env={"PATH": os.defpath, "LC_ALL": "C"},
                start_new_session=True,
                pass_fds=[lock_descriptor, *options.pop("pass_fds", [])],
                **options,
            )
        except PermissionError as error:
            user = SERVER_USER if options else "this user"
            raise ScenetagError(
                f"{program} cannot be executed by {user}. Set SCENETAG_POSTGRES_BIN_DIR to a directory where it can."
            ) from error
