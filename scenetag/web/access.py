"""Access control. The photos are private, and every local user and every open web page can reach loopback."""

import contextlib
import hashlib
import hmac
import logging
import os
import re
import secrets
import stat
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, urlencode

from fastapi import Request, Response
from fastapi.responses import PlainTextResponse, RedirectResponse

from scenetag.pipeline.atomic_files import write_atomically
from scenetag.pipeline.errors import ScenetagError
from scenetag.pipeline.settings import Settings
from scenetag.web.pages import render_page

TOKEN_VARIABLE = "SCENETAG_GALLERY_TOKEN"
TOKEN_FILE_NAME = "gallery-token"
MIN_TOKEN_CHARACTERS = 16
# The longest lifetime that browsers accept.
COOKIE_SECONDS = 400 * 86_400

_TOKEN = re.compile(rf"[A-Za-z0-9._~-]{{{MIN_TOKEN_CHARACTERS},}}")
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
# The sign-in page needs these, and they contain nothing of the library.
_PUBLIC_PATHS = ("/static/gallery.css", "/static/icon.svg")

log = logging.getLogger(__name__)


def resolve_token(settings: Settings) -> str:
    """Returns the configured token, or else the one in the token file, which is created if necessary."""
    if settings.gallery_token:
        if not _TOKEN.fullmatch(token := settings.gallery_token.get_secret_value()):
            raise ScenetagError(f"{TOKEN_VARIABLE} needs {MIN_TOKEN_CHARACTERS} or more letters, digits or any of ._~-")
        return token
    path = settings.home / TOKEN_FILE_NAME
    if stored_token := _read_private_token(path):
        return stored_token
    token = secrets.token_urlsafe(24)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(path, private=True) as partial:
            partial.write_text(f"{token}\n")
    except OSError as error:
        log.warning("Cannot write %s: %s. Set %s for a token that lasts.", path, error.strerror, TOKEN_VARIABLE)
    return token


def _read_private_token(path: Path) -> str | None:
    """Returns None also if another user owns the file or has access to it."""
    with contextlib.suppress(OSError), path.open(errors="replace") as file:
        status, token = os.fstat(file.fileno()), file.read().strip()
        if status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
            return token if _TOKEN.fullmatch(token) else None
    return None


@dataclass(frozen=True)
class AccessMiddleware:
    """Requires `token` as a bearer token, a cookie or the query parameter `token`."""

    token: str

    async def __call__(self, request: Request, call_next: Callable[[Request], Awaitable[Response]]) -> Response:
        response = self._check_access(request) or await call_next(request)
        response.headers.update(_HEADERS)
        response.headers.setdefault("Cache-Control", "private, no-cache")
        return response

    def _is_valid_token(self, candidate: str) -> bool:
        return hmac.compare_digest(candidate.strip().encode(errors="replace"), self.token.encode())

    def _check_access(self, request: Request) -> Response | None:
        path: str = request.scope["path"]
        is_page = not path.startswith(("/api/", "/openapi.json"))
        other_parameters = [item for item in request.query_params.multi_items() if item[0] != "token"]
        # Browsers share cookies between ports, so each token has a cookie of its own.
        cookie = f"scenetag_{hashlib.sha256(self.token.encode()).hexdigest()[:6]}"
        if self._is_valid_token(request.query_params.get("token", "")):
            if not is_page:
                return None
            # The redirect takes the token out of the address bar. A path that began with // would name another host.
            location = f"/{quote(path.lstrip('/'))}?{urlencode(other_parameters)}".removesuffix("?")
            response = RedirectResponse(location, 303)
            is_https = request.url.scheme == "https"
            response.set_cookie(cookie, self.token, COOKIE_SECONDS, httponly=True, samesite="lax", secure=is_https)
            return response
        if path in _PUBLIC_PATHS or self._is_valid_token(request.headers.get("authorization", "")[len("Bearer ") :]):
            return None
        if self._is_valid_token(request.cookies.get(cookie, "")):
            # A page on another port sends the cookie too. It may link here, but not time hidden searches.
            is_cross_site = request.headers.get("sec-fetch-site") in ("cross-site", "same-site")
            if is_cross_site and request.headers.get("sec-fetch-dest") != "document":
                return PlainTextResponse("Other sites may not embed the gallery.\n", 403)
            return None
        refusal = (
            render_page("sign_in", 401, other_parameters=other_parameters, is_retry="token" in request.query_params)
            if is_page
            else PlainTextResponse("Send the token that `scenetag serve` printed as `Authorization: Bearer`.\n", 401)
        )
        refusal.headers["WWW-Authenticate"] = "Bearer"
        return refusal
