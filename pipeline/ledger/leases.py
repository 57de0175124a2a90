"""Leases on pending photos. A claim counts as one attempt, and expires unless its holder renews it."""

import functools
import logging
import threading
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Self

from sqlalchemy import Connection

from scenetag.pipeline.db.connections import Database
from scenetag.pipeline.errors import ScenetagError, ServiceUnavailableError
from scenetag.pipeline.ledger import file_states
from scenetag.pipeline.ledger.file_states import ClaimedPhoto
from scenetag.pipeline.ledger.pending_files import REDO_ORDER, Scope, has_undeferred_files
from scenetag.pipeline.ledger.source_registry import RegisteredSource, list_sources, request_scan
from scenetag.pipeline.ledger.versions import require_current_versions
from scenetag.pipeline.records import Versions
from scenetag.pipeline.settings import Settings

RENEWALS_PER_LEASE = 4
RELEASE_RETRY_SECONDS = 0.5

log = logging.getLogger(__name__)


class IsolationRequiredError(Exception):
    """The next photo's previous lease expired, so only a worker that holds no other lease may claim it."""


class Lease:
    """Renews itself inside a `with` block. On exit, releases unfinished photos and decrements their `attempts`."""

    def __init__(
        self,
        database: Database,
        token: str,
        seconds: float,
        source: RegisteredSource,
        photos: list[ClaimedPhoto],
        *,
        is_isolated: bool,
    ) -> None:
        self.source = source
        self.photos = photos
        # If true, the holder must claim no other photo, because a crash is attributed to this one.
        self.is_isolated = is_isolated
        self.finished_ids: set[int] = set()
        self._database = database
        self._token = token
        self._ids = [photo.id for photo in photos]
        self._seconds = seconds
        self._release_lock = threading.Lock()
        self._released = threading.Event()

    def __enter__(self) -> Self:
        threading.Thread(target=self._renew_until_released, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def lock_held_ids(self, connection: Connection) -> set[int]:
        """Returns the ids that are still under this lease, and locks them until the transaction ends."""
        return file_states.lock_leased_files(connection, self._ids, self._token)

    def defer_photos(self, errors: Mapping[int, str], *, delay_seconds: float) -> None:
        """Releases the photos of `errors`, which is by id, so that they do not block the source's other photos."""
        with self._database.open_transaction() as connection:
            is_first_deferral = has_undeferred_files(connection, [*errors])
            file_states.defer_files(connection, errors, self._token, delay_seconds)
            # Only a scan can tell a deleted directory from an unmounted one.
            if is_first_deferral and self.source.queued and self.source.uri.startswith("/"):
                request_scan(connection, self.source.id)

    def release(self, *, requeue: bool = False, delay_seconds: float = 0) -> None:
        """Without `requeue`, the photos get their next broker message one lease period after the previous one."""
        update = functools.partial(
            file_states.release_lease, ids=self._ids, token=self._token, requeue=requeue, delay_seconds=delay_seconds
        )

        def retry_release() -> None:
            while not self._try_update(update):
                time.sleep(RELEASE_RETRY_SECONDS)

        with self._release_lock:
            if self._released.is_set():
                return
            self._released.set()
            # During a database outage, `attempts` is decremented once the database is back.
            if len(self.finished_ids) < len(self.photos) and not self._try_update(update):
                threading.Thread(target=retry_release, daemon=True).start()

    def _renew_until_released(self) -> None:
        update = functools.partial(file_states.renew_lease, ids=self._ids, token=self._token, seconds=self._seconds)
        while not self._released.wait(self._seconds / RENEWALS_PER_LEASE):
            self._try_update(update)

    def _try_update(self, update: Callable[[Connection], None]) -> bool:
        """Returns False if the database is unavailable."""
        try:
            with self._database.open_transaction() as connection:
                update(connection)
        except ServiceUnavailableError as outage:
            log.debug("The lease was not updated: %s", outage)
            return False
        return True


def claim_batch(
    database: Database,
    scope: Scope,
    settings: Settings,
    installed_versions: Versions,
    *,
    has_other_leases: bool = False,
) -> Lease | None:
    """Leases the next batch in `scope`. A photo whose lease expired is claimed alone, to isolate a crash's cause."""
    token, seconds = str(uuid.uuid4()), settings.lease_seconds
    with database.open_transaction() as connection:
        require_current_versions(connection, installed_versions)
        source = next((source for source in list_sources(connection) if source.uri == scope.source_uri), None)
        if source is None:
            return None
        file_states.fail_exhausted_files(connection, scope)
        photos = file_states.lease_attempted_file(connection, scope, token, seconds)
        is_isolated = bool(photos)
        # An exception rolls the claim back.
        if is_isolated and has_other_leases:
            raise IsolationRequiredError
        for redo in REDO_ORDER:
            photos = photos or file_states.lease_unattempted_files(
                connection, scope, token, seconds, redo=redo, limit=settings.batch_size
            )
        _require_installed_models(photos, installed_versions)
    return Lease(database, token, seconds, source, photos, is_isolated=is_isolated) if photos else None


def _require_installed_models(photos: Sequence[ClaimedPhoto], installed_versions: Versions) -> None:
    if missing := {model for photo in photos for model in photo.models} - installed_versions.keys():
        raise ScenetagError(
            f"A source requires the model {min(missing)}, which this installation lacks. "
            "Install the producer's release, or select other models with --models."
        )
