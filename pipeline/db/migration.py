"""Upgrading a database to this release's schema with Alembic."""

from alembic import command
from alembic.config import Config
from sqlalchemy import Connection, exc, text

from scenetag.pipeline.db.locks import Lock, acquire_locks
from scenetag.pipeline.errors import ScenetagError, get_first_line


def build_alembic_config(connection: Connection) -> Config:
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", "scenetag:migrations")
    return config


def upgrade_schema(connection: Connection) -> None:
    """Applies the missing migrations in the connection's transaction. Safe from several processes at once."""
    acquire_locks(connection, Lock.MIGRATION)
    try:
        connection.execute(text("CREATE EXTENSION IF NOT EXISTS vector"))
        # A build for another CPU loads, and then crashes in its first distance computation.
        connection.execute(text("SELECT '[1,2]'::vector <=> '[2,1]'::vector"))
    except exc.DBAPIError as error:
        raise ScenetagError(
            f"The database cannot use pgvector: {get_first_line(error.orig or error)}. Install pgvector on the "
            "server, and as a superuser run `CREATE EXTENSION vector` in that database."
        ) from error
    command.upgrade(build_alembic_config(connection), "head")
