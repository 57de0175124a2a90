"""Tracks the stages of a batch loop, for the metrics and the health check."""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Literal

from prometheus_client import Counter

Stage = Literal["load", "claim", "fetch", "look_up", "decode", "infer", "store", "pause"]
# The other stages wait for the model hub, the database or the store, whose outages a restart does not fix.
_COMPUTE_STAGES = ("decode", "infer")

PHOTOS = Counter("scenetag_photos", "Photos finished, by resulting status.", ["status"])
PROBLEMS = Counter("scenetag_problems", "Batches and messages deferred because of an outage or another error.")
STAGE_SECONDS = Counter("scenetag_stage_seconds", "Time in each stage, summed over threads.", ["stage"])


class Activity:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting_count = 0
        self._has_progressed = False

    @contextlib.contextmanager
    def track_stage(self, stage: Stage) -> Iterator[None]:
        start_time, is_waiting = time.monotonic(), stage not in _COMPUTE_STAGES
        with self._lock:
            self._waiting_count += is_waiting
        try:
            yield
        finally:
            STAGE_SECONDS.labels(stage).inc(time.monotonic() - start_time)
            with self._lock:
                self._waiting_count -= is_waiting
                self._has_progressed = True

    def has_progressed_or_is_waiting(self) -> bool:
        """Returns whether a stage has ended since the previous call, or is waiting for a server."""
        with self._lock:
            has_progressed, self._has_progressed = self._has_progressed, False
            return has_progressed or self._waiting_count > 0
