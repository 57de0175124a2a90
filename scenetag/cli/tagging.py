"""`run`, `enqueue` and `backfill`."""

import contextlib
import logging
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from scenetag.cli.library import open_library
from scenetag.cli.output import AsJson, print_json, print_message
from scenetag.cli.summary import print_preview, print_summary
from scenetag.pipeline.formatting import format_count
from scenetag.workers.models.builtin import BUILTIN_MODEL_NAMES

if TYPE_CHECKING:
    from scenetag.api.backfill import BackfillOptions
    from scenetag.api.results import BackfillResult, SourceSummary

PHOTOS_FAILED_EXIT_STATUS = 3

SourceArgument = Annotated[str, typer.Argument(metavar="SOURCE", help="A directory, or s3://bucket/prefix.")]
ModelsOption = Annotated[
    str | None,
    typer.Option(
        help=f"Any of {','.join(BUILTIN_MODEL_NAMES)}. Default: all for a new source, else its previous ones."
    ),
]
EndpointOption = Annotated[
    str | None, typer.Option(help="The S3 endpoint. Default: the bucket's recorded one, or AWS_ENDPOINT_URL.")
]
EarlierOption = Annotated[
    bool,
    typer.Option(
        "--allow-earlier-models", help="Return to retired model versions, or from a custom head to the shipped one."
    ),
]


def tag_source(
    source: SourceArgument,
    models: ModelsOption = None,
    endpoint_url: EndpointOption = None,
    allow_earlier_models: EarlierOption = False,
    as_json: AsJson = False,
) -> None:
    """Scan a directory or bucket and tag it in this process."""
    with _explain_interrupt(), open_library() as library:
        summary = library.tag_source(
            source, models=models, endpoint_url=endpoint_url, allow_earlier_models=allow_earlier_models
        )
    _report_summary(summary, as_json)


def enqueue_source(
    source: SourceArgument,
    wait: Annotated[bool, typer.Option("--wait", help="Show progress until the workers are done.")] = False,
    models: ModelsOption = None,
    endpoint_url: EndpointOption = None,
    allow_earlier_models: EarlierOption = False,
    as_json: AsJson = False,
) -> None:
    """Scan a directory or bucket and queue its photos for Celery workers."""
    with _explain_interrupt(), open_library() as library:
        summary = library.enqueue_source(
            source, wait=wait, models=models, endpoint_url=endpoint_url, allow_earlier_models=allow_earlier_models
        )
    _report_summary(summary, as_json)


def run_backfill(
    models: ModelsOption = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Count what there is to do, and change nothing.")] = False,
    limit: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Process at most N photos, new ones first.")
    ] = None,
    cron: Annotated[
        str | None,
        typer.Option(metavar="EXPR", help="Keep running, and backfill on this schedule, such as '0 3 * * *'."),
    ] = None,
    allow_earlier_models: EarlierOption = False,
    as_json: AsJson = False,
) -> None:
    """Rescan every known source, and tag what is new, changed or stale.

    With SCENETAG_BROKER_URL it enqueues, and otherwise it tags here. Without a terminal it prints only problems.
    """
    if cron is not None and dry_run:
        raise typer.BadParameter("give --cron or --dry-run, not both")
    if quiet := not sys.stderr.isatty():
        logging.disable(logging.INFO)
    options: BackfillOptions = {
        "models": models,
        "limit": limit,
        "allow_earlier_models": allow_earlier_models,
        "only_problems": quiet and not as_json,
    }
    with open_library(quiet=quiet) as library:
        if dry_run:
            preview = library.preview_backfill(models=models, allow_earlier_models=allow_earlier_models)
            if as_json:
                print_json(preview.sources)
            else:
                print_preview(preview.sources, limit)
            raise typer.Exit(1 if preview.errors else 0)
        if cron is not None:
            from scenetag.api.backfill import get_first_run_time

            print_message(f"The first backfill is at {get_first_run_time(cron):%Y-%m-%d %H:%M %Z}.")
            with contextlib.suppress(KeyboardInterrupt):
                library.schedule_backfills(cron, lambda result: _print_backfill(result, as_json, quiet), **options)
            return
        with _explain_interrupt():
            result = library.run_backfill(**options)
    _print_backfill(result, as_json, quiet)
    if result.errors or any(summary.newly_failed for summary in result.sources):
        raise typer.Exit(1 if result.errors else PHOTOS_FAILED_EXIT_STATUS)


def _report_summary(summary: "SourceSummary", as_json: bool) -> None:
    (print_json if as_json else print_summary)(summary)
    if summary.newly_failed:
        raise typer.Exit(PHOTOS_FAILED_EXIT_STATUS)


def _print_backfill(result: "BackfillResult", as_json: bool, quiet: bool) -> None:
    if as_json:
        print_json(result.sources)
    else:
        for summary in result.sources:
            if summary.unreadable or not quiet:
                print_summary(summary)
            if summary.newly_failed and quiet:
                print_message(
                    f"scenetag: {format_count(summary.newly_failed, 'photo')} failed in {summary.source}. "
                    "`scenetag status` shows why, and `scenetag retry` tries them again."
                )
    sys.stdout.flush()


@contextlib.contextmanager
def _explain_interrupt() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        print_message("Stopped. Nothing is lost: the same command resumes from here.")
        raise


COMMANDS = {"run": tag_source, "enqueue": enqueue_source, "backfill": run_backfill}
