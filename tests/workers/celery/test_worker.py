"""What a worker shows its operator: overlap, log, metrics and health."""

import base64
import json
import os
import pickle
import signal
import subprocess
import time
import urllib.request

import psutil
import pytest
import redis
from celery import Celery
from prometheus_client.parser import text_string_to_metric_families

from scenetag.pipeline.cores import count_usable_cores
from scenetag.pipeline.errors import ScenetagError
from scenetag.pipeline.ingest.broker import QUEUE, TAG_TASK, Broker
from scenetag.pipeline.settings import Settings
from scenetag.pipeline.sources import open_source
from tests.support.commands import INSTALLED
from tests.support.samples import upload_files, write_files
from tests.support.servers import ACCESS_KEY, DATABASE_PASSWORD, SECRET_KEY, find_free_port, wait_until
from tests.support.tiny_fleet import (
    LONG_LEASE_SECONDS,
    MAX_LEASED_PHOTOS,
    create_photos,
    find_child_process,
    kill_process,
)

STUCK_SECONDS = 2


def run_health_command(fleet):
    return subprocess.run([INSTALLED, "health"], capture_output=True, **fleet._build_process_options({}))


def wait_for_health(fleet, status):
    return wait_until(lambda: (result := run_health_command(fleet)).returncode == status and result)


@pytest.mark.parametrize("command", ["run", "worker"])
def test_prefetching_during_inference_is_bounded(fleet, s3, bucket, proxy, command):
    fleet.environment["SCENETAG_LEASE_SECONDS"] = LONG_LEASE_SECONDS
    upload_files(s3, bucket, create_photos(3 * MAX_LEASED_PHOTOS))
    fleet.enqueue_source(f"s3://{bucket}/", proxy.url)
    fleet.close_gate()
    fleet.start(*(["run", f"s3://{bucket}"] if command == "run" else ["worker"]), AWS_ENDPOINT_URL=proxy.url)
    fleet.wait_until_blocked()
    wait_until(lambda: len(proxy.reads) >= MAX_LEASED_PHOTOS)
    assert fleet.count_files("lease IS NOT NULL") == len(proxy.reads) == MAX_LEASED_PHOTOS
    fleet.open_gate()
    fleet.assert_finishes(3 * MAX_LEASED_PHOTOS)


def test_json_log_and_the_metrics_count_the_photos(fleet):
    port = find_free_port()

    def fetch_photo_counts():
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}") as page:
            samples = [one for family in text_string_to_metric_families(page.read().decode()) for one in family.samples]
        assert "scenetag_seconds_without_progress" in {one.name for one in samples}
        return {one.labels["status"]: one.value for one in samples if one.name == "scenetag_photos_total"}

    fleet.environment.update(SCENETAG_LOG_FORMAT="json", SCENETAG_METRICS_PORT=port)
    fleet.enqueue_files(create_photos(5) | {"empty.jpg": b""})
    worker = fleet.start("worker")
    fleet.assert_finishes(5, failed=["empty.jpg"])
    wait_until(lambda: fetch_photo_counts() == {"tagged": 5, "failed": 1})
    listening = [one.laddr.ip for one in psutil.Process(worker.pid).net_connections() if one.status == "LISTEN"]
    assert listening == ["127.0.0.1"]
    assert "own SCENETAG_METRICS_PORT" in fleet("worker", status=1).stderr
    worker.terminate()
    assert worker.wait() == 0
    lines = [json.loads(line) for line in worker.log.read_text().splitlines()]
    assert all(line.keys() >= {"time", "level", "logger", "pid", "message"} for line in lines)
    assert sum(line["photos"] for line in lines if line.get("event") == "settled") == 6


def test_health_follows_progress(fleet):
    assert "No worker is running" in fleet.run_expecting_error("health")
    fleet.enqueue_files(create_photos(MAX_LEASED_PHOTOS))
    worker = fleet.start_busy_worker(SCENETAG_STUCK_SECONDS=STUCK_SECONDS)
    (line,) = wait_for_health(fleet, 1).stderr.splitlines()
    assert f"Worker {worker.pid} has made no progress" in line
    fleet.open_gate()
    fleet.assert_finishes(MAX_LEASED_PHOTOS)
    wait_for_health(fleet, 0)
    assert fleet.json("health") == {"healthy": True, "workers": 1}
    find_child_process(worker).send_signal(signal.SIGSTOP)
    wait_for_health(fleet, 1)
    kill_process(worker)
    assert "No worker is running" in fleet.run_expecting_error("health")


def test_worker_blocked_on_database_stays_healthy(fleet):
    fleet.enqueue_files(create_photos(2 * MAX_LEASED_PHOTOS))
    fleet.start_busy_worker(SCENETAG_STUCK_SECONDS=STUCK_SECONDS)
    with fleet.database.open_transaction() as connection:
        connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 0; LOCK ledger.versions")
        fleet.open_gate()
        time.sleep(2 * STUCK_SECONDS)
        wait_for_health(fleet, 0)
        assert fleet.count_files("status = 'tagged'") == 0
    fleet.assert_finishes(2 * MAX_LEASED_PHOTOS)


def test_worker_whose_model_keeps_raising_is_unhealthy_and_fails_no_photo(fleet):
    fleet.enqueue_files(create_photos(2))
    fleet.close_gate("break")
    fleet.start("worker", SCENETAG_STUCK_SECONDS=STUCK_SECONDS)
    fleet.wait_for_problem("Unexpected RuntimeError")
    wait_for_health(fleet, 1)
    assert fleet.count_files("status = 'pending'") == 2


class DirectoryCreatingPickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_messages_are_json_and_pickled_message_is_rejected(fleet, broker):
    pickle.loads(pickle.dumps(DirectoryCreatingPickle(fleet.directory / "armed")))
    with Celery(broker=broker.url, set_as_current=False) as producer:
        producer.send_task(
            TAG_TASK, args=[DirectoryCreatingPickle(fleet.directory / "opened"), []], serializer="pickle", queue=QUEUE
        )
    fleet.enqueue_files(create_photos(2))
    kinds = [json.loads(message)["content-type"] for message in redis.Redis.from_url(broker.url).lrange(QUEUE, 0, -1)]
    assert kinds == ["application/json", "application/x-python-serialize"]
    fleet.start("worker")
    fleet.assert_finishes(2)
    assert (fleet.directory / "armed").exists() and not (fleet.directory / "opened").exists()


def test_messages_have_the_task_name_and_arguments_of_release_0_2_0(fleet, broker):
    """Checks both directions, with the protocol spelled out."""
    fleet.environment["SCENETAG_LEASE_SECONDS"] = LONG_LEASE_SECONDS
    fleet.enqueue_files(create_photos(2))
    source_uri, ids = (
        f"{fleet.directory}/photos/",
        [row.id for row in fleet.fetch_rows("SELECT id FROM photos ORDER BY id")],
    )
    message = json.loads(redis.Redis.from_url(broker.url).rpop("scenetag"))
    (sent_uri, sent_ids), keyword_arguments, _ = json.loads(base64.b64decode(message["body"]))
    assert message["headers"]["task"] == "scenetag.tag"
    assert (sent_uri, sorted(sent_ids), keyword_arguments) == (source_uri, ids, {})
    with Celery(broker=broker.url, set_as_current=False) as producer:
        producer.send_task("scenetag.tag", args=[source_uri, ids], queue="scenetag")
    fleet.start("worker")
    fleet.assert_finishes(2)


def test_no_password_or_key_is_in_the_log_or_in_status_when_each_server_refuses(fleet, s3, bucket, broker):
    upload_files(s3, bucket, create_photos(2))
    fleet.enqueue_source(f"s3://{bucket}/", s3.url)
    redis.Redis.from_url(broker.url).config_set("requirepass", "broker-password")
    fleet.environment["SCENETAG_BROKER_URL"] = broker.url.replace("//", "//:broker-password@")
    worker = fleet.start("worker", AWS_SECRET_ACCESS_KEY="wrong-secret")
    fleet.wait_for_problem("SignatureDoesNotMatch")
    status = fleet("status").stdout
    broker.stop()
    with fleet.database.open_transaction() as connection:
        connection.exec_driver_sql("ALTER TABLE ledger.workers RENAME TO gone")
    wait_until(
        lambda: all(words in worker.log.read_text() for words in ("Cannot connect to redis", "database refused"))
    )
    for secret in (DATABASE_PASSWORD, "broker-password", "wrong-secret", SECRET_KEY, ACCESS_KEY):
        assert secret not in worker.log.read_text() + status


@pytest.mark.parametrize("password", ["s3cret/x", "12#s3cret", "12?s3cret"])
def test_malformed_broker_url_is_rejected_without_quoting_password(password):
    with pytest.raises(ScenetagError, match="percent-encoded") as raised:
        Broker(Settings(broker_url=f"redis://:{password}@127.0.0.1:1/0"))
    assert "s3cret" not in str(raised.value)


@pytest.mark.parametrize("endpoint", ["http://key:s3cret@127.0.0.1:1", "key:s3cret@127.0.0.1:1"])
def test_endpoint_with_credentials_is_rejected_without_quoting_them(monkeypatch, endpoint):
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    with pytest.raises(ScenetagError, match="must not hold credentials") as raised:
        open_source("s3://photos/")
    assert "s3cret" not in str(raised.value)


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_password_in_library_log_is_redacted(log_format):
    code = f"""
import logging
from scenetag.workers.celery.logs import configure_logging
configure_logging({log_format!r})
logging.error("at redis://:s3cret@here/0", exc_info=ValueError("redis://there/0?password=s3cret"))"""
    logged = subprocess.run([INSTALLED.with_name("python"), "-c", code], capture_output=True, text=True).stderr
    assert "@here/0" in logged and "there/0" in logged and "s3cret" not in logged


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="cgroups are Linux's")
@pytest.mark.parametrize(
    ("cgroup", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "3200000 100000"}, 8),
        ("0::/pod/box", {"pod/cpu.max": "50000 100000", "pod/box/cpu.max": "max 100000"}, 1),
        ("3:cpu,cpuacct:/docker/a", {"cpu,cpuacct/cpu.cfs_quota_us": "2", "cpu,cpuacct/cpu.cfs_period_us": "1"}, 2),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_usable_cores_honour_affinity_and_cpu_limits(tmp_path, monkeypatch, cgroup, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    write_files(tmp_path, {name: f"{line}\n".encode() for name, line in (files | {"cgroup": cgroup}).items()})
    assert count_usable_cores(tmp_path, tmp_path / "cgroup") == cores
