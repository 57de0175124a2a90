"""Places365 probabilities from stored embeddings. Uses only NumPy, so deriving scenes needs no backbone."""

from collections.abc import Mapping

import numpy as np

from scenetag.workers.models.scenes.directory import SceneModelDirectory


def normalize_head_input(model: str, embeddings: np.ndarray) -> np.ndarray:
    """Returns unit vectors. The square root reduces the weight of WRN's few very strong channels."""
    values = np.sqrt(np.maximum(embeddings, 0)) if model == "scenes" else embeddings
    unit_vectors: np.ndarray = values / np.maximum(np.linalg.norm(values, axis=-1, keepdims=True), 1e-12)
    return unit_vectors


def _compute_softmax(logits: np.ndarray) -> np.ndarray:
    exponentials = np.exp(logits - logits.max(axis=-1, keepdims=True))
    probabilities: np.ndarray = exponentials / exponentials.sum(axis=-1, keepdims=True)
    return probabilities


def compute_entropy(logits: np.ndarray) -> np.ndarray:
    probabilities = _compute_softmax(logits)
    nats: np.ndarray = -(probabilities * np.log(probabilities + 1e-30)).sum(axis=-1, keepdims=True)
    return nats


class SceneHead:
    def __init__(self, directory: SceneModelDirectory) -> None:
        self.version = directory.version
        self.categories: list[str] = directory.description["categories"]
        self._vote_weights: dict[str, dict[str, float]] = directory.description["votes"]
        self._tempering: dict[str, list[float]] = directory.description["tempering"]
        self._weights = directory.load_weights()

    def predict_probabilities(self, embeddings: Mapping[str, np.ndarray]) -> np.ndarray:
        """Uses the `scenes` embedding, combined with the `search` embedding if `embeddings` has it.

        The head's last rows are classes for pictures of no place, such as a close-up or a document. They are
        omitted, so the result sums to the probability that the photo shows a scene.
        """
        ensemble = "joined" if "search" in embeddings else "alone"
        vote_weights = self._vote_weights[ensemble]
        logits = sum(weight * self._compute_logits(model, embeddings[model]) for model, weight in vote_weights.items())
        # A constant temperature leaves low-entropy predictions overconfident and high-entropy ones underconfident.
        base, slope = self._tempering[ensemble]
        inverse_temperature = np.exp(base + slope * compute_entropy(np.asarray(logits)))
        return _compute_softmax(logits * inverse_temperature)[..., : len(self.categories)]

    def compute_cell_contributions(self, feature_map: np.ndarray, category: str) -> np.ndarray:
        """Returns each cell's part [row, column] of the logit of `category`, from a map [channel, row, column]."""
        weights = self._weights["scenes.weight"]
        # The head reads the square root of a channel's mean, which equals that mean divided by its square root.
        roots = np.sqrt(np.maximum(feature_map.mean(axis=(1, 2)), 1e-6))
        return np.tensordot((weights[self.categories.index(category)] - weights.mean(axis=0)) / roots, feature_map, 1)

    def _compute_logits(self, model: str, embeddings: np.ndarray) -> np.ndarray:
        weight, bias = self._weights[f"{model}.weight"], self._weights[f"{model}.bias"]
        logits: np.ndarray = normalize_head_input(model, embeddings) @ weight.T + bias
        return logits
