"""Removes the tables that `status`, `migrate` or a worker created, if nothing has been stored in them."""

from sqlalchemy import Connection, text

from scenetag.pipeline.db.migration import upgrade_schema
from scenetag.pipeline.db.tables import metadata

# Their rows are recreated automatically. A row in any other table may be a result or a user's input.
_REPRODUCIBLE_TABLES = "{public_relations,workers,versions,vocabularies,vocabulary_tags,tag_counts,stale_tag_counts}"
_SELECT_CONTENT_TABLES = f"""
    SELECT 'ledger.' || quote_ident(tablename) FROM pg_tables
    WHERE schemaname = 'ledger' AND tablename <> ALL('{_REPRODUCIBLE_TABLES}')"""
_SELECT_RELATIONS = """
    SELECT nspname || '.' || relname FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace
    WHERE relkind IN ('r', 'p', 'v', 'm') AND relpersistence <> 't'"""


def drop_unused_schema(connection: Connection) -> bool:
    """Returns False if it has rows, or if a user's relation depends on it. The caller must then roll back."""
    tables = connection.scalars(text(_SELECT_CONTENT_TABLES)).all()
    has_rows = text("SELECT " + " OR ".join(f"EXISTS (TABLE {table})" for table in tables))
    if connection.scalar(has_rows):
        return False
    upgrade_schema(connection)
    # Checked again under the lock, which is not taken on a database that is in use.
    connection.execute(text(f"LOCK {', '.join(tables)}"))
    if connection.scalar(has_rows):
        return False
    public_relations = connection.scalars(text("SELECT name FROM ledger.public_relations")).all()
    other_relations = set(connection.scalars(text(_SELECT_RELATIONS))) - {*public_relations, *metadata.tables}
    connection.execute(text("DROP SCHEMA ledger CASCADE; DROP FUNCTION IF EXISTS public.similar_photos"))
    remaining = text(
        "SELECT CASE relkind WHEN 'v' THEN 'VIEW' ELSE 'TABLE' END FROM pg_class WHERE oid = to_regclass(:name)"
    )
    for name in public_relations:
        if kind := connection.scalar(remaining, {"name": name}):
            connection.execute(text(f"DROP {kind} {name} CASCADE"))
    return other_relations <= set(connection.scalars(text(_SELECT_RELATIONS)))
