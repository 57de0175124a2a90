"""The Celery worker: a parent process that fills the queue from the ledger, and one child that runs the batch loop.

One child is enough, since the runtime spreads a batch over every core or fills the GPU.
"""

import functools
import logging
import os
import sys
from typing import Any

from celery import Celery, signals
from sqlalchemy import URL

from scenetag.pipeline.db.connections import Database
from scenetag.pipeline.ingest.broker import TAG_TASK, Broker
from scenetag.pipeline.ingest.celery_app import IsolatedCelery
from scenetag.pipeline.ingest.listing import list_own_directories
from scenetag.pipeline.ingest.scans import scan_source
from scenetag.pipeline.ledger import worker_registry
from scenetag.pipeline.ledger.pending_files import Scope
from scenetag.pipeline.ledger.source_registry import RegisteredSource, list_sources
from scenetag.pipeline.search.tag_counts import refresh_tag_counts
from scenetag.pipeline.settings import Settings
from scenetag.workers.batch.components import Components
from scenetag.workers.celery.background_jobs import run_logging_errors, run_periodically
from scenetag.workers.celery.child import HEARTBEAT_SECONDS, WorkerChild
from scenetag.workers.celery.logs import configure_logging
from scenetag.workers.celery.metrics_server import serve_metrics
from scenetag.workers.celery.state_directory import WorkerStateDirectory

REFILLS_PER_LEASE = 4
CHILD_START_TIMEOUT_SECONDS = 120
# Celery's command line and billiard read these, besides CELERY_*. They belong to other applications.
_CELERY_VARIABLES = ("APP", "BROKER_URL", "RESULT_BACKEND", "LOADER", "CONFIG_MODULE", "DJANGO_SETTINGS_MODULE")

log = logging.getLogger(__name__)


class _WorkerApp(IsolatedCelery):
    factory_arguments: tuple[Settings, URL, Components]

    def __reduce__(self) -> tuple[Any, ...]:
        """Celery pickles the app for the spawned child, without its tasks or signal handlers. This rebuilds them."""
        return create_worker_app, self.factory_arguments


class _WorkerHooks:
    """The handlers of Celery's signals. Each process has its own instance."""

    child: WorkerChild

    def __init__(self, settings: Settings, database: Database, broker: Broker, components: Components) -> None:
        self._settings = settings
        self._database = database
        self._broker = broker
        self._components = components

    def configure_logging(self, **_: Any) -> None:
        configure_logging(self._settings.log_format)

    def start_child(self, sender: str, **_: Any) -> None:
        self.child = WorkerChild(sender, self._database, self._broker, self._settings, self._components)

    def stop_child(self, **_: Any) -> None:
        self.child.stop()

    def start_background_jobs(self, sender: Any, **_: Any) -> None:
        log.info("%s is ready", sender.hostname, extra={"event": "ready", "worker": sender.hostname})
        lease_seconds = self._settings.lease_seconds
        interval_seconds = lease_seconds / REFILLS_PER_LEASE
        run_periodically(functools.partial(self._record_heartbeat, sender.hostname, lease_seconds), interval_seconds)
        run_periodically(self._refill_queue, interval_seconds)
        run_periodically(self._resume_abandoned_scans, lease_seconds)
        run_periodically(functools.partial(refresh_tag_counts, self._database), lease_seconds)

    def request_child_stop(self, **_: Any) -> None:
        # Not by a signal: a service manager may send the child one too, and billiard lets a second one kill it.
        WorkerStateDirectory.open_current().stop_request.touch()

    def deregister_worker(self, sender: Any, **_: Any) -> None:
        run_logging_errors(functools.partial(self._record_heartbeat, sender.hostname, 0))
        run_logging_errors(self._refill_queue)
        log.info("%s has stopped", sender.hostname, extra={"event": "stopped", "worker": sender.hostname})

    def _record_heartbeat(self, name: str, alive_seconds: float) -> None:
        worker_registry.record_heartbeat(self._database, name, alive_seconds=alive_seconds)

    def _refill_queue(self) -> None:
        self._broker.refill_queue(self._database)

    def _resume_abandoned_scans(self) -> None:
        def resume_scan(source: RegisteredSource) -> None:
            scan_source(
                self._database,
                source,
                source.open(),
                only_if_abandoned=True,
                excluded_directories=list_own_directories(self._settings),
            )

        with self._database.open_transaction() as connection:
            unfinished = [source for source in list_sources(connection) if source.queued and source.scan_wanted]
        for source in unfinished:
            run_logging_errors(functools.partial(resume_scan, source))


def create_worker_app(settings: Settings, database_url: URL, components: Components) -> Celery:
    """Call it once in a process: it connects handlers to Celery's process-wide signals."""
    broker = Broker(settings, app_class=_WorkerApp)
    hooks = _WorkerHooks(settings, Database(database_url, settings), broker, components)
    app = broker.app
    app.set_current()
    app.factory_arguments = (settings, database_url, components)
    app.conf.update(
        # CUDA does not survive a fork.
        worker_pool_start_method="spawn",
        worker_concurrency=1,
        # With early acknowledgement nothing is redelivered: the ledger's leases do all retrying.
        worker_prefetch_multiplier=1,
        worker_proc_alive_timeout=CHILD_START_TIMEOUT_SECONDS,
        worker_enable_remote_control=False,
        worker_redirect_stdouts=False,
    )

    # The task's name and parameters are the protocol between releases.
    def tag_photos(source_uri: str, ids: list[int]) -> None:
        hooks.child.handle_message(Scope(source_uri, ids))

    app.task(name=TAG_TASK, shared=False, lazy=False)(tag_photos)
    for signal, handler in (
        (signals.setup_logging, hooks.configure_logging),
        (signals.worker_process_init, hooks.start_child),
        (signals.worker_process_shutdown, hooks.stop_child),
        (signals.worker_ready, hooks.start_background_jobs),
        (signals.worker_shutting_down, hooks.request_child_stop),
        (signals.worker_shutdown, hooks.deregister_worker),
    ):
        signal.connect(handler, weak=False)
    return app


def run_worker(settings: Settings, database_url: URL, components: Components) -> None:
    """Runs until SIGTERM or SIGINT, and then releases the active leases."""
    for name in [*os.environ]:
        if name.startswith("CELERY_") or name in _CELERY_VARIABLES:
            del os.environ[name]
    app = create_worker_app(settings, database_url, components)
    configure_logging(settings.log_format)
    if settings.log_format == "json":
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        # Celery writes its shutdown notices to stdout, bypassing the log.
        with open(os.devnull, "w") as null_file:
            os.dup2(null_file.fileno(), sys.stdout.fileno())
    with WorkerStateDirectory.create(stuck_seconds=settings.stuck_seconds) as state:
        run_periodically(state.parent_heartbeat.touch, HEARTBEAT_SECONDS)
        if settings.metrics_port:
            serve_metrics(state, settings.metrics_host, settings.metrics_port)
        flags = ["--without-gossip", "--without-mingle", "--without-heartbeat"]
        app.worker_main(["--quiet", "worker", f"--hostname={os.getpid()}@%h", *flags])
