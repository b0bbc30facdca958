"""Transforms of the image plane, as 3×3 matrices."""

import numpy as np


def make_transform(linear: np.ndarray, translation: np.ndarray | float = 0.0) -> np.ndarray:
    """Return the transform x ↦ `linear` x + `translation`."""
    transform = np.eye(3)
    transform[:2, :2], transform[:2, 2] = linear, translation
    return transform


def make_translation(offset: np.ndarray) -> np.ndarray:
    """Return the translation by `offset` (x, y)."""
    return make_transform(np.eye(2), offset)


def make_rotation(angle_rad: float, scale: float = 1.0) -> np.ndarray:
    """Return the similarity that rotates the x axis toward the y axis, about the origin."""
    cosine, sine = scale * np.cos(angle_rad), scale * np.sin(angle_rad)
    return make_transform(np.array([[cosine, -sine], [sine, cosine]]))


def transform_points(homography: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Apply `homography` to `points` (..., 2). The result is float32."""
    mapped = points @ homography[:, :2].T + homography[:, 2]
    return (mapped[..., :2] / mapped[..., 2:]).astype(np.float32)
