"""A depth for each keypoint, from a registered depth image."""

import numpy as np

from feature_frontend.errors import InputError
from feature_frontend.image.preprocessing import ResizeTransform, Size, check_shape

DEFAULT_DEPTH_UNIT_M = 1e-3  # The unit of integer depth in ROS (REP 118).
MAX_SURFACE_DEPTH_RATIO = 1.05  # Between neighboring pixels of one surface.


def validate_depth_image(depth: np.ndarray, size: Size) -> None:
    """Raise `InputError` unless `depth` can be the depth image of an image of `size`."""
    width, height = check_shape(depth)
    if depth.size != width * height or not (depth.dtype == np.uint16 or depth.dtype.kind == "f"):
        raise InputError(
            f"depth must be one channel of uint16 millimeters or float meters, "
            f"not {depth.dtype} of shape {depth.shape}"
        )
    if abs(width * size[1] - height * size[0]) > max(size):
        raise InputError(
            f"a {width}x{height} depth image does not cover a {size[0]}x{size[1]} image; "
            "register it to the camera"
        )


def to_meters(depth: np.ndarray, unit_m: float) -> np.ndarray:
    """Convert depths to float32 meters. Integers are in units of `unit_m`, floats in meters."""
    return np.asarray(depth * unit_m if depth.dtype == np.uint16 else depth, np.float32)


def sample_depths(
    depth: np.ndarray, keypoints: np.ndarray, size: Size, unit_m: float = DEFAULT_DEPTH_UNIT_M
) -> np.ndarray:
    """Read each keypoint's depth. One on an occlusion boundary takes the foreground's.

    Args:
        depth: (H, W) uint16 or float, at any resolution.
        keypoints: (N, 2) in the pixels of the camera's image.
        size: The width and height of the camera's image.
        unit_m: Meters per unit of a uint16 image. A float image is in meters.

    Returns:
        (N,) float32 meters; NaN where unknown.
    """
    height, width = depth.shape[:2]
    x, y = np.rint(ResizeTransform(size, (width, height)).to_working(keypoints)).astype(int).T
    offset_y, offset_x = np.mgrid[-1:2, -1:2].reshape(2, 9, 1)
    rows, columns = (y + offset_y).clip(0, height - 1), (x + offset_x).clip(0, width - 1)
    neighborhoods = to_meters(depth.reshape(height, width)[rows, columns], unit_m)
    neighborhoods[~(neighborhoods > 0) | np.isinf(neighborhoods)] = np.nan
    center, nearest = neighborhoods[len(neighborhoods) // 2], np.fmin.reduce(neighborhoods)
    return np.where(center < MAX_SURFACE_DEPTH_RATIO * nearest, center, nearest)
