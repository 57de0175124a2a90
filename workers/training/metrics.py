"""Metrics for `scenetag eval`."""

import numpy as np

CALIBRATION_BINS = 10
# The standard normal quantile for a two-sided 95% confidence interval.
Z_SCORE_95 = 1.96


def compute_percent(part: float, total: float = 1) -> float | None:
    return round(100 * float(part) / total, 1) if total else None


def compute_margin(hits: np.ndarray) -> float | None:
    """Returns the half-width of the 95% confidence interval of the hit rate, in percent."""
    return compute_percent(Z_SCORE_95 * hits.std(), len(hits) ** 0.5)


def compute_calibration_error(scores: np.ndarray, correct: np.ndarray) -> float | None:
    """Returns the expected calibration error: the mean gap between score and accuracy over equal-width bins."""
    bins = np.minimum(scores * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(int)
    return round(float(np.abs(np.bincount(bins, scores - correct)).sum()) / len(scores), 3) if len(scores) else None
