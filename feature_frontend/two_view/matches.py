"""The matches between two images."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from feature_frontend.tracking.tables import ArrayTable, compute_lengths

MIN_VERIFIED_MATCHES = 30
MIN_SPACING_PX = 1.5


@dataclass(frozen=True)
class ImageMatches(ArrayTable):
    """Matches between two images, one row for each. Pixel centers are at integer coordinates.

    Attributes:
        first_keypoints: (M, 2) float32 x, y in the pixels of the first image.
        second_keypoints: (M, 2) float32 x, y in the pixels of the second image.
        confidences: (M,) float32 probability that a match is correct.
        sigmas_px: (M,) float32 standard deviation of `second_keypoints` along each axis.
    """

    first_keypoints: np.ndarray
    second_keypoints: np.ndarray
    confidences: np.ndarray
    sigmas_px: np.ndarray

    @staticmethod
    def create_empty() -> "ImageMatches":
        """Return a table with no rows."""
        points, values = np.zeros((0, 2), np.float32), np.zeros(0, np.float32)
        return ImageMatches(points, points, values, values)

    @property
    def verified(self) -> bool:
        """Whether there are enough matches to conclude that the images show the same place."""
        return len(self) >= MIN_VERIFIED_MATCHES


@dataclass(frozen=True)
class KeypointMatches(ImageMatches):
    """Matches between the published keypoints of two frames.

    `second_keypoints` are aligned to `first_keypoints`, so they differ slightly from the published.

    Attributes:
        indices: (M, 2) int32 indices into the first and the second frame's keypoints.
    """

    indices: np.ndarray


def merge_matches(match_sets: Sequence[ImageMatches]) -> ImageMatches:
    """Join `match_sets`. Of matches that share a point of either image, keep the most confident."""
    matches = sum(match_sets, ImageMatches.create_empty())
    matches = matches[np.argsort(-matches.confidences, kind="stable")]
    matches = matches[~_find_duplicates(matches.first_keypoints)]
    return matches[~_find_duplicates(matches.second_keypoints)]


def _find_duplicates(points: np.ndarray) -> np.ndarray:
    """Return which of `points` (N, 2) lie within `MIN_SPACING_PX` of an earlier one."""
    order = np.argsort(points[:, 0])
    sorted_points = points[order]
    is_duplicate = np.zeros(len(points), bool)
    for step in range(1, len(points)):
        offsets = sorted_points[step:] - sorted_points[:-step]
        if offsets[:, 0].min() >= MIN_SPACING_PX:
            break
        is_close = compute_lengths(offsets) < MIN_SPACING_PX
        is_duplicate[np.maximum(order[step:], order[:-step])[is_close]] = True
    return is_duplicate
