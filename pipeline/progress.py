"""Progress reporting. Events go to the callback of the current context; this module prints nothing."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass(frozen=True)
class ProgressEvent:
    """The state of the task named by `description`. `total` is None if unknown. The last event has `finished` set."""

    description: str
    completed: int
    total: int | None
    finished: bool = False


type ProgressCallback = Callable[[ProgressEvent], object]

_callback: ContextVar[ProgressCallback | None] = ContextVar("progress_callback", default=None)


@contextlib.contextmanager
def use_progress_callback(callback: ProgressCallback | None) -> Iterator[None]:
    """Sends the events of tasks that start in this block, in this thread, to `callback`."""
    token = _callback.set(callback)
    try:
        yield
    finally:
        _callback.reset(token)


def get_progress_callback() -> ProgressCallback | None:
    return _callback.get()


class ProgressTask:
    """A context manager that emits an event on entry, on each update and on exit."""

    def __init__(self, description: str, total: int | None = None) -> None:
        self._callback = _callback.get()
        self._description = description
        self._total = total
        self._completed = 0

    def __enter__(self) -> "ProgressTask":
        self._emit_event()
        return self

    def __exit__(self, *_: object) -> None:
        self._emit_event(finished=True)

    def set_completed(self, completed: int) -> None:
        self._completed = completed
        self._emit_event()

    def add_completed(self, count: int) -> None:
        self.set_completed(self._completed + count)

    def set_remaining(self, remaining: int) -> None:
        """For work shared with other processes, which may also add to it."""
        self._total = max(self._total or 0, remaining)
        self.set_completed(self._total - remaining)

    def _emit_event(self, *, finished: bool = False) -> None:
        if self._callback:
            self._callback(ProgressEvent(self._description, self._completed, self._total, finished))


def track_progress[Step](steps: Sequence[Step], description: str) -> Iterator[Step]:
    if not steps:
        return
    with ProgressTask(description, len(steps)) as task:
        for step in steps:
            yield step
            task.add_completed(1)
