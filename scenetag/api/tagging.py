"""Tagging one source, in this process or on the workers."""

import logging
import os
from collections.abc import Sequence

from scenetag.api.arguments import Location, parse_model_names
from scenetag.api.backfill_checks import describe_listing_problem
from scenetag.api.context import Context
from scenetag.api.job import Job, SourceScan
from scenetag.api.pending_photos import LocalProcessor, wait_for_workers
from scenetag.api.results import SourceSummary
from scenetag.pipeline.ingest.relocation import relocate_if_moved
from scenetag.pipeline.ledger.failure_reports import mark_failures_reported
from scenetag.pipeline.ledger.source_registry import connect_source
from scenetag.pipeline.sources import parse_source_uri

log = logging.getLogger(__name__)


def tag_source(
    context: Context,
    location: Location,
    models: Sequence[str] | None,
    endpoint_url: str | None,
    allow_earlier_models: bool,
    *,
    queued: bool,
    wait: bool,
) -> SourceSummary:
    model_names, uri = parse_model_names(models, context.registry.names), parse_source_uri(os.fspath(location))
    job = Job(context, queued=queued, allow_earlier_models=allow_earlier_models)

    def tag_photos(scans: list[SourceScan]) -> None:
        if queued:
            wait_for_workers(job, scans[0])
        else:
            with LocalProcessor(job) as processor:
                processor.tag_pending_photos(scans)

    source = connect_source(job.database, uri, endpoint_url)
    for relocation in relocate_if_moved(job.database, source):
        log.info("%s has moved to %s. Its photos keep their ids and results.", relocation.old, relocation.new)
    (scan,) = job.run_steps(lambda: [job.scan_source(source, model_names)], tag_photos if wait else None)
    if problem := describe_listing_problem(job.database, scan):
        log.warning("%s", problem)
    if scan.error:
        raise scan.error
    summary = job.summarize_source(scan)
    if summary.newly_failed:
        mark_failures_reported(job.database, scan.source.uri, since=scan.started_at)
    if summary.newly_tagged:
        context.run_search_maintenance()
    return summary
