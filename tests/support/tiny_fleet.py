"""Real workers and producers, with the components of `launcher`, and a record of every result that they store."""

import contextlib
import io
import os
import signal
import sys
from pathlib import Path

import psutil
from PIL import Image
from sqlalchemy import text

from scenetag.pipeline.ingest.broker import Broker
from scenetag.pipeline.ingest.scans import scan_source
from scenetag.pipeline.ledger.source_registry import register_source
from scenetag.pipeline.ledger.versions import adopt_versions
from scenetag.pipeline.ledger.worker_registry import list_live_workers
from scenetag.pipeline.settings import Settings
from scenetag.pipeline.sources import open_source
from scenetag.workers.models.registry import ModelRegistry
from tests.support.commands import Commands
from tests.support.samples import write_files
from tests.support.servers import wait_until

REPOSITORY = Path(__file__).parents[2]
SHORT_LEASE_SETTINGS = {"SCENETAG_LEASE_SECONDS": 1, "SCENETAG_BATCH_SIZE": 2, "SCENETAG_THREADS": 1}
# Photos that a worker with those settings holds at once: three batches.
MAX_LEASED_PHOTOS = 6
# A lease longer than any test, so that no recovery is due to its expiry.
LONG_LEASE_SECONDS = 3600

# The ledger's keys would hide a result that was stored twice, so a trigger records each time that a photo is finished.
_RECORD_SETTLING = """
    CREATE TABLE settlings (uri text COLLATE "C");
    CREATE FUNCTION record_settling() RETURNS trigger LANGUAGE plpgsql AS
        'BEGIN INSERT INTO public.settlings VALUES (new.uri); RETURN NULL; END';
    CREATE TRIGGER settled AFTER UPDATE OF status ON ledger.files
        FOR EACH ROW WHEN (new.status <> 'pending') EXECUTE FUNCTION record_settling()"""

_SELECT_LOST_OR_DUPLICATED = """
    SELECT p.uri FROM photos p
    LEFT JOIN (SELECT uri, count(*) AS times FROM settlings GROUP BY uri) s USING (uri)
    WHERE p.status <> 'failed' AND (p.status, s.times, 2, 5, 1) IS DISTINCT FROM ('tagged', 1,
        (SELECT count(*) FROM embeddings WHERE photo_id = p.id),
        (SELECT count(*) FROM scenes WHERE photo_id = p.id),
        (SELECT count(*) FROM tags WHERE photo_id = p.id AND p.uri LIKE '%/' || tag || '.jpg'))"""

_LAUNCHER_SOURCE = """
if __name__ == "__main__":
    from tests.support.launcher import main
    main()
"""


def create_photo(width, height):
    """Returns a file name and a JPEG. The tiny model tags it with its size, which the name repeats."""
    file = io.BytesIO()
    Image.new("RGB", (width, height), "teal").save(file, "JPEG")
    return f"{width}x{height}.jpg", file.getvalue()


def create_photos(count):
    return dict(create_photo(100 + number // 150, 20 + number % 150) for number in range(count))


def _write_launcher(directory):
    """Returns an executable that runs `tests.support.launcher` with this interpreter."""
    path = directory / "scenetag"
    path.write_text(f"#!{sys.executable}\n{_LAUNCHER_SOURCE}")
    path.chmod(0o755)
    return path


class TinyFleet(Commands):
    def __init__(self, directory, database, broker_url, *, record_settling=True, **environment):
        (directory / "tmp").mkdir(exist_ok=True)
        super().__init__(
            directory,
            program=_write_launcher(directory / "tmp"),
            PYTHONPATH=REPOSITORY,
            TMPDIR=directory / "tmp",
            SCENETAG_DATABASE_URL=database.url.render_as_string(hide_password=False),
            SCENETAG_BROKER_URL=broker_url,
            **environment,
        )
        self.database = database
        if record_settling:
            with database.open_transaction() as connection:
                connection.execute(text(_RECORD_SETTLING))

    def close_quietly(self):
        """As `close`, without printing the logs."""
        with contextlib.redirect_stdout(None):
            self.close()

    def enqueue_files(self, files):
        """Writes the `files` that the directory `photos` lacks, and enqueues it."""
        directory = self.directory / "photos"
        write_files(directory, {name: content for name, content in files.items() if not (directory / name).exists()})
        self.enqueue_source(f"{directory}/")

    def enqueue_source(self, uri, endpoint=None):
        """Does what `scenetag enqueue` does, without starting a process."""
        names = ("BROKER_URL", "BATCH_SIZE", "LEASE_SECONDS")
        settings = Settings(**{name.lower(): self.environment[f"SCENETAG_{name}"] for name in names})
        source = open_source(uri, endpoint)
        adopt_versions(self.database, ModelRegistry(settings).versions)
        scan_source(
            self.database,
            register_source(self.database, source, None, default_models=ModelRegistry(settings).names, queued=True),
            source,
        )
        broker = Broker(settings)
        with broker.app:
            broker.refill_queue(self.database)

    def start_busy_worker(self, **environment):
        """Returns a worker that is blocked in inference on one batch and has claimed the next ones."""
        self.close_gate()
        worker = self.start("worker", **environment)
        self.wait_until_blocked()
        wait_until(lambda: self.count_files("lease IS NOT NULL") == MAX_LEASED_PHOTOS)
        return worker

    def wait_for_problem(self, message):
        wait_until(lambda: any(message in (worker["problem"] or "") for worker in list_live_workers(self.database)))

    def fetch_rows(self, query):
        with self.database.open_transaction() as connection:
            return connection.execute(text(query)).all()

    def count_files(self, condition):
        return self.fetch_rows(f"SELECT count(*) FROM ledger.files WHERE {condition}")[0][0]

    def get_failures(self):
        return {
            Path(uri).name: error for uri, error in self.fetch_rows("SELECT uri, error FROM photos WHERE error <> ''")
        }

    def find_lost_or_duplicated(self):
        """Returns the photos, except failed ones, that were not finished exactly once with all of their own results."""
        return [uri for (uri,) in self.fetch_rows(_SELECT_LOST_OR_DUPLICATED)]

    def assert_finishes(self, tagged, failed=()):
        wait_until(lambda: self.count_files("status <> 'pending'") == tagged + len(failed))
        assert self.get_failures().keys() == set(failed), self.get_failures()
        assert not self.find_lost_or_duplicated(), self.find_lost_or_duplicated()

    def close_gate(self, gate="hold"):
        """Creates a file that controls `TinyEngine`; the default blocks inference."""
        (self.directory / gate).touch()

    def wait_until_blocked(self, gate="hold"):
        wait_until((self.directory / f"{gate}.reached").exists)

    def open_gate(self, gate="hold"):
        (self.directory / gate).unlink()


def find_child_process(worker):
    """Returns the process that runs the batch loop, or None while it is starting."""
    for child in psutil.Process(worker.pid).children():
        with contextlib.suppress(psutil.Error):
            if "spawn_main" in " ".join(child.cmdline()):
                return child
    return None


def measure_megabytes(worker):
    """Returns the resident memory of the worker's parent, child and decoder processes."""
    parent, total = psutil.Process(worker.pid), 0
    for process in (parent, *parent.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total / 1e6


def kill_process(process):
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()
