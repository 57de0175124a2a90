"""`backfill`, mostly with the tiny model: these tests check which photos are processed, and how often."""

import contextlib
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import text

from scenetag import Library
from scenetag.api.pending_photos import SLICE_BATCHES
from scenetag.pipeline.db.clients import build_client_arguments, find_client_program
from scenetag.pipeline.db.connections import open_database
from scenetag.pipeline.errors import ArchivedPhotoError, ScenetagError
from scenetag.pipeline.ingest.broker import Broker
from scenetag.pipeline.ingest.scans import scan_source
from scenetag.pipeline.ingest.schedule import get_next_run_time, sleep_until
from scenetag.pipeline.ledger.leases import claim_batch
from scenetag.pipeline.ledger.pending_files import Scope, find_next_pending
from scenetag.pipeline.ledger.queries import get_database_time
from scenetag.pipeline.ledger.source_registry import register_source
from scenetag.pipeline.ledger.versions import adopt_versions
from scenetag.pipeline.settings import Settings
from scenetag.pipeline.sources import open_source
from scenetag.workers.models.builtin import BUILTIN_MODEL_NAMES
from tests.pipeline.ledger.test_ledger import Ledger
from tests.support.samples import upload_files, write_files
from tests.support.servers import Postgres, wait_until
from tests.support.tiny_fleet import TinyFleet, create_photo, create_photos

EVERY_SECOND = "* * * * * *"


@pytest.fixture
def ledger(database, tmp_path):
    return Ledger(database, tmp_path / "photos")


@pytest.fixture
def local(fleet):
    """With no broker."""
    fleet.environment["SCENETAG_BROKER_URL"] = ""
    return fleet


def register_directories(commands, *names):
    for name in names:
        (commands.directory / name).mkdir(exist_ok=True)
        register_source(
            commands.database,
            open_source(f"{commands.directory / name}/"),
            None,
            default_models=BUILTIN_MODEL_NAMES,
            queued=False,
        )


def mark_stale(database, name_pattern):
    with database.open_transaction() as connection:
        connection.execute(
            text("""UPDATE ledger.contents SET versions = versions || '{"objects": "earlier"}'
                WHERE id IN (SELECT content_id FROM ledger.files WHERE uri LIKE :pattern)"""),
            {"pattern": f"%/{name_pattern}"},
        )


def archive_first_photo(ledger):
    lease = ledger.claim_batch(batch_size=1)
    ledger.store_batch(lease, {lease.photos[0].id: ArchivedPhotoError("cold")}, {})


def dump_database(database):
    address, environment = build_client_arguments(database.url)
    return subprocess.check_output([find_client_program("pg_dump"), address, "--restrict-key=same"], env=environment)


def test_a_dry_run_counts_each_photo_once_and_changes_nothing_at_all(ledger, external, broker):
    ledger.add_files("same.jpg", "stale.jpg", "stale-and-edited.jpg", "stale-and-gone.jpg")
    ledger.process_pending()
    ledger.add_files("cold.jpg", "waiting.jpg")
    archive_first_photo(ledger)
    mark_stale(ledger.database, "stale%")
    write_files(ledger.directory, {"new.jpg": b"1", "new too.jpg": b"2", "stale-and-edited.jpg": b"edited"})
    (ledger.directory / "stale-and-gone.jpg").unlink()
    before = dump_database(ledger.database)
    (counts,) = external.json("backfill", "--dry-run", "--models", "objects", SCENETAG_BROKER_URL=broker.url)
    expected = {"listed": 7, "new": 2, "changed": 1, "stale": 1, "archived": 1, "pending": 1, "deleted": 1}
    assert counts == {"source": f"{ledger.directory}/", **expected, "unreadable": {}}
    assert dump_database(ledger.database) == before
    assert Broker(Settings(broker_url=broker.url)).count_queued_messages() == 0
    ledger.scan_source()
    assert sorted(ledger.statuses.values()) == ["deleted", *["pending"] * 6, "tagged"]


def test_a_dry_run_sets_up_no_database_and_refuses_what_a_real_one_would(database_url, tmp_path):
    def preview_backfill(**settings):
        Library(**settings).preview_backfill()

    with pytest.raises(ScenetagError, match="no database"):
        preview_backfill(home=tmp_path / "home")
    assert not (tmp_path / "home").exists()
    with pytest.raises(ScenetagError, match="no scenetag tables"):
        preview_backfill(database_url=database_url)
    with open_database(Settings(database_url=database_url), create=True) as database:
        adopt_versions(database, {**Ledger(database, tmp_path).versions, "objects": "newer"})
    with pytest.raises(ScenetagError, match="is retired"):
        preview_backfill(database_url=database_url)


def test_a_limit_bounds_what_workers_get_and_goes_to_every_sources_new_photos_first(ledger, database_url, broker):
    def process_pending():
        for name in "ab":
            scope = Scope(f"{ledger.directory}/{name}/")
            while lease := claim_batch(ledger.database, scope, Settings(), ledger.versions):
                ledger.store_batch(lease, *ledger.read_photos(lease))

    write_files(ledger.directory, {"a/old.jpg": b"1", "a/older.jpg": b"2", "b/same.jpg": b"3"})
    for name in "ab":
        ledger.scan_source(name)
    process_pending()
    mark_stale(ledger.database, "old%")
    write_files(ledger.directory, {f"b/new{number}.jpg": b"new %d" % number for number in range(3)})

    def run_backfill():
        with Library(database_url=database_url, broker_url=broker.url) as library:
            result = library.run_backfill(limit=2)
        assert [error.startswith("No worker is running") for error in result.errors] == [True]
        assert [summary.newly_failed for summary in result.sources] == [0, 0]
        return {name for name, status in ledger.statuses.items() if status == "pending"}

    assert run_backfill() == run_backfill() == {"b/new0.jpg", "b/new1.jpg"}
    assert ledger.fetch_pairs("SELECT uri, 1 FROM ledger.sources WHERE scan_wanted") == {}, (
        "a worker would scan it whole"
    )
    process_pending()
    assert run_backfill() == {"b/new2.jpg", "a/old.jpg"}
    process_pending()
    assert run_backfill() == {"a/older.jpg"}


def test_a_limit_also_bounds_photos_that_were_pending_and_a_broken_source_blocks_no_other(local, s3, bucket):
    write_files(local.directory / "disk", create_photos(5))
    registered = register_source(
        local.database, open_source(f"{local.directory}/disk/"), None, default_models=BUILTIN_MODEL_NAMES, queued=False
    )
    scan_source(local.database, registered, registered.open())
    register_source(
        local.database,
        open_source(f"s3://{bucket}-gone/", s3.url),
        None,
        default_models=BUILTIN_MODEL_NAMES,
        queued=False,
    )
    assert "NoSuchBucket" in local.run_expecting_error("backfill", "--limit", "3")
    assert (local.count_files("status = 'tagged'"), local.count_files("status = 'pending'")) == (3, 2)


def test_new_photos_of_any_source_come_before_stale_and_archived_ones(ledger):
    ledger.add_files("a/stale.jpg")
    ledger.process_pending()
    ledger.add_files("a/cold.jpg")
    archive_first_photo(ledger)
    mark_stale(ledger.database, "stale.jpg")
    ledger.add_files("b/new.jpg")
    first, second = (f"{ledger.directory}/{name}/" for name in "ab")
    assert find_next_pending(ledger.database, [first, second], 10)[0] == second
    assert [photo.uri for photo in ledger.claim_batch().photos] == [f"{second}new.jpg"]
    assert len(find_next_pending(ledger.database, [first, second], 10)[1]) == 2
    ledger.process_pending()
    assert (ledger.statuses["a/cold.jpg"], ledger.tags["a/cold.jpg"]) == ("tagged", "a/cold.jpg")


def test_an_object_overwritten_between_listing_and_reading_keeps_the_tags_of_what_was_read(ledger, s3, bucket):
    def overwrite_object(content):
        upload_files(s3, bucket, {"a.jpg": content})

    def process_pending():
        ledger.directory = f"s3://{bucket}"
        ledger.process_pending()
        return ledger.tags

    source = open_source(f"s3://{bucket}/", s3.url)
    overwrite_object(b"listed")
    ledger.scan_source(source=source)
    overwrite_object(b"read")
    assert process_pending() == {"a.jpg": "read"}
    overwrite_object(b"listed")
    assert (
        scan_source(
            ledger.database,
            register_source(ledger.database, source, None, default_models=BUILTIN_MODEL_NAMES, queued=True),
            source,
        ).made_pending
        == 1
    )
    assert process_pending() == {"a.jpg": "listed"}


def test_scans_that_were_due_together_list_the_source_once(ledger):
    write_files(ledger.directory, {"a.jpg": b"a"})
    source = open_source(f"{ledger.directory}/")
    registered = register_source(ledger.database, source, None, default_models=BUILTIN_MODEL_NAMES, queued=True)

    def count_listed(since):
        return scan_source(ledger.database, registered, source, unless_listed_since=since).listed

    with ThreadPoolExecutor(3) as threads:
        assert sorted(threads.map(count_listed, [get_database_time(ledger.database)] * 3)) == [0, 0, 1]
    assert count_listed(get_database_time(ledger.database)) == 1


def test_a_second_backfill_leaves_its_photos_to_the_one_that_is_tagging_and_both_are_quiet(local):
    register_directories(local, "a", "b")
    write_files(local.directory / "b", create_photos(5))
    local.close_gate()
    first = local.start("backfill")
    local.wait_until_blocked()
    write_files(local.directory / "a", dict([create_photo(30, 40)]))
    second = local("backfill")
    assert local.count_files("status = 'pending'") == 6
    local.open_gate()
    assert first.wait() == 0
    assert first.log.read_text() + second.stdout + second.stderr == ""
    assert local.count_files("status = 'tagged'") == 6
    assert local.find_lost_or_duplicated() == []


def test_two_schedulers_survive_database_and_source_outages_and_tag_each_photo_once(tmp_path):
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(contextlib.closing(Postgres()))
        database = stack.enter_context(open_database(Settings(database_url=server.url()), create=True))
        local = stack.enter_context(contextlib.closing(TinyFleet(tmp_path, database, "", SCENETAG_LEASE_SECONDS=30)))
        register_directories(local, "disk")
        (tmp_path / "disk").rmdir()
        server.stop()
        # With a cache each, as on two machines.
        replicas = [local.start("backfill", "--cron", EVERY_SECOND, SCENETAG_CACHE=tmp_path / name) for name in "ab"]
        wait_until(lambda: all("Cannot reach the database" in replica.log.read_text() for replica in replicas))
        server.start()
        wait_until(lambda: all("Cannot open the directory" in replica.log.read_text() for replica in replicas))
        write_files(tmp_path / "staged", create_photos(40)).rename(tmp_path / "disk")
        local.assert_finishes(40)
        for replica in replicas:
            os.kill(replica.pid, signal.SIGTERM)
            assert replica.wait() == 0
            assert "Traceback" not in replica.log.read_text()


def test_a_scheduler_that_is_redoing_photos_pauses_for_a_new_one(local):
    count = SLICE_BATCHES * local.environment["SCENETAG_BATCH_SIZE"] + 1
    write_files(local.directory / "disk", create_photos(count))
    register_directories(local, "disk")
    local.start("backfill", "--cron", EVERY_SECOND)
    wait_until(lambda: local.count_files("status = 'tagged'") == count)
    local.close_gate()
    mark_stale(local.database, "%")
    local.wait_until_blocked()
    write_files(local.directory / "disk", dict([create_photo(30, 40)]))
    sleep_until(get_next_run_time(EVERY_SECOND))
    local.open_gate()
    wait_until(lambda: local.count_files("status = 'tagged'") == count + 1)
    ((last,),) = local.fetch_rows("SELECT uri FROM ledger.files ORDER BY finished_at DESC LIMIT 1")
    assert not last.endswith("/30x40.jpg")


@pytest.mark.parametrize("expression", ["", "daily", "61 * * * *", "0 0 31 2 *"])
def test_invalid_schedule_is_refused(expression):
    with pytest.raises(ValueError):
        get_next_run_time(expression)


def test_invalid_schedule_is_a_usage_error(external):
    assert "'0 3 * * *'" in external("backfill", "--cron", "nightly", status=2).stderr
