"""Starts each side and defines its steady-state interval, which covers all work on the timed photos."""

import contextlib
import json
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path

from benchmarks.peers import job, results
from benchmarks.throughput.run import RunFailedError
from benchmarks.throughput.slow_link import SlowLink
from scenetag.pipeline.settings import Settings
from scenetag.workers.models.objects.directory import ObjectModelDirectory
from tests.support.commands import INSTALLED as SCENETAG

PEERS_PYTHON = Path(sys.prefix) / "peers/bin/python"


@dataclass(frozen=True)
class Side:
    name: str
    count: int

    def prepare_caches(self, run):
        """Populates the caches that the first run would otherwise populate."""


@dataclass(frozen=True)
class Command(Side):
    """`scenetag run`."""

    voters: int | None = None

    def prepare_caches(self, run):
        self._run_tagging(run)

    def measure_throughput(self, run):
        seconds = self._run_tagging(run)["seconds"]
        first_at, end = run.get_finish_time_range("ledger.files")
        return run.compute_metrics(first_at=first_at, start=end - seconds, end=end)

    def _run_tagging(self, run):
        variables = {"SCENETAG_OBJECTS_MODEL": _write_reduced_detector(self.voters)} if self.voters else {}
        models = ",".join(run.models)
        return json.loads(
            run.capture_output(SCENETAG, "run", run.photos.uri, "--models", models, "--json", **variables)
        )


@dataclass(frozen=True)
class Worker(Command):
    """`scenetag worker` and `scenetag enqueue`, with a delay on each GET."""

    delay_seconds: float = 0

    def measure_throughput(self, run):
        link = run.enter_context(contextlib.closing(SlowLink(run.testbed.s3.port, self.delay_seconds)))
        run.capture_output(SCENETAG, "migrate")
        worker = run.start_process(SCENETAG, "worker")
        for photos in (run.testbed.get_warm_up_photos(run.photos.bucket), run.photos):
            run.capture_output(
                SCENETAG, "enqueue", photos.uri, "--models", ",".join(run.models), AWS_ENDPOINT_URL=link.url
            )
            run.wait_until_tagged(photos, worker)
        first_at, end = run.get_finish_time_range("ledger.files")
        first_listed_sql = "SELECT date_part('epoch', min(listed_at)) FROM ledger.files WHERE starts_with(uri, %s)"
        start = run.query_scalar(first_listed_sql, run.photos.uri)
        if (delayed := sum(timestamp > start for timestamp in link.delayed)) < run.photos.count:
            raise RunFailedError(f"only {delayed} GETs were delayed")
        return run.compute_metrics(first_at=first_at, start=start, end=end)


@dataclass(frozen=True)
class Peer(Side):
    """A program in benchmarks/peers. `tuning` and each of `candidates` are fields of its job."""

    module: str
    tuning: dict = field(default_factory=dict)
    candidates: tuple = ()
    reduced_decode: bool = False
    python: Path = PEERS_PYTHON

    def prepare_caches(self, run):
        if self.module == "immich":
            run.capture_output(self.python, "-m", "benchmarks.peers.immich", "export")

    def measure_throughput(self, run):
        run.execute_sql(results.SCHEMA)
        location = (run.database_url, run.photos.bucket, run.photos.prefix)
        peer_job = job.Job(*location, run.models, reduced_decode=self.reduced_decode, **self.tuning)
        variables = {job.JOB_VARIABLE: json.dumps(asdict(peer_job))}
        run.wait_until_tagged(
            run.photos, run.start_process(self.python, "-m", f"benchmarks.peers.{self.module}", **variables)
        )
        first_at, end = run.get_finish_time_range("photos")
        start = run.query_scalar("SELECT date_part('epoch', max(since)) FROM ready")
        return run.compute_metrics(first_at=first_at, start=start, end=end)


def _write_reduced_detector(voters):
    """Writes the shipped detector with only its first `voters` members, which lie along axis 0 of each weight."""
    settings = Settings()
    shipped_model = ObjectModelDirectory.load_selected(settings)
    members = shipped_model.description["members"]
    weights = {
        name: array[: len(array) // members * voters] if name.startswith("heads.") else array
        for name, array in shipped_model.load_weights().items()
    }
    directory = settings.cache / "benchmark" / f"objects-{voters}-of-{members}"
    ObjectModelDirectory.write(directory, {**shipped_model.description, "members": voters}, weights)
    return directory
