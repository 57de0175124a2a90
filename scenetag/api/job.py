"""The tagging job: scan, derive, tag, summarize. `run`, `enqueue` and `backfill` all go through `Job.run_steps`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime

from scenetag.api.context import Context
from scenetag.api.derived_data import refresh_derived_data
from scenetag.api.results import SourceSummary
from scenetag.pipeline.errors import ServiceUnavailableError
from scenetag.pipeline.ingest.listing import ScanReport, list_own_directories
from scenetag.pipeline.ingest.scans import scan_source
from scenetag.pipeline.ledger import queries
from scenetag.pipeline.ledger.erasure import prune_replaced_contents
from scenetag.pipeline.ledger.source_registry import RegisteredSource, register_source
from scenetag.pipeline.ledger.versions import adopt_versions
from scenetag.pipeline.ledger.vocabularies import publish_vocabularies
from scenetag.pipeline.progress import ProgressTask
from scenetag.pipeline.search.facets import count_facets
from scenetag.pipeline.search.query import Filters, Query
from scenetag.pipeline.search.tag_counts import refresh_tag_counts
from scenetag.pipeline.sources.base import Source

TOP_TAG_COUNT = 12


@dataclass
class SourceScan:
    source: RegisteredSource
    report: ScanReport
    started_at: datetime
    tagging_seconds: float = 0
    # Set if an outage ended this source's tagging.
    error: ServiceUnavailableError | None = None


class Job:
    """The constructor validates the heads, then the broker (if `queued`), then the database."""

    def __init__(self, context: Context, *, queued: bool, allow_earlier_models: bool) -> None:
        self.context = context
        self.registry = context.registry
        self.queued = queued
        self._allow_earlier_models = allow_earlier_models
        self._broker = None
        if queued:
            from scenetag.pipeline.ingest.broker import Broker  # Celery is slow to import.

            self._broker = Broker(context.settings)
            self._broker.count_queued_messages()
        self.database = context.get_database(create=True)

    def run_steps(
        self, scan: Callable[[], list[SourceScan]], tag: Callable[[list[SourceScan]], object] | None
    ) -> list[SourceScan]:
        """Runs the job sequence. `scan` makes photos pending, and `tag` processes them or waits for the workers."""
        # Not for each source: tags are derived from stored outputs even if no source is available.
        adopt_versions(
            self.database,
            self.registry.versions,
            self.registry.custom_settings,
            allow_earlier=self._allow_earlier_models,
        )
        publish_vocabularies(self.database, self.registry.catalog)
        scans = scan()
        refresh_derived_data(self.database, self.registry.catalog)
        if tag:
            tag(scans)
            refresh_tag_counts(self.database)
        prune_replaced_contents(self.database)
        return scans

    def scan_source(
        self,
        source: Source,
        models: Sequence[str] | None,
        *,
        limit: int | None = None,
        unless_listed_since: datetime | None = None,
    ) -> SourceScan:
        started_at = queries.get_database_time(self.database)
        registered = register_source(
            self.database,
            source,
            models,
            default_models=self.registry.names,
            queued=self.queued,
            whole_scan=limit is None,
        )
        with ProgressTask("Scanning files") as task:

            def handle_chunk(report: ScanReport) -> None:
                task.set_completed(report.listed)
                # Workers refill the queue themselves, so a listing with no new photos need not.
                if report.made_pending:
                    self.refill_queue()

            report = scan_source(
                self.database,
                registered,
                source,
                on_chunk=handle_chunk,
                limit=limit,
                unless_listed_since=unless_listed_since,
                excluded_directories=list_own_directories(self.context.settings),
            )
            self.refill_queue()  # Stale photos become pending only after the last chunk.
        return SourceScan(registered, report, started_at)

    def refill_queue(self) -> None:
        if self._broker:
            self._broker.refill_queue(self.database)

    def summarize_source(self, scan: SourceScan) -> SourceSummary:
        source, skipped, seconds = scan.source, scan.report.skipped_entries, scan.tagging_seconds
        counts = queries.count_source_photos(self.database, source.uri, scan.started_at)
        facets = count_facets(self.database, Query(Filters(source=source.uri)), include_groups=False)
        passed_over = skipped.skipped_counts.copy()
        passed_over["other file"] += counts.pop("not_photos")
        return SourceSummary.model_validate(
            {
                "source": source.uri,
                "models": source.models,
                "queued": self.queued,
                **counts,
                "passed_over": dict(+passed_over),
                "unreadable": skipped.unreadable,
                "seconds": round(seconds, 1),
                "photos_per_second": round(counts["newly_tagged"] / seconds, 2) if seconds else None,
                "top_tags": facets.tags[:TOP_TAG_COUNT],
                "top_tags_estimated": facets.estimated,
            }
        )
