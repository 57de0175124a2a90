"""The inputs of the keyword calibrator. Training and serving share this definition."""

import numpy as np

from scenetag.workers.models.keywords.hierarchy import TagHierarchy

CANDIDATE_COUNT = 72
# About SigLIP's own logit scale.
COSINE_SCALE = 100


def _standardize_rows(values: np.ndarray) -> np.ndarray:
    centered = values - values.mean(axis=1, keepdims=True)
    standardized: np.ndarray = centered / (np.sqrt(np.square(centered).mean(axis=1, keepdims=True)) + 1e-6)
    return standardized


class TagEvidence:
    """Two opinions on every tag, each [photo, tag].

    The linear probe knows how common a tag is, but only for tags with training photos. The cosine to the tag's text
    prompt covers every tag, but ranks specific words above common ones such as `person` and `sky`.
    """

    def __init__(
        self,
        hierarchy: TagHierarchy,
        *,
        probe_scores: np.ndarray,
        cosines: np.ndarray,
        mean_cosines: np.ndarray,
        example_counts: np.ndarray,
    ) -> None:
        self._hierarchy = hierarchy
        self._probe_scores = probe_scores
        self._cosines = cosines
        self._example_counts = np.broadcast_to(example_counts, cosines.shape)
        self._z_scores = _standardize_rows(cosines)
        # Some prompts are close to every photo.
        self._centered_z_scores = _standardize_rows(cosines - mean_cosines)

    def select_candidates(self) -> np.ndarray:
        """Returns the indices [photo, candidate] of the tags that either opinion ranks high."""
        priority = np.maximum(12 * self._probe_scores, self._centered_z_scores - 1.5)
        priority += 0.3 * self._z_scores * (self._probe_scores > 0.1)
        count = min(CANDIDATE_COUNT, priority.shape[1])
        return np.argpartition(priority, -count, axis=1)[:, -count:]

    def compute_signals(self, tags: np.ndarray) -> np.ndarray:
        """Returns [photo, n, signal] for the tag indices [photo, n]. The first signal is the probe's score."""
        hierarchy = self._hierarchy

        def select_tags(values: np.ndarray) -> np.ndarray:
            return np.take_along_axis(values, tags, axis=1)

        logits = COSINE_SCALE * (self._cosines - self._cosines.max(axis=1, keepdims=True))
        odds = np.exp(np.maximum(logits, -40))
        probe_scores = select_tags(self._probe_scores)
        signals = (
            probe_scores,
            np.sqrt(np.maximum(probe_scores, 0)),
            hierarchy.parents.reduce_values(np.minimum, self._probe_scores, tags),
            hierarchy.subtrees.reduce_values(np.maximum, self._probe_scores, tags),
            select_tags(self._cosines),
            select_tags(self._z_scores),
            select_tags(self._centered_z_scores),
            hierarchy.parents.reduce_values(np.minimum, self._centered_z_scores, tags),
            select_tags(logits),
            hierarchy.subtrees.reduce_values(np.maximum, logits, tags),
            np.log(select_tags(odds) / hierarchy.rivals.reduce_values(np.add, odds, tags)),
            np.log(hierarchy.rivals.sizes[tags]),
            np.log(hierarchy.subtrees.sizes[tags]),
            np.log1p(select_tags(self._example_counts)),
        )
        return np.stack(signals, axis=-1, dtype=np.float32)
