"""Measure scenetag and its peers in turn, from S3 into Postgres."""

import argparse
import json
import math
import os
import signal
import sys
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from statistics import mean

from benchmarks.throughput import report
from benchmarks.throughput.cases import CASES, CORES
from benchmarks.throughput.library import HEIC, HEIC_512, JPEG_12MP, JPEG_640PX, Library
from benchmarks.throughput.rounds import Rounds
from benchmarks.throughput.run import Run, RunFailedError
from benchmarks.throughput.sides import Peer
from benchmarks.throughput.testbed import Testbed
from scenetag.pipeline.settings import Settings

CACHE = Settings().cache / "benchmark"
BEST_TUNINGS = CACHE / f"best-tunings-{CORES}-cores.json"
MAX_REPEATS = 3
WARM_UP_COUNT = 2 * CORES
STAGES, STAGE_KINDS = "stages", (JPEG_12MP, JPEG_640PX, HEIC, HEIC_512)


def parse_options():
    def build_choice_options(choices):
        def parse_choices(text):
            if not set(chosen := text.split(",")) <= set(choices):
                raise argparse.ArgumentTypeError(f"choose among {','.join(choices)}")
            return chosen

        return {"type": parse_choices, "default": choices, "help": f"any of {','.join(choices)}"}

    def build_positive_parser(number_type):
        def parse_positive(text):
            if not 0 < number_type(text) < math.inf:
                raise argparse.ArgumentTypeError("must be above 0")
            return number_type(text)

        return parse_positive

    parser = argparse.ArgumentParser(prog="make bench ARGS=", description=__doc__)
    parser.add_argument("--cases", **build_choice_options([*CASES, STAGES]))
    parser.add_argument(
        "--sides", **build_choice_options(sorted({side.name for case in CASES.values() for side in case.sides}))
    )
    parser.add_argument("--repeats", type=build_positive_parser(int), help="runs of each side, however long they take")
    parser.add_argument(
        "--minutes", type=build_positive_parser(float), default=11, help="without --repeats, the time budget"
    )
    parser.add_argument(
        "--scale", type=build_positive_parser(float), default=CORES / 2, help="multiplies each side's photos"
    )
    parser.add_argument("--count", type=build_positive_parser(int), help="this many photos for every side")
    parser.add_argument(
        "--photos", type=Path, default=os.environ.get("PHOTOS") or None, help="a directory of originals"
    )
    parser.add_argument(
        "--sweep", action="store_true", help="try the peers' settings, and keep the best for later runs"
    )
    parser.add_argument("--prepare", action="store_true", help="make the photos, compile the models and stop")
    parser.add_argument("--json", type=Path, default=CACHE / "results.json", help="where to write every figure")
    return parser.parse_args()


def load_best_tunings():
    return json.loads(BEST_TUNINGS.read_text()) if BEST_TUNINGS.exists() else {}


def select_sides(name, options):
    for side in CASES[name].sides:
        if side.name not in options.sides:
            continue
        side = replace(side, count=options.count or math.ceil(side.count * options.scale))
        if not (isinstance(side, Peer) and side.candidates):
            yield from [] if options.sweep else [side]
            continue
        for tuning in (
            side.candidates if options.sweep else [load_best_tunings().get(f"{name} {side.name}", side.tuning)]
        ):
            # Rounds up to whole batches for all workers; a partial last round would leave cores idle.
            round_size = tuning["workers"] * tuning.get("batch", 1)
            yield replace(side, tuning=tuning, count=math.ceil(side.count / round_size) * round_size)


def upload_photos(testbed, plan, options):
    """Returns the mean file size in bytes for each kind of photo."""
    counts = defaultdict(set, {kind: set() for kind in STAGE_KINDS if STAGES in options.cases})
    for name, sides in plan.items():
        counts[CASES[name].kind] |= {side.count for side in sides}
    library, sizes = Library(options.photos and options.photos.expanduser(), CACHE), {}
    for kind in counts:
        paths = library.generate_photos(kind, WARM_UP_COUNT + max(counts[kind], default=0))
        testbed.upload_photos(kind, paths, counts[kind])
        sizes[kind] = mean(path.stat().st_size for path in paths)
    os.sync()  # Otherwise disk writeback would overlap the first runs.
    return sizes


def prepare_sides(testbed, plan):
    prepared = defaultdict(set)
    for name, sides in plan.items():
        case = CASES[name]
        for side in sides:
            models = prepared[getattr(side, "module", None), getattr(side, "voters", None)]
            if not models.issuperset(case.models):
                models.update(case.models)
                with Run(testbed, testbed.get_warm_up_photos(case.kind.name), case.models) as run:
                    side.prepare_caches(run)


def save_best_tunings(cases):
    best = load_best_tunings()
    for name, case in cases.items():
        slowest_first = sorted(case["sides"], key=lambda side: side["photos_per_second"])
        best |= {f"{name} {side['side']}": side["tuning"] for side in slowest_first}
    BEST_TUNINGS.write_text(json.dumps(best, indent=1))


def main():
    options = parse_options()
    plan = {name: sides for name in CASES if name in options.cases and (sides := list(select_sides(name, options)))}
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Lets SIGTERM stop the servers too.
    with Testbed(WARM_UP_COUNT) as testbed:
        testbed.start_servers()
        rounds = Rounds(testbed, plan, upload_photos(testbed, plan, options))
        prepare_sides(testbed, plan)
        if options.prepare:
            return
        deadline = math.inf if options.repeats else time.monotonic() + 60 * options.minutes
        try:
            rounds.measure_each_case(deadline)
            if STAGES in options.cases and not options.sweep:
                rounds.measure_stages(STAGE_KINDS)
            for _ in range((options.repeats or MAX_REPEATS) - 1):
                rounds.measure_each_case(deadline)
        except KeyboardInterrupt:
            rounds.failures.append("stopped early")
    results = {"machine": report.describe_machine(), "cases": rounds.summarize_cases(), "stages": rounds.stages}
    options.json.write_text(json.dumps(results, indent=1))
    report.print_tables(results)
    print(f"\nAs JSON: {options.json}")
    if rounds.failures:
        sys.exit(f"Incomplete: {', '.join(rounds.failures)}")
    if options.sweep:
        save_best_tunings(results["cases"])


if __name__ == "__main__":
    try:
        main()
    except RunFailedError as failure:
        sys.exit(f"Preparing failed: {failure}")
    except KeyboardInterrupt:
        sys.exit("Stopped.")
