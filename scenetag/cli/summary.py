"""The final output of `run`, `enqueue` and `backfill`."""

import shlex
import shutil
import sys
from typing import TYPE_CHECKING

from scenetag.cli.output import print_message, print_table
from scenetag.pipeline.formatting import escape_control_characters, format_count

if TYPE_CHECKING:
    from scenetag.api.results import SourcePreview, SourceSummary

MAX_UNREADABLE_LINES = 10


def _format_sql_command(query: str) -> str:
    """A command that can be pasted unchanged, even if the virtual environment is not on the PATH."""
    program = "scenetag" if shutil.which("scenetag") or sys.argv[0].endswith(".py") else shlex.quote(sys.argv[0])
    return f"{program} sql " + (shlex.quote(query) if set(query) & set('"$`\\!') else f'"{query}"')


def _format_unreadable_lines(reasons: dict[str, str]) -> list[str]:
    lines = [f"Could not list {uri}: {reason}" for uri, reason in [*reasons.items()][:MAX_UNREADABLE_LINES]]
    if omitted_count := len(reasons) - len(lines):
        lines.append(f"Could not list {omitted_count:,} more; --json names them all.")
    return lines


def print_preview(previews: list["SourcePreview"], limit: int | None) -> None:
    if not previews:
        return
    print_table([preview.model_dump(exclude={"unreadable"}) for preview in previews])
    reasons = {uri: reason for preview in previews for uri, reason in preview.unreadable.items()}
    for line in _format_unreadable_lines(reasons):
        print_message(line)
    limit_note = f" A backfill would process at most {format_count(limit, 'photo')}." if limit else ""
    print(f"\nNothing was changed.{limit_note}")


def print_summary(summary: "SourceSummary") -> None:
    other_statuses = summary.model_dump(include={"pending", "failed", "archived", "deleted"})
    counts = [f"{count:,} {status}" for status, count in other_statuses.items() if count]
    lines = [f"{summary.source}: " + ", ".join([f"{format_count(summary.tagged, 'photo')} tagged", *counts])]
    if summary.photos_per_second:
        photos = format_count(summary.newly_tagged, "photo")
        lines.append(f"This run: {photos} in {summary.seconds:,.1f} s, {summary.photos_per_second} photos per second")
    elif summary.pending:
        state = "are queued for the workers" if summary.queued else "are left to another backfill"
        lines.append(f"The pending photos {state}. `scenetag status` shows their progress.")
    elif not summary.newly_failed:
        lines.append("Nothing new to tag." if summary.tagged or counts else "There are no photos here.")
    if summary.passed_over:
        kinds = ", ".join(f"{kind} {count:,}" for kind, count in summary.passed_over.items())
        lines.append(f"Passed over, not photos: {kinds}")
    lines += _format_unreadable_lines(summary.unreadable)
    if summary.failed:
        query = "select uri, error from photos where status = 'failed'"
        lines.append(f"Why photos failed: {_format_sql_command(query)}")
    if top_tags := summary.top_tags:
        title = "Top tags, estimated from a sample" if summary.top_tags_estimated else "Top tags"
        lines.append(f"{title}: " + ", ".join(f"{row.tag} {row.photos:,}" for row in top_tags))
        tag = next((row for row in top_tags if row.tag != "person"), top_tags[0]).tag.replace("'", "''")
        query = f"select uri, score from distinct_tags where tag = '{tag}' order by score desc limit 10"
        lines.append(f"Try: {_format_sql_command(query)}")
    print("\n".join(map(escape_control_characters, lines)))
