"""Runs the registered models on a batch of photos."""

from collections.abc import Collection, Sequence

from scenetag.pipeline.records import InferenceResult
from scenetag.pipeline.settings import Settings
from scenetag.workers.decoding.inputs import ResizedInputs
from scenetag.workers.models.registry import ModelRegistry
from scenetag.workers.runtimes.interface import Forward, Runtime
from scenetag.workers.runtimes.selection import choose_runtime


class InferenceEngine:
    """Loads each model on first use. Not thread-safe."""

    def __init__(self, settings: Settings, registry: ModelRegistry, runtime: Runtime | None = None) -> None:
        self._graphs = registry.graphs
        # Detection runs first, so that its boxes are merged while the runtime computes the embeddings.
        self._specs = sorted(registry.specs.values(), key=lambda spec: spec.detect is None)
        self._runtime = runtime or choose_runtime(settings)
        self._forward_functions: dict[str, Forward] = {}
        self.device = self._runtime.device

    def load(self, models: Collection[str]) -> None:
        for spec in self._specs:
            if spec.name in models and spec.name not in self._forward_functions:
                self._forward_functions[spec.name] = self._runtime.load_module(self._graphs[spec.name])

    def run_models(self, photos: Sequence[tuple[ResizedInputs, InferenceResult]]) -> None:
        """Runs the `models` of each photo's result, and writes their outputs into that result."""
        self.load({model for _, result in photos for model in result.models})
        started = []
        for spec in self._specs:
            if batch := [(inputs, result) for inputs, result in photos if spec.name in result.models]:
                outputs = self._forward_functions[spec.name]([inputs for inputs, _ in batch])
                started.append((spec, [result for _, result in batch], outputs))
        for spec, results, outputs in started:
            spec.store_outputs(results, outputs)
