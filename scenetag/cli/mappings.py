"""`tag-mapping`: renaming and disabling tags."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from scenetag.cli.library import open_library
from scenetag.cli.output import AsJson, print_json, print_message, print_result
from scenetag.pipeline.formatting import format_count


def configure_tag_mapping(
    file: Annotated[
        Path | None,
        typer.Argument(help="A CSV of `tag,new_tag` lines that replaces the mapping. An empty new_tag disables."),
    ] = None,
    disable: Annotated[
        list[str] | None, typer.Option(metavar="TAG", help="Remove this tag from every photo. May be repeated.")
    ] = None,
    rename: Annotated[
        tuple[str, str] | None, typer.Option(metavar="TAG NEW_TAG", help="Rename a tag, or merge it into another.")
    ] = None,
    restore: Annotated[
        list[str] | None, typer.Option(metavar="TAG", help="Undo the change to this tag. May be repeated.")
    ] = None,
    reset: Annotated[bool, typer.Option("--reset", help="Undo every change.")] = False,
    as_json: AsJson = False,
) -> None:
    """Print the renamed and disabled tags, or change them. Tags are updated at once, and no photo is read."""
    from scenetag.pipeline.tags.names import normalize_tag_name
    from scenetag.pipeline.tags.tag_mapping import TAG_MAPPING_FORMAT

    changes: list[tuple[str, str | None]] = [(tag, None) for tag in disable or ()]
    changes += [(tag, normalize_tag_name(tag)) for tag in restore or ()] + ([rename] if rename else [])
    if sum(map(bool, (file, changes, reset))) > 1:
        raise typer.BadParameter("give a file, or --reset, or changes such as --disable")
    if len(dict(changes)) < len(set(changes)):
        raise typer.BadParameter("a tag takes one change")
    if rename and not rename[1].strip():
        raise typer.BadParameter("the new name is empty; --disable removes a tag")
    with open_library() as library:
        if file or reset or changes:
            result = library.update_tag_mapping(dict(changes)) if changes else library.set_tag_mapping(file)
            for note in result.notes:
                print_message(note)
            photos = format_count(result.refreshed_photos, "photo")
            text = f"Tags renamed: {result.renamed_tags}. Disabled: {result.disabled_tags}. Tags of {photos} redone."
            print_result(result, text, as_json=as_json)
            return
        mapping = library.get_tag_mapping()
    if as_json:
        print_json([{"tag": tag, "new_tag": new_tag} for tag, new_tag in mapping.items()])
    else:
        TAG_MAPPING_FORMAT.write_rows(mapping, sys.stdout)


COMMANDS = {"tag-mapping": configure_tag_mapping}
