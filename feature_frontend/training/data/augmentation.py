"""Geometric and photometric augmentation of single images."""

import cv2
import numpy as np
from numpy.random import Generator

from feature_frontend.geometry.homography import make_rotation
from feature_frontend.image.preprocessing import Size


def sample_log_uniform(rng: Generator, low: float, high: float, *shape: int) -> np.ndarray:
    """Sample values between `low` and `high` whose logarithms are uniform."""
    return np.exp(rng.uniform(np.log(low), np.log(high), shape))


def is_inside(points_px: np.ndarray, size: Size, margin: float = 0.0) -> np.ndarray:
    """Return whether points (..., 2) lie at least `margin` pixels inside an image of `size`."""
    return ((points_px >= margin) & (points_px <= np.array(size) - 1 - margin)).all(-1)


def sample_homography(rng: Generator, size: Size, strength: float) -> np.ndarray:
    """Sample roll, zoom, foreshortening and perspective about the origin."""
    axis = rng.uniform(0, np.pi)
    anisotropy = np.exp(strength * rng.uniform(-0.3, 0.3))
    foreshorten = (
        make_rotation(axis) @ np.diag([anisotropy, 1 / anisotropy, 1]) @ make_rotation(-axis)
    )
    perspective = np.eye(3)
    perspective[2, :2] = strength * rng.uniform(-0.3, 0.3, 2) / max(size)
    roll = strength * rng.normal(0, 0.65 if rng.random() < 0.35 else 0.2)
    return (
        make_rotation(roll, np.exp(strength * rng.uniform(-0.6, 0.6))) @ foreshorten @ perspective
    )


def warp_image(image: np.ndarray, homography: np.ndarray, size: Size) -> np.ndarray:
    """Warp `image` to `size`, mirroring it at its borders."""
    return cv2.warpPerspective(image, homography, size, borderMode=cv2.BORDER_REFLECT_101)


def _sample_smooth_field(rng: Generator, size: Size, knot_count: int) -> np.ndarray:
    coarse = rng.standard_normal((knot_count, knot_count), np.float32)
    return cv2.resize(coarse, size, interpolation=cv2.INTER_CUBIC)


def apply_motion_blur(image: np.ndarray, length_px: float, angle: float) -> np.ndarray:
    """Convolve `image` with a line of `length_px` at `angle` radians."""
    radius = int(length_px / 2) + 1
    y, x = np.mgrid[-radius : radius + 1, -radius : radius + 1]
    along = np.abs(x * np.cos(angle) + y * np.sin(angle))
    across = np.abs(y * np.cos(angle) - x * np.sin(angle))
    kernel = np.clip(length_px / 2 + 0.5 - along, 0, 1) * np.clip(1 - across, 0, 1)
    return cv2.filter2D(image, -1, kernel / kernel.sum())


def augment_photometric(rng: Generator, image: np.ndarray) -> np.ndarray:
    """Apply random illumination, exposure, blur and noise to a uint8 image."""
    size = image.shape[1], image.shape[0]
    x = cv2.pow(image.astype(np.float32) / 255, float(sample_log_uniform(rng, 0.6, 1.6)))
    if rng.random() < 0.6:
        x *= np.exp(_sample_smooth_field(rng, size, int(rng.integers(2, 6))) * rng.uniform(0, 0.4))
    blur = rng.random()
    if blur < 0.25:
        x = apply_motion_blur(x, float(sample_log_uniform(rng, 2, 13)), rng.uniform(0, np.pi))
    elif blur < 0.45:
        x = cv2.GaussianBlur(x, (0, 0), rng.uniform(0.4, 1.6))
    is_dark = rng.random() < 0.25
    gain = float(sample_log_uniform(rng, 0.1, 0.6)) if is_dark else rng.uniform(0.6, 1.3)
    noise = rng.standard_normal(x.shape, np.float32) * float(sample_log_uniform(rng, 0.4, 4))
    return np.clip(x * (255 * gain) + noise + 0.5, 0, 255).astype(np.uint8)
