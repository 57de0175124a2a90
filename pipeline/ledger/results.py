"""Stores a batch: model outputs, derived tags and file statuses are written in one transaction."""

import json
from collections.abc import Mapping
from dataclasses import fields
from datetime import datetime

from sqlalchemy import Connection, text

from scenetag.pipeline.db import tables
from scenetag.pipeline.db.connections import Database
from scenetag.pipeline.db.vector_copy import send_embeddings
from scenetag.pipeline.errors import ArchivedPhotoError, MissingPhotoError, NotAPhotoError, PhotoError
from scenetag.pipeline.ledger.derived_tags import LockedContent, update_derived_tags
from scenetag.pipeline.ledger.file_states import UNKNOWN_MARKER, Content, Failure, fail_tagged_files, finish_files
from scenetag.pipeline.ledger.file_status import FileStatus
from scenetag.pipeline.ledger.leases import Lease
from scenetag.pipeline.ledger.tag_configuration import load_tag_configuration
from scenetag.pipeline.ledger.versions import require_current_versions
from scenetag.pipeline.records import InferenceResult, Metadata
from scenetag.pipeline.tags.catalog import ModelCatalog

Outcome = Content | PhotoError

_STATUS_BY_ERROR_TYPE = {ArchivedPhotoError: FileStatus.ARCHIVED, NotAPhotoError: FileStatus.NOT_A_PHOTO}

_CONTENT_COLUMNS = ", ".join(["sha256", *(field.name for field in fields(Metadata)), "versions"])

# Ordered by hash, so that two workers with copies of the same photos cannot deadlock.
_UPSERT_CONTENTS = f"""
    INSERT INTO ledger.contents AS c ({_CONTENT_COLUMNS})
    SELECT {_CONTENT_COLUMNS} FROM json_populate_recordset(CAST(NULL AS ledger.contents), :rows) ORDER BY sha256
    ON CONFLICT (sha256) DO UPDATE SET versions = c.versions || excluded.versions
    RETURNING id, sha256, versions, derivations"""

_REPLACE_EMBEDDINGS = """
    DELETE FROM ledger.embeddings e USING sent_embeddings sent JOIN ledger.contents c USING (sha256)
    WHERE c.id = ANY(:ids) AND e.content_id = ANY(:ids) AND (e.content_id, e.model) = (c.id, sent.model);
    INSERT INTO ledger.embeddings (content_id, model, version, embedding)
    SELECT c.id, model, CAST(:versions AS jsonb) ->> model, embedding
    FROM sent_embeddings JOIN ledger.contents c USING (sha256) WHERE c.id = ANY(:ids)"""


def get_outcome_status(outcome: Outcome) -> FileStatus:
    if isinstance(outcome, Content):
        return FileStatus.TAGGED
    return _STATUS_BY_ERROR_TYPE.get(type(outcome), FileStatus.FAILED)


def store_batch(
    database: Database,
    lease: Lease,
    outcomes: Mapping[int, Outcome],
    results: Mapping[str, InferenceResult],
    catalog: ModelCatalog,
) -> int:
    """Stores the photos that are still under `lease`, and returns their count.

    `outcomes` is by photo id, and `results` by SHA-256. Results that no outcome refers to are ignored.
    """
    hashes = _get_content_hashes(outcomes) & results.keys()
    vectors = [(sha256, *item) for sha256 in hashes for item in results[sha256].embeddings.items()]
    with database.open_transaction() as connection:
        if vectors:
            send_embeddings(connection, vectors)
        require_current_versions(connection, catalog.versions)
        held = {photo_id: outcomes[photo_id] for photo_id in lease.lock_held_ids(connection) & outcomes.keys()}
        derivation_errors = {}
        if held_results := {sha256: results[sha256] for sha256 in _get_content_hashes(held) & hashes}:
            derivation_errors = _store_inference_results(connection, held_results, catalog)
        finish_files(connection, {photo_id: _convert_outcome(outcome) for photo_id, outcome in held.items()})
        fail_tagged_files(connection, derivation_errors)
    lease.finished_ids.update(held)
    return len(held)


def _get_content_hashes(outcomes: Mapping[int, Outcome]) -> set[str]:
    return {outcome.sha256 for outcome in outcomes.values() if isinstance(outcome, Content)}


def _convert_outcome(outcome: Outcome) -> Content | Failure:
    if isinstance(outcome, Content):
        return outcome
    # A decoder's message may quote the file, and Postgres rejects a NUL character.
    message = "".join(filter(str.isprintable, str(outcome)))
    # A missing file is read again if it returns, even with the same marker.
    marker = UNKNOWN_MARKER if isinstance(outcome, MissingPhotoError) else None
    return Failure(get_outcome_status(outcome), message, outcome.sha256, marker)


def _store_inference_results(
    connection: Connection, results: Mapping[str, InferenceResult], catalog: ModelCatalog
) -> dict[int, str]:
    """Returns the errors of derivations, by content id."""
    rows = [
        {
            "sha256": sha256,
            **vars(result.metadata),
            "versions": {name: catalog.versions[name] for name in result.models},
        }
        for sha256, result in results.items()
    ]
    stored = connection.execute(text(_UPSERT_CONTENTS), {"rows": json.dumps(rows, default=datetime.isoformat)}).all()
    results_by_id = {row.id: results[row.sha256] for row in stored}

    detected_ids = [key for key, result in results_by_id.items() if catalog.detection_model in result.models]
    detections = [
        {"content_id": content_id, "rank": rank, **vars(detection)}
        for content_id in detected_ids
        for rank, detection in enumerate(results_by_id[content_id].detections, start=1)
    ]
    tables.replace_rows(connection, tables.detections, detected_ids, detections)
    if embedded_ids := [key for key, result in results_by_id.items() if result.embeddings]:
        connection.execute(text(_REPLACE_EMBEDDINGS), {"ids": embedded_ids, "versions": json.dumps(catalog.versions)})

    contents = [LockedContent(row.id, row.versions, row.derivations, results_by_id[row.id]) for row in stored]
    return update_derived_tags(connection, catalog, contents, load_tag_configuration(connection))
