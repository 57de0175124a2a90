"""Measures the photos per second that the queue, the ledger and the result writes sustain on an initial load.

    python -m benchmarks.ledger [--photos 100000] [--workers 1]

`scenetag enqueue` and real Celery workers, with Redis and a Postgres that syncs to disk. The files are a few bytes
each, and the decoder and the models are stand-ins whose results have the real ones' sizes.
"""

import argparse
import contextlib
import json
import sys
import tempfile
import time
from pathlib import Path

import psutil

import tests.conftest  # noqa: F401  Isolates the benchmark from the caller's database and cloud account.
from scenetag.pipeline.db.connections import open_database
from scenetag.pipeline.ledger.worker_registry import list_live_workers
from scenetag.pipeline.settings import Settings
from tests.support.servers import Postgres, Redis, wait_until
from tests.support.tiny_fleet import TinyFleet, measure_megabytes

FILES_PER_DIRECTORY = 1000


class DurablePostgres(Postgres):
    def launch(self):
        return self.program("postgres", "-h", "127.0.0.1", "-p", str(self.port), "-k", "")


def write_library(directory, count):
    for index in range(count):
        path = directory / f"{index // FILES_PER_DIRECTORY:04}" / f"IMG_{index:07}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"photo {index}")


def get_tree_cpu_seconds(*processes):
    """Includes the running and the reaped descendants of `processes`."""
    total = 0
    for parent in (psutil.Process(process.pid) for process in processes):
        for process in (parent, *parent.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                total += sum(process.cpu_times()[:4])
    return total


def measure_ledger(photos, worker_count):
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "fleet"
        write_library(directory / "photos", photos)
        postgres, broker = (
            stack.enter_context(contextlib.closing(server_class())) for server_class in (DurablePostgres, Redis)
        )
        database = stack.enter_context(open_database(Settings(database_url=postgres.url()), create=True))
        fleet = TinyFleet(directory, database, broker.url, record_settling=False, TINY_NULL_DECODERS="1")
        stack.callback(fleet.close_quietly)
        workers = [fleet.start("worker") for _ in range(worker_count)]
        wait_until(lambda: len(list_live_workers(database)) == worker_count)
        processes_by_role = {"workers": workers, "postgres": [postgres.process], "redis": [broker.process]}
        cpu_before = {name: get_tree_cpu_seconds(*processes) for name, processes in processes_by_role.items()}

        ((started_at,),) = fleet.fetch_rows("SELECT now()")
        fleet("enqueue", "photos")
        memory = [measure_megabytes(workers[0])]
        while fleet.fetch_rows("SELECT FROM ledger.files WHERE status = 'pending' LIMIT 1"):
            assert all(worker.poll() is None for worker in workers), "a worker exited"
            time.sleep(1)
            memory.append(measure_megabytes(workers[0]))
        cpu_used = {
            name: get_tree_cpu_seconds(*processes) - cpu_before[name] for name, processes in processes_by_role.items()
        }
        ((finished_at, tagged),) = fleet.fetch_rows(
            "SELECT max(finished_at), count(*) FROM ledger.files WHERE status = 'tagged'"
        )
        ((vectors, size),) = fleet.fetch_rows(
            "SELECT count(*), pg_database_size(current_database()) FROM ledger.embeddings"
        )
        assert (tagged, vectors) == (photos, 2 * photos), f"{tagged} photos tagged, with {vectors} vectors"
        seconds = (finished_at - started_at).total_seconds()
    return {
        "photos": photos,
        "workers": worker_count,
        "cores": Settings().usable_cores,
        "seconds": round(seconds, 1),
        "photos_per_second": round(photos / seconds),
        "cpu_ms_per_photo": {name: round(1000 * cpu / photos, 2) for name, cpu in cpu_used.items()},
        "worker_mb_by_quarter": [round(memory[(len(memory) - 1) * quarter // 4]) for quarter in (1, 2, 3, 4)],
        "database_kb_per_photo": round(size / photos / 1000, 1),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--photos", type=int, default=100_000)
    parser.add_argument("--workers", type=int, default=1)
    options = parser.parse_args()
    report = measure_ledger(options.photos, options.workers)
    print("{photos:,} photos in {seconds} s: {photos_per_second} photos a second".format(**report), file=sys.stderr)
    print(json.dumps(report))
