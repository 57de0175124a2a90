"""Searching. `build_query` is the one place where a caller's arguments become a `Query`."""

import os
from collections.abc import Sequence
from datetime import date
from pathlib import Path
from typing import TypedDict

from scenetag.api.arguments import Location
from scenetag.api.context import Context
from scenetag.api.results import Duplicate, Facets, Match, SearchResults
from scenetag.api.tagger import Tagger
from scenetag.pipeline.errors import InvalidQueryError, PhotoNotFoundError, UnreadablePhotoError
from scenetag.pipeline.progress import get_progress_callback
from scenetag.pipeline.search import duplicates, facets
from scenetag.pipeline.search.query import Filters, Query, QueryEmbedding, parse_filters
from scenetag.pipeline.search.ranking import find_photos
from scenetag.pipeline.search.vectors import (
    build_missing_embedding_error,
    find_photo_id,
    format_vector,
    get_stored_embedding,
)
from scenetag.pipeline.sources import list_candidate_uris
from scenetag.workers.models.backbones import SIGLIP

DEFAULT_LIMIT = 20


class FilterArguments(TypedDict, total=False):
    """The keyword arguments that every search method takes. None means no filter. See docs/search.md."""

    tags: Sequence[str] | None
    not_tags: Sequence[str] | None
    min_score: float | None
    since: str | date | None
    until: str | date | None
    source: Location | None
    near: str | tuple[float, float] | None
    within_km: float | None


def build_filters(arguments: FilterArguments) -> Filters:
    # A misspelt filter must not widen the search.
    if unknown := arguments.keys() - FilterArguments.__optional_keys__:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    tags, not_tags = (
        [names] if isinstance(names, str) else names or ()
        for names in (arguments.get("tags"), arguments.get("not_tags"))
    )
    since, until = (
        f"{day:%Y-%m-%d}" if isinstance(day, date) else day for day in (arguments.get("since"), arguments.get("until"))
    )
    source, near = arguments.get("source"), arguments.get("near")
    return parse_filters(
        tags=tags,
        not_tags=not_tags,
        since=since,
        until=until,
        source=None if source is None else os.fspath(source),
        near=near if near is None or isinstance(near, str) else ",".join(map(str, near)),
        within_km=arguments.get("within_km"),
    )


def build_query(context: Context, text: str | None, like: Location | int | None, arguments: FilterArguments) -> Query:
    filters = build_filters(arguments)
    if text is not None and like is not None:
        raise InvalidQueryError("Search by a text or by a photo, not both.")
    embedding = None
    if text is not None:
        context.get_database()  # Fails on an unreachable database before the text encoder is downloaded.
        embedding = context.text_embedder.embed_text(text)
    elif like is not None:
        embedding = _embed_photo(context, like)
    return Query(filters, embedding, arguments.get("min_score"))


def _embed_photo(context: Context, photo: Location | int) -> QueryEmbedding:
    """Returns the photo's stored embedding, or else computes that of the local file."""
    database = context.get_database()
    if isinstance(photo, int):
        if embedding := get_stored_embedding(database, photo):
            return embedding
        raise PhotoNotFoundError("The library has no such photo with a search embedding.")
    candidate_uris = list_candidate_uris(os.fspath(photo))
    with database.open_transaction() as connection:
        photo_id = find_photo_id(connection, candidate_uris)
    if photo_id is not None and (embedding := get_stored_embedding(database, photo_id)):
        return embedding
    if Path(photo).expanduser().is_file():
        return QueryEmbedding(_embed_file(context, photo), SIGLIP.version, photo_id=photo_id)
    if photo_id is not None:
        raise build_missing_embedding_error(candidate_uris[0])
    raise PhotoNotFoundError(f"{photo} is neither a photo of the library nor a local file.")


def _embed_file(context: Context, path: Location) -> str:
    with Tagger(
        context.settings, models=["search"], components=context.components, on_progress=get_progress_callback()
    ) as tagger:
        (result,) = tagger.tag_photos([path], embeddings=True)
    if result.error:
        raise UnreadablePhotoError(f"Cannot search by {path}: {result.error}.")
    return format_vector(result.embeddings["search"])


def search_photos(context: Context, query: Query, *, limit: int, offset: int) -> SearchResults[Match]:
    if query.embedding and not context.has_run_search_maintenance:
        context.run_search_maintenance()
    page = find_photos(context.get_database(), query, limit=limit, offset=offset)
    return SearchResults(map(Match.model_validate, page.photos), notes=page.notes, min_score=query.effective_min_score)


def find_duplicates(context: Context, arguments: FilterArguments, *, limit: int | None) -> SearchResults[Duplicate]:
    filters, min_score = build_filters(arguments), arguments.get("min_score")
    min_score = duplicates.NEAR_COPY_SCORE if min_score is None else min_score
    page = duplicates.find_duplicates(context.get_database(), filters, min_score=min_score, groups=limit)
    return SearchResults(map(Duplicate.model_validate, page.photos), notes=page.notes, min_score=min_score)


def count_facets(context: Context, query: Query) -> Facets:
    return Facets.model_validate(vars(facets.count_facets(context.get_database(), query)))
