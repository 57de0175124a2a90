"""The description of one model."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from scenetag.pipeline.records import Detection, InferenceResult
from scenetag.pipeline.tags.derivations import Derivation
from scenetag.workers.models.graphs import Graph

# Converts the graph's outputs for each photo of a batch to that photo's detections, in descending order of score.
DetectFunction = Callable[[Iterable[Sequence[np.ndarray]]], list[list[Detection]]]


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """Building a spec loads no backbone and does not import PyTorch."""

    # As in `--models`, `ledger.versions` and the view `embeddings`.
    name: str
    # Must change whenever the stored outputs may. Every photo is then read again for this model.
    version: str
    graph: Graph
    # If None, the graph's single output is normalized and stored as the embedding `name`.
    detect: DetectFunction | None = None
    derivations: tuple[Derivation, ...] = ()

    def store_outputs(self, results: Sequence[InferenceResult], outputs: Iterable[Sequence[np.ndarray]]) -> None:
        """Converts the graph's `outputs` for each photo and writes them into its item of `results`."""
        if self.detect:
            for result, detections in zip(results, self.detect(outputs), strict=True):
                result.detections = detections
        else:
            for result, (embedding,) in zip(results, outputs, strict=True):
                result.embeddings[self.name] = embedding / max(np.linalg.norm(embedding), 1e-12)
