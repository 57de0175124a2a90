"""Printing: results to stdout, everything else to stderr."""

import datetime
import decimal
import json
import math
import sys
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import typer

from scenetag.pipeline.formatting import escape_control_characters

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def print_message(message: str) -> None:
    print(escape_control_characters(message), file=sys.stderr, flush=True)


def _to_json_value(value: Any) -> Any:
    match value:
        case _ if hasattr(value, "model_dump"):  # An API result. Importing its class would slow `--help`.
            return _to_json_value(value.model_dump())
        case Mapping():
            return {key: _to_json_value(inner) for key, inner in value.items()}
        case list() | tuple():
            return [_to_json_value(inner) for inner in value]
        case decimal.Decimal():
            return int(value) if value.is_finite() and value == value.to_integral() else _to_json_value(float(value))
        case float():
            return value if math.isfinite(value) else None
        case datetime.date() | datetime.time():
            return value.isoformat()
        case datetime.timedelta():
            return value.total_seconds()
        case memoryview():
            return value.hex()
        case None | int() | str():
            return value
    return str(value)


def print_json(value: Any) -> None:
    print(json.dumps(_to_json_value(value)))


def print_result(value: Any, text: str, *, as_json: bool) -> None:
    """Prints `value` as JSON, or else the one-line `text`, and flushes."""
    print(json.dumps(_to_json_value(value)) if as_json else escape_control_characters(text), flush=True)


def format_cell(value: Any) -> str:
    if isinstance(value, list | dict | memoryview):
        return escape_control_characters(json.dumps(_to_json_value(value), ensure_ascii=False))
    return "" if value is None else escape_control_characters(str(value))


def print_table(rows: Sequence[Mapping[str, Any]], *, columns: Sequence[str] = (), decimals: int | None = None) -> None:
    """Aligned, and never wrapped or cut, so that a URI can be copied."""
    columns = columns or [*rows[0]]

    def format_value(value: Any) -> str:
        return f"{value:.{decimals}f}" if decimals is not None and isinstance(value, float) else format_cell(value)

    lines = [[format_cell(name) for name in columns], *([format_value(row[name]) for name in columns] for row in rows)]
    widths = [max(map(len, texts)) for texts in zip(*lines, strict=True)]
    numeric = [any(isinstance(row[name], int | float | decimal.Decimal) for row in rows) for name in columns]
    lines.insert(1, ["-" * width for width in widths])
    for line in lines:
        layout = zip(line, widths, numeric, strict=True)
        print("  ".join(text.rjust(width) if right else text.ljust(width) for text, width, right in layout).rstrip())


def print_sections(sections: Mapping[str, Sequence[Mapping[str, Any]]]) -> None:
    """A titled table for each that has rows."""
    for title, rows in sections.items():
        if rows:
            print(f"\n{title.capitalize()}")
            print_table(rows, decimals=2)
