"""Injects random faults into a worker fleet, and checks that no photo is lost or duplicated and memory stays flat.

    python -m benchmarks.soak [--photos 20000] [--workers 3] [--faults 50] [--seed 0]

Postgres, Redis, the S3 server, workers and decoders are real; the model is a stub. Beside the bucket, a
small directory source has a second disk, and gets the faults of file systems. The seed determines each fault's
type, photo count and target. The first worker is never killed, so that a memory leak can accumulate.
"""

import argparse
import contextlib
import itertools
import json
import os
import random
import signal
import statistics
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import redis

import tests.conftest  # noqa: F401  Isolates the benchmark from the caller's database and cloud account.
from scenetag.pipeline.db.connections import open_database
from scenetag.pipeline.ingest.broker import QUEUE
from scenetag.pipeline.settings import Settings
from tests.support.samples import write_files
from tests.support.servers import S3, Postgres, Redis, wait_until
from tests.support.store_proxy import StoreProxy
from tests.support.tiny_fleet import (
    TinyFleet,
    create_photo,
    create_photos,
    find_child_process,
    kill_process,
    measure_megabytes,
)
from tests.support.tiny_library import LinkedDisk
from tests.support.tiny_model import RAISING_WIDTH

LEASE_SECONDS = 4
# The stub model sleeps for about the real inference time, so that faults hit batches in every stage.
SECONDS_PER_PHOTO = 0.04
# Faults occur during this initial fraction of the photos, so that each one interrupts work in progress.
FAULT_PHASE_FRACTION = 0.8
MAX_GROWTH_MB = 20
DECODER_FAULT_PHOTOS = {f"{trigger}.jpg": create_photo(50, 50)[1] + trigger.encode() for trigger in ("crash", "hang")}
# These sort first, and fill several batches.
REFUSALS = {"-kms": (400, "KMS.DisabledException"), "-sse-c": (400, "InvalidRequest"), "-denied": (403, "AccessDenied")}
REFUSED_PHOTOS = {f"0{index:02}{suffix}.jpg": create_photo(50, 50)[1] for index in range(24) for suffix in REFUSALS}
FAILING_PHOTOS = DECODER_FAULT_PHOTOS | REFUSED_PHOTOS | dict([create_photo(RAISING_WIDTH, 20)])
FINISHED_IN_BUCKET = "status <> 'pending' AND starts_with(uri, 's3://')"


def start_worker(fleet):
    """Waits until the worker is ready, because a later fault that stops a server would abort its startup."""
    worker = fleet.start("worker")
    wait_until(lambda: "is ready" in worker.log.read_text())
    return worker


class DirectoryLibrary:
    """A directory source. It gains photos as faults are injected, and none may lose its id or its results."""

    def __init__(self, fleet):
        self._fleet, self._counter, self._ids = fleet, itertools.count(20), set()
        self.root = fleet.directory / "directory-0"
        self.disk = LinkedDisk(self.root / "disk", fleet.directory / "disk-state")
        self.photo_count, self.lost_ids = 0, set()
        self.add_photos()

    def add_photos(self):
        for directory in (self.root, self.root / "disk"):
            write_files(directory, dict(create_photo(90, next(self._counter)) for _ in range(4)))
            self.photo_count += 4
        self.scan_source()

    def scan_source(self):
        self._fleet("enqueue", self.root)
        self.record_lost_ids()

    def record_lost_ids(self):
        query = "SELECT photo_id FROM tags WHERE uri LIKE '/%/' || tag || '.jpg'"
        ids = {photo_id for (photo_id,) in self._fleet.fetch_rows(query)}
        self.lost_ids |= self._ids - ids
        self._ids = ids

    def is_complete(self):
        self.record_lost_ids()
        return len(self._ids) == self.photo_count == self._fleet.count_files("starts_with(uri, '/')")


class FaultInjector:
    """Each public method injects one fault. Its name is a key of `faults` in the report."""

    def __init__(self, fleet, workers, postgres, broker, proxy, library, rng):
        self._fleet, self._workers, self._rng = fleet, workers, rng
        self._postgres, self._broker, self._proxy = postgres, broker, proxy
        self._library = library

    def _choose_worker(self):
        index = self._rng.randrange(1, len(self._workers))
        return index, self._workers[index]

    def _sleep_random_duration(self):
        time.sleep(self._rng.uniform(0.5, 1.5 * LEASE_SECONDS))

    def _restart_server(self, server):
        server.stop()
        self._sleep_random_duration()
        server.start()

    def _inject_store_fault(self, fault):
        self._proxy.fault = fault
        self._sleep_random_duration()
        self._proxy.fault = None

    def kill_worker(self):
        index, worker = self._choose_worker()
        kill_process(worker)
        self._workers[index] = start_worker(self._fleet)

    def kill_child(self):
        _, worker = self._choose_worker()
        wait_until(lambda: find_child_process(worker)).kill()

    def terminate_worker(self):
        index, worker = self._choose_worker()
        worker.terminate()
        assert worker.wait(60) == 0, worker.log.read_text()
        self._workers[index] = start_worker(self._fleet)

    def freeze_worker(self):
        worker = self._rng.choice(self._workers)
        os.killpg(worker.pid, signal.SIGSTOP)
        time.sleep(1.5 * LEASE_SECONDS)
        os.killpg(worker.pid, signal.SIGCONT)

    def kill_producer(self):
        self._proxy.listing_waits.clear()
        self._proxy.may_list.clear()
        producer = self._fleet.start("enqueue", "s3://soak", "--endpoint-url", self._proxy.url)
        wait_until(self._proxy.listing_waits.is_set)
        kill_process(producer)
        self._proxy.may_list.set()

    def empty_redis(self):
        redis.Redis.from_url(self._broker.url).flushall()

    def double_messages(self):
        queue = redis.Redis.from_url(self._broker.url)
        for message in queue.lrange(QUEUE, 0, -1):
            queue.rpush(QUEUE, message)

    def restart_redis(self):
        self._restart_server(self._broker)

    def restart_postgres(self):
        self._restart_server(self._postgres)

    def store_down(self):
        self._inject_store_fault("down")

    def store_503(self):
        self._inject_store_fault("503")

    def short_bodies(self):
        self._inject_store_fault("short")

    def deny_all_reads(self):
        self._proxy.refusals = REFUSALS | {".jpg": (403, "AccessDenied")}
        self._sleep_random_duration()
        self._proxy.refusals = REFUSALS

    def unmount_disk(self):
        self._library.add_photos()
        self._library.disk.unmount()
        self._library.scan_source()
        self._sleep_random_duration()
        self._library.disk.mount()

    def chmod_and_forget(self):
        for path in self._library.root.rglob("*.jpg", recurse_symlinks=True):
            path.chmod(path.stat().st_mode ^ 0o044)
        self._library.scan_source()
        self._fleet("forget", "--deleted", "--yes")
        self._library.record_lost_ids()

    def move_directory(self):
        self._library.add_photos()
        root = self._library.root
        self._library.root = root.rename(root.with_name(f"directory-{self._library.photo_count}"))
        self._library.scan_source()


def fill_bucket(s3, files):
    client = s3.client()
    client.create_bucket(Bucket="soak")
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(lambda key: client.put_object(Bucket="soak", Key=key, Body=files[key]), files))


def run_soak_test(count, worker_count, fault_count, seed):
    rng = random.Random(seed)
    kinds = [name for name in vars(FaultInjector) if not name.startswith("_")]
    # Every fault type occurs once before any type repeats.
    names = [name for _ in range(0, fault_count, len(kinds)) for name in rng.sample(kinds, len(kinds))][:fault_count]
    plan = list(zip(sorted(rng.randrange(1, int(FAULT_PHASE_FRACTION * count)) for _ in names), names, strict=True))
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "fleet"
        directory.mkdir()
        postgres, broker, s3 = (
            stack.enter_context(contextlib.closing(server_class())) for server_class in (Postgres, Redis, S3)
        )
        proxy = stack.enter_context(contextlib.closing(StoreProxy(s3)))
        fill_bucket(s3, create_photos(count) | FAILING_PHOTOS)
        proxy.refusals = REFUSALS
        database = stack.enter_context(open_database(Settings(database_url=postgres.url()), create=True))
        options = {"SCENETAG_LEASE_SECONDS": LEASE_SECONDS, "SCENETAG_DECODE_TIMEOUT_SECONDS": 5, "SCENETAG_THREADS": 1}
        fleet = TinyFleet(directory, database, broker.url, TINY_SECONDS_PER_PHOTO=SECONDS_PER_PHOTO, **options)
        stack.callback(fleet.close_quietly)
        fleet("enqueue", "s3://soak", "--endpoint-url", proxy.url)
        library = DirectoryLibrary(fleet)
        stack.callback(library.disk.close)
        workers = [start_worker(fleet) for _ in range(worker_count)]
        faults = FaultInjector(fleet, workers, postgres, broker, proxy, library, rng)
        started_at, memory, finished_count, fault_counts = time.monotonic(), [], 0, Counter()
        while finished_count < count + len(FAILING_PHOTOS):
            if plan and plan[0][0] <= finished_count:
                _, name = plan.pop(0)
                print(f"{finished_count:>7,} photos done: {name}", file=sys.stderr)
                getattr(faults, name)()
                fault_counts[name] += 1
            else:
                wait_until(
                    lambda finished_count=finished_count: (
                        time.sleep(0.2) or fleet.count_files(FINISHED_IN_BUCKET) > finished_count
                    )
                )
            for worker in workers:
                assert worker.poll() is None, f"a worker exited unexpectedly:\n{worker.log.read_text()[-5000:]}"
            finished_count = fleet.count_files(FINISHED_IN_BUCKET)
            memory.append((finished_count, measure_megabytes(workers[0])))
        wait_until(lambda: not fleet.count_files("status = 'pending'"))
        quarters = [
            [size for sampled_count, size in memory if quarter <= 4 * sampled_count / count < quarter + 1]
            for quarter in range(4)
        ]
        logs = "".join(process.log.read_text() for process in fleet.started)
        return {
            "seed": seed,
            "seconds": round(time.monotonic() - started_at),
            "faults": dict(fault_counts),
            "tagged": fleet.count_files("status = 'tagged' AND starts_with(uri, 's3://')"),
            "failed": fleet.get_failures(),
            "lost_or_doubled": [uri for uri in fleet.find_lost_or_duplicated() if uri.startswith("s3://")],
            "directory_is_intact": library.is_complete() and not library.lost_ids,
            "unexpected_failures": [part[:3000] for part in logs.split("ERROR Unexpected failure")[1:]],
            "worker_mb_by_quarter": [round(statistics.median(sizes)) if sizes else None for sizes in quarters],
        }


def list_failed_checks(report, count, fault_count):
    _, second_quarter_mb, _, last_quarter_mb = report["worker_mb_by_quarter"]
    checks = {
        "the photos finished before all faults were injected": sum(report["faults"].values()) == fault_count,
        "a photo was lost or duplicated": report["tagged"] == count and not report["lost_or_doubled"],
        "the wrong photos failed": report["failed"].keys() == FAILING_PHOTOS.keys(),
        "a photo of the directory lost its id or its results": report["directory_is_intact"],
        "a worker logged an unexpected error": not report["unexpected_failures"],
        "memory grew, or was not sampled": second_quarter_mb
        and last_quarter_mb
        and last_quarter_mb - second_quarter_mb <= MAX_GROWTH_MB,
    }
    return [message for message, passed in checks.items() if not passed]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for option, default in {"--photos": 20_000, "--workers": 3, "--faults": 50, "--seed": 0}.items():
        parser.add_argument(option, type=int, default=default)
    options = parser.parse_args()
    if options.workers < 2:
        parser.error("--workers must be 2 or more, since the first is never killed")
    report = run_soak_test(options.photos, options.workers, options.faults, options.seed)
    print(json.dumps(report))
    sys.exit("; ".join(list_failed_checks(report, options.photos, options.faults)) or 0)
