"""Iterating over the registered sources, so that an unavailable one does not block the others."""

import contextlib
import logging
from collections.abc import Callable, Iterator

from scenetag.pipeline.db.connections import Database
from scenetag.pipeline.errors import ScenetagError, ServiceUnavailableError
from scenetag.pipeline.ledger.source_registry import RegisteredSource, list_sources
from scenetag.pipeline.sources.base import Source

log = logging.getLogger(__name__)


class KnownSources:
    """The constructor opens and checks each source. Outages are logged, and collected in `errors`."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self.errors: list[str] = []
        self.available: dict[str, Source] = {}
        if not (registered_sources := self._list_registered()):
            raise ScenetagError("No source is known yet. Tag one with `scenetag run` or `scenetag enqueue` first.")
        for registered in registered_sources:
            with self.capture_outage():
                source = registered.open()
                source.check()
                self.available[registered.uri] = source

    def map_available[Result](self, action: Callable[[RegisteredSource, Source], Result]) -> list[Result]:
        results = []
        for uri, source in self.available.items():
            # It may have been forgotten, or got a new endpoint, while an earlier source was scanned.
            for registered in self._list_registered():
                if registered.uri == uri:
                    with self.capture_outage():
                        is_unchanged = registered.endpoint == source.endpoint
                        results.append(action(registered, source if is_unchanged else registered.open()))
        return results

    def record_error(self, error: ServiceUnavailableError | str) -> None:
        log.error("%s", error)
        self.errors.append(str(error))

    @contextlib.contextmanager
    def capture_outage(self) -> Iterator[None]:
        try:
            yield
        except ServiceUnavailableError as error:
            self.record_error(error)

    def _list_registered(self) -> list[RegisteredSource]:
        with self._database.open_transaction() as connection:
            return list_sources(connection)
