"""The file state machine: the only module that writes `ledger.files`.

    a scan lists a new or changed file   any status          -> pending
    a worker finishes a leased file      pending             -> tagged, failed, archived or not a photo
    a leased file cannot be read now     pending             -> pending, deferred: behind new files, with an `error`
    MAX_ATTEMPTS leases expire           pending             -> failed
    a derivation raises on its content   tagged              -> failed
    a scan finds outdated results        tagged, archived    -> pending, behind new files (`redo`)
    `scenetag retry`                     failed              -> pending
    a complete listing lacks the file    any status          -> deleted; a `not a photo` row is removed
    a relocation finds it unchanged      deleted             -> tagged

A file keeps its content, and so its results, until other bytes have been read from it.
Every function runs in its caller's transaction. SQL conditions refer to the file as `f`.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, text

from scenetag.pipeline.ledger.file_status import FileStatus
from scenetag.pipeline.ledger.pending_files import IS_DEFERRED, Scope, build_claimable_condition, build_pending_query
from scenetag.pipeline.ledger.source_registry import REQUIRED_MODELS, build_source_condition
from scenetag.pipeline.ledger.versions import LACKS_RESULTS
from scenetag.pipeline.sources.base import MAX_PHOTO_BYTES

# SQL: the URI of `f` with the prefix :new in place of :old.
MOVED_URI = "(:new || substr(f.uri, length(:old) + 1))"
# Equals no listed marker, so the next scan that lists the file makes it pending.
UNKNOWN_MARKER = ""

# One attempt in a batch, then three in isolation.
MAX_ATTEMPTS = 4


@dataclass(frozen=True)
class ClaimedPhoto:
    id: int
    uri: str
    size: int
    models: list[str]


@dataclass(frozen=True)
class Content:
    """The version of a file that was read, which may be newer than the one that was listed."""

    sha256: str
    marker: str
    size: int


@dataclass(frozen=True)
class Failure:
    status: FileStatus
    error: str
    # Set if the file's bytes were read.
    sha256: str | None = None
    # Replaces the stored marker if not None.
    marker: str | None = None


_CLEAR_LEASE = "attempts = 0, io_error_times = NULL, lease = NULL, lease_until = '-infinity', queued_at = '-infinity'"
# Clearing the lease prevents a worker that read the previous version from storing its results.
_RESET_TO_PENDING = f"status = '{FileStatus.PENDING}', error = NULL, {_CLEAR_LEASE}"
_EXPIRY_TIME = "now() + :seconds * interval '1 second'"
_RELEASE_LEASE = f"lease = NULL, attempts = attempts - 1, lease_until = {_EXPIRY_TIME}"
_LOCK_LEASED = "SELECT id FROM ledger.files WHERE id = ANY(:ids) AND lease = :token ORDER BY uri FOR UPDATE"


def _update_files(
    connection: Connection, selection: str, assignments: str, parameters: Mapping[str, Any], *, returning: str = ""
) -> Any:
    """Applies `assignments` to the files whose ids the query `selection` returns, evaluating that query once."""
    statement = f"""
        WITH selected AS MATERIALIZED ({selection})
        UPDATE ledger.files f SET {assignments} FROM selected WHERE f.id = selected.id {returning}"""
    return connection.execute(text(statement), parameters)


def upsert_listed_files(
    connection: Connection, query: str, parameters: Mapping[str, Any], *, with_clause: str = ""
) -> int:
    """Makes pending the new and changed files among the (uri, marker, size) rows of `query`. Returns their count."""
    statement = f"""{with_clause}
        INSERT INTO ledger.files AS f (uri, marker, size) {query}
        ON CONFLICT (uri) DO UPDATE
        SET marker = excluded.marker, size = excluded.size, listed_at = now(), redo = false, {_RESET_TO_PENDING}
        WHERE f.marker <> excluded.marker OR f.status = '{FileStatus.DELETED}'"""
    return connection.execute(text(statement), parameters).rowcount


def mark_files_deleted(connection: Connection, condition: str, parameters: Mapping[str, Any]) -> int:
    """Returns the photo count. A deleted file keeps its marker only if that is the marker of its content."""
    statement = f"""
        WITH missing AS (
            SELECT id, status FROM ledger.files f WHERE {condition} ORDER BY uri FOR UPDATE
        ), removed AS (
            DELETE FROM ledger.files WHERE id IN (SELECT id FROM missing WHERE status = '{FileStatus.NOT_A_PHOTO}')
        )
        UPDATE ledger.files SET error = NULL, lease = NULL, status = '{FileStatus.DELETED}',
            marker = CASE status WHEN '{FileStatus.TAGGED}' THEN marker ELSE '{UNKNOWN_MARKER}' END
        WHERE id IN (SELECT id FROM missing WHERE status <> '{FileStatus.NOT_A_PHOTO}')"""
    return connection.execute(text(statement), parameters).rowcount


def reset_stale_files(connection: Connection, source_uri: str, models: Sequence[str], limit: int | None) -> int:
    """Makes pending at most `limit` tagged files that lack current results of `models`, and returns their count."""
    selection = f"""
        SELECT f.id FROM ledger.files f JOIN ledger.contents c ON c.id = f.content_id
        WHERE f.status = '{FileStatus.TAGGED}' AND {LACKS_RESULTS.format(models=":models")}"""
    return _reset_for_redo(connection, selection, {"source": source_uri, "models": list(models), "limit": limit})


def reset_archived_files(connection: Connection, source_uri: str, limit: int | None) -> int:
    """Makes pending at most `limit` archived files, and returns their count."""
    selection = f"SELECT f.id FROM ledger.files f WHERE f.status = '{FileStatus.ARCHIVED}'"
    return _reset_for_redo(connection, selection, {"source": source_uri, "limit": limit})


def _reset_for_redo(connection: Connection, selection: str, parameters: Mapping[str, Any]) -> int:
    selection += f" AND {build_source_condition(':source')} ORDER BY f.uri LIMIT :limit FOR UPDATE OF f"
    return int(_update_files(connection, selection, f"redo = true, {_RESET_TO_PENDING}", parameters).rowcount)


def reset_failed_files(connection: Connection, source_uri: str | None) -> int:
    """Makes pending the failed files of one source, or of all for None, and returns their count."""
    in_source = build_source_condition(":source") if source_uri else "true"
    statement = f"UPDATE ledger.files f SET {_RESET_TO_PENDING} WHERE status = '{FileStatus.FAILED}' AND {in_source}"
    return connection.execute(text(statement), {"source": source_uri}).rowcount


def mark_files_queued(
    connection: Connection, source_uri: str, *, redo: bool, limit: int, requeue_after_seconds: float
) -> list[int]:
    """Returns the ids for new broker messages: unleased pending files that no recent message names."""
    condition = f"{build_claimable_condition(Scope(source_uri))} AND queued_at < now() - :seconds * interval '1 second'"
    parameters = {"source": source_uri, "redo": redo, "limit": limit, "seconds": requeue_after_seconds}
    selection = f"{build_pending_query(condition)} FOR UPDATE SKIP LOCKED"
    return list(
        _update_files(connection, selection, "queued_at = now()", parameters, returning="RETURNING f.id").scalars()
    )


def mark_files_unqueued(connection: Connection, ids: Sequence[int]) -> None:
    """Makes the unleased files among `ids` eligible for a new broker message immediately."""
    selection = "SELECT id FROM ledger.files WHERE id = ANY(:ids) AND lease IS NULL FOR UPDATE SKIP LOCKED"
    _update_files(connection, selection, "queued_at = '-infinity'", {"ids": list(ids)})


def fail_exhausted_files(connection: Connection, scope: Scope) -> None:
    """Fails the files in `scope` whose last allowed lease has expired."""
    selection = f"""
        SELECT id FROM ledger.files f WHERE {build_claimable_condition(scope)} AND attempts >= {MAX_ATTEMPTS}
        FOR UPDATE SKIP LOCKED"""
    assignments = f"""status = '{FileStatus.FAILED}', lease = NULL, finished_at = now(),
        error = 'the worker died on each of {MAX_ATTEMPTS} attempts at this photo'"""
    _update_files(connection, selection, assignments, scope.parameters)


def fail_tagged_files(connection: Connection, errors: Mapping[int, str]) -> None:
    """Fails the tagged files of the contents in `errors`, which is by content id. They keep their results."""
    if errors:
        # The caller has locked the contents, so waiting for a file could deadlock with `store_batch`.
        selection = f"""SELECT id FROM ledger.files WHERE content_id = ANY(:ids) AND status = '{FileStatus.TAGGED}'
            FOR UPDATE SKIP LOCKED"""
        assignments = f"""status = '{FileStatus.FAILED}', finished_at = now(),
            error = CAST(:errors AS jsonb) ->> CAST(f.content_id AS text)"""
        _update_files(connection, selection, assignments, {"ids": [*errors], "errors": json.dumps(errors)})


def lease_attempted_file(connection: Connection, scope: Scope, token: str, seconds: float) -> list[ClaimedPhoto]:
    """Leases at most one file in `scope` whose previous lease expired."""
    condition = f"{build_claimable_condition(scope)} AND attempts > 0"
    selection = f"SELECT id FROM ledger.files f WHERE {condition} ORDER BY uri LIMIT 1"
    return _lease_files(connection, selection, {**scope.parameters, "token": token, "seconds": seconds})


def lease_unattempted_files(
    connection: Connection, scope: Scope, token: str, seconds: float, *, redo: bool, limit: int
) -> list[ClaimedPhoto]:
    selection = build_pending_query(f"{build_claimable_condition(scope)} AND attempts = 0")
    parameters = {**scope.parameters, "token": token, "seconds": seconds, "redo": redo, "limit": limit}
    return _lease_files(connection, selection, parameters)


def _lease_files(connection: Connection, selection: str, parameters: Mapping[str, Any]) -> list[ClaimedPhoto]:
    rows = _update_files(
        connection,
        f"{selection} FOR UPDATE SKIP LOCKED",
        f"lease = :token, lease_until = {_EXPIRY_TIME}, attempts = attempts + 1",
        parameters,
        returning=f"RETURNING f.id, f.uri, f.size, {REQUIRED_MODELS}",
    )
    return [ClaimedPhoto(*row) for row in rows]


def lock_leased_files(connection: Connection, ids: Sequence[int], token: str) -> set[int]:
    """Returns those of `ids` that are still leased under `token`, and locks them until the transaction ends."""
    return set(connection.scalars(text(_LOCK_LEASED), {"ids": list(ids), "token": token}))


def renew_lease(connection: Connection, ids: Sequence[int], token: str, seconds: float) -> None:
    parameters = {"ids": list(ids), "token": token, "seconds": seconds}
    _update_files(connection, f"{_LOCK_LEASED} SKIP LOCKED", f"lease_until = {_EXPIRY_TIME}", parameters)


def release_lease(
    connection: Connection, ids: Sequence[int], token: str, *, requeue: bool, delay_seconds: float
) -> None:
    """Releases the unfinished files and decrements `attempts`. They can be claimed again after `delay_seconds`."""
    assignments = _RELEASE_LEASE
    if requeue:
        assignments += ", queued_at = '-infinity'"
    _update_files(connection, _LOCK_LEASED, assignments, {"ids": list(ids), "token": token, "seconds": delay_seconds})


def defer_files(connection: Connection, errors: Mapping[int, str], token: str, delay_seconds: float) -> None:
    """Releases the files, which are by id, as `release_lease` does. Moves them behind new files."""
    assignments = f"""{_RELEASE_LEASE}, queued_at = '-infinity', redo = true,
        error = CAST(:errors AS jsonb) ->> CAST(f.id AS text)"""
    parameters = {"ids": [*errors], "errors": json.dumps(errors), "token": token, "seconds": delay_seconds}
    _update_files(connection, _LOCK_LEASED, assignments, parameters)


def record_io_error(connection: Connection, uri: str, *, min_interval_seconds: float) -> int:
    """Returns the pending file's error count, or 0 if the previous error is too recent for this one to count."""
    statement = f"""
        UPDATE ledger.files SET io_error_times = array_prepend(now(), io_error_times)
        WHERE uri = :uri AND status = '{FileStatus.PENDING}'
            AND (io_error_times[1] > now() - :seconds * interval '1 second') IS NOT TRUE
        RETURNING cardinality(io_error_times)"""
    return int(connection.scalar(text(statement), {"uri": uri, "seconds": min_interval_seconds}) or 0)


def resume_deferred_files(connection: Connection, source_uri: str) -> int:
    """Makes the source's deferred files claimable immediately, and returns their count."""
    selection = f"""SELECT id FROM ledger.files f WHERE {IS_DEFERRED} AND {build_source_condition(":source")}
        FOR UPDATE SKIP LOCKED"""
    assignments = "error = NULL, lease_until = '-infinity'"
    return int(_update_files(connection, selection, assignments, {"source": source_uri}).rowcount)


def finish_files(connection: Connection, outcomes: Mapping[int, Content | Failure]) -> None:
    """Records `outcomes` by file id. The caller holds `lock_leased_files` and has stored the contents.

    A file stays pending if one of its sources requested another model during the lease.
    A failed file keeps its content, unless it is known to have other bytes now.
    """
    statement = f"""
        UPDATE ledger.files f
        SET status = coalesce(outcome.status, CASE WHEN {LACKS_RESULTS.format(models=REQUIRED_MODELS)}
                THEN '{FileStatus.PENDING}' ELSE '{FileStatus.TAGGED}' END),
            error = outcome.error, marker = coalesce(outcome.marker, f.marker), size = coalesce(outcome.size, f.size),
            content_id = CASE
                WHEN outcome.status IS NULL THEN coalesce(c.id, f.content_id)
                WHEN outcome.sha256 IS NULL AND outcome.status <> '{FileStatus.NOT_A_PHOTO}'
                    AND f.size <= {MAX_PHOTO_BYTES} THEN f.content_id
                ELSE c.id END,
            finished_at = now(), {_CLEAR_LEASE}
        FROM json_to_recordset(:rows)
            AS outcome (id bigint, status text, error text, marker text, size bigint, sha256 text)
        LEFT JOIN ledger.contents c USING (sha256)
        WHERE f.id = outcome.id AND f.id = ANY(:ids)"""
    rows = [{"id": file_id, **vars(outcome)} for file_id, outcome in outcomes.items()]
    connection.execute(text(statement), {"rows": json.dumps(rows), "ids": list(outcomes)})


def move_files(connection: Connection, old_uri: str, new_uri: str, condition: str) -> int:
    """Replaces the prefix `old_uri` in the files of `condition`, and returns their count. Binds :old and :new.

    A file that is already recorded at the new URI is merged into the moved one, whose id is kept. If it is tagged,
    its results are the more recent. Clearing the leases discards the reads that are in progress at the old URIs.
    """
    parameters = {"old": old_uri, "new": new_uri}
    merge = f"""
        WITH moved AS MATERIALIZED (SELECT id, {MOVED_URI} AS uri FROM ledger.files f WHERE {condition}),
        duplicate AS (
            DELETE FROM ledger.files f USING moved WHERE f.uri = moved.uri AND NOT ({condition})
            RETURNING moved.id, f.status, f.marker, f.size, f.content_id, f.finished_at),
        replaced AS (
            INSERT INTO ledger.replaced_contents SELECT content_id, id FROM duplicate
            WHERE content_id IS NOT NULL AND status <> '{FileStatus.TAGGED}' ON CONFLICT DO NOTHING)
        UPDATE ledger.files f SET status = d.status, error = NULL, marker = d.marker, size = d.size,
            content_id = d.content_id, finished_at = d.finished_at
        FROM duplicate d WHERE f.id = d.id AND d.status = '{FileStatus.TAGGED}'"""
    connection.execute(text(merge), parameters)
    statement = f"UPDATE ledger.files f SET uri = {MOVED_URI}, listed_at = now(), {_CLEAR_LEASE} WHERE {condition}"
    return connection.execute(text(statement), parameters).rowcount


def confirm_unchanged_files(connection: Connection, markers: Mapping[int, str]) -> None:
    """Sets `markers`, by id, of files whose bytes are known to be unchanged. A deleted one has its results again."""
    statement = f"""
        UPDATE ledger.files f SET marker = listed.marker,
            status = CASE WHEN status = '{FileStatus.DELETED}' AND content_id IS NOT NULL
                THEN '{FileStatus.TAGGED}' ELSE status END
        FROM unnest(CAST(:ids AS bigint[]), CAST(:markers AS text[])) AS listed (id, marker)
        WHERE f.id = listed.id AND (f.marker <> listed.marker OR status = '{FileStatus.DELETED}')"""
    connection.execute(text(statement), {"ids": [*markers], "markers": [*markers.values()]})


def delete_files(connection: Connection, condition: str, parameters: Mapping[str, Any]) -> None:
    connection.execute(text(f"DELETE FROM ledger.files f WHERE {condition}"), parameters)
