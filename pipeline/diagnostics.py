"""Checking the database, the broker and the store, for `scenetag doctor`. Nothing is changed."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from sqlalchemy import text

from scenetag.pipeline.db.connections import Database
from scenetag.pipeline.db.inspection import require_current_schema
from scenetag.pipeline.errors import PhotoError, ScenetagError
from scenetag.pipeline.ledger import pending_files, worker_registry
from scenetag.pipeline.ledger.source_registry import RegisteredSource
from scenetag.pipeline.search.custom_tags import describe_tags_without_examples
from scenetag.pipeline.settings import Settings
from scenetag.pipeline.sources.base import SkippedEntries, Source

# Search indexes `halfvec`, which this version introduced.
MIN_PGVECTOR_VERSION = "0.7.0"
# In earlier versions a database user can overflow a buffer in an IVFFlat build (CVE-2026-103484).
PATCHED_PGVECTOR_VERSION = "0.8.7"
PROBED_FILE_COUNT = 5

State = Literal["ok", "skipped", "warning", "failed"]
# A message that is not `ok` ends with the remediation.
CheckOutcome = tuple[State, str]


@dataclass(frozen=True)
class CheckResult:
    check: str
    state: State
    message: str


def run_check(check: str, get_outcome: Callable[[], CheckOutcome]) -> CheckResult:
    try:
        return CheckResult(check, *get_outcome())
    except ScenetagError as error:
        return CheckResult(check, "failed", str(error))


def _parse_version(version: str) -> list[int]:
    return [int(part) for part in version.split(".") if part.isdigit()]


def check_database(database: Database, settings: Settings) -> CheckOutcome:
    query = """SELECT split_part(current_setting('server_version'), ' ', 1), current_database(),
        current_setting('server_encoding'), current_setting('transaction_read_only')"""
    with database.open_transaction() as connection:
        version, name, encoding, read_only = connection.execute(text(query)).one()
    if encoding != "UTF8":
        return "failed", f"The database's encoding is {encoding}. Make one with `createdb -E UTF8 -T template0`."
    if read_only == "on":
        return "failed", "The database is read-only. Set SCENETAG_DATABASE_URL to the primary server."
    require_current_schema(database)
    location = f"database {name}" if settings.database_url else f"embedded in {settings.home}"
    return "ok", f"Postgres {version}, {location}, at this release's schema."


def check_pgvector(database: Database) -> CheckOutcome:
    query = """SELECT default_version, installed_version, current_setting('is_superuser') = 'on'
        FROM pg_available_extensions WHERE name = 'vector'"""
    with database.open_transaction() as connection:
        row = connection.execute(text(query)).one_or_none()
        if row is None:
            return "failed", "The server lacks pgvector. Install its package there, or use the pgvector/pgvector image."
        available, installed, superuser = row
        if installed:
            connection.execute(text("SELECT '[1,2]'::vector <=> '[2,1]'::vector"))
    return check_pgvector_version(available, installed, is_superuser=superuser, is_embedded=database.is_embedded)


def check_pgvector_version(
    available: str, installed: str | None, *, is_superuser: bool, is_embedded: bool
) -> CheckOutcome:
    """`available` is the version of the server's library, and `installed` that of the database's SQL objects."""
    upgrade = f"Install {PATCHED_PGVECTOR_VERSION} or later on the server, then run `ALTER EXTENSION vector UPDATE`."
    oldest = min(available, installed or available, key=_parse_version)
    if _parse_version(oldest) < _parse_version(MIN_PGVECTOR_VERSION):
        return "failed", f"pgvector {oldest} is older than the minimum, {MIN_PGVECTOR_VERSION}. {upgrade}"
    if not installed and not is_superuser:
        return "warning", "pgvector is not enabled here. As a superuser, run `CREATE EXTENSION vector`."
    summary = (
        f"pgvector {available}." if installed else f"pgvector {available} is there for `scenetag migrate` to enable."
    )
    # The embedded server's only user is already its superuser.
    if not is_embedded and _parse_version(available) < _parse_version(PATCHED_PGVECTOR_VERSION):
        return "warning", f"{summary} It lets any database user overflow a buffer (CVE-2026-103484). {upgrade}"
    return "ok", summary


def check_broker(settings: Settings) -> CheckOutcome:
    if not settings.broker_url:
        return "skipped", "SCENETAG_BROKER_URL is not set. Only `enqueue` and `worker` need it."
    from scenetag.pipeline.ingest.broker import Broker

    return "ok", f"Redis answers. Messages waiting: {Broker(settings).count_queued_messages()}."


def check_workers(database: Database, sources: list[RegisteredSource]) -> CheckOutcome:
    workers = worker_registry.list_live_workers(database)
    if problems := [f"{worker['name']}: {worker['problem']}" for worker in workers if worker["problem"]]:
        return "failed", " ".join(problems)
    if workers:
        return "ok", f"Live workers: {len(workers)}."
    if pending_files.count_pending_photos(database, *(source.uri for source in sources if source.queued)):
        return "warning", "Photos are queued, but no worker is live. Start one with `scenetag worker`."
    return "skipped", "No worker is live, and no photo waits for one."


def check_custom_tags(database: Database) -> Iterator[CheckResult]:
    """Yields a warning for each taught tag that has no example left."""
    try:
        messages = describe_tags_without_examples(database, only_outdated=False)
    except ScenetagError as error:
        yield CheckResult("taught tags", "failed", str(error))
    else:
        yield from (CheckResult("taught tags", "warning", message) for message in messages)


def check_source(source: Source) -> CheckOutcome:
    """Listing and reading are separate permissions, so both are tried."""
    source.check()
    skipped_entries, read_error = SkippedEntries(), None
    for entry in itertools.islice(
        (entry for entry in source.list_entries(skipped_entries) if entry.size), PROBED_FILE_COUNT
    ):
        try:
            source.read(entry.uri, first_bytes=1)
        except PhotoError as error:
            read_error = f"{entry.uri}: {error}"
        else:
            return "ok", f"{source.uri} can be listed and read."
    if read_error:
        return "warning", f"None of the first files could be read ({read_error}). Check their permissions."
    return "warning", f"{source.uri} holds no photos. Check its name, and that it is mounted."
