"""`search` and `eval search`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from scenetag.cli import models
from scenetag.cli import search_options as options
from scenetag.cli.library import open_library
from scenetag.cli.output import AsJson, print_json, print_message, print_table

if TYPE_CHECKING:
    from scenetag.api.results import SearchResults

DEFAULT_LIMIT = 20


def search_photos(
    context: typer.Context,
    text: options.Text = None,
    like: options.Like = None,
    duplicates: Annotated[bool, typer.Option("--duplicates", help="List groups of exact and near copies.")] = False,
    tags: options.Tags = None,
    not_tags: options.NotTags = None,
    min_score: options.MinScore = None,
    since: options.Since = None,
    until: options.Until = None,
    source: options.Source = None,
    near: options.Near = None,
    within: options.Within = None,
    limit: Annotated[
        int | None, typer.Option(min=1, help=f"At most this many photos ({DEFAULT_LIMIT}), or groups of copies (all).")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Find photos by a description, by another photo, by tags, time and place, or find copies."""
    is_similarity_search = text is not None or like is not None
    if duplicates and is_similarity_search:
        raise typer.BadParameter("--duplicates takes filters, but no text and no --like.")
    if not (is_similarity_search or duplicates or any((tags, not_tags, since, until, source, near))):
        raise typer.BadParameter("Say what to find: a text, --like, --duplicates or a filter such as --tag.")
    filters = options.get_filter_arguments(context)
    with open_library() as library:
        if duplicates:
            copies = library.find_duplicates(limit=limit, **filters)
            _print_results(copies, ["group", "score", "exact", "width", "height", "size", "uri"], as_json)
            if not copies:
                print_message("There are no copies.")
            return
        results = library.search_photos(text, like=like, limit=limit or DEFAULT_LIMIT, **filters)
    _print_results(results, ["score" if is_similarity_search or tags else "taken_local", "uri"], as_json)
    if not results:
        hint = f" with a score of {results.min_score:g} or more. --min-score -1 lists the closest"
        print_message(f"No photo matches{hint if text and not results.notes else ''}.")
    elif len(results) == DEFAULT_LIMIT and not (limit or like or as_json):
        print_message(f"These are the first {DEFAULT_LIMIT}. --limit lists more.")
    elif text and min_score is None and len(results) < (limit or DEFAULT_LIMIT) and not as_json:
        print_message(f"No other photo scores {results.min_score:g} or more. A lower --min-score lists weaker matches.")


def _print_results(results: "SearchResults[Any]", columns: list[str], as_json: bool) -> None:
    for note in results.notes:
        print_message(note)
    if as_json:
        print_json(results)
    elif results:
        print_table([dict(match) for match in results], columns=columns, decimals=3)


@models.evaluate.command("search")
def evaluate_search(
    path: Annotated[Path, typer.Argument(help="A COCO JSON file with captions, or its photos' directory.")],
    limit: models.Limit = None,
    as_json: AsJson = False,
) -> None:
    """How often a caption finds its own photo first, or among the first 5 or 10, in percent."""
    from scenetag.pipeline.settings import load_settings
    from scenetag.workers.training.features import FeatureCache
    from scenetag.workers.training.siglip.datasets import read_captions
    from scenetag.workers.training.siglip.evaluate import evaluate_search

    captions = read_captions(path, limit=limit)
    rows = evaluate_search(FeatureCache(load_settings()), captions)
    (print_json if as_json else print_table)(rows)


COMMANDS = {"search": search_photos}
