"""`mapping`, `retry`, `forget`, `relocate`, `migrate`, `backup`, `restore` and `db`."""

import contextlib
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from scenetag.cli.library import open_library
from scenetag.cli.output import AsJson, print_json, print_message, print_result
from scenetag.pipeline.errors import ScenetagError
from scenetag.pipeline.formatting import escape_control_characters, format_count


def configure_mapping(
    file: Annotated[
        Path | None, typer.Argument(help="A CSV of `category,tag` lines that override the shipped mapping.")
    ] = None,
    reset: Annotated[bool, typer.Option("--reset", help="Return to the shipped mapping.")] = False,
    as_json: AsJson = False,
) -> None:
    """Print the Scene mapping, or change it. Scene tags are updated at once, and no photo is read."""
    from scenetag.pipeline.tags.taxonomy import write_mapping

    if file and reset:
        raise typer.BadParameter("give a file or --reset, not both")
    with open_library() as library:
        if file or reset:
            result = library.set_scene_mapping(file)
            photos = format_count(result.refreshed_photos, "photo")
            text = f"Categories changed: {result.changed_categories}. Scene tags of {photos} redone."
            print_result(result, text, as_json=as_json)
            return
        mapping = library.get_scene_mapping()
    if as_json:
        print_json([{"category": category, "tag": tag or None} for category, tag in mapping.items()])
    else:
        write_mapping(mapping, sys.stdout)


def retry_photos(
    source: Annotated[str | None, typer.Argument(help="Only the photos under this directory or prefix.")] = None,
    as_json: AsJson = False,
) -> None:
    """Make failed photos pending again, for the workers or the next `run`."""
    with open_library() as library:
        count = library.retry_failed_photos(source)
    print_result({"requeued": count}, f"{format_count(count, 'failed photo')} made pending.", as_json=as_json)


def forget_photos(
    source: Annotated[str | None, typer.Argument(help="A known directory or s3://bucket/prefix.")] = None,
    deleted: Annotated[bool, typer.Option("--deleted", help="Only the photos whose status is deleted.")] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask.")] = False,
    as_json: AsJson = False,
) -> None:
    """Remove a source's rows, or those of deleted photos. No file is touched."""
    with open_library() as library:
        uri = None if source is None else library.resolve_source(source)

        def describe_photos(count: int) -> str:
            if deleted or uri is None:
                return format_count(count, "deleted photo")
            return f"{escape_control_characters(uri)} and {format_count(count, 'photo')} of it"

        if not yes:
            count = library.forget_photos(source, only_deleted=deleted, dry_run=True)
            typer.confirm(f"Forget {describe_photos(count)}, with the tags?", abort=True, err=True)
        count = library.forget_photos(source, only_deleted=deleted)
    print_result({"forgotten": count}, f"Forgot {describe_photos(count)}.", as_json=as_json)


def relocate_source(
    old: Annotated[str, typer.Argument(metavar="OLD", help="The directory or s3://bucket/prefix that has moved.")],
    new: Annotated[str, typer.Argument(metavar="NEW", help="Its current location.")],
    endpoint_url: Annotated[str | None, typer.Option(help="The S3 endpoint of NEW.")] = None,
    as_json: AsJson = False,
) -> None:
    """Record that photos have moved. They keep their ids and tags, and none is read."""
    with open_library() as library:
        result = library.relocate_source(old, new, endpoint_url=endpoint_url)
    text = f"Relocated {format_count(result.photos, 'photo')} from {result.old} to {result.new}."
    if result.missing:
        text += f" Not found there: {result.missing:,}, which the next scan marks deleted."
    print_result(result, text, as_json=as_json)


def migrate_database(as_json: AsJson = False) -> None:
    """Create the database's tables, or upgrade them to this release."""
    with open_library() as library:
        revision = library.migrate_database()
    print_result({"revision": revision}, f"The schema is at revision {revision}.", as_json=as_json)


def create_backup(file: Annotated[Path, typer.Argument(help="A new file.")], as_json: AsJson = False) -> None:
    """Write the whole database to a file, in pg_dump's custom format. Workers may keep running."""
    with open_library() as library:
        size = library.create_backup(file)
    print_result({"file": str(file), "bytes": size}, f"Wrote {file} ({size / 1e6:,.1f} MB).", as_json=as_json)


def restore_backup(
    file: Annotated[Path, typer.Argument(help="A file that `backup` wrote.")], as_json: AsJson = False
) -> None:
    """Load a backup into a database that has no scenetag tables, and upgrade it to this release."""
    with open_library() as library:
        count = library.restore_backup(file)
    print_result({"photos": count}, f"Restored {format_count(count, 'photo')}.", as_json=as_json)


def serve_database(as_json: AsJson = False) -> None:
    """Print the embedded Postgres's URL, and keep it running for other SQL clients until Ctrl-C."""
    from scenetag.pipeline.db.connections import format_libpq_url

    with open_library() as library:
        if library.settings.database_url:
            raise ScenetagError(
                "SCENETAG_DATABASE_URL is set, so the embedded Postgres is not in use. Connect to that URL."
            )
        url = format_libpq_url(library.get_database().url)
        with contextlib.suppress(KeyboardInterrupt):
            print_result({"url": url}, url, as_json=as_json)
            print_message("The embedded Postgres stays up until you press Ctrl-C.")
            signal.pause()


COMMANDS = {
    "mapping": configure_mapping,
    "retry": retry_photos,
    "forget": forget_photos,
    "relocate": relocate_source,
    "migrate": migrate_database,
    "backup": create_backup,
    "restore": restore_backup,
    "db": serve_database,
}
