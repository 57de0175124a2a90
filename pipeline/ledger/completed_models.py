"""Looks up the models that already have current results for a content."""

import threading
from concurrent.futures import Future

from sqlalchemy import text

from scenetag.pipeline.db.connections import Database
from scenetag.pipeline.records import Versions

_SELECT_VERSIONS = text("SELECT sha256, versions FROM ledger.contents WHERE sha256 = ANY(:hashes)")


class CompletedModelLookup:
    """Thread-safe. Requests that arrive during a query are batched into the next one."""

    def __init__(self, database: Database, installed_versions: Versions) -> None:
        self._database = database
        self._installed_versions = installed_versions
        self._query_lock = threading.Lock()
        self._requests: list[tuple[str, Future[Versions]]] = []

    def get_completed_models(self, sha256: str) -> set[str]:
        stored_versions: Future[Versions] = Future()
        self._requests.append((sha256, stored_versions))
        with self._query_lock:
            if not stored_versions.done():
                self._resolve_requests()
        return {model for model, _ in stored_versions.result().items() & self._installed_versions.items()}

    def _resolve_requests(self) -> None:
        requests = [self._requests.pop() for _ in range(len(self._requests))]
        try:
            with self._database.open_transaction() as connection:
                rows = connection.execute(_SELECT_VERSIONS, {"hashes": [sha256 for sha256, _ in requests]})
                versions_by_hash = {row.sha256: row.versions for row in rows}
        except Exception as error:
            for _, future in requests:
                future.set_exception(error)
        else:
            for sha256, future in requests:
                future.set_result(versions_by_hash.get(sha256, {}))
