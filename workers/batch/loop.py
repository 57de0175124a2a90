"""Claim, fetch, decode, infer, store. Both `scenetag run` and the Celery task use this loop.

Several batches are active at once, each in its own thread. Inference runs on one batch at a time.
"""

import logging
import threading
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, as_completed, wait
from dataclasses import replace

from scenetag.pipeline.cores import enable_batch_scheduling
from scenetag.pipeline.db.connections import Database
from scenetag.pipeline.errors import PhotoError, PhotoUnavailableError, ServiceUnavailableError, UnreadablePhotoError
from scenetag.pipeline.ledger.leases import IsolationRequiredError, Lease, claim_batch
from scenetag.pipeline.ledger.pending_files import Scope
from scenetag.pipeline.ledger.results import Outcome, get_outcome_status, store_batch
from scenetag.pipeline.ledger.source_registry import list_sources
from scenetag.pipeline.records import InferenceResult
from scenetag.pipeline.settings import Settings
from scenetag.workers.batch.activity import PHOTOS, Activity
from scenetag.workers.batch.components import Decoders, Engine
from scenetag.workers.batch.isolation import run_models_isolating_errors
from scenetag.workers.batch.preparation import PhotoPreparer, PreparedPhoto
from scenetag.workers.models.registry import ModelRegistry

# Active batches: one being stored, one in inference, and one being prepared for every two cores.
MIN_BATCHES, MAX_BATCHES = 3, 10
MAX_CONCURRENT_WRITES = 2
DEFERRED_BATCHES_BEFORE_WARNING = 100

log = logging.getLogger(__name__)


class BatchLoop:
    """Use it from one thread; only `close` may be called from another. Closing it closes `decoders`."""

    def __init__(
        self,
        database: Database,
        settings: Settings,
        registry: ModelRegistry,
        engine: Engine,
        decoders: Decoders,
        activity: Activity | None = None,
        *,
        batch_scheduling: bool = True,
    ) -> None:
        """With `batch_scheduling`, a CPU engine switches the calling thread to SCHED_BATCH."""
        self._database = database
        self._settings = settings
        self._registry = registry
        self._engine = engine
        self._activity = activity or Activity()
        if batch_scheduling and engine.device == "cpu":
            enable_batch_scheduling()
        self._deferred_batch_count = 0
        self._loaded_models: set[str] = set()
        self._preparer = PhotoPreparer(database, settings, registry, decoders, self._activity)
        self._max_active_batches = min(max(2 + settings.usable_cores // 2, MIN_BATCHES), MAX_BATCHES)
        self._active_leases: set[Lease] = set()
        self._batch_ended = threading.Condition()
        # Claims run in their own thread, where KeyboardInterrupt cannot separate a claim from `_active_leases.add`.
        self._claim_executor = ThreadPoolExecutor(1)
        self._batch_executor = ThreadPoolExecutor(self._max_active_batches)
        self._inference_executor = ThreadPoolExecutor(1)
        self._write_semaphore = threading.Semaphore(MAX_CONCURRENT_WRITES)

    @property
    def is_idle(self) -> bool:
        return not self._active_leases

    def load_models(self, source_uri: str) -> str:
        """Loads the source's models and returns the device. Call it first, so a crash in it uses no attempt."""
        with self._activity.track_stage("claim"), self._database.open_transaction() as connection:
            sources = list_sources(connection)
        required_models = {model for source in sources if source_uri.startswith(source.uri) for model in source.models}
        if not required_models <= self._loaded_models:
            self._wait_for_capacity(1)
            with self._activity.track_stage("load"):
                self._engine.load(required_models)
            self._loaded_models |= required_models
        return self._engine.device

    def run_batches(self, scope: Scope) -> Iterator[int]:
        """Runs until nothing in `scope` can be claimed, yielding the number of photos that each batch finished."""
        running: set[Future[int]] = set()
        try:
            for started in self.start_batches(scope):
                done, running = wait({started, *running}, timeout=0)
                yield from map(self._get_finished_count, done)
            yield from map(self._get_finished_count, as_completed(running))
        except Exception:
            wait(running)  # An error in one batch does not discard the work of the others.
            raise

    def start_batches(self, scope: Scope) -> Iterator[Future[int]]:
        """Claims batches in `scope` as capacity allows. Each future gives the number of photos finished."""
        capacity = self._max_active_batches
        while scope.ids is None or scope.ids:
            self._wait_for_capacity(capacity)
            try:
                started = self._claim_executor.submit(self._claim_and_start_batch, scope).result()
            except IsolationRequiredError:
                capacity = 1
                continue
            if not started:
                return
            lease, batch = started
            yield batch
            if lease.is_isolated:
                wait([batch])
            capacity = self._max_active_batches
            if scope.ids:
                scope = replace(scope, ids=[*{*scope.ids} - {photo.id for photo in lease.photos}])

    def close(self) -> None:
        """Releases every active lease without waiting for its batch."""
        self._claim_executor.shutdown(cancel_futures=True)
        for lease in [*self._active_leases]:
            lease.release(requeue=True)
        self._inference_executor.shutdown(wait=False, cancel_futures=True)
        self._batch_executor.shutdown(wait=False)
        self._preparer.close()

    def _wait_for_capacity(self, capacity: int) -> None:
        """Blocks until fewer than `capacity` batches are active."""
        with self._batch_ended:
            self._batch_ended.wait_for(lambda: len(self._active_leases) < capacity)

    def _claim_and_start_batch(self, scope: Scope) -> tuple[Lease, Future[int]] | None:
        with self._activity.track_stage("claim"):
            lease = claim_batch(
                self._database, scope, self._settings, self._registry.versions, has_other_leases=not self.is_idle
            )
        if not lease:
            return None
        self._active_leases.add(lease)
        return lease, self._batch_executor.submit(self._run_batch, lease)

    def _run_batch(self, lease: Lease) -> int:
        try:
            with lease:
                return self._process_photos(lease)
        finally:
            with self._batch_ended:
                self._active_leases.remove(lease)
                self._batch_ended.notify()

    def _process_photos(self, lease: Lease) -> int:
        futures = self._preparer.submit_photos(lease)
        # Waits for every photo even after an unexpected error, so that no work outlives its batch.
        for future in futures.values():
            future.exception()
        prepared = {photo_id: future.result() for photo_id, future in futures.items()}
        deferred = {key: item for key, item in prepared.items() if isinstance(item, PhotoUnavailableError)}
        if deferred:
            errors = {photo_id: str(error) for photo_id, error in deferred.items()}
            lease.defer_photos(errors, delay_seconds=self._settings.retry_seconds)
        outages = [
            item for key, item in prepared.items() if isinstance(item, ServiceUnavailableError) and key not in deferred
        ]
        photos = {key: item for key, item in prepared.items() if not isinstance(item, ServiceUnavailableError)}
        if not photos:
            raise [*outages, *deferred.values()][0]
        results, model_errors = self._inference_executor.submit(self._run_inference, photos.values()).result()
        outcomes = {photo_id: _get_outcome(photo, model_errors) for photo_id, photo in photos.items()}
        with self._write_semaphore, self._activity.track_stage("store"):
            finished_count = store_batch(self._database, lease, outcomes, results, self._registry.catalog)
        for photo_id in lease.finished_ids:
            PHOTOS.labels(get_outcome_status(outcomes[photo_id])).inc()
        if outages:
            log.warning("%d photos will be tried again. %s", len(outages), outages[0])
            lease.release(requeue=True, delay_seconds=self._settings.retry_seconds)
        return finished_count

    def _run_inference(
        self, photos: Iterable[PreparedPhoto | PhotoError]
    ) -> tuple[dict[str, InferenceResult], dict[str, UnreadablePhotoError]]:
        """Returns the results and the errors by SHA-256, so that copies in a batch are inferred once."""
        requests = {
            photo.content.sha256: photo.inference_request
            for photo in photos
            if isinstance(photo, PreparedPhoto) and photo.inference_request
        }
        if not requests:
            return {}, {}
        with self._activity.track_stage("infer"):
            errors = run_models_isolating_errors(self._engine, requests)
        return {sha256: result for sha256, (_, result) in requests.items()}, errors

    def _get_finished_count(self, batch: Future[int]) -> int:
        """A batch whose photos were all deferred does not end the run, since other photos may be readable."""
        try:
            return batch.result()
        except PhotoUnavailableError as error:
            self._deferred_batch_count += 1
            if self._deferred_batch_count == DEFERRED_BATCHES_BEFORE_WARNING:
                log.warning("Many photos cannot be read, and stay pending. Trying the others. %s", error)
            return 0


def _get_outcome(photo: PreparedPhoto | PhotoError, model_errors: Mapping[str, PhotoError]) -> Outcome:
    if isinstance(photo, PhotoError):
        return photo
    sha256 = photo.content.sha256
    if not (error := model_errors.get(sha256)):
        return photo.content
    error.sha256 = sha256
    return error
