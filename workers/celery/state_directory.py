"""A temporary directory that a worker's two processes share, and that `scenetag health` reads without any server."""

import contextlib
import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from scenetag.pipeline.errors import ScenetagError

_PREFIX = "scenetag-worker-"
# prometheus_client keeps the child's counters in the directory that this names, so they outlive the child.
_ENVIRONMENT_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"


class WorkerStateDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        # Locked while the parent runs. Contains the parent's process id and `stuck_seconds`.
        self._lock = path / "lock"
        # Each process updates its modification time while it is healthy.
        self.parent_heartbeat, self.child_heartbeat = path / "parent", path / "child"
        # The parent creates it to stop the child.
        self.stop_request = path / "stopping"

    @classmethod
    @contextlib.contextmanager
    def create(cls, *, stuck_seconds: float) -> Iterator[Self]:
        for directory in _list_state_directories():
            if directory._is_abandoned():
                shutil.rmtree(directory.path, ignore_errors=True)
        with tempfile.TemporaryDirectory(prefix=_PREFIX) as path, open(f"{path}/new", "w") as lock:
            directory = cls(Path(path))
            directory.parent_heartbeat.touch()
            directory.child_heartbeat.touch()
            print(os.getpid(), stuck_seconds, file=lock, flush=True)
            fcntl.flock(lock, fcntl.LOCK_EX)
            os.rename(lock.name, directory._lock)  # After locking, or another worker would remove the directory.
            os.environ[_ENVIRONMENT_VARIABLE] = path
            yield directory

    @classmethod
    def open_current(cls) -> Self:
        return cls(Path(os.environ[_ENVIRONMENT_VARIABLE]))

    def get_seconds_without_progress(self) -> float:
        return time.time() - min(file.stat().st_mtime for file in (self.parent_heartbeat, self.child_heartbeat))

    def _is_abandoned(self) -> bool:
        try:
            with self._lock.open() as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except FileNotFoundError:
            pass
        return True


def _list_state_directories() -> list[WorkerStateDirectory]:
    return [WorkerStateDirectory(lock.parent) for lock in sorted(Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/lock"))]


def check_health() -> int:
    """Returns the number of this user's local workers. Raises ScenetagError if there is none, or if one is stuck."""
    alive = [directory for directory in _list_state_directories() if not directory._is_abandoned()]
    if not alive:
        raise ScenetagError("No worker is running here. Run this as the worker's user, and with its TMPDIR.")
    for directory in alive:
        pid, stuck_seconds = directory._lock.read_text().split()
        if (seconds := directory.get_seconds_without_progress()) > float(stuck_seconds):
            raise ScenetagError(f"Worker {pid} has made no progress for {seconds:,.0f} seconds. Restart it.")
    return len(alive)
