"""The serving models' results for training and evaluation photos, with the graphs' outputs cached."""

from collections.abc import Collection, Sequence
from pathlib import Path

from scenetag.pipeline.records import InferenceResult, Metadata
from scenetag.workers.models.registry import ModelRegistry
from scenetag.workers.training.features import FeatureCache


def run_cached_models(
    cache: FeatureCache, registry: ModelRegistry, photos: Sequence[Path], models: Collection[str]
) -> list[InferenceResult]:
    results = [InferenceResult(Metadata(0, 0), frozenset(models)) for _ in photos]
    for model in models:
        spec = registry.specs[model]
        for result, outputs in zip(results, cache.load_outputs(spec.graph, photos), strict=True):
            spec.store_outputs([result], [outputs])
    return results
