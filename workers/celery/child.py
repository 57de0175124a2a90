"""The Celery child process: passes messages to one batch loop, and reports its state.

A task ends once its photos are claimed, so the next message is fetched while this one is in inference.
"""

import contextlib
import functools
import logging
import threading
import time
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from scenetag.pipeline.db.connections import Database
from scenetag.pipeline.errors import ScenetagError, ServiceUnavailableError
from scenetag.pipeline.ingest.broker import MAX_QUEUED_MESSAGES, Broker, requeue_files
from scenetag.pipeline.ledger import worker_registry
from scenetag.pipeline.ledger.pending_files import Scope
from scenetag.pipeline.settings import Settings
from scenetag.workers.batch.activity import PROBLEMS, Activity
from scenetag.workers.batch.components import Components
from scenetag.workers.batch.loop import BatchLoop
from scenetag.workers.celery.background_jobs import log_failure, run_logging_errors, run_periodically
from scenetag.workers.celery.state_directory import WorkerStateDirectory

POLL_SECONDS = 0.2
HEARTBEAT_SECONDS = 1
# The delay between messages while every batch fails, so that a misconfigured worker leaves most of them to others.
FAILURE_BACKOFF_SECONDS = 1

log = logging.getLogger(__name__)


class WorkerChild:
    def __init__(
        self, name: str, database: Database, broker: Broker, settings: Settings, components: Components
    ) -> None:
        self._name = name
        self._database = database
        self._broker = broker
        self._settings = settings
        self._components = components
        self._state_directory = WorkerStateDirectory.open_current()
        self._activity = Activity()
        self._loop: BatchLoop | None = None
        self._current_message: Scope | None = None
        self._message_executor = ThreadPoolExecutor(1)
        self._stopped: Future[None] = Future()
        self._stop_lock = threading.Lock()
        self._device: str | None = None
        self._problem: str | None = None
        self._reported_state: tuple[str | None, str | None] = (None, None)
        self._has_unexpected_error = False
        self._last_success_time = float("-inf")
        run_periodically(self._stop_if_requested, POLL_SECONDS)
        run_periodically(self._update_heartbeat, HEARTBEAT_SECONDS)
        run_periodically(self._report_state, POLL_SECONDS)

    def handle_message(self, message: Scope) -> None:
        """Blocks until the models are loaded and the message's photos are claimed, or until a stop request."""
        self._current_message = message
        if not self._stopped.done():
            processing = self._message_executor.submit(self._process_message, message)
            wait([processing, self._stopped], return_when=FIRST_COMPLETED)
        if self._stopped.done():
            self.stop()
            run_logging_errors(lambda: requeue_files(self._database, message.ids or []))
        self._current_message = None

    def stop(self) -> None:
        with self._stop_lock:
            if not self._stopped.done():
                self._stopped.set_result(None)
                if self._loop:
                    self._loop.close()

    def _process_message(self, message: Scope) -> None:
        try:
            batch_count = self._start_batches(message)
        except Exception as error:
            self._record_failure(error)
            self._pause_processing(self._settings.retry_seconds)
            return
        if not batch_count:
            self._problem = None
        elif self._problem and time.monotonic() - self._last_success_time > self._settings.lease_seconds:
            self._pause_processing(min(FAILURE_BACKOFF_SECONDS, self._settings.retry_seconds))
        with self._activity.track_stage("claim"):
            run_logging_errors(self._refill_queue_if_low)

    def _start_batches(self, message: Scope) -> int:
        if not self._loop:
            with self._activity.track_stage("load"):
                self._loop = self._create_loop()
        self._device = self._loop.load_models(message.source_uri)
        batch_count = 0
        if not self._stopped.done():
            for batch in self._loop.start_batches(message):
                batch.add_done_callback(functools.partial(self._record_batch_result, message.source_uri))
                batch_count += 1
        return batch_count

    def _create_loop(self) -> BatchLoop:
        settings, components = self._settings, self._components
        registry = components.create_registry(settings)
        engine, decoders = components.create_engine(settings, registry), components.create_decoders(settings)
        return BatchLoop(self._database, settings, registry, engine, decoders, self._activity)

    def _refill_queue_if_low(self) -> None:
        if self._broker.count_queued_messages() <= MAX_QUEUED_MESSAGES // 2:
            self._broker.refill_queue(self._database)

    def _record_batch_result(self, source_uri: str, batch: Future[int]) -> None:
        if error := batch.exception():
            self._record_failure(error)
            return
        self._problem, self._has_unexpected_error, self._last_success_time = None, False, time.monotonic()
        fields = {"event": "settled", "photos": batch.result(), "source": source_uri}
        log.info("Settled %d photos of %r", batch.result(), source_uri, extra=fields)

    def _record_failure(self, error: BaseException) -> None:
        if not self._stopped.done():
            PROBLEMS.inc()
            self._problem = log_failure(error)
            self._has_unexpected_error = not isinstance(error, ScenetagError)

    def _pause_processing(self, seconds: float) -> None:
        with self._activity.track_stage("pause"):
            time.sleep(seconds)

    def _stop_if_requested(self) -> None:
        if self._state_directory.stop_request.exists():
            self.stop()

    def _update_heartbeat(self) -> None:
        # An unexpected error, such as a lost CUDA context, is the kind that a restart fixes.
        if not self._has_unexpected_error and (self._activity.has_progressed_or_is_waiting() or self._is_idle()):
            self._state_directory.child_heartbeat.touch()

    def _is_idle(self) -> bool:
        """Returns False if messages are queued: an inactive worker has then stopped consuming."""
        if self._current_message or (self._loop and not self._loop.is_idle):
            return False
        with contextlib.suppress(ServiceUnavailableError):
            return not self._broker.count_queued_messages()
        return True

    def _report_state(self) -> None:
        if (state := (self._device, self._problem)) != self._reported_state:
            with contextlib.suppress(ServiceUnavailableError):
                worker_registry.record_worker_state(self._database, self._name, device=state[0], problem=state[1])
                self._reported_state = state
