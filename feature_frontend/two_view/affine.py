"""Affine transforms that fit a canvas or a set of matches."""

import cv2
import numpy as np

from feature_frontend.geometry.homography import make_transform
from feature_frontend.image.preprocessing import Size

MIN_FIT_POINTS = 5
MAX_SCALE_RATIO = 8.0
MAX_TILT = 6.0
NEIGHBOR_COUNT = 12
NEIGHBOR_RADIUS_PX = 12.0
RIDGE_PX = 8.0


def compute_scale(transform: np.ndarray) -> float:
    """Return the geometric mean of the two scale factors of `transform`."""
    return float(np.sqrt(abs(np.linalg.det(transform[:2, :2]))))


def get_corners(size: Size) -> np.ndarray:
    """Return the outer corners (4, 2) of an image, whose pixel centers are integers."""
    return np.array([[0, 0], [1, 0], [1, 1], [0, 1]], np.float32) * np.array(size, np.float32) - 0.5


def fit_to_canvas(
    linear: np.ndarray, points: np.ndarray, canvas_size: Size, max_zoom: float = 1.0
) -> np.ndarray:
    """Return the transform that applies `linear`, then scales and centers `points` on a canvas.

    Args:
        linear: A 2×2 matrix.
        points: The positions (N, 2) that must lie on the canvas.
        canvas_size: Width and height in pixels.
        max_zoom: The upper bound of the scale factor that follows `linear`.
    """
    mapped = points @ linear.T
    low, high = mapped.min(0), mapped.max(0)
    zoom = min(max_zoom, *np.divide(canvas_size, np.maximum(high - low, 1)))
    translation = (np.array(canvas_size) - 1) / 2 - zoom * (low + high) / 2
    # An integer translation copies an unscaled image without interpolation.
    return make_transform(zoom * linear, np.round(translation))


def fit_affine(
    first: np.ndarray, second: np.ndarray, threshold_px: float
) -> tuple[np.ndarray, np.ndarray] | None:
    """Fit the transform from `first` (M, 2) to `second` (M, 2) by RANSAC.

    Returns:
        The transform and the inlier mask (M,), or None if no change of viewpoint explains the fit.
    """
    if len(first) < MIN_FIT_POINTS:
        return None
    matrix, inlier_flags = cv2.estimateAffine2D(
        first, second, ransacReprojThreshold=threshold_px, maxIters=500
    )
    if matrix is None or inlier_flags.sum() < MIN_FIT_POINTS or not np.isfinite(matrix).all():
        return None
    largest, smallest = np.linalg.svd(matrix[:, :2], compute_uv=False)
    is_mirrored = np.linalg.det(matrix[:, :2]) <= 0
    is_extreme = largest > min(MAX_SCALE_RATIO, MAX_TILT * smallest)
    if is_mirrored or is_extreme or smallest < 1 / MAX_SCALE_RATIO:
        return None
    return make_transform(matrix[:, :2], matrix[:, 2]), inlier_flags.ravel() > 0


def compute_squared_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the squared distances (N, M) between points (N, 2) and (M, 2)."""
    x_offsets, y_offsets = (first[:, axis, None] - second[:, axis] for axis in (0, 1))
    return x_offsets**2 + y_offsets**2


def interpolate_motion(
    first: np.ndarray, second: np.ndarray, points: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Transfer `points` (N, 2) by an affine fit to the matches (M, 2) nearest to each.

    Returns:
        Positions (N, 2) in the second image, and Jacobians (N, 2, 2).
    """
    neighbor_count = min(NEIGHBOR_COUNT, len(first))
    squared_distances = compute_squared_distances(points, first)
    neighbors = np.argpartition(squared_distances, neighbor_count - 1, axis=1)[:, :neighbor_count]
    neighbor_distances = np.take_along_axis(squared_distances, neighbors, 1).astype(float)
    weights = 1 / (1 + neighbor_distances / NEIGHBOR_RADIUS_PX**2)
    weights = (weights / weights.sum(1, keepdims=True))[..., None]

    first_means, second_means = ((weights * side[neighbors]).sum(1) for side in (first, second))
    first_offsets = first[neighbors] - first_means[:, None]
    second_offsets = second[neighbors] - second_means[:, None]
    weighted_offsets = (weights * first_offsets).transpose(0, 2, 1)

    # Where the neighbors are collinear, the ridge falls back to the Jacobian of all matches.
    global_jacobian = np.linalg.lstsq(first - first.mean(0), second - second.mean(0), rcond=None)[0]
    covariances = weighted_offsets @ first_offsets + RIDGE_PX**2 * np.eye(2)
    cross_covariances = weighted_offsets @ second_offsets + RIDGE_PX**2 * global_jacobian
    jacobians = np.linalg.solve(covariances, cross_covariances).transpose(0, 2, 1)
    positions = second_means + (jacobians @ (points - first_means)[..., None])[..., 0]
    return positions.astype(np.float32), jacobians.astype(np.float32)
