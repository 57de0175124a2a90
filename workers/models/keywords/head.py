"""Keyword scores from stored SigLIP 2 embeddings, in NumPy."""

from collections.abc import Mapping

import numpy as np

from scenetag.pipeline.tags.vocabulary import Vocabulary
from scenetag.workers.models.keywords.hierarchy import TagHierarchy
from scenetag.workers.models.keywords.selection import select_keywords
from scenetag.workers.models.keywords.signals import TagEvidence

# A keyword is probably true of the photo, and is one that a person might list for it. `wall` is true of most rooms.
MIN_KEYWORD_SCORE = 0.6
MIN_SALIENCE = 0.5
# Bounds the [photo, tag] matrices to a few megabytes, which stay in the processor's cache.
CHUNK_SIZE = 64


def compute_sigmoid(logits: np.ndarray) -> np.ndarray:
    probabilities: np.ndarray = 0.5 + 0.5 * np.tanh(logits / 2)
    return probabilities


class KeywordHead:
    """A calibrator, shared by all tags, combines a linear probe with the cosines to the tags' text prompts."""

    def __init__(self, vocabulary: Vocabulary, weights: Mapping[str, np.ndarray]) -> None:
        self.vocabulary = vocabulary
        self._hierarchy = TagHierarchy(vocabulary)
        self._weights = weights
        self._probed_tags = np.flatnonzero(weights["probe.mask"])

    def predict_keywords(self, embeddings: np.ndarray) -> list[dict[str, float]]:
        """Returns the keywords and scores of each of `embeddings` [photo, 768]."""
        keywords = []
        for start in range(0, len(embeddings), CHUNK_SIZE):
            evidence = self.gather_evidence(embeddings[start : start + CHUNK_SIZE])
            candidates = evidence.select_candidates()
            keywords += self.select_candidates(candidates, self.compute_logits(evidence, candidates))
        return keywords

    def gather_evidence(self, embeddings: np.ndarray) -> TagEvidence:
        weights = self._weights
        cosines = embeddings @ weights["prompts"].T
        probe_scores = np.zeros_like(cosines)
        probe_scores[:, self._probed_tags] = embeddings @ weights["probe.weight"].T + weights["probe.bias"]
        return TagEvidence(
            self._hierarchy,
            probe_scores=probe_scores,
            cosines=cosines,
            mean_cosines=weights["prompts"] @ weights["mean_embedding"],
            example_counts=weights["example_counts"],
        )

    def compute_logits(self, evidence: TagEvidence, tags: np.ndarray) -> np.ndarray:
        """Returns [photo, n, (is true, is salient)] for the tag indices [photo, n]."""
        weights = self._weights
        signals = (evidence.compute_signals(tags) - weights["signals.mean"]) / weights["signals.std"]
        hidden = np.maximum(signals @ weights["hidden.weight"].T + weights["hidden.bias"], 0)
        logits: np.ndarray = hidden @ weights["output.weight"].T + weights["output.bias"]
        logits += weights["tags.bias"][tags] + weights["tags.slope"][tags] * signals[..., :1]
        return logits

    def select_candidates(self, candidates: np.ndarray, logits: np.ndarray) -> list[dict[str, float]]:
        scores, saliences = np.moveaxis(compute_sigmoid(logits), -1, 0)
        is_kept = (scores >= MIN_KEYWORD_SCORE) & (saliences >= MIN_SALIENCE)
        tags = self.vocabulary.tags
        return [
            select_keywords(
                self.vocabulary,
                {tags[index]: score for index, score in zip(indices[kept].tolist(), row[kept].tolist(), strict=True)},
            )
            for indices, row, kept in zip(candidates, scores, is_kept, strict=True)
        ]
