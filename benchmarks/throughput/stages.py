"""Prints, as JSON, the CPU milliseconds per photo of each stage in isolation, for scenetag and the baseline.

The arguments are the URIs of photo sets.
"""

import hashlib
import json
import sys
import time

from benchmarks.peers.models import Models
from benchmarks.peers.plain_decode import open_upright, resize_with_pillow
from scenetag.pipeline.settings import Settings
from scenetag.pipeline.sources import open_source
from scenetag.pipeline.sources.base import SkippedEntries
from scenetag.workers.decoding.decode import decode_photo
from scenetag.workers.decoding.inputs import resize_inputs
from scenetag.workers.models.builtin import BUILTIN_MODEL_NAMES
from scenetag.workers.models.registry import ModelRegistry

EAGER_BATCH = 4


def measure_cpu_ms(function, items, photos_per_item=1):
    """Returns the CPU milliseconds per photo and the results, after a warm-up call on the first item."""
    function(items[0])
    started_at = time.process_time()
    results = [function(item) for item in items]
    return 1000 * (time.process_time() - started_at) / len(items) / photos_per_item, results


def measure_reading_costs(uri, sides):
    source, scenetag_ms, baseline_ms = open_source(uri, None), {}, {}
    scenetag_ms["fetch"], contents = measure_cpu_ms(
        lambda entry: source.read(entry.uri)[0], list(source.list_entries(SkippedEntries()))
    )
    scenetag_ms["SHA-256"], _ = measure_cpu_ms(lambda content: hashlib.sha256(content).digest(), contents)
    scenetag_ms["decode"], images = measure_cpu_ms(lambda content: decode_photo(content).image, contents)
    scenetag_ms["views"], inputs = measure_cpu_ms(lambda image: resize_inputs(image, sides), images)
    baseline_ms["decode"], images = measure_cpu_ms(open_upright, contents)
    baseline_ms["views"], _ = measure_cpu_ms(lambda image: resize_with_pillow(image, sides), images)
    name = uri.split("/")[2]
    return {
        f"{name}: {stage}": {"scenetag": scenetag_ms[stage], "plain": baseline_ms.get(stage)} for stage in scenetag_ms
    }, inputs


def main():
    registry, costs = ModelRegistry(Settings()), {}
    for uri in sys.argv[1:]:
        reading_costs, inputs = measure_reading_costs(uri, registry.get_input_sides(registry.names))
        costs |= reading_costs
    for model in BUILTIN_MODEL_NAMES:
        scenetag_ms, _ = measure_cpu_ms(Models([model], Settings()).infer_batch, [inputs] * 2, len(inputs))
        eager_models = Models.create_eager([model], threads=1, batch=EAGER_BATCH)
        baseline_ms, _ = measure_cpu_ms(eager_models.infer_batch, [inputs[:EAGER_BATCH]], len(inputs[:EAGER_BATCH]))
        costs[f"model: {model}"] = {"scenetag": scenetag_ms, "plain": baseline_ms}
    print(json.dumps(costs))


if __name__ == "__main__":
    main()
