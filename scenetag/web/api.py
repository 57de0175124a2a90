"""The JSON API, and the images."""

from typing import Annotated

from fastapi import APIRouter, Query, Response

from scenetag.api.results import Facets, LibraryStatus
from scenetag.web import responses
from scenetag.web.gallery import GalleryDependency
from scenetag.web.search_parameters import PhotoId, SearchParameters

router = APIRouter(prefix="/api", responses={status: {"model": responses.Problem} for status in (404, 422, 503)})


class _ImageResponse(Response):
    def __init__(self, content: bytes, status_code: int = 200) -> None:
        # The pages put the content's hash in the address, so a changed photo is fetched again.
        super().__init__(content, status_code, {"Cache-Control": "private, max-age=86400"})


class Jpeg(_ImageResponse):
    media_type = "image/jpeg"


class Png(_ImageResponse):
    media_type = "image/png"


@router.get("/photos")
def search_photos(gallery: GalleryDependency, parameters: Annotated[SearchParameters, Query()]) -> responses.Matches:
    """The matching photos, best first. With nothing to score them by, newest first."""
    results = gallery.search_photos(parameters)
    return responses.Matches(photos=results, notes=results.notes)


@router.get("/facets")
def count_facets(gallery: GalleryDependency, parameters: Annotated[SearchParameters, Query()]) -> Facets:
    """How many photos match, and how many of them have each tag. A similarity search counts its best 500.

    With `estimated`, the numbers are scaled from a random sample of the matches.
    """
    return gallery.count_facets(parameters)


@router.get("/photos/{photo_id}")
def get_photo(gallery: GalleryDependency, photo_id: PhotoId) -> responses.PhotoDetails:
    return gallery.get_photo(photo_id)


@router.get("/photos/{photo_id}/thumbnail", response_class=Jpeg)
def get_thumbnail(gallery: GalleryDependency, photo_id: PhotoId) -> Response:
    return Jpeg(gallery.images.get_thumbnail(photo_id))


@router.get("/photos/{photo_id}/preview", response_class=Jpeg)
def get_preview(gallery: GalleryDependency, photo_id: PhotoId) -> Response:
    return Jpeg(gallery.images.render_preview(photo_id))


@router.get("/photos/{photo_id}/activation", response_class=Png)
def get_activation(gallery: GalleryDependency, photo_id: PhotoId, category: str) -> Response:
    """Where a Places365 category was seen, as a half-transparent image to stretch over the photo."""
    return Png(gallery.images.render_activation(photo_id, category))


@router.get("/status")
def get_status(gallery: GalleryDependency) -> LibraryStatus:
    return gallery.library.get_status()
