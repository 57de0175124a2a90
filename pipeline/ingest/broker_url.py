"""Parses SCENETAG_BROKER_URL once for redis-py and Celery, whose own parsers accept different options."""

import contextlib
import inspect
import os
import ssl
from typing import Any
from urllib.parse import urlsplit

import redis.connection

from scenetag.pipeline.errors import ScenetagError
from scenetag.pipeline.settings import Settings

TIMEOUT_SECONDS = 5
# The options that kombu takes as `broker_transport_options`.
TRANSPORT_OPTIONS = (
    "socket_timeout",
    "socket_connect_timeout",
    "socket_keepalive",
    "health_check_interval",
    "retry_on_timeout",
    "max_connections",
    "client_name",
)

_TLS_OPTIONS = [name for name in inspect.signature(redis.SSLConnection).parameters if name.startswith("ssl_")]
_ADDRESS_OPTIONS = ("connection_class", "host", "port", "db", "username", "password")
_CLIENT_OPTIONS = ("protocol", "socket_read_size", "retry_on_error")
_KOMBU_ALIASES = {"virtual_host": "db", "connect_timeout": "socket_connect_timeout"}
_VERIFY_MODES = {"none": ssl.CERT_NONE, "optional": ssl.CERT_OPTIONAL, "required": ssl.CERT_REQUIRED}


def parse_broker_url(settings: Settings) -> dict[str, Any]:
    """Returns the arguments of a `redis.ConnectionPool`. No error message contains any part of the password."""
    options = _parse_options(settings.broker_url.get_secret_value().strip() if settings.broker_url else "")
    if unknown := options.keys() - {*TRANSPORT_OPTIONS, *_TLS_OPTIONS, *_ADDRESS_OPTIONS, *_CLIENT_OPTIONS}:
        raise ScenetagError(f"SCENETAG_BROKER_URL has the unsupported option {min(unknown)!r}. Remove it.")
    if options.get("connection_class") is redis.SSLConnection:
        _normalize_tls_options(options)
    elif tls_options := options.keys() & _TLS_OPTIONS:
        raise ScenetagError(f"SCENETAG_BROKER_URL has the TLS option {min(tls_options)}, so it must begin rediss://.")
    timeouts = {"socket_timeout": TIMEOUT_SECONDS, "socket_connect_timeout": TIMEOUT_SECONDS}
    return {"host": "localhost", "port": 6379, "db": 0, **timeouts, **options}


def _parse_options(url: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        # An unescaped # or ? in the password would put its start in the address, and so in error messages.
        is_well_formed = parts.port != 0 and "@" not in parts.query + parts.fragment
        if parts.scheme in ("redis", "rediss") and is_well_formed and parts.path.strip("/0123456789") == "":
            fields = (field.partition("=") for field in parts.query.split("&"))
            query = "&".join(f"{_KOMBU_ALIASES.get(name, name)}={value}" for name, _, value in fields)
            try:
                normalized_url = f"{parts.scheme}://{parts.netloc}{parts.path}?{query}"
                return dict(redis.connection.parse_url(normalized_url))  # type: ignore[no-untyped-call]
            except ValueError as error:  # Its message names the option, and no value.
                raise ScenetagError(f"SCENETAG_BROKER_URL is wrong: {error}") from None
    raise ScenetagError(
        "SCENETAG_BROKER_URL must name a Redis server, such as redis://localhost:6379/0, with any password "
        "percent-encoded. `scenetag run` needs none."
    )


def _normalize_tls_options(options: dict[str, Any]) -> None:
    """Sets the verification options explicitly, because kombu's default is CERT_NONE."""
    verify_mode = _VERIFY_MODES.get(options.get("ssl_cert_reqs", "required").lower().removeprefix("cert_"))
    if verify_mode is None:
        raise ScenetagError("In SCENETAG_BROKER_URL, ssl_cert_reqs must be required, optional or none.")
    options["ssl_cert_reqs"] = verify_mode
    options.setdefault("ssl_check_hostname", True)
    for name in ("ssl_ca_certs", "ssl_ca_path", "ssl_certfile", "ssl_keyfile"):
        if name in options and not os.access(options[name], os.R_OK):
            raise ScenetagError(f"In SCENETAG_BROKER_URL, {name} is {options[name]}, which cannot be read.")
