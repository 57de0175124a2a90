"""Connecting to Postgres, embedded or external."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote, urlencode

import psycopg2
from sqlalchemy import URL, Connection, create_engine, event, exc, make_url, text

from scenetag.pipeline.db.embedded.server import get_log_file, get_socket_directory, run_embedded_postgres
from scenetag.pipeline.errors import ScenetagError, ServiceUnavailableError, get_first_line
from scenetag.pipeline.settings import Settings

# The newest migration. Named here so that commands need not import Alembic to check the schema.
SCHEMA_REVISION = "0007"
REVISION_TABLE = "scenetag_revision"
MIN_IDLE_SECONDS = 15
# The maintenance_work_mem of a vector index build, which fails if it has too little.
INDEX_BUILD_MEMORY = "256MB"

_CONNECTION_OPTIONS = {
    "connect_timeout": "5",
    "application_name": "scenetag",
    "client_encoding": "utf8",
    "keepalives_idle": "30",
    "tcp_user_timeout": "60000",
}
# SQLSTATE prefixes. psycopg2 raises OperationalError for all of these, and for the codes below.
_CONNECTION_SQLSTATES = ("08", "57P")
_PROGRAM_LIMIT_EXCEEDED = "54"
_REMEDIATION_BY_SQLSTATE = {
    "53100": "The database's disk is full. Free some space, and run the command again.",
    "53200": "The database server is out of memory.",
    "53400": "Raise that limit for scenetag's role.",
    "55P03": "Another session holds a lock for longer than lock_timeout.",
    "57014": "If statement_timeout is the cause, raise it for scenetag's role.",
}


class Database:
    def __init__(self, url: URL, settings: Settings) -> None:
        self.url = url.set(drivername="postgresql")
        self.engine = create_engine(
            url.set(drivername="postgresql+psycopg2", query={**_CONNECTION_OPTIONS, **url.query}), pool_pre_ping=True
        )
        # By the URL, because a worker's child process receives the embedded server's URL as a setting.
        self.is_embedded = url.query.get("host") == str(get_socket_directory(settings.home))
        self._remediation = (
            f"The embedded Postgres restarts automatically; see {get_log_file(settings.home)}."
            if self.is_embedded
            else "Check that Postgres is up, and SCENETAG_DATABASE_URL."
        )
        idle_milliseconds = round(1000 * max(settings.lease_seconds, MIN_IDLE_SECONDS))

        @event.listens_for(self.engine, "connect")
        def limit_idle_transactions(connection: Any, _: Any) -> None:
            # Otherwise a worker frozen inside a transaction would hold its locks indefinitely.
            with connection, connection.cursor() as cursor:
                cursor.execute("SET idle_in_transaction_session_timeout = %s", [idle_milliseconds])

    @contextlib.contextmanager
    def open_connection(self) -> Iterator[Connection]:
        """A connection failure, a timeout or a lack of resources raises `ServiceUnavailableError`."""
        try:
            with self.engine.connect() as connection:
                yield connection
        except exc.DBAPIError as error:
            raise self._translate_error(error) from error

    def _translate_error(self, error: exc.DBAPIError) -> ScenetagError:
        cause, sqlstate = get_first_line(error.orig or error), getattr(error.orig, "pgcode", None) or ""
        is_transient = error.connection_invalidated or isinstance(error.orig, psycopg2.OperationalError)
        if not is_transient or sqlstate.startswith(_PROGRAM_LIMIT_EXCEEDED):
            return ScenetagError(f"The database refused: {cause}.")
        if not sqlstate or sqlstate.startswith(_CONNECTION_SQLSTATES):
            return ServiceUnavailableError(f"Cannot reach the database: {cause}. {self._remediation}")
        remediation = _REMEDIATION_BY_SQLSTATE.get(sqlstate, "See the Postgres log.")
        return ServiceUnavailableError(f"A database statement failed: {cause}. {remediation}")

    @contextlib.contextmanager
    def open_transaction(self) -> Iterator[Connection]:
        with self.open_connection() as connection, connection.begin():
            yield connection


def disable_idle_timeout(connection: Connection) -> None:
    """Disables `idle_in_transaction_session_timeout` for this transaction, whose caller may be slow."""
    connection.execute(text("SET LOCAL idle_in_transaction_session_timeout = 0"))


def disable_statement_timeouts(connection: Connection, *, is_local: bool) -> None:
    """For a migration or an index build. Applies to the transaction if `is_local`, and otherwise to the session."""
    # pg_settings has transaction_timeout only from Postgres 17.
    query = """SELECT set_config(name, '0', :is_local) FROM pg_settings
        WHERE name IN ('lock_timeout', 'transaction_timeout')"""
    connection.execute(text("SET LOCAL statement_timeout = 0" if is_local else "SET statement_timeout = 0"))
    connection.execute(text(query), {"is_local": is_local})


def get_schema_revision(connection: Connection) -> str | None:
    """Returns None for an empty database. Raises for a schema from a later release."""
    if not connection.scalar(text("SELECT to_regclass(:table)"), {"table": f"public.{REVISION_TABLE}"}):
        return None
    revision: str | None = connection.scalar(text(f"SELECT version_num FROM public.{REVISION_TABLE}"))
    if revision and revision > SCHEMA_REVISION:
        raise ScenetagError(
            f"The database's schema ({revision}) is newer than this scenetag's ({SCHEMA_REVISION}). Upgrade scenetag."
        )
    return revision


def parse_database_url(secret: str) -> URL:
    with contextlib.suppress(exc.ArgumentError, ValueError):
        url = make_url(secret)
        # The password ends at its first @. The rest would be parsed as the address, and appear in error messages.
        has_unescaped_password = re.match(r"[^:]*://[^:/]*:[^@]*@.*@", secret, re.DOTALL) or "@" in (url.host or "")
        if url.get_backend_name() in ("postgresql", "postgres") and not has_unescaped_password:
            return url
    raise ScenetagError(
        "SCENETAG_DATABASE_URL is not a Postgres URL. Write postgresql://user:password@host:5432/database, "
        "with any @ in the password as %40."
    )


def format_libpq_url(url: URL) -> str:
    """SQLAlchemy encodes a space in the query as `+`, which libpq would take literally."""
    query = urlencode(url.query, doseq=True, quote_via=quote, safe="/")
    return url.set(query={}).render_as_string(hide_password=False) + (f"?{query}" if query else "")


def build_outdated_schema_error(revision: str | None) -> ScenetagError:
    state = f"has an older scenetag schema ({revision})" if revision else "has no scenetag tables yet"
    return ScenetagError(f"The database {state}. Run `scenetag migrate`.")


def migrate_database(database: Database) -> None:
    """Upgrades the schema in one transaction."""
    from scenetag.pipeline.db.migration import upgrade_schema  # Importing Alembic is slow.

    with database.open_transaction() as connection:
        disable_idle_timeout(connection)
        disable_statement_timeouts(connection, is_local=True)
        upgrade_schema(connection)


@contextlib.contextmanager
def connect_database(settings: Settings) -> Iterator[Database]:
    """Opens the database without checking its schema revision."""
    with contextlib.ExitStack() as stack:
        if settings.database_url:
            url = parse_database_url(settings.database_url.get_secret_value())
        else:
            url = stack.enter_context(run_embedded_postgres(settings))
        database = Database(url, settings)
        stack.callback(database.engine.dispose)
        yield database


@contextlib.contextmanager
def open_database(settings: Settings, *, create: bool = False, upgrade: bool = False) -> Iterator[Database]:
    """Opens the database and requires this release's schema.

    The embedded one is migrated as needed. An external one is changed only on request:
    `create` sets up an empty one, and `upgrade` also migrates one that is in use.
    """
    with connect_database(settings) as database:
        with database.open_transaction() as connection:
            revision = get_schema_revision(connection)
        if revision != SCHEMA_REVISION:
            if settings.database_url and not (upgrade or (create and revision is None)):
                raise build_outdated_schema_error(revision)
            migrate_database(database)
        yield database
