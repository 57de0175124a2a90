"""Database access for commands that must neither create nor migrate the schema."""

import contextlib
from collections.abc import Iterator

from scenetag.pipeline.db.connections import (
    SCHEMA_REVISION,
    Database,
    build_outdated_schema_error,
    connect_database,
    get_schema_revision,
)
from scenetag.pipeline.db.embedded.server import has_data
from scenetag.pipeline.errors import ScenetagError
from scenetag.pipeline.settings import Settings


class DatabaseNotFoundError(ScenetagError):
    """The embedded database has not been created."""


@contextlib.contextmanager
def open_unchecked_database(settings: Settings, *, allow_new: bool = False) -> Iterator[Database]:
    """Opens the database without checking its schema revision. `allow_new` permits creating the embedded one."""
    if not (settings.database_url or allow_new or has_data(settings.home)):
        raise DatabaseNotFoundError(f"There is no database in {settings.home} yet. `scenetag run SOURCE` creates it.")
    with connect_database(settings) as database:
        yield database


def require_current_schema(database: Database) -> None:
    with database.open_transaction() as connection:
        revision = get_schema_revision(connection)
    if revision != SCHEMA_REVISION:
        raise build_outdated_schema_error(revision)
