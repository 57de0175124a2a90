"""`teach`."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from scenetag.cli.library import open_library
from scenetag.cli.output import AsJson, print_json, print_message, print_table
from scenetag.pipeline.formatting import escape_control_characters, format_count

if TYPE_CHECKING:
    from scenetag.api.results import TeachResult


def teach_tag(
    name: Annotated[str | None, typer.Argument(help="The tag. Teaching it again replaces it.")] = None,
    uris: Annotated[list[str] | None, typer.Argument(metavar="URI", help="The examples.")] = None,
    text: Annotated[str | None, typer.Option(help="Teach by a description, in any language.")] = None,
    examples: Annotated[bool, typer.Option("--examples", help="Teach by the library's photos named next.")] = False,
    threshold: Annotated[float | None, typer.Option(help="The lowest similarity that gets the tag.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only preview the matches.")] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask. Without a terminal it never does.")] = False,
    list_all: Annotated[bool, typer.Option("--list", help="List the taught tags.")] = False,
    remove: Annotated[bool, typer.Option("--remove", help="Remove the taught tag from every photo.")] = False,
    as_json: AsJson = False,
) -> None:
    """Make a tag of your own from a text or from examples. No photo is read again."""
    if [text is not None, examples, list_all, remove].count(True) != 1 or examples != bool(uris):
        raise typer.BadParameter("Give NAME --text TEXT, NAME --examples URI..., NAME --remove, or --list.")
    if list_all:
        return _list_tags(as_json)
    if remove:
        if dry_run:
            raise typer.BadParameter("--dry-run is for teaching. `teach --list` shows what --remove would remove.")
        return _remove_tag(name or "", as_json)

    def confirm_preview(preview: "TeachResult") -> bool:
        if not as_json:
            _print_preview(preview)
        if sys.stdin.isatty() and not (dry_run or yes or as_json):
            typer.confirm("Give them the tag?", default=True, abort=True, err=True)
        return not dry_run

    with open_library() as library:
        result = library.teach_tag(
            name or "", text=text, examples=uris or (), threshold=threshold, confirm=confirm_preview
        )
    if as_json:
        print_json(result)
    elif result.applied:
        print(f"Taught {escape_control_characters(result.tag)}. Photos tagged later get it too.")


def _print_preview(preview: "TeachResult") -> None:
    sections = {"Best matches": preview.best, "Weakest matches": preview.weakest, "Nearest misses": preview.missed}
    for title, photos in sections.items():
        if photos:
            print(title)
            print_table([dict(photo) for photo in photos], columns=["similarity", "uri"], decimals=3)
            print()
    matches = f"{format_count(preview.photos, 'photo')} with a similarity of {preview.threshold:g} or more"
    print(f"Matches: {matches}. --threshold changes that minimum.", flush=True)


def _list_tags(as_json: bool) -> None:
    with open_library() as library:
        tags = library.list_custom_tags()
    if as_json:
        print_json(tags)
    elif tags:
        print_table([dict(tag) for tag in tags], decimals=3)
    else:
        print_message('Nothing is taught yet. Try: scenetag teach sunset --text "a sunset"')


def _remove_tag(name: str, as_json: bool) -> None:
    with open_library() as library:
        library.remove_custom_tag(name)
    if as_json:
        print_json({"removed": name.strip()})
    else:
        print(f"Removed {escape_control_characters(name.strip())}.")


COMMANDS = {"teach": teach_tag}
