"""`show`, `tags` and `sql`."""

import signal
import subprocess
from typing import TYPE_CHECKING, Annotated

import typer

from scenetag.cli.library import open_library
from scenetag.cli.output import AsJson, format_cell, print_json, print_message, print_sections, print_table

if TYPE_CHECKING:
    from scenetag.pipeline.db.connections import Database


def show_photo(
    uri: Annotated[str, typer.Argument(help="A file's path, or s3://bucket/key.")], as_json: AsJson = False
) -> None:
    """Print all that is known of one photo."""
    with open_library() as library:
        details = library.get_photo(uri)
    photo = details.model_dump(exclude={"scenes": {"__all__": {"tag"}}})
    if as_json:
        print_json(photo)
        return
    sections = {name: value for name, value in photo.items() if isinstance(value, list)}
    for name, value in photo.items():
        if name not in sections and value is not None:
            print(f"{name:<12} {format_cell(value)}")
    tags = [{"kind": ", ".join(row.kinds), "tag": row.tag, "score": row.score} for row in details.list_distinct_tags()]
    print_sections(sections | {"tags": tags, "groups": []})


def list_tags(as_json: AsJson = False) -> None:
    """List every tag with its number of photos."""
    with open_library() as library:
        rows = [dict(count) for count in library.count_tags()]
    if as_json:
        print_json(rows)
    else:
        print_table(rows, columns=["tag", "kind", "photos"])


def run_sql(
    query: Annotated[str | None, typer.Argument(help="Sent as it is. Without it, psql opens.")] = None,
    as_json: AsJson = False,
) -> None:
    """Run SQL on the relations photos, tags, vocabulary, scenes, detections and embeddings."""
    from scenetag.pipeline.ledger import queries

    if query is None and as_json:
        raise typer.BadParameter("--json needs a query")
    with open_library() as library:
        database = library.get_database()
        if query is None:
            raise typer.Exit(_run_psql(database))
        columns, rows, status_message = queries.run_sql(database, query)
    if as_json:
        print_json(rows)
    elif columns:
        print_table(rows, columns=columns)
    if not columns:
        print_message(status_message)


def _run_psql(database: "Database") -> int:
    from scenetag.pipeline.db.clients import build_client_arguments, find_client_program

    address, environment = build_client_arguments(database.url)
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is for psql.
    return subprocess.call([find_client_program("psql", any_version=True), address], env=environment)


COMMANDS = {"show": show_photo, "tags": list_tags, "sql": run_sql}
