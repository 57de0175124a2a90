"""`status` and `doctor`."""

import json
import signal

import pytest
from sqlalchemy import text

from scenetag.pipeline.errors import UnreadablePhotoError
from scenetag.pipeline.ledger import worker_registry
from scenetag.pipeline.ledger.queries import get_library_status
from scenetag.pipeline.ledger.source_registry import register_source
from scenetag.pipeline.ledger.versions import adopt_versions
from scenetag.pipeline.settings import Settings
from scenetag.pipeline.sources import open_source
from scenetag.workers.diagnostics import run_all_checks
from scenetag.workers.models.builtin import BUILTIN_MODEL_NAMES
from tests.pipeline.ledger.test_ledger import Ledger
from tests.support.samples import upload_files, write_files
from tests.support.servers import DATABASE_PASSWORD, find_free_port, wait_until


@pytest.fixture
def ledger(database, tmp_path):
    return Ledger(database, tmp_path / "photos")


def fail_next_batch(ledger, reason):
    lease = ledger.claim_batch()
    ledger.store_batch(lease, {photo.id: UnreadablePhotoError(reason) for photo in lease.photos}, {})


def set_finish_times(ledger):
    """Of 15 photos, one finished long ago, two 20 s ago and six since. Six are pending."""
    ledger.add_files(*(f"{number:02}.jpg" for number in range(9)))
    ledger.process_pending()
    ledger.add_files(*(f"new{number}.jpg" for number in range(6)))
    ages = "CASE WHEN uri LIKE '%/00.jpg' THEN 9000 WHEN uri ~ '/0[12].jpg' THEN 20 ELSE 5 END * interval '1 second'"
    with ledger.database.open_transaction() as connection:
        connection.execute(text(f"UPDATE ledger.files SET finished_at = now() - {ages} WHERE status = 'tagged'"))


def test_each_source_and_model_is_counted_also_where_sources_overlap(ledger):
    ledger.add_files("é/a.jpg", "é/b.jpg", "é-old/c.jpg", "é0.jpg", "Z.jpg")
    ledger.process_pending()
    ledger.add_files("é/broken.jpg", "broken.jpg")
    fail_next_batch(ledger, "cut off")
    ledger.add_files("odd.jpg")
    fail_next_batch(ledger, "odd")
    write_files(ledger.directory, {"é/new.jpg": b"new"})
    adopt_versions(ledger.database, {**ledger.versions, "objects": "newer"})
    ledger.scan_source("é", models=["objects", "search"])
    report = get_library_status(ledger.database)
    assert report["photos"] == {"tagged": 3, "pending": 3, "failed": 3, "archived": 0, "deleted": 0}
    outer, inner = report["sources"]
    assert outer["by_model"]["scenes"] == {"done": 5, "pending": 1, "failed": 3}
    assert inner["by_model"] == {
        "objects": {"done": 0, "pending": 3, "failed": 1},
        "search": {"done": 2, "pending": 1, "failed": 1},
    }
    assert [(row["photos"], row["error"]) for row in report["failures"]] == [(2, "cut off"), (1, "odd")]


def test_the_rate_comes_from_recent_batches_and_is_absent_once_nothing_is_left(ledger):
    set_finish_times(ledger)
    report = get_library_status(ledger.database)
    # Six photos in a span that has gone on growing since it was set to 20 s.
    assert 20 <= report["seconds_left"] < 120
    assert report["photos_per_second"] == pytest.approx(6 / report["seconds_left"], abs=0.015)
    ledger.process_pending()
    assert get_library_status(ledger.database)["seconds_left"] is None


def test_a_watch_shows_the_rate_and_the_workers_and_follows_the_work(ledger, external):
    set_finish_times(ledger)
    worker_registry.record_heartbeat(ledger.database, "7@big", alive_seconds=600)
    worker_registry.record_worker_state(ledger.database, "7@big", device="cuda", problem=None)
    text_watch, json_watch = external.start("status", "--watch"), external.start("status", "--watch", "--json")
    wait_until(lambda: "7@big  cuda" in text_watch.log.read_text() and "\n" in json_watch.log.read_text())
    assert "photos per second" in text_watch.log.read_text()
    ledger.process_pending()
    wait_until(
        lambda: "15 tagged, 0 pending" in text_watch.log.read_text() and '"tagged": 15' in json_watch.log.read_text()
    )
    for watch in (text_watch, json_watch):
        watch.send_signal(signal.SIGINT)
        assert watch.wait() == 0
    assert json.loads(json_watch.log.read_text().splitlines()[0])["photos"]["pending"] == 6


def run_checks(source=None, **settings):
    """Returns the last result of each check."""
    results = run_all_checks(Settings(device="cpu", **settings), source)
    return {result.check: f"{result.state}: {result.message}" for result in results}


def test_doctor_passes_a_working_installation_and_notices_that_no_worker_runs(ledger, database_url, broker, s3, bucket):
    upload_files(s3, bucket, {"a.jpg": b"a"})
    ledger.scan_source(source=open_source(f"s3://{bucket}/", s3.url))
    messages = run_checks(database_url=database_url, broker_url=broker.url)
    assert {messages[check].partition(":")[0] for check in ("database", "broker", "store", "models")} == {"ok"}
    # conda-forge's pgvector may predate the fix.
    assert messages["pgvector"].startswith("ok") or "CVE-2026-103484" in messages["pgvector"]
    assert messages["workers"].startswith("warning") and "`scenetag worker`" in messages["workers"]


def test_doctor_names_every_fault_with_its_remediation_and_shows_no_secret(external, s3, bucket):
    closed_address = f"127.0.0.1:{find_free_port()}"
    (external.directory / "file").touch()
    result = external(
        *("doctor", f"s3://{bucket}", "--json"),
        status=1,
        SCENETAG_DATABASE_URL=external.environment["SCENETAG_DATABASE_URL"].replace(DATABASE_PASSWORD, "hunter2"),
        SCENETAG_BROKER_URL=f"redis://:hunter2@{closed_address}/0",
        AWS_ENDPOINT_URL=s3.url,
        AWS_SECRET_ACCESS_KEY="hunter2",
        HF_HUB_CACHE="empty",
        HF_ENDPOINT=f"http://me:hunter2@{closed_address}",
        SCENETAG_TRUNKS_DIR="",
        SCENETAG_CACHE="file/cache",
        SCENETAG_DEVICE="cuda",
        CUDA_VISIBLE_DEVICES="",
    )
    assert "hunter2" not in result.stdout + result.stderr
    failures = {row["check"]: row["message"] for row in json.loads(result.stdout) if row["state"] == "failed"}
    remediations = {
        "database": "SCENETAG_DATABASE_URL",
        "broker": "SCENETAG_BROKER_URL",
        "store": "AWS_SECRET_ACCESS_KEY",
        "models": "SCENETAG_TRUNKS_DIR",
        "cache": "SCENETAG_CACHE",
        "gpu": "CUDA",
    }
    assert {
        check: remediation for check, remediation in remediations.items() if remediation in failures[check]
    } == remediations


def test_doctor_sets_nothing_up(database_url, tmp_path):
    for _ in range(2):
        messages = run_checks(database_url=database_url)
        assert "scenetag migrate" in messages["database"] and "to enable" in messages["pgvector"]
    assert run_checks(home=tmp_path / "home")["database"].startswith("skipped")
    assert not (tmp_path / "home").exists()


def test_doctor_reports_an_unmounted_directory_and_retired_models(ledger, database_url):
    ledger.directory.mkdir()
    register_source(
        ledger.database, open_source(f"{ledger.directory}/"), None, default_models=BUILTIN_MODEL_NAMES, queued=False
    )
    adopt_versions(ledger.database, {**ledger.versions, "objects": "newer"})
    results = {(result.check, result.state) for result in run_all_checks(Settings(database_url=database_url), None)}
    assert {("store", "warning"), ("models", "failed")} <= results
