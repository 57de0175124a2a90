"""Faults, with real processes. Each ends with every photo tagged exactly once, or failed with its own error."""

import contextlib
import os
import signal

import psutil
import pytest
import redis
from sqlalchemy import text

from scenetag.pipeline.db.connections import open_database
from scenetag.pipeline.ingest.broker import QUEUE
from scenetag.pipeline.ledger.file_states import MAX_ATTEMPTS
from scenetag.pipeline.ledger.worker_registry import list_live_workers
from scenetag.pipeline.settings import Settings
from scenetag.workers.models.objects.directory import ObjectModelDirectory
from tests.support.samples import upload_files, write_files
from tests.support.servers import Postgres, wait_until
from tests.support.store_proxy import StoreProxy
from tests.support.tiny_fleet import (
    LONG_LEASE_SECONDS,
    MAX_LEASED_PHOTOS,
    SHORT_LEASE_SETTINGS,
    TinyFleet,
    create_photo,
    create_photos,
    find_child_process,
    kill_process,
)
from tests.support.tiny_model import CRASHING_WIDTH

PHOTO_COUNT = 12


def test_another_worker_takes_over_from_one_that_was_killed(fleet):
    fleet.enqueue_files(create_photos(PHOTO_COUNT))
    kill_process(fleet.start_busy_worker())
    fleet.open_gate()
    fleet.start("worker")
    fleet.assert_finishes(PHOTO_COUNT)


def test_worker_replaces_a_child_that_was_killed(fleet):
    fleet.enqueue_files(create_photos(PHOTO_COUNT))
    find_child_process(fleet.start_busy_worker()).kill()
    fleet.open_gate()
    fleet.assert_finishes(PHOTO_COUNT)


def test_only_the_photo_that_crashes_the_worker_fails(fleet):
    name, content = create_photo(CRASHING_WIDTH, 20)
    fleet.enqueue_files(create_photos(PHOTO_COUNT) | {f"0/{name}": content})
    worker = fleet.start_busy_worker()
    fleet.open_gate()
    fleet.assert_finishes(PHOTO_COUNT, failed=[name])
    assert fleet.get_failures()[name] == f"the worker died on each of {MAX_ATTEMPTS} attempts at this photo"
    assert worker.poll() is None


def test_worker_finishes_the_scan_of_a_producer_that_was_killed(fleet, s3, bucket, proxy):
    upload_files(s3, bucket, create_photos(PHOTO_COUNT))
    proxy.may_list.clear()
    producer = fleet.start("enqueue", f"s3://{bucket}", "--endpoint-url", proxy.url)
    fleet.start("worker")
    wait_until(proxy.listing_waits.is_set)
    kill_process(producer)
    proxy.may_list.set()
    fleet.assert_finishes(PHOTO_COUNT)


def test_worker_frozen_past_its_lease_writes_nothing_when_it_resumes(fleet):
    fleet.enqueue_files(create_photos(PHOTO_COUNT))
    frozen = fleet.start_busy_worker()
    os.killpg(frozen.pid, signal.SIGSTOP)
    fleet.open_gate()
    fleet.start("worker")
    fleet.assert_finishes(PHOTO_COUNT)
    os.killpg(frozen.pid, signal.SIGCONT)
    # Postgres may have ended a transaction that it froze in.
    expected_messages = ("Settled 0 photos", "Cannot reach the database")
    wait_until(lambda: sum(map(frozen.log.read_text().count, expected_messages)) >= MAX_LEASED_PHOTOS // 2)
    fleet.assert_finishes(PHOTO_COUNT)


def test_worker_recovers_from_redis_flush_and_restart(fleet, broker):
    fleet.enqueue_files(create_photos(PHOTO_COUNT))
    worker = fleet.start_busy_worker()
    redis.Redis.from_url(broker.url).flushall()
    fleet.open_gate()
    fleet.assert_finishes(PHOTO_COUNT)

    fleet.close_gate()
    fleet.enqueue_files(create_photos(3 * PHOTO_COUNT))
    broker.stop()
    fleet.open_gate()
    wait_until(lambda: "Cannot reach the broker" in worker.log.read_text())
    broker.start()
    fleet.assert_finishes(3 * PHOTO_COUNT)


def test_postgres_restart_does_not_increment_attempts(tmp_path, broker):
    with contextlib.ExitStack() as stack:
        postgres = stack.enter_context(contextlib.closing(Postgres()))
        database = stack.enter_context(open_database(Settings(database_url=postgres.url()), create=True))
        fleet = stack.enter_context(
            contextlib.closing(TinyFleet(tmp_path, database, broker.url, **SHORT_LEASE_SETTINGS))
        )
        fleet.enqueue_files(create_photos(MAX_LEASED_PHOTOS))
        worker = fleet.start_busy_worker()
        postgres.stop()
        broker.stop()  # So that no message brings the photos back before they have been counted.
        fleet.open_gate()
        wait_until(lambda: worker.log.read_text().count("Cannot reach the database") > MAX_LEASED_PHOTOS)
        postgres.start()
        wait_until(lambda: fleet.count_files("attempts > 0 OR lease IS NOT NULL") == 0)
        broker.start()
        fleet.assert_finishes(MAX_LEASED_PHOTOS)


def test_store_outage_503_or_truncated_body_fails_no_photo(fleet, s3, bucket):
    with contextlib.ExitStack() as stack:
        proxies = {fault: stack.enter_context(contextlib.closing(StoreProxy(s3))) for fault in ("down", "503", "short")}
        for fault, proxy in proxies.items():
            s3.client().create_bucket(Bucket=f"{bucket}-{fault}")
            upload_files(s3, f"{bucket}-{fault}", create_photos(2))
            fleet.enqueue_source(f"s3://{bucket}-{fault}/", proxy.url)
            proxy.fault = fault
        worker = fleet.start("worker")
        wait_until(lambda: all(f"s3://{bucket}-{fault}/" in worker.log.read_text() for fault in proxies))
        fleet.wait_for_problem("Check the store")
        assert fleet.count_files("status = 'pending'") == 6
        for proxy in proxies.values():
            proxy.fault = None
        fleet.assert_finishes(6)
        wait_until(lambda: not list_live_workers(fleet.database)[0]["problem"])


def test_message_delivered_twice_has_its_photos_read_once(fleet, s3, bucket, proxy, broker):
    fleet.environment["SCENETAG_LEASE_SECONDS"] = LONG_LEASE_SECONDS
    upload_files(s3, bucket, create_photos(PHOTO_COUNT))
    fleet.enqueue_source(f"s3://{bucket}/", proxy.url)
    queue = redis.Redis.from_url(broker.url)
    duplicated = [message for message in queue.lrange(QUEUE, 0, -1) for _ in range(2)]
    queue.delete(QUEUE)
    queue.rpush(QUEUE, *duplicated)
    fleet.start("worker")
    wait_until(lambda: not queue.llen(QUEUE))
    fleet.assert_finishes(PHOTO_COUNT)
    assert list(proxy.reads.values()) == [1] * PHOTO_COUNT


def test_decoder_crash_or_hang_fails_only_that_photo(fleet):
    faulty_files = {f"{word}.jpg": create_photo(50, 50)[1] + word.encode() for word in ("crash", "hang")}
    fleet.environment.update(SCENETAG_BATCH_SIZE=16, SCENETAG_DECODE_TIMEOUT_SECONDS=1)
    fleet.enqueue_files(create_photos(PHOTO_COUNT) | faulty_files)
    fleet.start("worker")
    fleet.assert_finishes(PHOTO_COUNT, failed=faulty_files)
    assert "crashed the decoder" in fleet.get_failures()["crash.jpg"]
    assert "took over 1 seconds" in fleet.get_failures()["hang.jpg"]


@pytest.mark.parametrize("signal_target", ["the parent", "every process"])
def test_sigterm_releases_leases_without_waiting_for_inference(fleet, signal_target):
    fleet.environment["SCENETAG_LEASE_SECONDS"] = LONG_LEASE_SECONDS
    fleet.enqueue_files(create_photos(PHOTO_COUNT))
    worker = fleet.start_busy_worker()
    descendants = psutil.Process(worker.pid).children(recursive=True)
    worker.terminate()
    for process in descendants if signal_target == "every process" else []:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.terminate()
    assert worker.wait() == 0
    assert fleet.count_files("status = 'pending' AND lease IS NULL AND attempts = 0") == PHOTO_COUNT
    wait_until(lambda: all(map(has_ended, descendants)))
    if signal_target == "the parent":
        assert "ERROR" not in worker.log.read_text()
        fleet.open_gate()
        fleet.start("worker")
        fleet.assert_finishes(PHOTO_COUNT)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_sigterm_does_not_wait_for_a_model_to_load(fleet):
    fleet.enqueue_files(create_photos(PHOTO_COUNT))
    fleet.close_gate("hold-load")
    worker = fleet.start("worker")
    fleet.wait_until_blocked("hold-load")
    worker.terminate()
    assert worker.wait() == 0
    assert fleet.count_files("status = 'pending' AND attempts = 0") == PHOTO_COUNT


def test_gpu_out_of_memory_halves_the_batch(fleet):
    fleet.environment.update(SCENETAG_BATCH_SIZE=8, TINY_GPU_CAPACITY=3)
    write_files(fleet.directory / "photos", create_photos(PHOTO_COUNT))
    fleet("enqueue", "photos", "--models", "search")
    worker = fleet.start("worker")
    wait_until(lambda: fleet.count_files("status = 'tagged'") == PHOTO_COUNT or "ERROR" in worker.log.read_text())
    assert (
        len(fleet.fetch_rows("SELECT FROM embeddings")) == len(fleet.fetch_rows("SELECT FROM settlings")) == PHOTO_COUNT
    )
    assert "Continuing in batches of 2" in worker.log.read_text()
    assert "ERROR" not in worker.log.read_text()


def test_worker_with_other_model_version_stores_nothing_and_reports_it(fleet):
    shipped = ObjectModelDirectory.load_shipped()
    other = ObjectModelDirectory.write(
        fleet.directory / "other", shipped.description | {"new": 1}, shipped.load_weights()
    )
    fleet.enqueue_files(create_photos(PHOTO_COUNT))
    fleet.start_busy_worker()
    fleet.environment["SCENETAG_OBJECTS_MODEL"] = fleet.directory / "other"
    fleet("enqueue", "photos")
    fleet.open_gate()
    fleet.wait_for_problem(other.version)
    assert fleet.fetch_rows("SELECT FROM ledger.contents") == []
    fleet.start("worker")
    fleet.assert_finishes(PHOTO_COUNT)
    ((version,),) = fleet.fetch_rows("SELECT DISTINCT versions ->> 'objects' FROM ledger.contents")
    assert other.version in version


def test_worker_stores_nothing_in_a_newer_or_an_older_schema(fleet):
    def set_revision(revision):
        with fleet.database.open_transaction() as connection:
            connection.execute(text("UPDATE scenetag_revision SET version_num = :revision"), {"revision": revision})

    fleet.enqueue_files(create_photos(PHOTO_COUNT))
    ((current_revision,),) = fleet.fetch_rows("SELECT version_num FROM scenetag_revision")
    fleet.start_busy_worker()
    set_revision("9999")
    fleet.open_gate()
    fleet.wait_for_problem("Upgrade scenetag")
    set_revision("0000")
    fleet.wait_for_problem("scenetag migrate")
    assert fleet.fetch_rows("SELECT FROM ledger.contents") == []
    set_revision(current_revision)
    fleet.assert_finishes(PHOTO_COUNT)
