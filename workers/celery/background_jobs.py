"""Runs a worker's background jobs. Errors are logged and not fatal, because the ledger retries the work."""

import logging
import threading
import time
from collections.abc import Callable

from scenetag.pipeline.errors import ScenetagError

log = logging.getLogger(__name__)


def log_failure(error: BaseException) -> str:
    """Logs `error`, and returns a description that is safe to show in `scenetag status`."""
    if isinstance(error, ScenetagError):
        log.error("%s", error, extra={"event": "problem"})
        return str(error)
    log.error("Unexpected failure", exc_info=error, extra={"event": "problem"})
    return f"Unexpected {type(error).__name__}. See the worker's log."


def run_logging_errors(job: Callable[[], object]) -> None:
    try:
        job()
    except Exception as error:
        log_failure(error)


def run_periodically(job: Callable[[], object], seconds: float) -> None:
    """Runs `job` every `seconds` in its own thread, so that an unresponsive server blocks no other job."""

    def run_forever() -> None:
        while True:
            run_logging_errors(job)
            time.sleep(seconds)

    threading.Thread(target=run_forever, daemon=True).start()
