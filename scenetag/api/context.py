"""The resources that a `Library`'s jobs share. Each is opened on first use."""

import contextlib
import functools
import threading
import weakref

from scenetag.pipeline.db.connections import Database, open_database
from scenetag.pipeline.settings import Settings
from scenetag.workers.batch.components import Components
from scenetag.workers.models.registry import ModelRegistry
from scenetag.workers.search.maintenance import run_search_maintenance
from scenetag.workers.search.query_embeddings import TextEmbedder


class Context:
    def __init__(self, settings: Settings, *, components: Components, batch_scheduling: bool) -> None:
        self.settings = settings
        self.components = components
        self.batch_scheduling = batch_scheduling
        self.text_embedder = TextEmbedder(settings)
        self.has_run_search_maintenance = False
        self._database: Database | None = None
        self._lock = threading.Lock()
        self._resources = contextlib.ExitStack()
        # Stops the embedded server even if the caller never closes the library.
        weakref.finalize(self, self._resources.close)

    @functools.cached_property
    def registry(self) -> ModelRegistry:
        return self.components.create_registry(self.settings)

    def copy_configuration(self) -> "Context":
        """Returns an equivalent context with its own connections."""
        return Context(self.settings, components=self.components, batch_scheduling=self.batch_scheduling)

    def get_database(self, *, create: bool = False) -> Database:
        """`create` lets the first call create the tables in an empty external database."""
        with self._lock:
            if self._database is None:
                self._database = self._resources.enter_context(open_database(self.settings, create=create))
            return self._database

    def run_search_maintenance(self) -> None:
        # Set first, so that concurrent searches do not wait for an index build.
        self.has_run_search_maintenance = True
        run_search_maintenance(self.get_database(), self.settings)

    def close(self) -> None:
        """Later use reconnects, and reads the heads again."""
        vars(self).pop("registry", None)
        with self._lock:
            self._database = None
            self._resources.close()
