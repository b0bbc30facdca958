"""Metrics that several evaluations share. docs/benchmarks.md defines each."""

from collections.abc import Sequence

import numpy as np

from feature_frontend.results import Result

SIGMAS_IN_95_PERCENT_RADIUS = np.sqrt(-2 * np.log(0.05))  # Of an isotropic 2D Gaussian.
SAME_MATCH_THRESHOLD_PX = 0.5


def compute_auc(errors: Sequence[float] | np.ndarray, threshold: float) -> float:
    """Return the normalized area under the recall curve from 0 to `threshold`, in percent."""
    return float(100 * np.clip(1 - np.asarray(errors) / threshold, 0, 1).mean())


def compute_calibration_error(
    confidences: np.ndarray, is_correct: np.ndarray, bin_count: int = 10
) -> float:
    """Return the expected calibration error of N confidences, over bins of equal width."""
    bin_indices = np.minimum((confidences * bin_count).astype(int), bin_count - 1)
    bin_errors = np.bincount(bin_indices, confidences - is_correct)
    return float(np.abs(bin_errors).sum() / len(is_correct))


def compute_brier_gain(confidences: np.ndarray, is_correct: np.ndarray) -> float:
    """Return by how many percent the Brier score is below that of the best constant.

    It is NaN if all matches are correct or none is, because that constant is then exact.
    """
    if not (constant_score := is_correct.var()):
        return float("nan")
    return float(100 * (1 - np.mean((confidences - is_correct) ** 2) / constant_score))


def compute_circle_coverage(errors_px: np.ndarray, sigmas_px: np.ndarray) -> float:
    """Return the percentage of errors inside their own sigma's 95% circle."""
    return float(100 * np.mean(errors_px < sigmas_px * SIGMAS_IN_95_PERCENT_RADIUS))


def compute_retained_fraction(
    reference: Result, result: Result, min_confidence: float = 0
) -> float:
    """Return the fraction of the reference's matches that `result` has too, within 0.5 px.

    Only the reference's matches above `min_confidence` count.
    """
    expected, actual = (
        np.hstack([r.matches.keyframe_keypoints, r.features.keypoints[r.matches.indices[:, 1]]])
        for r in (reference, result)
    )
    expected = expected[reference.matches.confidences > min_confidence]
    differences_px = np.abs(expected[:, None] - actual).max(2)
    return float((differences_px < SAME_MATCH_THRESHOLD_PX).any(1).mean())
