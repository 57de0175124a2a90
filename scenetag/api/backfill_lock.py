"""The lock that lets one backfill on a machine do the tagging, and the heartbeat that shows whether it is hung."""

import contextlib
import hashlib
import os
import threading
import time
from collections.abc import Iterator

from filelock import FileLock, Timeout

from scenetag.pipeline.db.connections import MIN_IDLE_SECONDS, Database
from scenetag.pipeline.errors import ServiceUnavailableError
from scenetag.pipeline.progress import ProgressEvent, get_progress_callback, use_progress_callback
from scenetag.pipeline.settings import Settings

HEARTBEATS_PER_TIMEOUT = 4


class TaggingLock:
    def __init__(self, database: Database, settings: Settings) -> None:
        database_hash = hashlib.sha256(str(database.url).encode()).hexdigest()[:16]
        self._lock = FileLock(settings.cache / f"backfill-{database_hash}.lock", blocking=False)
        # Contains the holder's process id.
        self._heartbeat = settings.cache / f"backfill-{database_hash}.heartbeat"
        self._stuck_seconds = settings.stuck_seconds
        self._timeout_seconds = min(settings.stuck_seconds, max(settings.lease_seconds, MIN_IDLE_SECONDS))

    @contextlib.contextmanager
    def try_acquire(self) -> Iterator[bool]:
        """Yields False if another backfill holds the lock, and raises `ServiceUnavailableError` if that one is hung."""
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(self._lock.acquire())
            except Timeout:
                self._check_holder()
            else:
                stack.enter_context(self._send_heartbeats())
            yield self._lock.is_locked

    def _check_holder(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            if time.time() - self._heartbeat.stat().st_mtime > self._timeout_seconds:
                raise ServiceUnavailableError(
                    f"Another backfill (process {self._heartbeat.read_text()}) holds {self._lock.lock_file} and is "
                    "making no progress. Kill it; the next backfill resumes its work."
                )

    @contextlib.contextmanager
    def _send_heartbeats(self) -> Iterator[None]:
        """They pause when the block has emitted no new progress event for `stuck_seconds`."""
        callback, released = get_progress_callback(), threading.Event()
        last_event, progress_time = None, time.monotonic()

        def record_progress(event: ProgressEvent) -> None:
            nonlocal last_event, progress_time
            if event != last_event:
                last_event, progress_time = event, time.monotonic()
            if callback:
                callback(event)

        def touch_until_released() -> None:
            while not released.wait(self._timeout_seconds / HEARTBEATS_PER_TIMEOUT):
                if time.monotonic() - progress_time < self._stuck_seconds:
                    with contextlib.suppress(FileNotFoundError):
                        os.utime(self._heartbeat)

        self._heartbeat.write_text(str(os.getpid()))
        threading.Thread(target=touch_until_released, daemon=True).start()
        try:
            with use_progress_callback(record_progress):
                yield
        finally:
            released.set()
            self._heartbeat.unlink(missing_ok=True)
