"""The ledger's rules, on a real Postgres, with synthetic inference results."""

import hashlib
import json
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import redis
from sqlalchemy import event, text

from scenetag.pipeline.db.vector_copy import send_embeddings
from scenetag.pipeline.errors import (
    ArchivedPhotoError,
    NotAPhotoError,
    ScenetagError,
    ServiceUnavailableError,
    UnreadablePhotoError,
)
from scenetag.pipeline.ingest.broker import MAX_QUEUED_MESSAGES, Broker
from scenetag.pipeline.ingest.scans import retry_failed_files, scan_source
from scenetag.pipeline.ledger.completed_models import CompletedModelLookup
from scenetag.pipeline.ledger.erasure import count_erasable_photos, erase_photos
from scenetag.pipeline.ledger.file_states import MAX_ATTEMPTS, Content
from scenetag.pipeline.ledger.leases import IsolationRequiredError, claim_batch
from scenetag.pipeline.ledger.pending_files import Scope
from scenetag.pipeline.ledger.results import store_batch
from scenetag.pipeline.ledger.source_registry import register_source
from scenetag.pipeline.ledger.versions import adopt_versions
from scenetag.pipeline.records import Detection, InferenceResult, Metadata
from scenetag.pipeline.settings import Settings
from scenetag.pipeline.sources import open_source, parse_source_uri
from scenetag.workers.models.builtin import BUILTIN_MODEL_NAMES
from scenetag.workers.models.scenes.directory import SceneModelDirectory
from scenetag.workers.models.scenes.head import SceneHead
from tests.support.samples import write_files
from tests.support.tiny_model import create_tiny_registry

SHORT_LEASE_SECONDS = 0.001


class Ledger:
    def __init__(self, database, directory):
        self.database, self.directory = database, directory
        registry = create_tiny_registry(Settings())
        self.head = SceneHead(SceneModelDirectory.load_selected(Settings()))
        self.catalog, self.versions = registry.catalog, registry.versions
        adopt_versions(database, self.versions)

    def add_files(self, *names):
        write_files(self.directory, {name: name.encode() for name in names})
        return self.scan_source()

    def scan_source(self, subdirectory="", models=None, source=None):
        source = source or open_source(parse_source_uri(str(self.directory / subdirectory)))
        return scan_source(
            self.database,
            register_source(self.database, source, models, default_models=BUILTIN_MODEL_NAMES, queued=True),
            source,
        )

    def claim_batch(self, **settings):
        return claim_batch(self.database, Scope(f"{self.directory}/"), Settings(**settings), self.versions)

    def read_photos(self, lease):
        outcomes, results = {}, {}
        for photo in lease.photos:
            content, marker = lease.source.open().read(photo.uri)
            sha256 = hashlib.sha256(content).hexdigest()
            outcomes[photo.id] = Content(sha256, marker, len(content))
            if models := frozenset(photo.models) - CompletedModelLookup(
                self.database, self.versions
            ).get_completed_models(sha256):
                sizes = {"scenes": 2048, "search": 768}
                embeddings = {model: np.ones(sizes[model], np.float32) for model in models & sizes.keys()}
                box = Detection(content.decode(), 0.9, 7, 0, 0, 1, 1)
                results[sha256] = InferenceResult(Metadata(4, 3), models, embeddings, [box])
        return outcomes, results

    def store_batch(self, lease, outcomes, results):
        return store_batch(self.database, lease, outcomes, results, replace(self.catalog, versions=self.versions))

    def process_pending(self, **settings):
        """Returns the set of models that ran for each content."""
        model_sets = []
        while lease := self.claim_batch(**settings):
            outcomes, results = self.read_photos(lease)
            self.store_batch(lease, outcomes, results)
            model_sets += [set(result.models) for result in results.values()]
        return model_sets

    def fetch_pairs(self, query):
        with self.database.open_transaction() as connection:
            return {uri.removeprefix(f"{self.directory}/"): value for uri, value in connection.execute(text(query))}

    @property
    def statuses(self):
        return self.fetch_pairs("SELECT uri, status FROM photos")

    @property
    def tags(self):
        return self.fetch_pairs("SELECT uri, tag FROM tags WHERE kind = 'object'")


@pytest.fixture
def ledger(database, tmp_path):
    return Ledger(database, tmp_path / "photos")


def test_copy_or_a_renamed_file_is_not_inferred_again(ledger):
    ledger.add_files("a.jpg")
    assert len(ledger.process_pending()) == 1
    shutil.copy(ledger.directory / "a.jpg", ledger.directory / "copy.jpg")
    (ledger.directory / "a.jpg").rename(ledger.directory / "renamed.jpg")
    ledger.scan_source()
    assert ledger.process_pending() == []
    assert ledger.statuses == {"a.jpg": "deleted", "copy.jpg": "tagged", "renamed.jpg": "tagged"}
    assert ledger.tags == {"copy.jpg": "a.jpg", "renamed.jpg": "a.jpg"}


def test_edit_with_same_size_and_mtime_is_detected_and_old_tags_serve_until_it_is_read(ledger):
    ledger.add_files("a.jpg")
    ledger.process_pending()
    before = (ledger.directory / "a.jpg").stat()
    (ledger.directory / "a.jpg").write_text("other")
    os.utime(ledger.directory / "a.jpg", ns=(before.st_atime_ns, before.st_mtime_ns))
    ledger.scan_source()
    assert (ledger.statuses, ledger.tags) == ({"a.jpg": "pending"}, {"a.jpg": "a.jpg"})
    ledger.process_pending()
    assert ledger.tags == {"a.jpg": "other"}


def test_file_overwritten_while_it_is_being_tagged_never_gets_the_old_tags(ledger):
    ledger.add_files("a.jpg")
    lease = ledger.claim_batch()
    old = ledger.read_photos(lease)
    (ledger.directory / "a.jpg").write_text("a newer one")
    ledger.scan_source()
    assert ledger.store_batch(lease, *old) == 0
    ledger.process_pending()
    assert ledger.tags == {"a.jpg": "a newer one"}


def test_expired_lease_writes_no_results(ledger):
    ledger.add_files("a.jpg")
    expired = ledger.claim_batch(lease_seconds=SHORT_LEASE_SECONDS)
    late_results = ledger.read_photos(expired)
    current = ledger.claim_batch()
    assert ledger.store_batch(expired, *late_results) == 0
    assert (ledger.statuses, ledger.fetch_pairs("SELECT sha256, id FROM ledger.contents")) == ({"a.jpg": "pending"}, {})
    assert ledger.store_batch(current, *late_results) == 1


def test_active_lease_is_renewed(ledger):
    ledger.add_files("a.jpg")
    with ledger.claim_batch(lease_seconds=2):
        time.sleep(3)
        assert ledger.claim_batch() is None


def test_batch_with_expired_lease_is_retried_one_photo_at_a_time(ledger):
    ledger.add_files("a.jpg", "killer.jpg", "z.jpg")
    sizes = []
    while lease := ledger.claim_batch(lease_seconds=SHORT_LEASE_SECONDS):
        sizes.append(len(lease.photos))
        time.sleep(2 * SHORT_LEASE_SECONDS)
        if not any("killer.jpg" in photo.uri for photo in lease.photos):
            ledger.store_batch(lease, *ledger.read_photos(lease))
    assert sizes == [3] + [1] * (2 + MAX_ATTEMPTS - 1)
    assert ledger.statuses == {"a.jpg": "tagged", "killer.jpg": "failed", "z.jpg": "tagged"}
    assert retry_failed_files(ledger.database, None) == 1
    ledger.process_pending()
    assert ledger.statuses["killer.jpg"] == "tagged"


def test_photo_with_expired_lease_is_refused_to_worker_with_other_leases(ledger):
    ledger.add_files("a.jpg", "b.jpg")
    ledger.claim_batch(lease_seconds=SHORT_LEASE_SECONDS, batch_size=1)
    time.sleep(2 * SHORT_LEASE_SECONDS)
    with pytest.raises(IsolationRequiredError):
        claim_batch(ledger.database, Scope(f"{ledger.directory}/"), Settings(), ledger.versions, has_other_leases=True)
    assert ledger.fetch_pairs("SELECT uri, attempts FROM ledger.files") == {"a.jpg": 1, "b.jpg": 0}
    assert [ledger.claim_batch().is_isolated, ledger.claim_batch().is_isolated] == [True, False]


def test_batch_of_mixed_models_stores_each_photos_own_vectors_and_scenes(ledger):
    write_files(ledger.directory, {name: name.encode() for name in ("a.jpg", "both/b.jpg", "both/c.jpg", "d.jpg")})
    ledger.scan_source(models=["scenes"])
    ledger.scan_source("both", models=["search"])
    lease = ledger.claim_batch()
    outcomes, results = ledger.read_photos(lease)
    rng = np.random.default_rng(0)
    for result in results.values():
        result.embeddings = {model: rng.random(len(result.embeddings[model]), np.float32) for model in result.models}
    ledger.store_batch(lease, outcomes, results)
    vectors = ledger.fetch_pairs("SELECT sha256 || model, embedding::text FROM photos JOIN embeddings ON photo_id = id")
    scenes = ledger.fetch_pairs(
        "SELECT sha256, array_agg(score ORDER BY rank) FROM photos JOIN scenes ON photo_id = id GROUP BY sha256"
    )
    assert len(vectors) == 6
    for sha256, result in results.items():
        for model, vector in result.embeddings.items():
            assert np.array_equal(np.float32(json.loads(vectors[sha256 + model])), vector)
        assert scenes[sha256] == pytest.approx(
            -np.sort(-ledger.head.predict_probabilities(result.embeddings))[:5], rel=1e-3
        )


def test_connection_lost_while_vectors_are_sent_is_an_outage(database):
    with pytest.raises(ServiceUnavailableError), database.open_transaction() as connection:
        backend = connection.scalar(text("SELECT pg_backend_pid()"))

        @event.listens_for(connection, "after_execute")
        def terminate_backend(*_):
            with database.open_transaction() as other:
                other.execute(text(f"SELECT pg_terminate_backend({backend}, 60000)"))

        send_embeddings(connection, [("hash", "search", np.ones(768))])


def test_outage_does_not_increment_attempts(ledger):
    ledger.add_files("a.jpg", "b.jpg")
    for _ in range(MAX_ATTEMPTS + 1):
        with pytest.raises(ServiceUnavailableError), ledger.claim_batch():
            raise ServiceUnavailableError("the store is down")
    assert len(ledger.claim_batch().photos) == 2


def test_concurrent_workers_tag_each_photo_once(ledger):
    ledger.add_files(*(f"{number}.jpg" for number in range(60)))
    with ThreadPoolExecutor(4) as threads:
        runs_by_thread = list(threads.map(lambda _: ledger.process_pending(batch_size=3), range(4)))
    assert sum(map(len, runs_by_thread)) == len(ledger.tags) == 60


def test_error_with_nul_is_stored_and_archived_photo_is_retried_at_next_scan(ledger):
    ledger.add_files("a.jpg", "b.jpg")
    lease = ledger.claim_batch()
    first, second = sorted(lease.photos, key=lambda photo: photo.uri)
    ledger.store_batch(lease, {first.id: UnreadablePhotoError("bad\0 tag"), second.id: ArchivedPhotoError("cold")}, {})
    assert ledger.fetch_pairs("SELECT uri, status || ': ' || error FROM photos") == {
        "a.jpg": "failed: bad tag",
        "b.jpg": "archived: cold",
    }
    ledger.scan_source()
    assert ledger.statuses == {"a.jpg": "failed", "b.jpg": "pending"}


def test_non_photo_is_hidden_and_its_row_is_removed_with_the_file(ledger):
    ledger.add_files("README")
    lease = ledger.claim_batch()
    ledger.store_batch(lease, {lease.photos[0].id: NotAPhotoError("text")}, {})
    assert ledger.statuses == {}
    (ledger.directory / "README").unlink()
    ledger.add_files("a.jpg")
    assert ledger.fetch_pairs("SELECT uri, status FROM ledger.files") == {"a.jpg": "pending"}


def test_only_a_complete_listing_deletes(ledger):
    ledger.add_files("a.jpg", "closed/b.jpg", "closed2.jpg")
    ledger.process_pending()
    source = open_source(f"{ledger.directory}/")
    (first,) = (
        entry for entry in source.list_entries(ledger.scan_source().skipped_entries) if entry.uri.endswith("/a.jpg")
    )

    def list_until_outage(skipped_entries):
        yield first
        raise ServiceUnavailableError("gone")

    def list_with_unreadable_directory(skipped_entries):
        skipped_entries.unreadable[f"{ledger.directory}/closed"] = "Permission denied"
        yield first

    source.list_entries = list_until_outage
    with pytest.raises(ServiceUnavailableError):
        ledger.scan_source(source=source)
    source.list_entries = lambda skipped_entries: iter([])
    ledger.scan_source(source=source)
    assert set(ledger.statuses.values()) == {"tagged"}

    source.list_entries = list_with_unreadable_directory
    ledger.scan_source(source=source)
    assert ledger.statuses == {"a.jpg": "tagged", "closed/b.jpg": "tagged", "closed2.jpg": "deleted"}
    ledger.scan_source()
    assert ledger.process_pending() == []
    assert len(ledger.tags) == 3


def test_overlapping_sources_share_rows_and_combine_required_models(ledger):
    write_files(ledger.directory, {name: name.encode() for name in ("2023/a.jpg", "2023-old/b.jpg")})
    ledger.scan_source(models=["objects"])
    ledger.scan_source("2023", models=["search"])
    assert sorted(ledger.process_pending(), key=len) == [{"objects"}, {"objects", "search"}]
    assert ledger.statuses == {"2023/a.jpg": "tagged", "2023-old/b.jpg": "tagged"}


def test_forgetting_drops_only_content_that_no_photo_refers_to(ledger):
    write_files(ledger.directory, {"kept/copy.jpg": b"a.jpg"})
    ledger.add_files("a.jpg", "b.jpg", "gone.jpg")
    ledger.process_pending()
    (ledger.directory / "gone.jpg").unlink()
    ledger.scan_source()
    ledger.scan_source("kept")
    stored = "SELECT tag, count(*) FROM ledger.tags WHERE kind = 'object' GROUP BY tag"
    erase_photos(ledger.database, None, only_deleted=True)
    assert ledger.fetch_pairs(stored) == {"a.jpg": 1, "b.jpg": 1}
    assert count_erasable_photos(ledger.database, f"{ledger.directory}/", only_deleted=False) == 2
    erase_photos(ledger.database, f"{ledger.directory}/", only_deleted=False)
    assert (ledger.fetch_pairs(stored), ledger.statuses) == ({"a.jpg": 1}, {"kept/copy.jpg": "tagged"})


def test_model_requested_during_lease_keeps_photo_pending(ledger):
    write_files(ledger.directory, {"a.jpg": b"a"})
    ledger.scan_source(models=["objects"])
    lease = ledger.claim_batch()
    ledger.scan_source(models=["objects", "search"])
    ledger.store_batch(lease, *ledger.read_photos(lease))
    assert ledger.process_pending() == [{"search"}]


def test_new_version_reruns_only_that_model_and_keeps_old_tags_meanwhile(ledger):
    ledger.add_files("a.jpg")
    ledger.process_pending()
    ledger.versions = {**ledger.versions, "objects": "newer"}
    adopt_versions(ledger.database, ledger.versions)
    ledger.add_files("z-new.jpg")
    assert (ledger.statuses["a.jpg"], ledger.tags) == ("pending", {"a.jpg": "a.jpg"})
    assert ledger.process_pending() == [{"scenes", "objects", "search"}, {"objects"}]
    assert ledger.fetch_pairs("SELECT uri, count(*) FROM detections GROUP BY uri") == {"a.jpg": 1, "z-new.jpg": 1}


def test_retired_version_can_neither_store_nor_become_current(ledger):
    ledger.add_files("a.jpg")
    lease = ledger.claim_batch()
    adopt_versions(ledger.database, {**ledger.versions, "objects": "newer"})
    with pytest.raises(ScenetagError, match="requires version newer"):
        ledger.store_batch(lease, *ledger.read_photos(lease))
    with pytest.raises(ScenetagError, match="requires version newer"):
        ledger.claim_batch()
    with pytest.raises(ScenetagError, match="is retired"):
        adopt_versions(ledger.database, ledger.versions)
    adopt_versions(ledger.database, ledger.versions, allow_earlier=True)
    assert ledger.store_batch(lease, *ledger.read_photos(lease)) == 1


def test_queue_length_is_bounded_and_lost_messages_are_resent(ledger, broker):
    ledger.add_files(*(f"{number}.jpg" for number in range(MAX_QUEUED_MESSAGES + 5)))
    queue = Broker(Settings(broker_url=broker.url, batch_size=1))
    for _ in range(2):
        queue.refill_queue(ledger.database)
        assert queue.count_queued_messages() == MAX_QUEUED_MESSAGES
    redis.Redis.from_url(broker.url).flushall()
    queue.refill_queue(ledger.database)
    assert queue.count_queued_messages() == 5
    Broker(Settings(broker_url=broker.url, batch_size=1, lease_seconds=SHORT_LEASE_SECONDS)).refill_queue(
        ledger.database
    )
    assert queue.count_queued_messages() == MAX_QUEUED_MESSAGES


@pytest.mark.parametrize("pending_when_analyzed", [None, 0, 0.5, 1])
def test_claiming_and_queueing_read_few_rows_with_any_planner_statistics(ledger, broker, pending_when_analyzed):
    size = 10_000
    ledger.add_files("a.jpg")
    with ledger.database.open_transaction() as connection:
        connection.execute(text("ALTER TABLE ledger.files SET (autovacuum_enabled = false)"))
        add = f"""INSERT INTO ledger.files (uri, marker, size)
            SELECT :directory || to_char(n, 'FM00000'), '', 1 FROM generate_series(1, {size}) n"""
        connection.execute(text(add), {"directory": f"{ledger.directory}/"})
        set_statuses = text("UPDATE ledger.files SET status = CASE WHEN id > :done THEN 'pending' ELSE 'tagged' END")
        if pending_when_analyzed is not None:
            connection.execute(set_statuses, {"done": (size + 1) * (1 - pending_when_analyzed)})
            connection.execute(text("ANALYZE ledger.files"))
        connection.execute(set_statuses, {"done": size // 2})
    rows_read = []

    @event.listens_for(ledger.database.engine, "commit")
    def count_rows_read(connection):
        read = "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_user_tables WHERE relname = 'files'"
        rows_read.append(connection.exec_driver_sql(read).scalar())

    ledger.database.engine.dispose()  # A connection's counts include its earlier transactions'.
    settings = Settings(broker_url=broker.url, batch_size=2)
    Broker(settings).refill_queue(ledger.database)
    assert len(ledger.claim_batch().photos) == 16
    message = Scope(f"{ledger.directory}/", [size - 1, size])
    assert len(claim_batch(ledger.database, message, settings, ledger.versions).photos) == 2
    assert claim_batch(ledger.database, message, settings, ledger.versions) is None
    assert 0 < max(rows_read) < size // 10


def test_abandoned_scan_is_resumed_but_a_live_or_finished_one_is_not(ledger):
    write_files(ledger.directory, {"a.jpg": b"a"})
    source = open_source(f"{ledger.directory}/")
    known = register_source(ledger.database, source, None, default_models=BUILTIN_MODEL_NAMES, queued=True)

    def resume_scan():
        return scan_source(ledger.database, known, source, only_if_abandoned=True).listed

    def interrupt_scan(_):
        assert resume_scan() == 0
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        scan_source(ledger.database, known, source, on_chunk=interrupt_scan)
    assert [resume_scan(), resume_scan()] == [1, 0]
