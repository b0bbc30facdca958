"""Training images, with surface normals where a directory has depth maps."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import cv2
import numpy as np

from feature_frontend.errors import InputError
from feature_frontend.image.decoding import read_image
from feature_frontend.image.preprocessing import Size, preprocess_image
from feature_frontend.sources import TopicSelection, open_recording
from feature_frontend.sources.image_directory import list_images

log = logging.getLogger(__name__)

MAX_PIXELS = 400_000
MAX_IMAGES_PER_INPUT = 10_000  # All are kept in memory, so a longer input is subsampled.
FOCAL_PER_WIDTH = 0.853  # NYU Depth v2's camera, 61° across; near enough for most images.


@dataclass(frozen=True)
class TrainingImage:
    """An image and its optional labels."""

    image: np.ndarray  # (H, W) uint8
    normals: np.ndarray | None  # (h, w, 3), at the depth map's size


def load_training_images(inputs: Iterable[Path], image_topic: str = "") -> list[TrainingImage]:
    """Read images as gray, scaled down to at most `MAX_PIXELS`.

    Args:
        inputs: Recordings, or directories with `rgb/NAME.*` and optionally `depth/NAME.png`.
        image_topic: Selects the camera of a bag.

    Raises:
        InputError: An input cannot be opened, or no image can be read.
    """
    images: list[TrainingImage] = []
    for source in inputs:
        is_rgbd = (source / "rgb").is_dir() and not (source / "rgb.txt").exists()
        images += _read_rgbd_directory(source) if is_rgbd else _read_recording(source, image_topic)
    if not images:
        raise InputError("the inputs hold no readable image")
    return images


def _read_rgbd_directory(directory: Path) -> Iterator[TrainingImage]:
    for path in list_images(directory / "rgb"):
        depth_path = directory / "depth" / f"{path.stem}.png"
        normals = compute_normals(read_image(depth_path)) if depth_path.exists() else None
        yield TrainingImage(preprocess_image(read_image(path), MAX_PIXELS)[0], normals)


def _read_recording(path: Path, image_topic: str) -> Iterator[TrainingImage]:
    recording = open_recording(path, TopicSelection(image_topic))
    stride = (recording.length or 0) // MAX_IMAGES_PER_INPUT + 1
    for sensor_frame in islice(recording.sensor_frames, 0, None, stride):
        try:
            yield TrainingImage(preprocess_image(sensor_frame.load(), MAX_PIXELS)[0], None)
        except InputError as error:
            log.warning("skipped an image: %s", error)


def resize_to_cover(image: np.ndarray, size: Size) -> np.ndarray:
    """Scale `image` to cover `size` and crop its center, so that one engine runs every image."""
    scale = max(size[0] / image.shape[1], size[1] / image.shape[0])
    corner = (np.array(size) - scale * np.array(image.shape[::-1])) / 2
    warp = np.column_stack([scale * np.eye(2), corner])
    return cv2.warpAffine(image, warp, size, flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE)


def compute_normals(depth: np.ndarray) -> np.ndarray:
    """Return unit normals (H, W, 3) that face the camera; zero where `depth` (H, W) is 0.

    The axes are x right, y down and z ahead. The normals follow from the gradient of log depth,
    so the depth's scale does not matter.
    """
    height, width = depth.shape
    # Quantized depth is piecewise constant, so unsmoothed normals would all face the camera.
    log_depth = cv2.GaussianBlur(np.log(np.maximum(depth.astype(np.float32), 1e-6)), (7, 7), 1.5)
    slope_y, slope_x = np.gradient(log_depth)
    y, x = np.mgrid[:height, :width]
    focal_px = FOCAL_PER_WIDTH * width
    normal_z = -1 - (x - (width - 1) / 2) * slope_x - (y - (height - 1) / 2) * slope_y
    normals = np.dstack([focal_px * slope_x, focal_px * slope_y, normal_z])
    normals /= np.linalg.norm(normals, axis=2, keepdims=True)
    is_valid = cv2.erode((depth > 0).astype(np.uint8), np.ones((9, 9), np.uint8))
    return (normals * is_valid[..., None]).astype(np.float32)
