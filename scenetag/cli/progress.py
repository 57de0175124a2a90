"""Progress events as bars and spinners, on stderr so that results can be piped."""

import functools
from typing import TYPE_CHECKING

from scenetag.pipeline.progress import ProgressEvent

if TYPE_CHECKING:
    from rich.console import Console
    from rich.progress import Progress

# By task description. A process has one terminal.
_displays: dict[str, "Progress"] = {}


@functools.cache
def _get_console() -> "Console":
    from rich.console import Console

    return Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def _start_display(event: ProgressEvent) -> "Progress":
    """A bar, or for an unknown total a spinner, which shows only in a terminal and is then erased."""
    from rich import progress

    label, is_spinner = progress.TextColumn("{task.description}", markup=False), event.total is None
    bar = (
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
    )
    display = progress.Progress(
        *((progress.SpinnerColumn(), label) if is_spinner else (label, *bar)),
        console=_get_console(),
        disable=is_spinner and not _get_console().is_terminal,
        transient=is_spinner,
        redirect_stdout=False,
        speed_estimate_period=120,
    )
    display.add_task(event.description, total=event.total)
    display.start()
    return display


def render_progress(event: ProgressEvent) -> None:
    if event.description not in _displays:
        _displays[event.description] = _start_display(event)
    display = _displays[event.description]
    count = f": {event.completed:,}" if event.total is None and event.completed else ""
    display.update(
        display.task_ids[0], description=event.description + count, completed=event.completed, total=event.total
    )
    if event.finished:
        del _displays[event.description]
        display.stop()
