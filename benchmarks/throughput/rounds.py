"""Runs the cases in rounds. The sides alternate, so drift in the machine's speed affects them equally."""

import json
import sys
import time
from collections import defaultdict

from benchmarks.throughput import checks, report
from benchmarks.throughput.cases import CASES
from benchmarks.throughput.run import Run, RunFailedError


class Rounds:
    def __init__(self, testbed, plan, mean_file_bytes):
        """`plan` maps each case name to its sides, and `mean_file_bytes` is keyed by kind of photo."""
        self._testbed = testbed
        self._plan = dict(plan)
        self._mean_file_bytes = mean_file_bytes
        self._rounds = defaultdict(list)
        self._seconds = {}
        self.stages = {}
        self.failures = []

    def measure_each_case(self, deadline):
        """Skips a repeat that would end after `deadline`. A case that fails is dropped, with all its runs."""
        for name in [*self._plan]:
            started_at = time.monotonic()
            if name in self._seconds and started_at + self._seconds[name] > deadline:
                continue
            try:
                runs = list(self._measure_each_side(name))
            except RunFailedError as failure:
                self._record_failure(name, failure)
                del self._plan[name]
            else:
                self._rounds[name].append(runs)
                self._seconds[name] = time.monotonic() - started_at

    def measure_stages(self, kinds):
        uris = [self._testbed.get_warm_up_photos(kind.name).uri for kind in kinds]
        try:
            with Run(self._testbed, None, ()) as run:
                self.stages = json.loads(
                    run.capture_output(sys.executable, "-m", "benchmarks.throughput.stages", *uris)
                )
        except RunFailedError as failure:
            self._record_failure("stages", failure)

    def summarize_cases(self):
        return {
            name: {
                "title": CASES[name].title,
                "mean_file_bytes": self._mean_file_bytes[CASES[name].kind],
                "sides": report.summarize_runs(zip(sides, zip(*self._rounds[name], strict=True), strict=True)),
            }
            for name, sides in self._plan.items()
            if self._rounds[name]
        }

    def _measure_each_side(self, name):
        case, reference = CASES[name], None
        for side in self._plan[name]:
            started_at = time.monotonic()
            print(f"{name}, {side.name}:", end=" ", file=sys.stderr, flush=True)
            with Run(self._testbed, self._testbed.get_photos(case.kind, side.count), case.models) as run:
                metrics = side.measure_throughput(run)
                checks.require_every_result(run)
                embeddings = checks.read_stored_embeddings(run)
            reference = reference or embeddings
            cosine = checks.measure_agreement(embeddings, reference)
            print(
                f"{metrics['photos_per_second']:.2f} photos/s ({time.monotonic() - started_at:.0f} s)", file=sys.stderr
            )
            yield {**metrics, "cosine": cosine}

    def _record_failure(self, name, failure):
        print(f"{name} failed: {failure}", file=sys.stderr)
        self.failures.append(f"{name} failed")
