"""Custom tags."""

import math
import os
from collections.abc import Callable, Sequence

from scenetag.api.arguments import Location
from scenetag.api.context import Context
from scenetag.api.results import CustomTag, TeachResult
from scenetag.pipeline.errors import InvalidArgumentError, ScenetagError
from scenetag.pipeline.search import custom_tags
from scenetag.pipeline.sources import list_candidate_uris
from scenetag.workers.models.backbones import SIGLIP
from scenetag.workers.search.custom_tags import fit_rule


def teach_tag(
    context: Context,
    name: str,
    *,
    text: str | None,
    examples: Sequence[Location],
    threshold: float | None,
    dry_run: bool,
    confirm: Callable[[TeachResult], bool] | None,
) -> TeachResult:
    tag = custom_tags.validate_tag_name(name)
    if (text is None) != bool(examples):
        raise InvalidArgumentError("Teach a tag either by a text or by examples.")
    if threshold is not None and not math.isfinite(threshold):
        raise InvalidArgumentError(f"The threshold must be a finite number, not {threshold}.")
    database = context.get_database()
    custom_tags.require_version(database, SIGLIP.version)
    locations = [examples] if isinstance(examples, str | os.PathLike) else examples
    candidate_uris = [list_candidate_uris(os.fspath(location)) for location in locations]
    content_ids = custom_tags.find_example_contents(database, candidate_uris, SIGLIP.version)
    definition = custom_tags.CustomTagDefinition(tag, text, content_ids, threshold)
    if not (rule := fit_rule(database, context.text_embedder, definition)):
        raise ScenetagError("The examples were removed from the library concurrently. Name photos of the library.")
    preview = TeachResult(tag=tag, threshold=rule.threshold, applied=False, **custom_tags.preview_rule(database, rule))
    if dry_run or (confirm and not confirm(preview)):
        return preview
    custom_tags.store_custom_tag(database, definition, rule)
    return preview.model_copy(update={"applied": True})


def list_custom_tags(context: Context) -> list[CustomTag]:
    context.run_search_maintenance()
    return [CustomTag(**row) for row in custom_tags.list_custom_tags(context.get_database())]


def remove_custom_tag(context: Context, name: str) -> None:
    tag = custom_tags.validate_tag_name(name)
    custom_tags.remove_custom_tag(context.get_database(), tag)
