"""Which roles can read scenetag's relations, and what the reader role can read besides."""

import uuid

import pytest
from sqlalchemy import text

from scenetag.pipeline.db.backups import create_backup, restore_backup
from scenetag.pipeline.db.connections import connect_database, migrate_database
from scenetag.pipeline.db.privileges import READER_ROLE, update_privileges
from scenetag.pipeline.ledger.queries import run_sql
from scenetag.pipeline.settings import Settings
from tests.support.released_rows import populate_database

RELEASED_ROLE_SCRIPT = """
    DO $$ BEGIN IF to_regrole('scenetag_reader') IS NULL THEN CREATE ROLE scenetag_reader NOLOGIN; END IF; END $$;
    GRANT USAGE ON SCHEMA public, ledger TO scenetag_reader;
    GRANT SELECT ON ALL TABLES IN SCHEMA public, ledger TO scenetag_reader;
    ALTER DEFAULT PRIVILEGES IN SCHEMA public, ledger GRANT SELECT ON TABLES TO scenetag_reader"""


@pytest.fixture
def settings(database_url):
    return Settings(database_url=database_url)


@pytest.fixture
def empty_database(settings):
    with connect_database(settings) as database:
        yield database


def create_role(database):
    name = f"role_{uuid.uuid4().hex}"
    run_sql(database, f"CREATE ROLE {name}")
    return name


def list_accessible_relations(database, role):
    query = f"""
        SELECT oid::regclass::text AS name FROM pg_class
        WHERE relkind IN ('r', 'v') AND relnamespace::regnamespace::text IN ('public', 'ledger')
        AND has_schema_privilege('{role}', relnamespace, 'USAGE')
        AND has_table_privilege('{role}', oid, 'SELECT, UPDATE')"""
    return {row["name"] for row in run_sql(database, query)[1]}


def migrate_with_new_view(database):
    with database.open_transaction() as connection:
        connection.execute(text("CREATE VIEW later AS SELECT 1"))
        update_privileges(connection)


@pytest.mark.parametrize(
    "statements",
    [
        "ALTER DEFAULT PRIVILEGES IN SCHEMA public GRANT ALL ON TABLES TO {role}",
        "ALTER DEFAULT PRIVILEGES IN SCHEMA public GRANT SELECT ON TABLES TO PUBLIC",
        "ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO {role}; "
        "ALTER DEFAULT PRIVILEGES GRANT USAGE ON SCHEMAS TO {role}",
    ],
)
def test_new_relations_inherit_no_default_privileges(empty_database, statements):
    role = create_role(empty_database)
    run_sql(empty_database, statements.format(role=role) + "; CREATE TABLE users ()")
    migrate_database(empty_database)
    migrate_with_new_view(empty_database)
    assert list_accessible_relations(empty_database, role) == {"users"}


def test_upgrade_revokes_inherited_grants_and_keeps_explicit_ones(empty_database, settings):
    inheriting, former, narrowed, analyst, dashboard = (create_role(empty_database) for _ in range(5))
    alter_defaults = "ALTER DEFAULT PRIVILEGES IN SCHEMA public"
    run_sql(empty_database, f"{alter_defaults} GRANT ALL ON TABLES TO {inheriting}, {former}, {narrowed}")
    populate_database(settings, "0002")
    run_sql(
        empty_database,
        f"""{alter_defaults} REVOKE ALL ON TABLES FROM {former};
        REVOKE ALL ON tags FROM {narrowed}; GRANT SELECT ON tags TO {narrowed};
        GRANT SELECT ON photos TO {analyst}; GRANT SELECT ON scenes TO PUBLIC;
        GRANT SELECT ON ALL TABLES IN SCHEMA public TO {dashboard};
        {alter_defaults} GRANT SELECT ON TABLES TO {dashboard}""",
    )
    dashboard_relations = list_accessible_relations(empty_database, dashboard)
    migrate_database(empty_database)
    assert [list_accessible_relations(empty_database, role) for role in (inheriting, former, narrowed, analyst)] == [
        {"scenes"},
        {"scenes"},
        {"scenes", "tags"},
        {"scenes", "photos"},
    ]
    assert list_accessible_relations(empty_database, dashboard) == dashboard_relations >= {"photos", "embeddings"}


def test_restored_relations_inherit_no_default_privileges(empty_database, settings, postgres, tmp_path):
    origin = Settings(database_url=postgres.create_database(f"test_{uuid.uuid4().hex}"))
    populate_database(origin, "0002")
    create_backup(origin, tmp_path / "backup")
    role = create_role(empty_database)
    run_sql(empty_database, f"ALTER DEFAULT PRIVILEGES IN SCHEMA public GRANT ALL ON TABLES TO {role}")
    assert restore_backup(settings, tmp_path / "backup") == 6
    assert list_accessible_relations(empty_database, role) == set()


def test_role_script_revokes_released_grants_once_and_covers_only_scenetag(empty_database, settings, pytestconfig):
    script = (pytestconfig.rootpath / "deploy/read-only-role.sql").read_text()
    populate_database(settings, "0002")
    run_sql(empty_database, f"CREATE TABLE users (); {RELEASED_ROLE_SCRIPT}; CREATE TABLE orders ()")
    migrate_database(empty_database)
    assert list_accessible_relations(empty_database, READER_ROLE) >= {"users", "orders", "photos"}
    run_sql(empty_database, script)
    run_sql(
        empty_database, f"CREATE TABLE invoices (); CREATE TABLE albums (); GRANT SELECT ON albums TO {READER_ROLE}"
    )
    migrate_with_new_view(empty_database)
    relations = list_accessible_relations(empty_database, READER_ROLE)
    assert relations >= {"photos", "vocabulary", "later", "albums", "ledger.files"}
    assert not relations & {"users", "orders", "invoices"}
    run_sql(empty_database, script)
    assert list_accessible_relations(empty_database, READER_ROLE) == relations
