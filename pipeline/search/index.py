"""The index of the `search` embeddings, which is built once there are enough of them to learn its lists from.

It is IVFFlat and not HNSW, because workers can update it cheaply and it builds many times faster.
Each covers one version, and its name records that version and the library's size when it was built.
"""

import contextlib
import hashlib
import logging

from sqlalchemy import Connection, exc, text

from scenetag.pipeline.db.connections import INDEX_BUILD_MEMORY, Database, disable_statement_timeouts
from scenetag.pipeline.db.locks import Lock
from scenetag.pipeline.errors import ScenetagError
from scenetag.pipeline.ledger.versions import get_current_versions
from scenetag.pipeline.search.vectors import DIMENSIONS

NAME_PREFIX = "nearest_"
# pgvector learns from 50 vectors a list. A smaller library is quick to search in full.
# With many more lists, a restore would need more than Postgres's default maintenance_work_mem.
LISTS = 350
# Far more than is usual, since a text lies outside the photos and its matches are spread over many lists.
PROBES = 70
MIN_EMBEDDINGS = 50 * LISTS
# Lists learned from a small part of a library fit the rest badly.
GROWTH_BEFORE_REBUILD = 4
INDEXED = f"embedding::halfvec({DIMENSIONS})"

# Advisory locks have two keys, and migrations take the second as 0.
_BUILD_LOCK = f"{int(Lock.MIGRATION)}, 1"
_INDEXES = """
    SELECT relname, indisvalid FROM pg_index JOIN pg_class ON oid = indexrelid
    WHERE indrelid = 'ledger.embeddings'::regclass AND starts_with(relname, :prefix)"""

log = logging.getLogger(__name__)


def _build_name_prefix(version: str) -> str:
    return f"{NAME_PREFIX}{hashlib.sha256(version.encode()).hexdigest()[:12]}_"


def get_indexed_size(connection: Connection, version: str) -> int:
    """How many embeddings there were when this version's index was built, or 0 if it has none."""
    indexes = connection.execute(text(_INDEXES), {"prefix": _build_name_prefix(version)})
    return max((int(name.rpartition("_")[2]) for name, valid in indexes if valid), default=0)


def can_modify_ledger(connection: Connection) -> bool:
    query = text("""
        SELECT pg_has_role(relowner, 'USAGE') AND current_setting('transaction_read_only') = 'off'
        FROM pg_class WHERE oid = 'ledger.embeddings'::regclass""")
    return bool(connection.scalar(query))


def _get_size_if_build_due(connection: Connection, version: str) -> int:
    due_at = max(MIN_EMBEDDINGS, GROWTH_BEFORE_REBUILD * get_indexed_size(connection, version))
    count = text("SELECT count(*) FROM ledger.embeddings WHERE model = 'search' AND version = :version")
    size: int = connection.execute(count, {"version": version}).scalar_one()
    return size if size >= due_at else 0


def ensure_vector_index(database: Database) -> None:
    """Builds the current version's index if it is due and no other process is building it. Blocks no worker.

    A failure is only logged, since search is exact without the index.
    """
    try:
        _build_index_if_due(database)
    except ScenetagError as error:
        log.warning("The search index was not built, so searches may be slower. %s", error)


def _build_index_if_due(database: Database) -> None:
    with database.open_connection() as connection:
        connection.execution_options(isolation_level="AUTOCOMMIT")
        connection.detach()  # Closing it then drops the lock and the settings, however the build ends.
        disable_statement_timeouts(connection, is_local=False)
        version = get_current_versions(connection).get("search")
        if not version or not connection.scalar(text(f"SELECT pg_try_advisory_lock({_BUILD_LOCK})")):
            return
        if not (size := _get_size_if_build_due(connection, version)):
            return
        log.info("Indexing %s photos for search. Later searches will be quick.", f"{size:,}")
        name = f"{_build_name_prefix(version)}{size}"
        # A parallel build needs more shared memory than a container has by default.
        connection.execute(
            text(f"SET maintenance_work_mem = '{INDEX_BUILD_MEMORY}'; SET max_parallel_maintenance_workers = 0")
        )
        # A build that was stopped leaves an invalid index, which every write would still update.
        _drop_indexes(connection, only_invalid=True)
        create = f"""
            CREATE INDEX CONCURRENTLY {name} ON ledger.embeddings USING ivfflat (({INDEXED}) halfvec_ip_ops)
            WITH (lists = {LISTS}) WHERE model = 'search' AND version = :version"""
        try:
            connection.execute(text(create), {"version": version})
        except exc.DBAPIError:
            with contextlib.suppress(exc.SQLAlchemyError):  # The connection may be lost.
                _drop_indexes(connection, only_invalid=True)
            raise
        _drop_indexes(connection, keep=name)
        connection.execute(text("ANALYZE ledger.files, ledger.contents, ledger.tags, ledger.embeddings"))


def _drop_indexes(connection: Connection, *, only_invalid: bool = False, keep: str = "") -> None:
    for name, valid in connection.execute(text(_INDEXES), {"prefix": NAME_PREFIX}).all():
        if name != keep and not (only_invalid and valid):
            quoted = connection.dialect.identifier_preparer.quote(name)
            connection.execute(text(f"DROP INDEX CONCURRENTLY ledger.{quoted}"))
