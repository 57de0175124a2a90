"""OverFeat's greedy merge, which reduces the boxes of many windows to one box per object.

Box arrays have shape [(x0, y0, x1, y1), box], so NumPy's inner loops run over long contiguous rows.
"""

import numpy as np

MAX_DISTANCE = 0.35
MIN_OVERLAP = 0.5
# Boxes are weighted by score ** SCORE_POWER, so many low-scoring windows cannot displace a high-scoring box.
SCORE_POWER = 8
# Boxes whose edges round to the same grid points are grouped before merging. The step is a fraction of the box size.
DUPLICATE_GRID_STEP = 0.2


def _compute_area(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    width, height = np.maximum(high - low, 0)
    area: np.ndarray = width * height
    return area


def compute_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns the intersection over union, with broadcasting."""
    intersection = _compute_area(np.maximum(first[:2], second[:2]), np.minimum(first[2:], second[2:]))
    ratio: np.ndarray = intersection / (
        _compute_area(first[:2], first[2:]) + _compute_area(second[:2], second[2:]) - intersection + 1e-12
    )
    return ratio


def compute_match_distance(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns the summed distances from both box centers to the intersection's center, relative to the mean box size.

    That sum is zero for a small box centered in a large one, so the result is infinity when IoU < MIN_OVERLAP.
    """
    intersection_center = np.maximum(first[:2], second[:2]) + np.minimum(first[2:], second[2:])
    size = first[2:] - first[:2] + second[2:] - second[:2] + 1e-12

    def compute_center_distance(boxes: np.ndarray) -> np.ndarray:
        dx_squared, dy_squared = np.square((boxes[:2] + boxes[2:] - intersection_center) / size)
        length: np.ndarray = np.sqrt(dx_squared + dy_squared)
        return length

    return np.where(
        compute_iou(first, second) >= MIN_OVERLAP,
        compute_center_distance(first) + compute_center_distance(second),
        np.inf,
    )


def merge_greedily(boxes: np.ndarray, scores: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Repeatedly replaces the closest two boxes of a label by their weighted mean, up to MAX_DISTANCE.

    Returns the index of each window's cluster representative, and an array with the merged boxes at those indices.
    """
    representatives, group = _group_near_duplicates(boxes, labels)
    weights = scores.astype(float) ** SCORE_POWER
    totals = np.bincount(group, weights)
    means = np.stack([np.bincount(group, edges * weights) / totals for edges in boxes]).astype(boxes.dtype)
    cluster_ids = _merge_closest_pairs(means, totals, *_list_same_label_pairs(labels[representatives]))
    merged = boxes.copy()
    merged[:, representatives] = means
    return representatives[cluster_ids[group]], merged


def _group_near_duplicates(boxes: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each group's first window, sorted by label, and each window's group index.

    A large object yields about 100 nearly identical boxes, whose pairwise comparison would dominate the run time.
    """
    log_sizes = np.log2(boxes[2:] - boxes[:2]).round()
    keys = np.vstack([(boxes / np.tile(DUPLICATE_GRID_STEP * 2**log_sizes, (2, 1))).round(), log_sizes]).astype(
        np.int16
    )
    order = np.lexsort([*keys, labels])
    starts = np.ones(len(order), bool)
    starts[1:] = np.diff(keys[:, order]).any(axis=0) | (np.diff(labels[order]) != 0)
    group = np.empty_like(order)
    group[order] = starts.cumsum() - 1
    return order[starts], group


def _list_same_label_pairs(sorted_labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns all pairs of indices that have the same label."""
    indices = np.arange(len(sorted_labels))
    later_counts = sorted_labels.searchsorted(sorted_labels, "right") - indices - 1
    first = indices.repeat(later_counts)
    return first, np.arange(len(first)) + (indices + 1 - later_counts.cumsum() + later_counts)[first]


def _merge_closest_pairs(boxes: np.ndarray, weights: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Updates `boxes` and `weights` in place, and returns the index of the box that each box was merged into.

    Each iteration merges all mutual nearest neighbors, which is several times faster than one pair per iteration.
    """
    count = len(weights)
    cluster_ids = np.arange(count)
    distances = compute_match_distance(boxes.take(first, axis=1), boxes.take(second, axis=1))
    while (close := np.flatnonzero(distances <= MAX_DISTANCE)).size:
        # The pair index breaks ties, so each box has exactly one nearest neighbor.
        ranks = (distances[close] * 2**30).astype(np.int64) << 32 | close
        closest = np.full(count, ranks.max())
        np.minimum.at(closest, first[close], ranks)
        np.minimum.at(closest, second[close], ranks)
        mutual = close[(closest[first[close]] == ranks) & (closest[second[close]] == ranks)]
        kept, dropped = first[mutual], second[mutual]

        weights[kept] += weights[dropped]
        boxes[:, kept] += (boxes[:, dropped] - boxes[:, kept]) * (weights[dropped] / weights[kept])
        cluster_ids[dropped] = kept
        cluster_ids = cluster_ids[cluster_ids]

        moved, active = np.zeros(count, bool), cluster_ids == np.arange(count)
        moved[kept] = True
        remaining = np.flatnonzero(active[first] & active[second])
        first, second, distances = first[remaining], second[remaining], distances[remaining]
        stale = np.flatnonzero(moved[first] | moved[second])
        distances[stale] = compute_match_distance(boxes.take(first[stale], axis=1), boxes.take(second[stale], axis=1))
    return cluster_ids
