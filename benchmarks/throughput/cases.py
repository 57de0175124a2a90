"""The benchmark cases. A side is one program under test; ratios are relative to a case's first side."""

import sys
from dataclasses import dataclass

from benchmarks.throughput import library
from benchmarks.throughput.sides import Command, Peer, Worker
from scenetag.pipeline.cores import count_usable_cores
from scenetag.workers.models.builtin import BUILTIN_MODEL_NAMES

CORES = count_usable_cores()
GET_DELAY_SECONDS = 0.05

_SINGLE_WORKER = {"workers": 1, "threads": CORES}
_WORKER_PER_CORE = {"workers": CORES, "threads": 1}
_OVERSUBSCRIBED = {"workers": CORES + max(1, CORES // 2), "threads": 1}


@dataclass(frozen=True)
class Case:
    title: str
    kind: library.Kind
    models: tuple[str, ...]
    sides: list


def build_celery_side(count):
    return Peer("celery", count, "plain_celery", _WORKER_PER_CORE, (_SINGLE_WORKER, _WORKER_PER_CORE, _OVERSUBSCRIBED))


def build_ray_side(count, *, batch=8, reduced_decode=False):
    candidates = [{**pool, "batch": size} for pool in (_SINGLE_WORKER, _WORKER_PER_CORE) for size in (4, 8, 16, 32)]
    name = "ray-reduced" if reduced_decode else "ray"
    return Peer(name, count, "ray_data", {**_WORKER_PER_CORE, "batch": batch}, tuple(candidates), reduced_decode)


def build_immich_side(count):
    candidates = (_SINGLE_WORKER, {"workers": 2, "threads": CORES}, _WORKER_PER_CORE, _OVERSUBSCRIBED)
    return Peer("immich", count, "immich", _OVERSUBSCRIBED, candidates)


def build_scenetag_side(count):
    return Command("scenetag", count)


# Photo counts are for two cores. Each gives a run of several seconds, in whole batches for every worker.
CASES = {
    "all-12mp": Case(
        "All three models, 12 MP JPEG",
        library.JPEG_12MP,
        BUILTIN_MODEL_NAMES,
        [
            build_scenetag_side(128),
            build_celery_side(16),
            build_ray_side(32, batch=16),
            build_ray_side(16, reduced_decode=True),
        ],
    ),
    "all-640px": Case(
        "All three models, 640 px JPEG",
        library.JPEG_640PX,
        BUILTIN_MODEL_NAMES,
        [build_scenetag_side(128), build_celery_side(16), build_ray_side(16)],
    ),
    "scenes": Case(
        "--models scenes, 12 MP JPEG",
        library.JPEG_12MP,
        ("scenes",),
        [
            build_scenetag_side(256),
            build_celery_side(32),
            build_ray_side(32, batch=16),
            build_ray_side(64, batch=16, reduced_decode=True),
        ],
    ),
    "search": Case(
        "--models search, 12 MP JPEG", library.JPEG_12MP, ("search",), [build_scenetag_side(128), build_immich_side(48)]
    ),
    "queue": Case(
        "All three models, 12 MP JPEG, through Celery with 50 ms added to each GET",
        library.JPEG_12MP,
        BUILTIN_MODEL_NAMES,
        [
            Worker("scenetag-worker", 128, delay_seconds=GET_DELAY_SECONDS),
            Peer("bare-loop", 128, "bare_loop", python=sys.executable),
        ],
    ),
    # Small photos, so that decoding time does not mask the difference.
    "voters": Case(
        "--models objects, 640 px JPEG",
        library.JPEG_640PX,
        ("objects",),
        [Command("one-voter", 192, voters=1), Command("seven-voters", 192)],
    ),
    "heic": Case(
        "All three models, 12 MP HEIC, no thumbnail",
        library.HEIC,
        BUILTIN_MODEL_NAMES,
        [build_scenetag_side(48), build_celery_side(8)],
    ),
    "heic-320": Case(
        "All three models, 12 MP HEIC, 320 px thumbnail",
        library.HEIC_320,
        BUILTIN_MODEL_NAMES,
        [build_scenetag_side(48)],
    ),
    "heic-512": Case(
        "All three models, 12 MP HEIC, 512 px thumbnail",
        library.HEIC_512,
        BUILTIN_MODEL_NAMES,
        [build_scenetag_side(96)],
    ),
}
