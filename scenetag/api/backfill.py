"""Backfills: once, as a preview, or on a schedule."""

import contextlib
import logging
import time
from collections.abc import Callable, Sequence
from datetime import datetime, timedelta
from typing import TypedDict

from scenetag.api.arguments import parse_model_names, validate_limit
from scenetag.api.backfill_checks import (
    check_workers,
    describe_listing_problem,
    describe_unlisted_entries,
    wait_for_other_scan,
)
from scenetag.api.backfill_lock import TaggingLock
from scenetag.api.context import Context
from scenetag.api.job import Job, SourceScan
from scenetag.api.known_sources import KnownSources
from scenetag.api.pending_photos import LocalProcessor
from scenetag.api.results import BackfillPreview, BackfillResult
from scenetag.pipeline.db.inspection import open_unchecked_database, require_current_schema
from scenetag.pipeline.errors import InvalidArgumentError, ScenetagError
from scenetag.pipeline.ingest import schedule
from scenetag.pipeline.ingest.listing import list_own_directories
from scenetag.pipeline.ingest.preview import preview_scan
from scenetag.pipeline.ingest.scans import mark_redos
from scenetag.pipeline.ledger import queries
from scenetag.pipeline.ledger.failure_reports import mark_failures_reported
from scenetag.pipeline.ledger.pending_files import count_pending_photos
from scenetag.pipeline.ledger.source_registry import RegisteredSource
from scenetag.pipeline.ledger.versions import require_adoptable_versions
from scenetag.pipeline.progress import ProgressTask
from scenetag.pipeline.search.custom_tags import describe_tags_without_examples
from scenetag.pipeline.sources.base import Source

log = logging.getLogger(__name__)


class BackfillOptions(TypedDict, total=False):
    """`only_problems` summarizes only the sources with new failures or unreadable entries, which is faster."""

    models: Sequence[str] | None
    limit: int | None
    allow_earlier_models: bool
    only_problems: bool


def get_first_run_time(cron: str) -> datetime:
    """Validates the expression, and returns its next time."""
    try:
        return schedule.get_next_run_time(cron)
    except ValueError as error:
        example = "Write minute, hour, day, month and weekday in quotes, such as '0 3 * * *'"
        raise InvalidArgumentError(f"The cron expression is invalid: {error}. {example}") from error


def preview_backfill(context: Context, models: Sequence[str] | None, *, allow_earlier_models: bool) -> BackfillPreview:
    model_names, versions = parse_model_names(models, context.registry.names), context.registry.versions
    with open_unchecked_database(context.settings) as database, ProgressTask("Scanning files"):
        require_current_schema(database)
        if not allow_earlier_models:
            require_adoptable_versions(database, versions, context.registry.custom_settings)
        sources = KnownSources(database)
        previews = sources.map_available(
            lambda registered, source: preview_scan(
                database,
                source,
                model_names or registered.models,
                versions,
                excluded_directories=list_own_directories(context.settings),
            )
        )
    return BackfillPreview.model_validate({"sources": previews, "errors": sources.errors})


class Backfill:
    def __init__(
        self,
        context: Context,
        *,
        models: Sequence[str] | None = None,
        limit: int | None = None,
        allow_earlier_models: bool = False,
        only_problems: bool = False,
    ) -> None:
        self._context = context
        self._models = parse_model_names(models, context.registry.names)
        self._limit = validate_limit(limit)
        self._allow_earlier_models = allow_earlier_models
        self._only_problems = only_problems

    def run_once(self, *, due_time: float | None = None, cron: str | None = None) -> BackfillResult:
        """Skips the listing of a source that another process began after the timestamp `due_time`."""
        due_time, queued = due_time or time.time(), self._context.settings.broker_url is not None
        job = Job(self._context, queued=queued, allow_earlier_models=self._allow_earlier_models)
        since = queries.get_database_time(job.database) - timedelta(seconds=time.time() - due_time)
        sources = KnownSources(job.database)
        scans = job.run_steps(
            lambda: self._scan_sources(job, sources, since),
            None if queued else lambda scans: self._tag_locally(job, sources, scans, cron),
        )
        for error in filter(None, (scan.error for scan in scans)):
            sources.record_error(error)
        if queued:
            with sources.capture_outage():
                check_workers(job.database, [*sources.available], stuck_seconds=self._context.settings.stuck_seconds)
        # SQL clients need the vector index and the custom tags even if nobody runs `search`.
        with sources.capture_outage():
            self._context.run_search_maintenance()
            for message in describe_tags_without_examples(job.database, only_outdated=True):
                sources.record_error(message)
        summaries = []
        for scan in scans:
            failure_count = mark_failures_reported(job.database, scan.source.uri)
            if failure_count or scan.report.skipped_entries.unreadable or not self._only_problems:
                summaries.append(job.summarize_source(scan).model_copy(update={"newly_failed": failure_count}))
        return BackfillResult(sources=summaries, errors=sources.errors)

    def run_on_schedule(self, cron: str, on_result: Callable[[BackfillResult], object]) -> None:
        """Runs until interrupted. Logs a failed backfill and continues."""
        due = get_first_run_time(cron)
        while True:
            schedule.sleep_until(due)
            next_due = schedule.get_next_run_time(cron)
            try:
                # Between backfills no connection stays open, and each one reads the heads again.
                with contextlib.closing(self._context):
                    on_result(self.run_once(due_time=due.timestamp(), cron=cron))
            except (ScenetagError, OSError) as error:
                log.error("%s", error)
            except Exception:
                log.exception("The backfill failed.")
            # One backfill makes up for any number of missed times.
            due = next_due if next_due.timestamp() > time.time() else datetime.now().astimezone()

    def _scan_sources(self, job: Job, sources: KnownSources, since: datetime) -> list[SourceScan]:
        def get_capacity() -> int | None:
            """Photos that are already pending count, so that concurrent backfills share one limit."""
            return self._limit and max(0, self._limit - count_pending_photos(job.database, *sources.available))

        def scan_source(registered: RegisteredSource, source: Source) -> SourceScan:
            wait_for_other_scan(job.database, registered, stuck_seconds=self._context.settings.stuck_seconds)
            scan = job.scan_source(source, self._models, limit=get_capacity(), unless_listed_since=since)
            if problem := describe_listing_problem(job.database, scan) or describe_unlisted_entries(job.database, scan):
                sources.record_error(problem)
            return scan

        scans = sources.map_available(scan_source)
        if self._limit:
            for scan in scans:
                capacity = get_capacity()
                with job.database.open_transaction() as connection:
                    mark_redos(connection, scan.source, scan.report, capacity)
            job.refill_queue()
        return scans

    def _tag_locally(self, job: Job, sources: KnownSources, scans: list[SourceScan], cron: str | None) -> None:
        """Returns at once if another backfill on this machine is tagging, so that the models are loaded only once."""
        # Tagging pauses at the next scheduled time, so that new photos do not wait behind stale ones.
        deadline = schedule.get_next_run_time(cron) if cron else None
        lock = TaggingLock(job.database, self._context.settings)
        finished_count = 0
        with sources.capture_outage(), LocalProcessor(job) as processor:
            # Checked again after releasing the lock, for photos that another backfill added just before.
            while count_pending_photos(job.database, *(scan.source.uri for scan in scans)):
                with lock.try_acquire() as is_acquired:
                    if not is_acquired:
                        return
                    limit = self._limit and self._limit - finished_count
                    finished_count += processor.tag_pending_photos(scans, limit=limit, deadline=deadline)
                if finished_count == self._limit or (deadline and time.time() >= deadline.timestamp()):
                    return
                scans = [scan for scan in scans if not scan.error]
