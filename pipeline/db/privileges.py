"""Privileges on scenetag's relations. The views hold GPS positions, so they inherit no default privileges."""

import logging

from sqlalchemy import Connection, text

from scenetag.pipeline.db.connections import REVISION_TABLE

READER_ROLE = "scenetag_reader"

# A relation's dependency on its schema is inserted with the relation, and no GRANT updates it.
# Its xmin therefore identifies the transaction that created the relation.
_SCHEMA_DEPENDENCY = "d.classid = 'pg_class'::regclass AND d.refclassid = 'pg_namespace'::regclass"

_REGISTER_NEW_RELATIONS = f"""
    INSERT INTO ledger.public_relations
    SELECT quote_ident(nspname) || '.' || quote_ident(relname)
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    JOIN pg_depend d ON d.objid = c.oid AND {_SCHEMA_DEPENDENCY}
    WHERE d.xmin = pg_current_xact_id()::xid AND relkind IN ('r', 'p', 'v', 'm') AND relpersistence <> 't'
        AND nspname <> 'ledger' AND NOT EXISTS (SELECT FROM pg_depend WHERE objid = c.oid AND deptype = 'e')
    ON CONFLICT DO NOTHING RETURNING name"""

# A grant is inherited if it dates from the object's creation and its privileges are still the default ones.
# pg_shdepend gets a row when a role enters an ACL, so a later GRANT to a new role has another xmin.
# The revision table shows what the defaults were, if they have been altered since.
_SELECT_INHERITED_GRANTS = f"""
    WITH objects (catalog, oid, kind, name, default_type, owner, namespace, acl, dated_by) AS (
        SELECT 'pg_class'::regclass, oid, 'TABLE', name, 'r', relowner, relnamespace, relacl, oid
        FROM ledger.public_relations JOIN pg_class ON oid = to_regclass(name)
        UNION ALL
        SELECT 'pg_namespace'::regclass, oid, 'SCHEMA', 'ledger', 'n', nspowner, 0::oid, nspacl,
            'ledger.files'::regclass::oid
        FROM pg_namespace WHERE nspname = 'ledger'
    ), grants AS (
        SELECT catalog, oid, kind, name, default_type, owner, namespace, dated_by, grantee,
            array_agg(DISTINCT privilege_type) AS privileges
        FROM objects, aclexplode(acl) WHERE grantee <> owner AND grantee IS DISTINCT FROM to_regrole(:reader)::oid
        GROUP BY 1, 2, 3, 4, 5, 6, 7, 8, 9
    )
    SELECT kind, name, CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END
    FROM grants g JOIN pg_depend d ON d.objid = g.dated_by AND {_SCHEMA_DEPENDENCY}
    WHERE NOT EXISTS (
        SELECT FROM pg_shdepend s WHERE s.dbid = (SELECT oid FROM pg_database WHERE datname = current_database())
            AND (s.classid, s.objid, s.objsubid, s.refobjid) = (g.catalog, g.oid, 0, g.grantee) AND s.xmin <> d.xmin)
    AND privileges IN (
        (SELECT array_agg(DISTINCT privilege_type) FROM pg_default_acl, aclexplode(defaclacl) item
            WHERE defaclrole = g.owner AND defaclnamespace IN (0, g.namespace)
                AND defaclobjtype::text = g.default_type AND item.grantee = g.grantee),
        (SELECT privileges FROM grants WHERE name = 'public.{REVISION_TABLE}' AND grantee = g.grantee AND grantee <> 0))
    ORDER BY name"""

_IS_READER_SET_UP = """
    SELECT EXISTS (SELECT FROM pg_class, aclexplode(relacl)
        WHERE oid = 'public.photos'::regclass AND grantee = to_regrole(:reader)::oid)"""

log = logging.getLogger(__name__)


def update_privileges(connection: Connection) -> None:
    """Call it in a migration's transaction. Revokes inherited grants, and lets READER_ROLE read the new relations."""
    if not connection.scalar(text("SELECT to_regclass('ledger.public_relations')")):
        return
    connection.execute(text("DELETE FROM ledger.public_relations WHERE to_regclass(name) IS NULL"))
    new_relations = connection.scalars(text(_REGISTER_NEW_RELATIONS)).all()
    grants = connection.execute(text(_SELECT_INHERITED_GRANTS), {"reader": READER_ROLE}).all()
    statements = [f"REVOKE ALL ON {kind} {name} FROM {role} CASCADE" for kind, name, role in grants]
    if connection.scalar(text(_IS_READER_SET_UP), {"reader": READER_ROLE}):
        statements += [f"GRANT SELECT ON {name} TO {READER_ROLE}" for name in new_relations]
    for statement in statements:
        connection.exec_driver_sql(statement, execution_options={"no_parameters": True})
    if grants:
        log.warning(
            "Revoked the database's default privileges on scenetag's relations from %s. "
            "To let a role read them, use GRANT SELECT or deploy/read-only-role.sql.",
            ", ".join(sorted({role for _, _, role in grants})),
        )
