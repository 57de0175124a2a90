"""`status` and `doctor`."""

import contextlib
import sys
import time
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from scenetag.cli.library import open_library
from scenetag.cli.output import AsJson, print_json, print_message, print_sections
from scenetag.pipeline.errors import ServiceUnavailableError
from scenetag.pipeline.formatting import escape_control_characters

if TYPE_CHECKING:
    from scenetag.api.library import Library
    from scenetag.api.results import LibraryStatus

WATCH_SECONDS = 2
# In a large library, `--watch` sleeps this many times as long as the query took.
WATCH_SLEEP_FACTOR = 4
CLEAR_SCREEN = "\x1b[H\x1b[2J"


def show_status(
    watch: Annotated[bool, typer.Option("--watch", help="Refresh it until Ctrl-C.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show each source's progress, the rate and time left, the live workers, and the failures by reason."""
    with open_library() as library:
        if not watch:
            (print_json if as_json else _print_status)(library.get_status())
            return
        library.get_database()  # An outage at the start is fatal; a later one is not.
        with contextlib.suppress(KeyboardInterrupt):
            _watch_status(library, as_json)


def run_doctor(
    source: Annotated[
        str | None, typer.Argument(help="Check this directory or s3://bucket/prefix instead of the known sources.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Check the database, pgvector, broker, store, models and GPU, and say how to fix each. Changes nothing."""
    results = []
    with open_library() as library:
        for result in library.run_checks(source):
            results.append(result)
            if not as_json:
                print(escape_control_characters(f"{result.state:<8} {result.check:<9} {result.message}"), flush=True)
    if as_json:
        print_json([asdict(result) for result in results])
    if any(result.state == "failed" for result in results):
        raise typer.Exit(1)


def _watch_status(library: "Library", as_json: bool) -> None:
    while True:
        start_time = time.monotonic()
        try:
            status = library.get_status()
        except ServiceUnavailableError as error:
            print_message(f"scenetag: {error}")
        else:
            if as_json:
                print_json(status)
            else:
                print(CLEAR_SCREEN if sys.stdout.isatty() else "\n", time.strftime("%X"), sep="")
                _print_status(status)
            sys.stdout.flush()
        time.sleep(max(WATCH_SECONDS, WATCH_SLEEP_FACTOR * (time.monotonic() - start_time)))


def _format_duration(seconds: int) -> str:
    for unit, length in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{round(seconds / length):,} {unit}"
    return f"{seconds} s"


def _print_status(status: "LibraryStatus") -> None:
    if status.sources:
        print("Photos: " + ", ".join(f"{count:,} {name}" for name, count in status.photos.items()))
    else:
        print("No source is known yet. Tag one with `scenetag run DIRECTORY`.")
    if status.seconds_left is not None:
        print(f"Rate: {status.photos_per_second:,} photos per second, {_format_duration(status.seconds_left)} left")
    elif status.photos["pending"] and not status.workers:
        print("Nothing has been tagged recently, and no worker is live. `scenetag backfill` tags the pending photos.")
    print_sections(
        {
            "sources": [
                source.model_dump(include={"source", *status.photos, "scanned_at"})
                | {"time_left": None if source.seconds_left is None else _format_duration(source.seconds_left)}
                for source in status.sources
            ],
            "models": [
                {"source": source.source, "model": model, **counts}
                for source in status.sources
                for model, counts in source.by_model.items()
            ],
            "workers": [dict(worker) for worker in status.workers],
            "failures": [dict(failure) for failure in status.failures],
        }
    )


COMMANDS = {"status": show_status, "doctor": run_doctor}
