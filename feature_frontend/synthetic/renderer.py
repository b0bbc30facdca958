"""Renders textured planes with OpenCV, without torch. Depths and correspondences are exact."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np


@dataclass(frozen=True)
class Plane:
    """A textured rectangle."""

    texture: np.ndarray  # uint8; mirrored at its edges to fill the plane
    center: np.ndarray  # (3,) meters
    axes: np.ndarray  # (3, 2) meters from the center to the right and bottom edges
    texels_per_meter: float

    @cached_property
    def mip_levels(self) -> list[np.ndarray]:
        """The texture's image pyramid, finest first."""
        mip_levels = [self.texture]
        for _ in range(3):
            mip_levels.append(cv2.pyrDown(mip_levels[-1]))
        return mip_levels


@dataclass(frozen=True)
class PosedCamera:
    """A pinhole camera and its pose."""

    pose: np.ndarray  # (4, 4) camera to world; the camera has x right, y down, z forward
    focal_px: float
    size: tuple[int, int]

    @cached_property
    def matrix(self) -> np.ndarray:
        """The 3×3 intrinsic matrix."""
        center_x, center_y = (np.array(self.size) - 1) / 2
        return np.array([[self.focal_px, 0, center_x], [0, self.focal_px, center_y], [0, 0, 1]])

    def compute_homography(self, plane: Plane) -> np.ndarray:
        """Return the homography from the plane's square [-1, 1]² to pixels times depth."""
        spans = np.column_stack([plane.axes, plane.center - self.pose[:3, 3]])
        return self.matrix @ self.pose[:3, :3].T @ spans


def look_at(eye: np.ndarray, target: np.ndarray, roll: float = 0.0) -> np.ndarray:
    """Return the 4×4 camera-to-world pose at `eye` that faces `target`; `roll` is in radians."""
    forward = (target - eye) / np.linalg.norm(target - eye)
    right = np.cross([0, 1, 0], forward)
    right /= np.linalg.norm(right)
    pose = np.eye(4)
    upright = np.column_stack([right, np.cross(forward, right), forward])
    pose[:3, :3], pose[:3, 3] = upright @ cv2.Rodrigues(np.array([0.0, 0.0, roll]))[0], eye
    return pose


def render(planes: Sequence[Plane], view: PosedCamera) -> np.ndarray:
    """Render a uint8 image. It is black where no plane is visible."""
    width, height = view.size
    image, depth_buffer = np.zeros((height, width), np.uint8), np.zeros((height, width), np.float32)
    for plane in planes:
        homography = view.compute_homography(plane)
        corners = homography @ np.array([[-1, 1, 1, -1], [-1, -1, 1, 1], [1, 1, 1, 1]])
        top_left, bottom_right = np.zeros(2, int), np.array(view.size)
        if corners[2].min() > 0:
            pixels = corners[:2] / corners[2]
            top_left, bottom_right = np.clip(
                [pixels.min(1), pixels.max(1) + 2], top_left, bottom_right
            ).astype(int)
        if corners[2].max() <= 0 or (bottom_right <= top_left).any():
            continue
        inverse = np.linalg.inv(homography) @ [[1, 0, top_left[0]], [0, 1, top_left[1]], [0, 0, 1]]
        x, y = (np.arange(n, dtype=np.float32) for n in bottom_right - top_left)
        u, v, inverse_depth = (
            a * x + (b * y + c)[:, None] for a, b, c in inverse.astype(np.float32)
        )
        box = np.s_[top_left[1] : bottom_right[1], top_left[0] : bottom_right[0]]
        is_visible = (np.maximum(np.abs(u), np.abs(v)) < inverse_depth) & (
            inverse_depth > depth_buffer[box]
        )
        if not is_visible.any():
            continue
        texels_per_pixel = plane.texels_per_meter / (
            view.focal_px * inverse_depth[is_visible].mean()
        )
        level = int(np.clip(np.log2(texels_per_pixel) + 0.5, 0, len(plane.mip_levels) - 1))
        half_u, half_v = np.linalg.norm(plane.axes, axis=0) * plane.texels_per_meter / 2**level
        to_texels = np.array([[half_u, 0, half_u], [0, half_v, half_v], [0, 0, 1]]) @ inverse
        warped = cv2.warpPerspective(
            plane.mip_levels[level],
            to_texels,
            (len(x), len(y)),
            flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
            borderMode=cv2.BORDER_REFLECT_101,
        )
        np.copyto(image[box], warped, where=is_visible)
        np.copyto(depth_buffer[box], inverse_depth, where=is_visible)
    return image


def _compute_inverse_depths(
    planes: Sequence[Plane], view: PosedCamera, pixels: np.ndarray
) -> np.ndarray:
    """Return each plane's inverse depth (P, N) at the pixels; that of 1 km where it is missed."""
    inverses = np.linalg.inv([view.compute_homography(plane) for plane in planes])
    u, v, inverse_depth = (inverses @ np.c_[pixels, np.ones(len(pixels))].T).swapaxes(0, 1)
    return np.where(np.maximum(np.abs(u), np.abs(v)) < inverse_depth, inverse_depth, 1e-3)


def raycast_depth(planes: Sequence[Plane], view: PosedCamera, pixels: np.ndarray) -> np.ndarray:
    """Return the depth (N,) in meters at pixels (N, 2)."""
    return 1 / _compute_inverse_depths(planes, view, pixels).max(0)


def reproject_points(
    planes: Sequence[Plane], source: PosedCamera, target: PosedCamera, pixels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return where pixels (N, 2) of `source` lie in `target`, and whether they are visible."""
    rays = np.c_[pixels, np.ones(len(pixels))] @ np.linalg.inv(source.matrix).T
    motion = np.linalg.inv(target.pose) @ source.pose
    points = (
        rays * raycast_depth(planes, source, pixels)[:, None] @ motion[:3, :3].T + motion[:3, 3]
    )
    depth = np.maximum(points[:, 2], 1e-3)
    reprojected = (points @ target.matrix.T)[:, :2] / depth[:, None]
    is_inside = ((reprojected > -0.5) & (reprojected < np.array(target.size) - 0.5)).all(1)
    return reprojected, is_inside & (
        np.abs(raycast_depth(planes, target, reprojected) / depth - 1) < 0.02
    )
