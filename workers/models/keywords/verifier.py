"""A second opinion on the detector's tags, from the keyword head, which knows things outside the detector's classes."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from scenetag.pipeline.records import Detection
from scenetag.workers.models.keywords.head import KeywordHead, compute_sigmoid
from scenetag.workers.models.keywords.signals import TagEvidence

MIN_VERIFIED_SCORE = 0.5
# The calibrator was fitted on likely tags only, so its more extreme logits carry no information.
MAX_KEYWORD_LOGIT = 6

# One photo's proposed tags, each with its best detection.
Proposals = Mapping[str, Detection]


class ProposalKey(NamedTuple):
    photo: int
    label: str
    tag_index: int


def compute_verifier_signals(
    head: KeywordHead, evidence: TagEvidence, proposals: Sequence[Proposals]
) -> tuple[list[ProposalKey], np.ndarray]:
    """Returns the key of each proposal whose label is in the vocabulary, and [proposal, signal]."""
    vocabulary = head.vocabulary
    keys, positions = [], []
    tags = np.zeros((len(proposals), max(1, *map(len, proposals))), int)
    for photo, detections in enumerate(proposals):
        for position, label in enumerate(detections):
            if tag := vocabulary.find_tag(label):
                tags[photo, position] = vocabulary.indices[tag]
                keys.append(ProposalKey(photo, label, vocabulary.indices[tag]))
                positions.append(position)
    keyword_logits = head.compute_logits(evidence, tags)[[key.photo for key in keys], positions, 0]
    keyword_logits = keyword_logits.clip(-MAX_KEYWORD_LOGIT, MAX_KEYWORD_LOGIT)
    boxes = [proposals[key.photo][key.label] for key in keys]
    scores = np.array([box.score for box in boxes]).clip(1e-3, 1 - 1e-3)
    # The embedding misses small objects, so its opinion counts in proportion to the box's size.
    sizes = np.sqrt([(box.x1 - box.x0) * (box.y1 - box.y0) for box in boxes])
    signals = (np.log(scores / (1 - scores)), keyword_logits, sizes, sizes * keyword_logits, np.ones_like(sizes))
    return keys, np.stack(signals, axis=-1, dtype=np.float32)


class ObjectVerifier:
    def __init__(self, head: KeywordHead, weights: Mapping[str, np.ndarray]) -> None:
        self._head = head
        self._signal_weights = weights["verifier.weight"]

    def verify_tags(self, embeddings: np.ndarray, proposals: Sequence[Proposals]) -> list[dict[str, float]]:
        """Returns each photo's confirmed tags with the probability that they are right.

        A label that is not in the vocabulary, from a custom detector, keeps the detector's score.
        """
        keys, signals = compute_verifier_signals(self._head, self._head.gather_evidence(embeddings), proposals)
        tags = [{label: detection.score for label, detection in detections.items()} for detections in proposals]
        for key, score in zip(keys, compute_sigmoid(signals @ self._signal_weights).tolist(), strict=True):
            if score >= MIN_VERIFIED_SCORE:
                tags[key.photo][key.label] = score
            else:
                del tags[key.photo][key.label]
        return tags
