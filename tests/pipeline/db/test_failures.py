"""Database errors name their cause, and a failed index build does not affect searches."""

import uuid

import pytest
from sqlalchemy import text

from scenetag import Library, ScenetagError, ServiceUnavailableError, Settings
from scenetag.pipeline.db.backups import create_backup, restore_backup
from scenetag.pipeline.db.connections import open_database, parse_database_url
from scenetag.pipeline.ledger.queries import run_sql
from scenetag.pipeline.search import index
from tests.support.released_rows import populate_database

# Runs at the end of CREATE INDEX, when the index already exists.
ON_INDEX_BUILD = """
    CREATE FUNCTION on_index_build() RETURNS event_trigger LANGUAGE plpgsql AS $$ BEGIN {}; END $$;
    CREATE EVENT TRIGGER on_index_build ON ddl_command_end WHEN TAG IN ('CREATE INDEX')
    EXECUTE FUNCTION on_index_build()"""


@pytest.fixture
def settings(database_url, monkeypatch):
    """A library whose index is due."""
    monkeypatch.setattr(index, "MIN_EMBEDDINGS", 3)
    settings = Settings(database_url=database_url)
    populate_database(settings, "0002")
    with open_database(settings, upgrade=True):
        return settings


def configure_database(settings, *assignments):
    with open_database(settings) as database:
        for assignment in assignments:
            run_sql(database, f"ALTER DATABASE {database.url.database} SET {assignment}")


def get_indexed_size(settings):
    with open_database(settings) as database, database.open_transaction() as connection:
        return index.get_indexed_size(connection, "v1")


def test_index_build_and_restore_lift_the_servers_limits(settings, postgres, tmp_path):
    with open_database(settings) as database:
        run_sql(database, ON_INDEX_BUILD.format("PERFORM pg_sleep(1.2)"))
    configure_database(
        settings, "statement_timeout = '1s'", "transaction_timeout = '1s'", "maintenance_work_mem = '1MB'"
    )
    with open_database(settings) as database:
        index.ensure_vector_index(database)
        run_sql(database, "DROP FUNCTION on_index_build CASCADE")
    assert get_indexed_size(settings) == 3

    create_backup(settings, tmp_path / "backup")
    target = Settings(database_url=postgres.create_database(f"test_{uuid.uuid4().hex}"))
    with open_database(target, create=True):
        configure_database(target, "maintenance_work_mem = '1MB'")
    assert restore_backup(target, tmp_path / "backup") == 6
    assert get_indexed_size(target) == 3


@pytest.mark.parametrize("condition", ["disk_full", "undefined_object", "program_limit_exceeded"])
def test_failed_index_build_is_logged_and_search_is_exact(settings, condition, caplog):
    with Library(settings) as library:
        run_sql(library.get_database(), ON_INDEX_BUILD.format(f"RAISE {condition}"))
        matches = library.search_photos(like="s3://b/copy.jpg")
        assert [match.uri for match in matches] == ["s3://b/猫 \\ '.jpg", "s3://b/redone.jpg"]
    assert "index was not built" in caplog.text and condition in caplog.text
    assert get_indexed_size(settings) == 0


@pytest.mark.parametrize(
    ("statement", "message", "is_outage"),
    [
        ("SET LOCAL statement_timeout = 1; SELECT pg_sleep(5)", "statement timeout", True),
        ("DO 'BEGIN RAISE disk_full; END'", "disk is full", True),
        (
            "INSERT INTO ledger.files (uri, marker, size) "
            "SELECT string_agg(md5(n::text), ''), '', 0 FROM generate_series(1, 100) n",
            "index row size",
            False,
        ),
    ],
)
def test_statement_error_names_its_cause(database, statement, message, is_outage):
    with pytest.raises(ScenetagError, match=message) as raised, database.open_transaction() as connection:
        connection.execute(text(statement))
    assert "Cannot reach" not in str(raised.value)
    assert isinstance(raised.value, ServiceUnavailableError) == is_outage


@pytest.mark.parametrize("password", ["pa@s3cret/word", "pa@s3cret?word", "pa@s3cret:1/word", "pa@/s3cret", "a@s3cret"])
def test_unescaped_password_is_rejected_without_being_quoted(password):
    with pytest.raises(ScenetagError, match="%40") as raised:
        parse_database_url(f"postgresql://me:{password}@127.0.0.1:1/photos")
    assert "s3cret" not in str(raised.value)


def test_user_name_may_contain_an_at_sign():
    url = parse_database_url("postgresql://me@server:a%40b/c@127.0.0.1/photos")
    assert (url.username, url.password, url.host) == ("me@server", "a@b/c", "127.0.0.1")
