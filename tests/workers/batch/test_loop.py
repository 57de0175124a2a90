"""How the loop treats photos that it cannot read. None gets as far as a model."""

import contextlib
import threading
import time

import pytest
from sqlalchemy import text

from scenetag.pipeline.errors import ServiceUnavailableError
from scenetag.pipeline.ingest.scans import scan_source
from scenetag.pipeline.ledger.pending_files import Scope
from scenetag.pipeline.ledger.source_registry import register_source
from scenetag.pipeline.ledger.versions import adopt_versions
from scenetag.pipeline.settings import Settings
from scenetag.pipeline.sources.base import MAX_PHOTO_BYTES
from scenetag.pipeline.sources.directory import DirectorySource
from scenetag.workers.batch.components import create_decoder_pool
from scenetag.workers.batch.loop import BatchLoop
from scenetag.workers.batch.preparation import MAX_BUFFERED_BYTES
from scenetag.workers.models.inference import InferenceEngine
from scenetag.workers.models.registry import ModelRegistry
from tests.support.samples import write_files


@pytest.fixture
def run_loop(database, tmp_path, monkeypatch):
    """Lists files of the given sizes, reads them with `read_file`, and gives each one's status, attempts and error."""
    settings = Settings(device="cpu")
    registry = ModelRegistry(settings)
    adopt_versions(database, registry.versions)

    def run_loop(sizes, read_file):
        for name, size in sizes.items():
            with (write_files(tmp_path, {name: b""}) / name).open("wb") as file:
                file.truncate(size)
        source = DirectorySource(f"{tmp_path}/")
        scan_source(
            database, register_source(database, source, None, default_models=registry.names, queued=False), source
        )
        monkeypatch.setattr(DirectorySource, "read", lambda _, uri: read_file(uri))
        with contextlib.closing(
            BatchLoop(database, settings, registry, InferenceEngine(settings, registry), create_decoder_pool(settings))
        ) as loop:
            list(loop.run_batches(Scope(source.uri)))
        with database.open_transaction() as connection:
            return connection.execute(text("SELECT status, attempts, error FROM ledger.files ORDER BY uri")).all()

    return run_loop


def test_file_over_the_limit_is_refused_from_the_listing(run_loop):
    rows = run_loop({"huge.jpg": 4 * MAX_PHOTO_BYTES}, lambda uri: pytest.fail("it was read"))
    assert rows == [("failed", 0, "the file has 2,000 MB, over the limit of 500 MB")]


def test_large_files_are_read_one_at_a_time(run_loop):
    read_lock = threading.Lock()

    def read_file(uri):
        assert read_lock.acquire(blocking=False)
        time.sleep(0.1)
        read_lock.release()
        return b"", "marker"

    assert len(run_loop({f"{number}.jpg": MAX_BUFFERED_BYTES // 2 + 1 for number in range(4)}, read_file)) == 4


def test_unavailable_batch_raises_outage_and_other_batches_finish(run_loop, database):
    def read_file(uri):
        if "/b" in uri[-8:]:
            raise ServiceUnavailableError("503")
        time.sleep(0.05)
        return b"", "marker"

    with pytest.raises(ServiceUnavailableError):
        run_loop({f"{batch}{number:02}.jpg": 1 for batch in "ab" for number in range(16)}, read_file)
    with database.open_transaction() as connection:
        rows = connection.execute(text("SELECT status, attempts, lease FROM ledger.files ORDER BY uri")).all()
    assert rows == [("failed", 0, None)] * 16 + [("pending", 0, None)] * 16


def test_unavailable_photo_stays_pending_and_rest_of_batch_finishes(run_loop):
    def read_file(uri):
        if uri.endswith("a.jpg"):
            raise ServiceUnavailableError("503")
        return b"", "marker"

    assert run_loop({"a.jpg": 1, "b.jpg": 1}, read_file) == [("pending", 0, None), ("failed", 0, "the file is empty")]
