"""Alembic's entry point. `scenetag.pipeline.db.migration` supplies the connection and owns the transaction."""

from alembic import context

from scenetag.pipeline.db.connections import REVISION_TABLE
from scenetag.pipeline.db.privileges import update_privileges
from scenetag.pipeline.db.tables import metadata
from scenetag.pipeline.search.index import NAME_PREFIX


def is_declared(name: str | None, kind: str, _: object) -> bool:
    if kind == "schema":
        return name == metadata.schema
    return not (kind == "index" and name and name.startswith(NAME_PREFIX))


context.configure(
    connection=context.config.attributes["connection"],
    target_metadata=metadata,
    version_table=REVISION_TABLE,
    version_table_schema="public",
    include_schemas=True,
    include_name=is_declared,
)
context.run_migrations()
update_privileges(context.config.attributes["connection"])
