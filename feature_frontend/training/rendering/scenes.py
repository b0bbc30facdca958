"""Random scenes of textured rectangles, and the cameras that observe them.

A scene is a room with boxes on its floor and cut-out cards among them, a street that the camera
drives along, or one planar image. The world has x right, y down and z ahead, in meters, with the
floor at y = 0. Arrays have S scenes, V views of each, and P planes. They are small, so numpy
samples them on the host.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator

from feature_frontend.image.preprocessing import Size
from feature_frontend.training.data.augmentation import sample_log_uniform
from feature_frontend.training.device import upload
from feature_frontend.training.rendering.ray_casting import Views
from feature_frontend.training.rendering.textures import TEXTURE_SIZE

# The planes, in order: floor, ceiling, four walls, five faces of each box, and the cards.
ROOM_PLANE_COUNT, BOX_COUNT, CARD_COUNT = 6, 3, 11
CEILING, FRONT_WALL, SIDE_WALLS = 1, 2, [3, 5]
ROOM_HALF_EXTENT_M = 80.0
WAVE_COUNT = 4


@dataclass(frozen=True)
class SceneDistribution:
    """The parameters of the random scenes.

    Attributes:
        size: Image width and height.
        view_count: Views of each scene.
        planar_fraction: The fraction of the scenes that are one planar image.
        street_fraction: The fraction with forward motion between side walls.
        aim_sigma: How far a camera aims from the common target, in image widths.
        warp_strength: Scales the smooth image warp that stands for curved surfaces and lens
            distortion. At 0, views obey the epipolar constraint.
    """

    size: Size
    view_count: int = 2
    planar_fraction: float = 0.15
    street_fraction: float = 0.2
    aim_sigma: float = 0.19
    warp_strength: float = 1.0


class _Planes(NamedTuple):
    centers: np.ndarray  # (S, P, 3)
    axes: np.ndarray  # (S, P, 3, 2) from the center to the right and bottom edges
    is_enabled: np.ndarray  # (S, P)


class _Cameras(NamedTuple):
    rotations: np.ndarray  # (S, V, 3, 3) camera to world
    positions: np.ndarray  # (S, V, 3)
    focal_px: np.ndarray  # (S,)


def sample_views(
    rng: Generator,
    distribution: SceneDistribution,
    scene_count: int,
    texture_indices: np.ndarray,
    device: torch.device,
) -> Views:
    """Sample scenes and their views. View `v` of scene `s` has the index `s * view_count + v`.

    Args:
        rng: The only source of randomness.
        distribution: The parameters of the scenes.
        scene_count: The number of scenes.
        texture_indices: The rows of the atlas that the planes may use.
        device: Receives the result.
    """
    scene_type = rng.random(scene_count)
    is_planar = scene_type < distribution.planar_fraction
    is_street = scene_type > 1 - distribution.street_fraction
    parts = _sample_room(rng, is_planar, is_street), *_sample_clutter(rng, is_planar, is_street)
    planes = _Planes(*(np.concatenate(field, 1) for field in zip(*parts)))
    cameras = _sample_cameras(rng, distribution, planes, is_planar, is_street)

    intrinsics = np.tile(np.eye(3), (scene_count, 1, 1, 1))
    intrinsics[..., 0, 0] = intrinsics[..., 1, 1] = cameras.focal_px[:, None]
    intrinsics[..., :2, 2] = (np.array(distribution.size) - 1) / 2
    world_to_pixel = intrinsics @ cameras.rotations.swapaxes(-1, -2)
    pixel_to_world = np.linalg.inv(world_to_pixel)
    positions = cameras.positions[..., None]

    homographies, normals, area_scale = _project_planes(planes, cameras, pixel_to_world)
    texel_affine = _sample_texel_affine(rng, planes, cameras)
    texel_area = area_scale * np.abs(np.linalg.det(texel_affine[..., :2]))[:, None]
    view_shape = scene_count, distribution.view_count
    fields = {
        "homographies": homographies,
        "texel_homographies": texel_affine[:, None] @ homographies,
        "cutouts": _sample_cutouts(rng, planes)[:, None].repeat(distribution.view_count, 1),
        "materials": _sample_materials(rng, texture_indices, is_planar, texel_area),
        "normals": normals,
        "waves": _sample_waves(rng, view_shape, is_planar, distribution.warp_strength),
        "projections": np.concatenate([world_to_pixel, -world_to_pixel @ positions], -1),
        "unprojections": np.concatenate([pixel_to_world, positions], -1),
        "sizes": np.full((*view_shape, 2), distribution.size, float),
    }
    return Views(
        **{name: upload(v.reshape(-1, *v.shape[2:]), device) for name, v in fields.items()}
    )


def _make_rotations(yaw: np.ndarray, pitch: np.ndarray, roll: np.ndarray | float = 0) -> np.ndarray:
    """Return (..., 3, 3) with the columns right, down and ahead. Positive `pitch` looks down."""
    yaw, pitch, roll = np.broadcast_arrays(yaw, pitch, roll)
    right = np.stack([np.cos(yaw), np.zeros_like(yaw), -np.sin(yaw)], -1)
    ahead = np.stack([np.sin(yaw) * np.cos(pitch), np.sin(pitch), np.cos(yaw) * np.cos(pitch)], -1)
    down = np.cross(ahead, right)
    cos, sin = np.cos(roll)[..., None], np.sin(roll)[..., None]
    return np.stack([cos * right + sin * down, cos * down - sin * right, ahead], -1)


def _sample_room(rng: Generator, is_planar: np.ndarray, is_street: np.ndarray) -> _Planes:
    """Sample the planes around the origin. A planar scene has only a front wall, through it."""
    count = len(is_planar)
    shape = count, ROOM_PLANE_COUNT
    heading = np.where(is_street, rng.normal(0, 0.2, count), rng.uniform(-0.9, 0.9, count))
    yaw = np.pi * np.array([0, 0, 0, 0.5, 1, 1.5]) + heading[:, None] + rng.normal(0, 0.1, shape)
    yaw[is_planar] = 0
    frames = _make_rotations(yaw, np.pi * np.array([0.5, -0.5, 0, 0, 0, 0]))

    distances = sample_log_uniform(rng, 1.2, 20, *shape)
    street_distances = sample_log_uniform(rng, 12, 60, *shape)
    street_distances[:, SIDE_WALLS] = sample_log_uniform(rng, 2.5, 14, count, 2)
    distances[:, CEILING] = sample_log_uniform(rng, 2.6, 25, count)
    distances[is_street] = street_distances[is_street]
    distances[:, 0] = distances[is_planar] = 0
    is_enabled = ~is_planar[:, None] | (np.arange(ROOM_PLANE_COUNT) == FRONT_WALL)
    centers = frames[..., 2] * distances[..., None]
    return _Planes(centers, frames[..., :2] * ROOM_HALF_EXTENT_M, is_enabled)


def _sample_clutter(rng: Generator, is_planar: np.ndarray, is_street: np.ndarray) -> list[_Planes]:
    """Sample the faces of the boxes, and then the cards."""
    count = len(is_planar)
    density = np.where(is_planar, -1, rng.uniform(0, 1.3, count))[:, None]
    spread_m = np.where(is_street, 6, sample_log_uniform(rng, 1.2, 4, count))[:, None, None]

    shape = count, BOX_COUNT
    half_extents = sample_log_uniform(rng, 0.2, 1.3, *shape, 3)
    box_centers = rng.normal(0, 0.8, (*shape, 3)) * spread_m
    box_centers[..., 1] = -half_extents[..., 1]
    box_yaw, has_box = rng.uniform(0, np.pi, shape), rng.random(shape) < density + 0.2
    faces = [(box_yaw + i * np.pi / 2, 0.0, [2, 1, 0] if i % 2 else [0, 1, 2]) for i in range(4)]
    faces.append((box_yaw, np.pi / 2, [0, 2, 1]))
    parts = []
    for yaw, pitch, axis_order in faces:
        spans = _make_rotations(yaw, np.array(pitch)) * half_extents[..., None, axis_order]
        parts.append(_Planes(box_centers - spans[..., 2], spans[..., :2], has_box))

    shape = count, CARD_COUNT
    frames = _make_rotations(*(rng.normal(0, sigma, shape) for sigma in (0.8, 0.4, 0.25)))
    centers = rng.normal(0, 1, (*shape, 3)) * spread_m
    centers[..., 1] = -rng.uniform(0, 2.5, shape)
    axes = frames[..., :2] * sample_log_uniform(rng, 0.08, 1.7, *shape, 1, 2)
    return [*parts, _Planes(centers, axes, rng.random(shape) < density)]


def _sample_cameras(
    rng: Generator,
    distribution: SceneDistribution,
    planes: _Planes,
    is_planar: np.ndarray,
    is_street: np.ndarray,
) -> _Cameras:
    """Sample a mean camera for each scene, then views that orbit the point it looks at."""
    count = len(is_planar)
    focal_px = sample_log_uniform(rng, 340, 760, count)
    is_level = is_street | (rng.random(count) < 0.55)
    pitch = np.where(is_level, rng.uniform(-0.15, 0.2, count), rng.uniform(0.2, 1.1, count))
    pitch[is_planar] = 0
    ahead = _make_rotations(np.zeros(count), pitch)[..., 2]
    distance = sample_log_uniform(rng, 2.2, 7, count)
    position = -ahead * distance[:, None]
    position[:, 1] -= rng.uniform(0, 1.6, count) * np.cos(pitch) ** 4
    position[:, 1] = position[:, 1].clip(max=-0.5)

    room_normals = np.cross(*np.moveaxis(planes.axes[:, :ROOM_PLANE_COUNT], -1, 0))
    offsets = planes.centers[:, :ROOM_PLANE_COUNT] - position[:, None]
    approach = (room_normals * ahead[:, None]).sum(-1).clip(min=1e-6)
    wall_distance = (np.abs((room_normals * offsets).sum(-1)) / approach).min(1)
    radius = np.minimum(
        wall_distance.clip(1.5, 16), distance * sample_log_uniform(rng, 1, 6, count)
    )
    radius[is_planar] = distance[is_planar]
    target = position + ahead * radius[:, None]

    # From the step between video frames to a wide baseline.
    baseline = rng.uniform(0.002, 1.4, (count, 1)) ** 0.6
    shape = count, distribution.view_count

    def sample_offsets(sigma: np.ndarray | float) -> np.ndarray:
        return baseline * sigma * rng.normal(0, 1, shape).clip(-2.2, 2.2)

    orbit = np.where(is_street, 0.15, 1)[:, None]
    yaw = sample_offsets(0.44 * orbit)
    view_pitch = (pitch[:, None] + sample_offsets(0.14 * orbit)).clip(-0.5, 1.45)
    zoom = np.exp(sample_offsets(np.where(is_street, 0.4, 0.22)[:, None]))
    directions = _make_rotations(yaw, view_pitch)[..., 2]
    positions = target[:, None] - directions * (radius[:, None] * zoom)[..., None]
    positions[~is_planar, :, 1] = positions[~is_planar, :, 1].clip(max=-0.3)

    aim = target[:, None] - positions
    aim_sigma = distribution.aim_sigma * np.array(distribution.size)[:, None] / focal_px
    roll_sigma = np.where(rng.random((count, 1)) < 0.3, 0.35, 0.08) * orbit
    rotations = _make_rotations(
        np.arctan2(aim[..., 0], aim[..., 2]) + sample_offsets(aim_sigma[0, :, None]),
        np.arcsin(aim[..., 1] / np.linalg.norm(aim, axis=-1))
        + sample_offsets(0.6 * aim_sigma[1, :, None]),
        rng.normal(0, 0.08, (count, 1)) + sample_offsets(roll_sigma),
    )
    return _Cameras(rotations, positions, focal_px)


def _project_planes(
    planes: _Planes, cameras: _Cameras, pixel_to_world: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each view's homographies, their planes' normals and their absolute determinants.

    A plane is visible from one side only, so a camera outside the room still sees into it.
    """
    u_axis, v_axis = np.moveaxis(planes.axes[:, None], -1, 0)
    offsets = planes.centers[:, None] - cameras.positions[:, :, None]
    u_axis, v_axis, offsets = np.broadcast_arrays(u_axis, v_axis, offsets)
    cofactors = np.cross(v_axis, offsets), np.cross(offsets, u_axis), np.cross(u_axis, v_axis)
    volume = (cofactors[2] * offsets).sum(-1)
    area = np.linalg.norm(cofactors[2], axis=-1)
    is_visible = planes.is_enabled[:, None] & (volume > 0.02 * area)
    inverse_volume = is_visible / np.where(is_visible, volume, 1)
    world_to_plane = np.stack(cofactors, -2) * inverse_volume[..., None, None]
    normals = (-cofactors[2] / area[..., None]) @ cameras.rotations
    determinants = inverse_volume / cameras.focal_px[:, None, None] ** 2
    return world_to_plane @ pixel_to_world[:, :, None], normals, determinants


def _sample_texel_affine(rng: Generator, planes: _Planes, cameras: _Cameras) -> np.ndarray:
    """Return (S, P, 2, 3), from plane coordinates to texels: about one texel for each pixel."""
    shape = planes.is_enabled.shape
    extents = np.linalg.norm(planes.axes, axis=-2)
    origin_uv = (-planes.centers[..., None] * planes.axes).sum(-2) / extents**2
    origin_uv = origin_uv.clip(-1, 1)[..., None]
    nearest = planes.centers + (planes.axes @ origin_uv)[..., 0]
    distance = np.linalg.norm(nearest - cameras.positions.mean(1)[:, None], axis=-1).clip(2, 40)
    texels_per_m = cameras.focal_px[:, None] / distance * sample_log_uniform(rng, 0.55, 1.4, *shape)

    angle = rng.uniform(0, 2 * np.pi, shape) * (rng.random(shape) < 0.2)
    linear = _make_rotations(np.zeros(shape), np.zeros(shape), angle)[..., :2, :2]
    linear[..., 0] *= rng.choice([-1, 1], (*shape, 1))
    linear *= (texels_per_m[..., None] * extents)[..., None, :]
    origin_texel = rng.uniform(0.25, 0.75, (*shape, 2)) * TEXTURE_SIZE
    return np.concatenate([linear, origin_texel[..., None] - linear @ origin_uv], -1)


def _sample_cutouts(rng: Generator, planes: _Planes) -> np.ndarray:
    """Give about half of the cards irregular holes, as foliage and railings have."""
    shape = planes.is_enabled.shape
    frequencies = rng.normal(0, 1, (*shape, 4)) * sample_log_uniform(rng, 2, 14, *shape, 1)
    has_holes = rng.random(shape) < 0.55
    has_holes[:, :-CARD_COUNT] = False
    thresholds = np.where(has_holes, rng.uniform(-0.8, 0.8, shape), -2)
    return np.concatenate([frequencies, thresholds[..., None]], -1)


def _sample_materials(
    rng: Generator, texture_indices: np.ndarray, is_planar: np.ndarray, texel_area: np.ndarray
) -> np.ndarray:
    """Return (S, V, P, 7), the fields of `ray_casting.Material`."""
    scene_count, view_count, plane_count = texel_area.shape
    shape = scene_count, 1, plane_count
    is_3d = ~is_planar[:, None, None]
    is_tiled = (rng.random(shape) < 0.12) & is_3d  # As bricks and windows are.
    periods = [np.where(is_tiled, rng.integers(24, 140, shape), n) for n in TEXTURE_SIZE]
    low_contrast_fraction = np.where(rng.random((scene_count, 1, 1)) < 0.25, 0.85, 0.15)
    is_low_contrast = (rng.random(shape) < low_contrast_fraction) & is_3d
    contrast = np.where(
        is_low_contrast, sample_log_uniform(rng, 0.03, 0.35, *shape), rng.uniform(0.55, 1.1, shape)
    )
    brightness = (1 - contrast).clip(min=0) * rng.uniform(0.15, 0.85, shape)
    # Surfaces are not Lambertian: in some views, each has a gain of its own.
    has_gain = rng.random((scene_count, view_count, 1)) < 0.4
    gain = np.exp(rng.normal(0, 0.15, texel_area.shape) * has_gain)
    mip_level = 0.5 * np.log2(texel_area + 1e-12) - 0.5
    texture = rng.choice(texture_indices, shape)
    fields = texture, *periods, is_tiled, contrast * gain, brightness * gain, mip_level
    return np.stack(np.broadcast_arrays(*fields), -1)


def _sample_waves(
    rng: Generator, view_shape: tuple[int, int], is_planar: np.ndarray, warp_strength: float
) -> np.ndarray:
    """Return (S, V, WAVE_COUNT, 5). Planar scenes have no parallax, so they are warped more."""
    shape = *view_shape, WAVE_COUNT
    strength = warp_strength * rng.random(len(is_planar)) ** np.where(is_planar, 1, 3)
    wavelength = sample_log_uniform(rng, 70, 900, *shape)
    direction, phase = rng.uniform(0, 2 * np.pi, (2, *shape))
    amplitudes = rng.uniform(-0.016, 0.016, (2, *shape)) * wavelength * strength[:, None, None]
    frequencies = 2 * np.pi / wavelength * [np.cos(direction), np.sin(direction)]
    return np.stack([*frequencies, phase, *amplitudes], -1)
