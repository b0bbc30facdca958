"""Random scenes for `synthetic.renderer`, on which the confidence model is fitted."""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.random import Generator

from feature_frontend.synthetic.renderer import Plane, PosedCamera, look_at
from feature_frontend.training.data.augmentation import sample_log_uniform

SIZES = (640, 480), (640, 480), (768, 480), (960, 320), (384, 288)
DISTANCE_M = 5.0
WALL_HALF_SIZE_M = np.array([30.0, 30.0])


def sample_planes(rng: Generator, images: Sequence[np.ndarray]) -> list[Plane]:
    """Sample walls with cards in front of them, or boxes on a floor, textured with `images`."""

    def make_plane(center: np.ndarray, rotation: np.ndarray, half_size: np.ndarray) -> Plane:
        return _make_textured_plane(
            rng, images, center, cv2.Rodrigues(rotation)[0][:, :2] * half_size, 0.2
        )

    if rng.random() < 0.35:
        return _sample_boxes(rng, images)
    wall_depth = float(sample_log_uniform(rng, DISTANCE_M, 4 * DISTANCE_M))
    planes = [
        make_plane(
            np.array([0, 0, wall_depth]), rng.normal(0, [0.15, 0.35, 0.05]), WALL_HALF_SIZE_M
        )
    ]
    if rng.random() < 0.6:
        floor = np.array([0, rng.uniform(1.3, 2.5), DISTANCE_M])
        planes.append(make_plane(floor, np.array([np.pi / 2, 0, 0]), WALL_HALF_SIZE_M))
    for side in (-1, 1):
        if rng.random() < 0.4:
            wall = np.array([side * rng.uniform(3, 5), 0, DISTANCE_M])
            planes.append(
                make_plane(wall, np.array([0, side * rng.uniform(1.2, 1.9), 0]), WALL_HALF_SIZE_M)
            )
    for _ in range(rng.choice([0, 2, 5, 10, 20])):
        depth = sample_log_uniform(rng, 3, wall_depth)
        center = depth * np.array([rng.uniform(-0.7, 0.7), rng.uniform(-0.4, 0.4), 1])
        half_size = depth * np.exp(rng.uniform(-3, -1.4, 2))
        planes.append(make_plane(center, rng.normal(0, [0.35, 0.5, 0.2]), half_size))
    return planes


def _make_textured_plane(
    rng: Generator,
    images: Sequence[np.ndarray],
    center: np.ndarray,
    axes: np.ndarray,
    low_contrast_probability: float,
    brightness: float = 100.0,
) -> Plane:
    texture = images[int(rng.integers(len(images)))]
    if rng.random() < 0.15:  # A small tile repeats, as windows and bricks do.
        side = int(rng.integers(24, 120))
        y, x = rng.integers(0, np.maximum(np.array(texture.shape) - side, 1))
        texture = np.tile(texture[y : y + side, x : x + side], (4, 4))
    if rng.random() < low_contrast_probability:
        texture = cv2.convertScaleAbs(
            texture, alpha=sample_log_uniform(rng, 0.04, 0.4), beta=brightness
        )
    density = 500 / np.clip(center[2], 2.5, 20) * sample_log_uniform(rng, 0.55, 1.1)
    return Plane(texture, center, axes, density)


def _sample_boxes(rng: Generator, images: Sequence[np.ndarray]) -> list[Plane]:
    """Sample furniture seen from above, whose faces often differ only in their shading."""
    ground = cv2.Rodrigues(np.array([-rng.uniform(0.5, 1.15), 0, 0]))[0]  # Its z points down.
    origin, light = np.array([0, 0.4, DISTANCE_M + 0.5]), rng.normal(0, 1, 3)
    planes = [_make_textured_plane(rng, images, origin, ground[:, :2] * WALL_HALF_SIZE_M, 0.6)]
    low_contrast_probability = float(rng.choice([0.3, 0.95]))
    for _ in range(rng.choice([1, 3, 6])):
        rotation = ground @ cv2.Rodrigues(np.array([0, 0, rng.uniform(0, np.pi)]))[0]
        half_size, brightness = np.exp(rng.uniform(-1.6, 0, 3)), rng.uniform(50, 190)
        center = origin + ground @ [*rng.normal(0, 1.4, 2), -half_size[2]]
        for axis, side in ((0, -1), (0, 1), (1, -1), (1, 1), (2, -1)):
            outwards = side * rotation[:, axis]
            face = center + outwards * half_size[axis], np.delete(rotation * half_size, axis, 1)
            face_brightness = brightness * (1 + 0.3 * np.tanh(outwards @ light))
            planes.append(
                _make_textured_plane(rng, images, *face, low_contrast_probability, face_brightness)
            )
    return planes


def sample_cameras(rng: Generator, count: int) -> list[PosedCamera]:
    """Sample poses of one camera, from a video frame's step to a wide baseline apart."""
    size = SIZES[rng.integers(len(SIZES))]
    focal_px = np.sqrt(size[0] * size[1]) * rng.uniform(0.7, 1.25)
    baseline = rng.choice([0.06, 0.25, 0.6, 1.0, 1.0])
    roll_sigma = 0.4 if rng.random() < 0.35 else 0.08

    def sample_camera() -> PosedCamera:
        eye = baseline * rng.uniform([-2.2, -0.9, -2], [2.2, 0.7, 1.6])
        target = [0, 0, DISTANCE_M] + baseline * rng.normal(0, [0.9, 0.5, 0])
        return PosedCamera(
            look_at(eye, target, baseline * rng.normal(0, roll_sigma)), focal_px, size
        )

    return [sample_camera() for _ in range(count)]
