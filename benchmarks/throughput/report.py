"""Aggregates the runs' measurements and prints them as tables."""

import importlib.metadata
import platform
import re
import sys
from pathlib import Path
from statistics import median

import psutil
from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.throughput.cases import CORES

# A timing is unreliable if other programs used more than this fraction of the cores.
MAX_OTHER_LOAD = 0.05


def describe_machine():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "cpu": model[1] if model else platform.machine(),
        "cores": CORES,
        "memory_bytes": psutil.virtual_memory().total,
        "versions": {name: importlib.metadata.version(name) for name in ("scenetag", "torch", "openvino", "pillow")},
    }


def summarize_runs(runs_by_side):
    """Medians over the repeats, except for memory. `ratio` is the first side's speed over this side's."""
    sides = []
    for side, runs in runs_by_side:
        medians = {
            key: median(run[key] for run in runs) for key in ("photos_per_second", "first_photo_seconds", "cores_used")
        }
        roles = sorted({role for run in runs for role in run["cpu_ms_per_photo"]})
        sides.append(
            {
                "side": side.name,
                "tuning": getattr(side, "tuning", {}),
                **medians,
                "ratio": (sides[0] if sides else medians)["photos_per_second"] / medians["photos_per_second"],
                "peak_memory_bytes": max(run["peak_memory_bytes"] for run in runs),
                "cpu_ms_per_photo": {
                    role: median(run["cpu_ms_per_photo"].get(role, 0) for run in runs) for role in roles
                },
                "runs": runs,
            }
        )
    return sides


def print_tables(report):
    console = Console(width=None if sys.stdout.isatty() else 200, highlight=False, markup=False)
    machine = report["machine"]
    console.print(f"{machine['cpu']}, {machine['cores']} cores, {machine['memory_bytes'] / 1e9:.0f} GB")
    for case in report["cases"].values():
        console.print(f"\n{case['title']} ({case['mean_file_bytes'] / 1e6:.2f} MB a file)", style="bold")
        console.print(_build_table([_build_side_row(side, case["sides"][0]["side"]) for side in case["sides"]]))
    if report["stages"]:
        console.print("\nEach stage alone, in CPU ms a photo", style="bold")
        rows = [
            {
                "stage": stage,
                **{implementation: "" if cost is None else f"{cost:.1f}" for implementation, cost in costs.items()},
            }
            for stage, costs in report["stages"].items()
        ]
        console.print(_build_table(rows))
    runs = [run for case in report["cases"].values() for side in case["sides"] for run in side["runs"]]
    if disturbed_count := sum(run["cores_used_by_other_programs"] > MAX_OTHER_LOAD * CORES for run in runs):
        console.print(
            f"Other programs were using the cores during {disturbed_count} of {len(runs)} runs.", style="bold red"
        )


def _build_side_row(side, first_name):
    speeds = [run["photos_per_second"] for run in side["runs"]]
    cosine = side["runs"][0]["cosine"]
    cpu = sorted(side["cpu_ms_per_photo"].items(), key=lambda pair: -pair[1])
    return {
        "side": " ".join([side["side"], *(f"{name}={value}" for name, value in side["tuning"].items())]),
        "photos/s": f"{side['photos_per_second']:.2f}",
        "runs": str(len(speeds)),
        "range": f"{min(speeds):.2f}-{max(speeds):.2f}",
        f"{first_name} / side": f"{side['ratio']:.2f}",
        "first photo, s": f"{side['first_photo_seconds']:.1f}",
        "peak GB": f"{side['peak_memory_bytes'] / 1e9:.2f}",
        "cosine": "" if cosine is None else f"{cosine:.3f}",
        "cores used": f"{side['cores_used']:.2f}",
        "CPU ms a photo": ", ".join(f"{role} {cost:.0f}" for role, cost in cpu if cost >= 0.5),
    }


def _build_table(rows):
    table = Table(*rows[0], box=box.SIMPLE_HEAD, show_edge=False)
    for row in rows:
        table.add_row(*row.values())
    return table
