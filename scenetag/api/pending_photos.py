"""A job's tagging step: process the pending photos in this process, or wait for the workers to."""

import contextlib
import functools
import logging
import math
import time
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import TYPE_CHECKING

from scenetag.api.job import Job, SourceScan
from scenetag.pipeline.errors import PhotoUnavailableError, ServiceUnavailableError
from scenetag.pipeline.formatting import format_count
from scenetag.pipeline.ledger import file_states, worker_registry
from scenetag.pipeline.ledger.pending_files import Scope, count_deferred_photos, count_pending_photos, find_next_pending
from scenetag.pipeline.ledger.source_registry import get_outermost_uris
from scenetag.pipeline.progress import ProgressTask

if TYPE_CHECKING:
    from scenetag.workers.batch.loop import BatchLoop

POLL_SECONDS = 0.5
NO_WORKER_SECONDS = 10
# After this many batches, a backfill looks for new photos in all its sources again.
SLICE_BATCHES = 64

log = logging.getLogger(__name__)


class LocalProcessor(contextlib.ExitStack):
    """Loads the models on first use. On exit, it releases the leases of unfinished photos."""

    def __init__(self, job: Job) -> None:
        super().__init__()
        self._job = job
        self._database = job.database

    def tag_pending_photos(
        self, scans: Sequence[SourceScan], *, limit: int | None = None, deadline: datetime | None = None
    ) -> int:
        """Returns the number of photos finished. An outage is stored in its source's scan; the others continue."""
        active = {scan.source.uri: scan for scan in scans}
        # Before the task starts, so that a download does not count in its rate.
        devices = [self._loop.load_models(uri) for uri in active if count_pending_photos(self._database, uri)]
        if not devices:
            return 0
        use_slices = len(scans) > 1 or limit is not None or deadline is not None
        slice_size = SLICE_BATCHES * self._job.context.settings.batch_size
        finished_count, has_logged_wait, has_retried_deferred = 0, False, False
        self._resume_deferred_photos(active)
        total = int(min(count_pending_photos(self._database, *active), limit or math.inf))
        with ProgressTask(f"Tagging on {devices[0]}", total) as task:
            while finished_count != limit:
                size = slice_size if limit is None else min(slice_size, limit - finished_count)
                if claimable := find_next_pending(self._database, [*active], size):
                    uri, ids = claimable
                    scope = Scope(uri, ids if use_slices else None, skip_deferred=True)
                    finished_count += self._tag_scope(active[uri], scope, task)
                    if active[uri].error:
                        del active[uri]
                elif finished_count and not has_retried_deferred:
                    # The successful reads show that the credentials are valid, so a denied object can now fail.
                    self._resume_deferred_photos(active)
                    has_retried_deferred = True
                else:
                    task.set_remaining(pending := count_pending_photos(self._database, *active))
                    pending -= sum(
                        count_deferred_photos(self._database, uri)[0] for uri in get_outermost_uris([*active])
                    )
                    if pending <= 0:
                        self._record_deferred_photos(active.values())
                        break
                    if not has_logged_wait:
                        log.info("Waiting for %s leased by another process.", format_count(pending, "photo"))
                        has_logged_wait = True
                    time.sleep(POLL_SECONDS)
                if deadline and time.time() >= deadline.timestamp():
                    break
        return finished_count

    def _resume_deferred_photos(self, source_uris: Iterable[str]) -> None:
        with self._database.open_transaction() as connection:
            for uri in source_uris:
                file_states.resume_deferred_files(connection, uri)

    def _record_deferred_photos(self, scans: Iterable[SourceScan]) -> None:
        for scan in scans:
            photo_count, error = count_deferred_photos(self._database, scan.source.uri)
            if photo_count:
                scan.error = PhotoUnavailableError(f"{error} Left pending: {format_count(photo_count, 'photo')}.")

    def _tag_scope(self, scan: SourceScan, scope: Scope, task: ProgressTask) -> int:
        start_time, finished_count = time.monotonic(), 0
        try:
            self._loop.load_models(scope.source_uri)
            for photo_count in self._loop.run_batches(scope):
                task.add_completed(photo_count)
                finished_count += photo_count
        except ServiceUnavailableError as error:
            scan.error = error
        scan.tagging_seconds += time.monotonic() - start_time
        return finished_count

    @functools.cached_property
    def _loop(self) -> "BatchLoop":
        from scenetag.workers.batch.loop import BatchLoop  # A job with no pending photos skips these imports.

        context, registry = self._job.context, self._job.registry
        engine = context.components.create_engine(context.settings, registry)
        decoders = context.components.create_decoders(context.settings)
        loop = BatchLoop(
            self._database, context.settings, registry, engine, decoders, batch_scheduling=context.batch_scheduling
        )
        return self.enter_context(contextlib.closing(loop))


def wait_for_workers(job: Job, scan: SourceScan) -> None:
    """Blocks until the source has no pending photos. Logs each worker problem once."""
    logged_problems: set[str] = set()
    start_time = time.monotonic()
    pending = count_pending_photos(job.database, scan.source.uri)
    with ProgressTask("Tagging on workers", pending) as task:
        while pending:
            workers = worker_registry.list_live_workers(job.database)
            problems = {f"Worker {worker['name']}: {worker['problem']}" for worker in workers if worker["problem"]}
            if not workers and time.monotonic() - start_time > NO_WORKER_SECONDS:
                problems.add("No worker is running on this database. Start one with `scenetag worker`.")
            for problem in problems - logged_problems:
                log.warning("%s", problem)
            logged_problems |= problems
            # Counting takes longer in a larger library, so the interval grows with it.
            time.sleep(POLL_SECONDS + pending / 100_000)
            task.set_remaining(pending := count_pending_photos(job.database, scan.source.uri))
    scan.tagging_seconds = time.monotonic() - start_time
