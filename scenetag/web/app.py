"""The web application."""

import importlib.metadata
from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException

from scenetag.api.library import Library
from scenetag.pipeline.errors import InvalidArgumentError, PhotoError, PhotoNotFoundError, ScenetagError
from scenetag.web import api, pages
from scenetag.web.access import AccessMiddleware
from scenetag.web.gallery import Gallery


def create_app(library: Library, *, token: str) -> FastAPI:
    # FastAPI's own documentation pages load their scripts from the internet.
    app = FastAPI(title="scenetag", version=importlib.metadata.version("scenetag"), docs_url=None, redoc_url=None)
    app.state.gallery = Gallery(library)
    app.middleware("http")(AccessMiddleware(token))
    app.include_router(api.router)
    app.include_router(pages.router)
    app.mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))
    for error_type in (ScenetagError, RequestValidationError, HTTPException):
        app.add_exception_handler(error_type, _render_error)
    return app


def _render_error(request: Request, error: Exception) -> Response:
    match error:
        case RequestValidationError():
            first_error = error.errors()[0]
            status, detail = 422, f"{first_error['loc'][-1]}: {first_error['msg']}."
        case HTTPException():
            status, detail = error.status_code, f"{error.detail}."
        case PhotoError():
            status, detail = 404, f"The photo cannot be shown: {error}."
        case InvalidArgumentError():
            status, detail = 422, str(error)
        case _:
            status, detail = 404 if isinstance(error, PhotoNotFoundError) else 503, str(error)
    if request.url.path.startswith("/api/"):
        return JSONResponse({"detail": detail}, status)
    return pages.render_page("problem", status, detail=detail)
