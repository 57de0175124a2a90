"""`export`."""

import enum
import sys
from pathlib import Path
from typing import Annotated

import typer

from scenetag.cli import search_options as options
from scenetag.cli.library import open_library
from scenetag.cli.output import print_json, print_message
from scenetag.pipeline.formatting import format_count


class Format(enum.StrEnum):
    csv = "csv"
    jsonl = "jsonl"
    parquet = "parquet"
    xmp = "xmp"


def export_photos(
    context: typer.Context,
    text: options.Text = None,
    export_format: Annotated[
        Format | None, typer.Option("--format", help="Default: the suffix of --out, or else csv.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option("--out", "--output", "-o", help="The file, or for xmp the directory. Else stdout.")
    ] = None,
    embeddings: Annotated[bool, typer.Option("--embeddings", help="parquet: add the embeddings.")] = False,
    lightroom: Annotated[bool, typer.Option("--lightroom", help="xmp: write IMG.xmp, not IMG.jpg.xmp.")] = False,
    like: options.Like = None,
    tags: options.Tags = None,
    not_tags: options.NotTags = None,
    min_score: options.MinScore = None,
    since: options.Since = None,
    until: options.Until = None,
    source: options.Source = None,
    near: options.Near = None,
    within: options.Within = None,
    limit: Annotated[int | None, typer.Option(min=1, max=10**12, metavar="N", help="At most this many photos.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="With --out, print the counts as JSON.")] = False,
) -> None:
    """Write the library, or the photos that a search finds, as CSV, JSON Lines, Parquet or XMP sidecars."""
    if out is None and as_json:
        raise typer.BadParameter("--json needs --out.")
    # A stream of its own, since an export is UTF-8 whatever the locale, and CSV sets its own line endings.
    with (
        open_library() as library,
        open(sys.stdout.fileno(), "w", encoding="utf-8", newline="", closefd=False) as stdout,
    ):
        result = library.export_photos(
            out or stdout,
            text,
            format=export_format and export_format.value,
            embeddings=embeddings,
            lightroom=lightroom,
            like=like,
            limit=limit,
            **options.get_filter_arguments(context),
        )
    for note in result.notes:
        print_message(note)
    for path, reason in result.skip_reasons.items():
        print_message(f"Skipped {path}: {reason}.")
    if omitted_count := result.skipped - len(result.skip_reasons):
        print_message(f"Skipped {omitted_count:,} more.")
    has_sidecars = result.format == Format.xmp
    if as_json:
        print_json(result.model_dump(include={"written", "skipped"} if has_sidecars else {"written"}))
    elif out:
        print_message(f"Wrote {format_count(result.written, 'sidecar' if has_sidecars else 'photo')} to {out}.")
    elif not result.written:
        print_message("No photo matches.")


COMMANDS = {"export": export_photos}
