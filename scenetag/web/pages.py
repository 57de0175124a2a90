"""The pages. Jinja escapes every value, so a file's name or EXIF is only ever text."""

from typing import Annotated, Any

import jinja2
from fastapi import APIRouter, Query
from fastapi.responses import HTMLResponse, RedirectResponse

from scenetag.pipeline.formatting import escape_control_characters, format_count
from scenetag.pipeline.search.facets import RANKED_PHOTOS
from scenetag.web.gallery import GalleryDependency
from scenetag.web.search_parameters import PhotoId, SearchParameters

router = APIRouter(include_in_schema=False)

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters.update(
    format_count=format_count,
    printable=escape_control_characters,
    number="{:,}".format,
    percent="{:.0%}".format,
    share="{:.2%}".format,
    file_name=lambda uri: escape_control_characters(uri.rpartition("/")[2]),
)
_templates.globals.update(empty_search=SearchParameters(), ranked_photos=RANKED_PHOTOS)


def render_page(name: str, status_code: int = 200, **values: Any) -> HTMLResponse:
    return HTMLResponse(
        _templates.get_template(f"{name}.html").render({"parameters": SearchParameters(), **values}), status_code
    )


@router.get("/")
def render_grid(gallery: GalleryDependency, parameters: Annotated[SearchParameters, Query()]) -> HTMLResponse:
    results = gallery.search_photos(parameters)
    next_offset = parameters.offset + parameters.limit
    photos, has_more = list(results), len(results) == parameters.limit
    if parameters.q or parameters.like is not None:
        photos, has_more = photos[: max(0, RANKED_PHOTOS - parameters.offset)], has_more and next_offset < RANKED_PHOTOS
    next_page_url = parameters.build_url(offset=next_offset) if has_more else None
    return render_page("grid", parameters=parameters, photos=photos, notes=results.notes, next_page_url=next_page_url)


@router.get("/filter")
def apply_filters(parameters: Annotated[SearchParameters, Query()]) -> RedirectResponse:
    """The target of the filter form, which is the only place where an empty `source` means no filter."""
    return RedirectResponse(parameters.build_url(source=(parameters.source or "").strip() or None), 303)


@router.get("/facets")
def render_facets(gallery: GalleryDependency, parameters: Annotated[SearchParameters, Query()]) -> HTMLResponse:
    """Part of the grid's page. It is fetched separately, since counting a large library takes longer than the grid."""
    return render_page("facets", parameters=parameters, facets=gallery.count_facets(parameters))


@router.get("/photos/{photo_id}")
def render_photo(gallery: GalleryDependency, photo_id: PhotoId) -> HTMLResponse:
    return render_page("photo", photo=gallery.get_photo(photo_id))


@router.get("/status")
def render_status(gallery: GalleryDependency) -> HTMLResponse:
    return render_page("status", status=gallery.library.get_status())
