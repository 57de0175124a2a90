"""Running the gallery."""

import logging
import socket
import threading
import time

import uvicorn

from scenetag.api.library import Library
from scenetag.pipeline.errors import ScenetagError
from scenetag.pipeline.thumbnails import prune_thumbnails
from scenetag.web.app import create_app

MAINTENANCE_INTERVAL_SECONDS = 300

log = logging.getLogger(__name__)


def create_listener(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        reason = str(error.strerror).partition(" (while")[0]
        raise ScenetagError(
            f"Cannot listen on {host} port {port}: {reason}. Choose another --port or --host."
        ) from error


def build_url(listener: socket.socket, token: str) -> str:
    host, port = listener.getsockname()[:2]
    if host in ("0.0.0.0", "::"):
        host = socket.gethostname()
    return f"http://{f'[{host}]' if ':' in host else host}:{port}/?token={token}"


def run_server(library: Library, listener: socket.socket, token: str) -> None:
    """Blocks until Ctrl-C."""
    threading.Thread(target=_run_maintenance_loop, args=(library,), daemon=True).start()
    # No access log: it would record the token and what was searched for.
    config = uvicorn.Config(
        create_app(library, token=token), log_config=None, access_log=False, timeout_graceful_shutdown=3
    )
    uvicorn.Server(config).run([listener])


def _run_maintenance_loop(library: Library) -> None:
    while True:
        try:
            # `forget` prunes only the cache of the machine that it runs on.
            prune_thumbnails(library.get_database(), library.settings)
            library.run_search_maintenance()
        except (ScenetagError, OSError) as error:
            log.error("%s", error)
        time.sleep(MAINTENANCE_INTERVAL_SECONDS)
