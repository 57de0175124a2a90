"""The records that workers produce for a photo and pass to the ledger."""

import math
from dataclasses import dataclass, field
from datetime import datetime
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np

# Version by model or derivation name.
Versions = dict[str, str]


@dataclass(frozen=True)
class Metadata:
    """Each field is stored in, and exported from, the column of `ledger.contents` with the same name."""

    width: int
    height: int
    taken_local: datetime | None = None
    taken_at: datetime | None = None
    latitude: float | None = None
    longitude: float | None = None
    camera: str | None = None


@dataclass(frozen=True)
class Detection:
    label: str
    score: float
    votes: int
    x0: float
    y0: float
    x1: float
    y1: float


@dataclass
class InferenceResult:
    """The outputs of `models` for one content. The inference engine fills in `embeddings` and `detections`."""

    metadata: Metadata
    models: frozenset[str]
    # By model name.
    embeddings: "dict[str, np.ndarray]" = field(default_factory=dict)
    # In descending order of score.
    detections: list[Detection] = field(default_factory=list)

    def is_finite(self) -> bool:
        """Returns False if any output is NaN or infinite; either propagates through a sum."""
        box_sum = sum(box.score + box.x0 + box.y0 + box.x1 + box.y1 for box in self.detections)
        return math.isfinite(box_sum + sum(float(embedding.sum()) for embedding in self.embeddings.values()))
