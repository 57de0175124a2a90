"""Migrations, backups and the move to another Postgres."""

import stat
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from alembic import command
from sqlalchemy import text

from scenetag.pipeline.db.backups import create_backup, restore_backup
from scenetag.pipeline.db.connections import REVISION_TABLE, SCHEMA_REVISION, open_database
from scenetag.pipeline.db.embedded.installation import MAJOR_VERSION
from scenetag.pipeline.db.inspection import open_unchecked_database
from scenetag.pipeline.db.migration import build_alembic_config
from scenetag.pipeline.errors import ScenetagError
from scenetag.pipeline.ledger.queries import run_sql
from scenetag.pipeline.settings import Settings
from tests.support.released_rows import REVISIONS, assert_rows_preserved, populate_database, read_all_rows
from tests.support.servers import wait_until

EARLIER_REVISIONS = [revision for revision in REVISIONS if revision != SCHEMA_REVISION]


@pytest.mark.parametrize("revision", EARLIER_REVISIONS)
def test_earlier_revision_upgrades_without_data_loss_and_only_on_request(database_url, revision):
    settings = Settings(database_url=database_url)
    before = populate_database(settings, revision)
    with pytest.raises(ScenetagError, match=r"older scenetag schema \(\d+\)\. Run `scenetag migrate`"):
        open_database(settings, create=True).__enter__()
    with open_database(settings, upgrade=True) as database, database.open_transaction() as connection:
        command.check(build_alembic_config(connection))
    assert_rows_preserved(before, read_all_rows(settings))


@pytest.mark.parametrize("revision", REVISIONS)
def test_backup_of_any_revision_is_restored_by_a_non_superuser(database_url, postgres, tmp_path, revision):
    before = populate_database(Settings(database_url=database_url), revision)
    create_backup(Settings(database_url=database_url), tmp_path / "backup")
    name = f"owner_{uuid.uuid4().hex}"
    with open_unchecked_database(Settings(database_url=postgres.create_database(name))) as database:
        with database.open_transaction() as connection:
            setup = f"CREATE ROLE {name} LOGIN PASSWORD 'a@b'; ALTER DATABASE {name} OWNER TO {name}"
            connection.execute(text(f"{setup}; CREATE EXTENSION vector"))
        target = Settings(database_url=database.url.set(username=name, password="a@b").render_as_string(False))
    assert restore_backup(target, tmp_path / "backup") == 6
    assert_rows_preserved(before, read_all_rows(target))
    with open_database(target) as database, database.open_transaction() as connection:
        command.check(build_alembic_config(connection))
        connection.execute(text("INSERT INTO ledger.files (uri, marker, size) VALUES ('s3://b/next.jpg', 'm', 1)"))


def test_a_data_directory_of_another_major_version_is_untouched_and_its_backup_moves_anywhere(embedded, database_url):
    home, file = embedded.directory / "home", embedded.directory / "my backup"
    before = populate_database(Settings(home=home), SCHEMA_REVISION)
    embedded("backup", file.name)
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    data = home / "database/cluster/data"
    (data / "PG_VERSION").write_text(f"{MAJOR_VERSION - 1}\n")
    (data / "postmaster.pid").write_text("left by a crash\n")

    def get_change_times():
        return {path: path.stat().st_ctime_ns for path in home.rglob("*")}

    change_times = get_change_times()
    line = embedded.run_expecting_error("status")
    assert f"Postgres {MAJOR_VERSION - 1}" in line and "scenetag backup" in line and "scenetag restore" in line
    assert get_change_times() == change_times

    (home / "database").rename(home / "database-old")
    assert embedded.json("status")["photos"]["tagged"] == 0
    assert not (home / "database").exists()
    assert embedded("restore", file.name).stdout == "Restored 6 photos.\n"
    assert_rows_preserved(before, read_all_rows(Settings(home=home)))
    assert embedded.json("restore", file.name, SCENETAG_DATABASE_URL=database_url) == {"photos": 6}
    assert_rows_preserved(before, read_all_rows(Settings(database_url=database_url)))


def test_backup_and_restore_overwrite_nothing_and_a_damaged_backup_leaves_nothing(database_url, postgres, tmp_path):
    source, file = Settings(database_url=database_url), tmp_path / "backup"
    with pytest.raises(ScenetagError, match="no scenetag tables"):
        create_backup(source, file)
    assert [*tmp_path.iterdir()] == []
    populate_database(source, SCHEMA_REVISION)
    create_backup(source, file)
    for action in (create_backup, restore_backup):
        with pytest.raises(ScenetagError, match="never overwrites"):
            action(source, file)
    target = Settings(database_url=postgres.create_database(f"test_{uuid.uuid4().hex}"))
    for damaged in (file.read_bytes()[:-100], b"no archive"):
        file.write_bytes(damaged)
        with pytest.raises(ScenetagError, match="pg_restore failed"):
            restore_backup(target, file)
        assert read_all_rows(target) == {}


def test_a_newer_schema_is_not_migrated_but_can_be_backed_up(database, external):
    with database.open_transaction() as connection:
        connection.execute(text(f"UPDATE {REVISION_TABLE} SET version_num = '9999'"))
    assert external.run_expecting_error("migrate").endswith(
        f"newer than this scenetag's ({SCHEMA_REVISION}). Upgrade scenetag."
    )
    create_backup(Settings(database_url=external.environment["SCENETAG_DATABASE_URL"]), external.directory / "backup")
    assert (external.directory / "backup").stat().st_size


def test_restore_replaces_the_empty_tables_of_the_previous_release(database_url, postgres, tmp_path):
    origin = Settings(database_url=postgres.create_database(f"test_{uuid.uuid4().hex}"))
    populate_database(origin, SCHEMA_REVISION)
    create_backup(origin, tmp_path / "backup")
    target = Settings(database_url=database_url)
    with open_unchecked_database(target) as database, database.open_transaction() as connection:
        connection.execute(text("CREATE EXTENSION vector"))
        command.upgrade(build_alembic_config(connection), "0002")
    assert restore_backup(target, tmp_path / "backup") == 6


def test_only_one_of_concurrent_backups_to_one_name_succeeds(database, database_url, tmp_path):
    with ThreadPoolExecutor(2) as threads:
        # The lock blocks pg_dump, so both backups pass the initial check for the file.
        with database.open_transaction() as connection:
            connection.execute(text("LOCK ledger.files"))
            backups = [threads.submit(create_backup, Settings(database_url=database_url), tmp_path / "a") for _ in "ab"]
            blocked_count = text("SELECT count(*) FROM pg_locks WHERE NOT granted")
            wait_until(lambda: connection.scalar(blocked_count) == 2)
        (error,) = filter(None, (backup.exception() for backup in backups))
    assert "never overwrites" in str(error)
    assert [path.name for path in tmp_path.iterdir()] == ["a"]


def test_restore_replaces_only_tables_that_are_empty_and_unreferenced(database, database_url, postgres, tmp_path):
    origin = Settings(database_url=postgres.create_database(f"test_{uuid.uuid4().hex}"))
    before, target = populate_database(origin, "0002"), Settings(database_url=database_url)
    create_backup(origin, tmp_path / "backup")
    for statement, cleanup in (
        ("CREATE VIEW mine AS SELECT uri FROM photos", "DROP VIEW mine"),
        ("INSERT INTO ledger.scene_mapping VALUES ('beach', 'coast')", "DELETE FROM ledger.scene_mapping"),
        ("INSERT INTO ledger.tag_mapping VALUES ('dog', 'hound')", "DELETE FROM ledger.tag_mapping"),
    ):
        run_sql(database, statement)
        with pytest.raises(ScenetagError, match="never overwrites"):
            restore_backup(target, tmp_path / "backup")
        run_sql(database, cleanup)
    assert restore_backup(target, tmp_path / "backup") == 6
    assert_rows_preserved(before, read_all_rows(target))
