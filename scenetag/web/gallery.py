"""The gallery's state: a `Library`, a cache of slow facet counts, and the image renderer."""

import threading
import time
from typing import Annotated, NamedTuple

import cachetools
from fastapi import Depends, Request

from scenetag.api.library import Library
from scenetag.api.results import Facets, Match, SearchResults
from scenetag.pipeline.errors import PhotoNotFoundError
from scenetag.web.images import ImageRenderer
from scenetag.web.responses import PhotoDetails
from scenetag.web.search_parameters import SearchParameters

SIMILAR_PHOTO_COUNT = 12
# A count that took over SLOW_COUNT_SECONDS is cached for TTL_FACTOR times its duration.
SLOW_COUNT_SECONDS, TTL_FACTOR = 0.25, 30
FACET_CACHE_SIZE = 256


class _TimedFacets(NamedTuple):
    facets: Facets
    seconds: float


def _get_expiry_time(_: object, entry: _TimedFacets, now: float) -> float:
    return now + TTL_FACTOR * entry.seconds if entry.seconds > SLOW_COUNT_SECONDS else now


class Gallery:
    def __init__(self, library: Library) -> None:
        self.library = library
        self.images = ImageRenderer(library.get_database(), library.settings)
        self._get_timed_facets = cachetools.cached(
            cachetools.TLRUCache(FACET_CACHE_SIZE, _get_expiry_time),
            key=lambda parameters: parameters.model_dump_json(exclude={"limit", "offset"}),
            lock=threading.Lock(),
        )(self._time_facet_count)

    def search_photos(self, parameters: SearchParameters) -> SearchResults[Match]:
        return self.library.search_photos(
            parameters.q, like=parameters.like, limit=parameters.limit, offset=parameters.offset, **parameters.filters
        )

    def count_facets(self, parameters: SearchParameters) -> Facets:
        return self._get_timed_facets(parameters).facets

    def get_photo(self, photo_id: int) -> PhotoDetails:
        photo = self.library.get_photo(photo_id)
        try:
            similar: list[Match] = self.library.search_photos(like=photo_id, limit=SIMILAR_PHOTO_COUNT)
        except PhotoNotFoundError:  # The photo has no search embedding.
            similar = []
        return PhotoDetails(**dict(photo), similar=similar)

    def _time_facet_count(self, parameters: SearchParameters) -> _TimedFacets:
        start_time = time.monotonic()
        facets = self.library.count_facets(parameters.q, like=parameters.like, **parameters.filters)
        return _TimedFacets(facets, time.monotonic() - start_time)


def _get_gallery(request: Request) -> Gallery:
    gallery: Gallery = request.app.state.gallery
    return gallery


GalleryDependency = Annotated[Gallery, Depends(_get_gallery)]
