"""Reduces the members' outputs at the top-scoring windows to a list of candidate objects."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from scenetag.workers.models.objects.merge import merge_greedily
from scenetag.workers.models.objects.windows import POOL

MIN_WINDOW_SCORE = 0.1
# A candidate needs this score from one member at one of its windows.
MIN_MEMBER_SCORE = 0.2

Merge = Callable[[np.ndarray, np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class Candidates:
    """The possible objects in a batch of photos. The last axis of each array is the candidate."""

    photos: np.ndarray
    labels: np.ndarray
    boxes: np.ndarray
    peaks: np.ndarray
    evidence: np.ndarray
    # [member, candidate]: the best score among the windows of the member's own pooling offset.
    member_peaks: np.ndarray

    @property
    def signals(self) -> np.ndarray:
        """Inputs of the logistic score: the peak window's logit, the log of the summed scores, and a constant."""
        return self._stack_signals(self.peaks)

    @property
    def member_signals(self) -> np.ndarray:
        """[member, signal, candidate]: `signals` with each member's own peak."""
        return self._stack_signals(self.member_peaks)

    def _stack_signals(self, peaks: np.ndarray) -> np.ndarray:
        odds = np.maximum(peaks, 1e-6) / np.maximum(1 - peaks, 1e-6)
        return np.stack(np.broadcast_arrays(np.log(odds), np.log(self.evidence), np.ones_like(odds)), axis=-2)


def find_candidates(
    best_windows: Sequence[np.ndarray], layout: np.ndarray, merge: Merge = merge_greedily
) -> Candidates:
    """Merges windows into candidates for a whole batch, because NumPy's per-call overhead would stall a GPU.

    `best_windows` holds windows and labels [photo, pair], logits [photo, member, pair] and edges [photo, member, pair,
    4]. `layout` comes from `compute_window_layout`.
    """
    windows, labels, logits, edges = best_windows
    member_scores = 1 / (1 + np.exp(-logits.clip(min=-60)))
    window_geometry = layout[windows]
    member_boxes = (np.tile(window_geometry[..., :2], 2)[:, None] + edges).clip(0, 1)
    boxes = (member_boxes * (member_scores / member_scores.sum(axis=1, keepdims=True))[..., None]).sum(axis=1)
    scores = member_scores.mean(axis=1)
    widths, heights = (np.maximum(boxes[..., axis + 2] - boxes[..., axis], 0) for axis in (0, 1))
    photos, pairs = np.nonzero((scores >= MIN_WINDOW_SCORE) & (widths * heights > window_geometry[..., 2] ** 2))
    labels, scores = labels[photos, pairs], scores[photos, pairs]

    labels_by_photo = photos * (labels.max(initial=0) + 1) + labels
    cluster_ids, merged = merge(np.ascontiguousarray(boxes[photos, pairs].T), scores, labels_by_photo)
    kept = np.flatnonzero(cluster_ids >= 0)
    kept = kept[cluster_ids[kept].argsort(kind="stable")]
    representatives, starts = np.unique(cluster_ids[kept], return_index=True)
    kept_scores = member_scores[photos[kept], :, pairs[kept]]
    # Members that judge different windows make different errors.
    member_offsets = np.arange(kept_scores.shape[1]) % POOL**2
    is_own_offset = window_geometry[photos[kept], pairs[kept], 3:] == member_offsets
    member_peaks = np.maximum.reduceat(kept_scores * is_own_offset, starts).T
    is_candidate = np.maximum.reduceat(kept_scores.max(axis=1), starts) >= MIN_MEMBER_SCORE
    peaks, evidence = (reduction.reduceat(scores[kept], starts) for reduction in (np.maximum, np.add))
    columns = (photos[representatives], labels[representatives], merged[:, representatives], peaks, evidence)
    return Candidates(*(column[..., is_candidate] for column in (*columns, member_peaks)))
