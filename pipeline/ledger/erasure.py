"""Deletes rows permanently. Never modifies the photos themselves."""

from sqlalchemy import Connection, text

from scenetag.pipeline.db.connections import Database
from scenetag.pipeline.db.locks import Lock, acquire_locks
from scenetag.pipeline.errors import ScenetagError
from scenetag.pipeline.ledger import file_states, mounts
from scenetag.pipeline.ledger.source_registry import build_source_condition, list_sources

_IS_UNREFERENCED = "NOT EXISTS (SELECT FROM ledger.files WHERE content_id = c.id)"
# SQL: the file `f` has not been read since it was listed, so it may be a moved file whose results are stored.
_IS_UNREAD = "f.status = 'pending' AND (NOT f.redo OR f.finished_at IS NULL OR f.finished_at < f.listed_at)"

# The current and earlier contents of the files in {condition}.
_SELECT_ERASED_CONTENTS = """
    CREATE TEMPORARY TABLE erased ON COMMIT DROP AS
    SELECT content_id, size FROM ledger.files f WHERE content_id IS NOT NULL AND {condition}
    UNION SELECT r.content_id, NULL FROM ledger.replaced_contents r JOIN ledger.files f ON f.id = r.file_id
    WHERE {condition}"""

_POSTPONE_POSSIBLY_MOVED_CONTENTS = f"""
    WITH postponed AS (
        DELETE FROM erased WHERE size IN (SELECT size FROM ledger.files f WHERE {_IS_UNREAD}) RETURNING content_id)
    INSERT INTO ledger.replaced_contents SELECT DISTINCT content_id, 0 FROM postponed ON CONFLICT DO NOTHING"""


def _build_delete_condition(connection: Connection, source_uri: str | None, *, only_deleted: bool) -> str:
    """Returns SQL: the file `f` is to be erased. Excludes files that also belong to another source."""
    in_source = build_source_condition(":source")
    if only_deleted:
        return f"f.status = 'deleted' AND {in_source if source_uri else 'true'}"
    other_sources = "SELECT FROM ledger.sources s WHERE s.uri <> :source AND starts_with(f.uri, s.uri)"
    if source_uri in {source.uri for source in list_sources(connection)}:
        return f"{in_source} AND NOT EXISTS ({other_sources})"
    # No scan marks the photos of an unmounted disk deleted, so this is how those of a discarded one are removed.
    if source_uri and source_uri in {mount.uri for mount in mounts.list_mounts(connection, source_uri)}:
        return f"{in_source} AND NOT EXISTS ({other_sources} AND starts_with(s.uri, :source))"
    raise ScenetagError(f"{source_uri} is not a known source. `scenetag status` lists them.")


def count_erasable_photos(database: Database, source_uri: str | None, *, only_deleted: bool) -> int:
    with database.open_transaction() as connection:
        condition = _build_delete_condition(connection, source_uri, only_deleted=only_deleted)
        query = text(f"SELECT count(*) FROM ledger.files f WHERE status <> 'not a photo' AND {condition}")
        return int(connection.execute(query, {"source": source_uri}).scalar_one())


def erase_photos(database: Database, source_uri: str | None, *, only_deleted: bool) -> None:
    """Erases a source with its photos, or only the deleted photos, and the contents that only those photos had."""
    parameters = {"source": source_uri, "lock": int(Lock.SCAN)}
    with database.open_transaction() as connection:
        # A running scan would insert the rows again.
        connection.execute(
            text("SELECT pg_advisory_xact_lock(:lock, id) FROM ledger.sources WHERE uri = :source"), parameters
        )
        acquire_locks(connection, Lock.PLAN)
        condition = _build_delete_condition(connection, source_uri, only_deleted=only_deleted)
        connection.execute(text(_SELECT_ERASED_CONTENTS.format(condition=condition)), parameters)
        if only_deleted:
            connection.execute(text(_POSTPONE_POSSIBLY_MOVED_CONTENTS))
        file_states.delete_files(connection, condition, parameters)
        connection.execute(
            text(f"DELETE FROM ledger.contents c WHERE id IN (SELECT content_id FROM erased) AND {_IS_UNREFERENCED}")
        )
        if not only_deleted:
            connection.execute(text("DELETE FROM ledger.sources WHERE uri = :source"), parameters)
            mounts.delete_mounts(
                connection, "NOT EXISTS (SELECT FROM ledger.sources s WHERE starts_with(f.uri, s.uri))", {}
            )
            if not list_sources(connection):
                _delete_replaced_contents(connection)


def prune_replaced_contents(database: Database) -> None:
    """Deletes the results of files' earlier versions, unless an unread file may have the same bytes."""
    is_due = text(f"""SELECT EXISTS (SELECT FROM ledger.replaced_contents)
        AND NOT EXISTS (SELECT FROM ledger.files f WHERE {_IS_UNREAD})""")
    with database.open_transaction() as connection:
        if connection.scalar(is_due):
            acquire_locks(connection, Lock.PLAN)
            _delete_replaced_contents(connection)


def _delete_replaced_contents(connection: Connection) -> None:
    statements = f"""
        DELETE FROM ledger.contents c
        WHERE id IN (SELECT content_id FROM ledger.replaced_contents) AND {_IS_UNREFERENCED};
        DELETE FROM ledger.replaced_contents"""
    connection.execute(text(statements))
