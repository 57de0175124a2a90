"""Backup and restore, in pg_dump's custom format."""

import re
import subprocess
import tempfile
from pathlib import Path

from sqlalchemy import text

from scenetag.pipeline.atomic_files import write_atomically
from scenetag.pipeline.db.clients import build_client_arguments, find_client_program
from scenetag.pipeline.db.connections import (
    INDEX_BUILD_MEMORY,
    REVISION_TABLE,
    Database,
    disable_idle_timeout,
    disable_statement_timeouts,
    get_schema_revision,
    migrate_database,
)
from scenetag.pipeline.db.inspection import open_unchecked_database
from scenetag.pipeline.db.unused_schema import drop_unused_schema
from scenetag.pipeline.errors import ScenetagError, get_first_line
from scenetag.pipeline.settings import Settings

# pg_restore sets transaction_timeout, which earlier servers do not know.
MIN_RESTORE_SERVER_VERSION = 17

# Only its owner may comment on an extension, and on a managed server that is another role.
_EXTENSION_COMMENT = re.compile(r"^\d+; \d+ \d+ COMMENT - EXTENSION .*$", re.MULTILINE)


def _run_client(
    settings: Settings, name: str, *arguments: str | Path, database: Database | None = None, server_options: str = ""
) -> str:
    command, environment = [find_client_program(name, settings), "--no-password", *arguments], None
    if database:
        address, environment = build_client_arguments(database.url)
        command.insert(1, address)
        if server_options:
            environment["PGOPTIONS"] = f"{environment.get('PGOPTIONS', '')} {server_options}"
    result = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")
    if result.returncode:
        cause = get_first_line(RuntimeError(result.stderr)).removeprefix(f"{name}: error: ")
        needs_other_client = "version" in cause
        remediation = f" Put a {name} of the server's version or later on the PATH." if needs_other_client else ""
        raise ScenetagError(f"{name} failed: {cause}.{remediation}")
    return result.stdout


def _has_tables(database: Database) -> bool:
    with database.open_transaction() as connection:
        return bool(connection.scalar(text("SELECT to_regclass(:table)"), {"table": f"public.{REVISION_TABLE}"}))


def create_backup(settings: Settings, file: Path) -> None:
    """Writes one consistent snapshot, also while workers run. `file` is created atomically, with mode 0600."""
    exists_error = ScenetagError(f"{file} exists, and a backup never overwrites. Choose another name.")
    if file.exists(follow_symlinks=False):
        raise exists_error
    if not file.parent.is_dir():
        raise ScenetagError(f"The directory {file.parent} does not exist. Create it first.")
    with open_unchecked_database(settings) as database:
        if not _has_tables(database):
            raise ScenetagError("The database has no scenetag tables to back up. Check SCENETAG_DATABASE_URL.")
        try:
            with write_atomically(file, private=True, replace=False) as partial_file:
                _run_client(settings, "pg_dump", "--format=custom", f"--file={partial_file}", database=database)
        except FileExistsError:
            raise exists_error from None


def restore_backup(settings: Settings, file: Path) -> int:
    """Restores in one transaction into a database with no scenetag data, then migrates. Returns the photo count."""
    table_of_contents = _run_client(settings, "pg_restore", "--list", file.absolute())
    if f" TABLE public {REVISION_TABLE} " not in table_of_contents:
        raise ScenetagError(f"{file} holds no scenetag database. Name a file that `scenetag backup` wrote.")
    with (
        open_unchecked_database(settings, allow_new=True) as database,
        tempfile.NamedTemporaryFile("w") as restore_list,
    ):
        _prepare_target(database, settings)
        restore_list.write(_EXTENSION_COMMENT.sub("", table_of_contents))
        restore_list.flush()
        options = ("--single-transaction", "--no-owner", "--no-privileges", f"--use-list={restore_list.name}")
        _run_client(
            settings,
            "pg_restore",
            *options,
            file.absolute(),
            database=database,
            server_options=_get_server_options(database),
        )
        with database.open_transaction() as connection:
            get_schema_revision(connection)  # Raises for the schema of a later release.
        migrate_database(database)
        with database.open_transaction() as connection:
            disable_statement_timeouts(connection, is_local=True)
            connection.execute(text("ANALYZE"))
            return int(connection.execute(text("SELECT count(*) FROM public.photos")).scalar_one())


def _get_server_options(database: Database) -> str:
    """Raises a maintenance_work_mem that is below Postgres's default. Only then, since poolers may reject options."""
    query = "SELECT pg_size_bytes(current_setting('maintenance_work_mem')) < pg_size_bytes('64MB')"
    with database.open_transaction() as connection:
        return f"-c maintenance_work_mem={INDEX_BUILD_MEMORY}" if connection.scalar(text(query)) else ""


def _prepare_target(database: Database, settings: Settings) -> None:
    with database.open_transaction() as connection:
        disable_idle_timeout(connection)
        server_version = int(connection.execute(text("SHOW server_version_num")).scalar_one()) // 10_000
        if server_version < MIN_RESTORE_SERVER_VERSION:
            raise ScenetagError(
                f"A restore needs Postgres {MIN_RESTORE_SERVER_VERSION} or later, and this one is {server_version}."
            )
        if get_schema_revision(connection) and not drop_unused_schema(connection):
            remediation = (
                "Set SCENETAG_DATABASE_URL to a new, empty database."
                if settings.database_url
                else f"Rename {settings.home / 'database'}, or set SCENETAG_HOME to a new directory."
            )
            raise ScenetagError(
                f"The database has scenetag tables in use, and a restore never overwrites. {remediation}"
            )
