"""scenetag's weights, heads and outputs, for the peers."""

from dataclasses import astuple

from benchmarks.peers.results import build_embedding_row
from scenetag.pipeline.records import InferenceResult, Metadata
from scenetag.pipeline.settings import Settings
from scenetag.workers.models.inference import InferenceEngine
from scenetag.workers.models.registry import ModelRegistry


class Models:
    def __init__(self, names, settings, runtime=None):
        """If `runtime` is None, scenetag's default runtime is used."""
        self._names = frozenset(names)
        self._registry = ModelRegistry(settings)
        self._engine = InferenceEngine(settings, self._registry, runtime)
        self._engine.load(names)
        self.sides = self._registry.get_input_sides(names)

    @classmethod
    def create_eager(cls, names, *, threads, batch):
        """Uses PyTorch's defaults: fp32, without compilation."""
        import torch

        from scenetag.workers.runtimes.torch_runtime import TorchRuntime

        torch.set_num_threads(threads)
        settings = Settings(batch_size=batch, threads=threads)
        return cls(names, settings, TorchRuntime(settings, torch.device("cpu")))

    def infer_batch(self, batch):
        """Returns an InferenceResult for each photo's resized inputs."""
        photos = [(inputs, InferenceResult(Metadata(0, 0), self._names)) for inputs in batch]
        self._engine.run_models(photos)
        return [inference_result for _, inference_result in photos]

    def build_rows(self, inference_result):
        (derived,) = self._registry.catalog.derive_tags([inference_result])
        tables = {
            "embeddings": [build_embedding_row(*pair) for pair in inference_result.embeddings.items()],
            "detections": [astuple(detection) for detection in inference_result.detections],
            "tags": [(kind, *pair) for kind, result in derived.items() for pair in result.tags.items()],
        }
        if "scene" in derived:
            tables["scenes"] = [(rank, *pair) for rank, pair in enumerate(derived["scene"].scenes, start=1)]
        return tables

    def tag_batch(self, batch):
        """Maps {key: resized inputs} to {key: rows to store}."""
        return dict(zip(batch, map(self.build_rows, self.infer_batch(batch.values())), strict=True))
