"""Moves the rows under one URI prefix to another, keeping their ids."""

from collections.abc import Sequence

from sqlalchemy import Connection, text

from scenetag.pipeline.errors import ScenetagError
from scenetag.pipeline.ledger import file_states, mounts
from scenetag.pipeline.ledger.file_states import MOVED_URI
from scenetag.pipeline.ledger.source_registry import build_source_condition
from scenetag.pipeline.sources import get_bucket_uri
from scenetag.pipeline.sources.base import Source

# SQL: the row `f` moves from the prefix :old to :new. If :new is inside :old, the rows under :new stay.
IS_MOVED = f"{build_source_condition(':old')} AND NOT (starts_with(:new, :old) AND starts_with(f.uri, :new))"

_MOVE_SOURCES = f"""
    -- A source that is already registered at a new URI is merged into the moved one.
    WITH moved AS MATERIALIZED (SELECT id, {MOVED_URI} AS uri FROM ledger.sources f WHERE {IS_MOVED}),
    duplicate AS (
        DELETE FROM ledger.sources f USING moved WHERE f.uri = moved.uri AND NOT ({IS_MOVED})
        RETURNING moved.id, f.models, f.queued)
    UPDATE ledger.sources s SET queued = s.queued OR d.queued,
        models = s.models || ARRAY(SELECT model FROM unnest(d.models) AS model WHERE model <> ALL(s.models))
    FROM duplicate d WHERE s.id = d.id;
    UPDATE ledger.sources f SET uri = {MOVED_URI} WHERE {IS_MOVED};
    -- A subdirectory that leaves its source becomes one.
    INSERT INTO ledger.sources (uri, models, queued, scan_wanted)
    SELECT :new, models, queued, false FROM ledger.sources
    WHERE starts_with(:old, uri) AND NOT EXISTS (SELECT FROM ledger.sources WHERE starts_with(:new, uri))
    ORDER BY uri DESC LIMIT 1;
    UPDATE ledger.sources SET endpoint = :endpoint WHERE starts_with(uri, :bucket)"""

_RECORD_RELOCATION = """
    DELETE FROM ledger.relocations WHERE old_uri IN (:old, :new);
    UPDATE ledger.relocations SET new_uri = :new WHERE new_uri = :old;
    INSERT INTO ledger.relocations VALUES (:old, :new)"""


def move_rows(connection: Connection, old_uri: str, new_source: Source) -> None:
    """Moves the files and sources. The caller holds `Lock.PLAN` and the scan lock of each affected source."""
    new_uri = new_source.uri
    parameters = {"old": old_uri, "new": new_uri, "endpoint": new_source.endpoint, "bucket": get_bucket_uri(new_uri)}
    file_states.move_files(connection, old_uri, new_uri, IS_MOVED)
    # A disk inside the moved directory may be unmounted now. The root's file system is recorded anew.
    mounts.delete_mounts(
        connection, f"f.uri = :old OR {MOVED_URI} IN (SELECT uri FROM ledger.mounts) AND {IS_MOVED}", parameters
    )
    connection.execute(text(f"UPDATE ledger.mounts f SET uri = {MOVED_URI} WHERE {IS_MOVED}"), parameters)
    connection.execute(text(_MOVE_SOURCES), parameters)
    connection.execute(text(_RECORD_RELOCATION), parameters)


def find_recorded_prefix(connection: Connection, candidate_uris: Sequence[str]) -> str | None:
    """Returns the first candidate under which a source or a file is recorded."""
    query = text(f"""SELECT EXISTS (SELECT FROM ledger.sources f WHERE {build_source_condition(":uri")})
        OR EXISTS (SELECT FROM ledger.files f WHERE {build_source_condition(":uri")})""")
    return next((uri for uri in candidate_uris if connection.scalar(query, {"uri": uri})), None)


def resolve_recorded_prefix(connection: Connection, candidate_uris: Sequence[str]) -> str:
    """Returns the prefix that a destructive command acts on. `candidate_uris` are from `list_candidate_prefixes`.

    A symlink that was left in place of a moved directory is not followed, since it now names the new location.
    """
    query = text("""SELECT new_uri || substr(:uri, length(old_uri) + 1) FROM ledger.relocations
        WHERE starts_with(:uri, old_uri) ORDER BY old_uri DESC LIMIT 1""")
    for uri in candidate_uris:
        if find_recorded_prefix(connection, [uri]):
            return uri
        if new_uri := connection.scalar(query, {"uri": uri}):
            raise ScenetagError(f"{uri} has been relocated to {new_uri}, and no photo is recorded under it any more.")
    return candidate_uris[-1]
