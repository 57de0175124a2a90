"""Migration, backups and diagnostics. Each opens its own connection, since the schema may not be current."""

from collections.abc import Iterator
from pathlib import Path

from scenetag.api.arguments import Location
from scenetag.api.context import Context
from scenetag.api.operations import parse_optional_source
from scenetag.pipeline.db.connections import SCHEMA_REVISION, open_database
from scenetag.pipeline.diagnostics import CheckResult


def migrate_database(context: Context) -> str:
    with open_database(context.settings, upgrade=True):
        return SCHEMA_REVISION


def create_backup(context: Context, path: Location) -> int:
    from scenetag.pipeline.db import backups

    backups.create_backup(context.settings, Path(path))
    return Path(path).stat().st_size


def restore_backup(context: Context, path: Location) -> int:
    from scenetag.pipeline.db import backups  # Alembic is slow to import.

    return backups.restore_backup(context.settings, Path(path))


def run_checks(context: Context, source: Location | None) -> Iterator[CheckResult]:
    from scenetag.workers.diagnostics import run_all_checks

    return run_all_checks(context.settings, parse_optional_source(source), context.components.create_registry)
