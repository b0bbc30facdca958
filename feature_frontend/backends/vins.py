"""The feature messages that VINS-Mono and VINS-Fusion expect from their own tracker."""

from dataclasses import dataclass

import cv2
import numpy as np

from feature_frontend.errors import InputError
from feature_frontend.results import Result, State

PERIOD_NS = 100_000_000
MAX_TRACKS = 150
SPACING_CELLS = 8  # In an occupancy grid whose shorter side has `GRID_CELLS`: 30 px in VGA.
GRID_CELLS = 120
MAX_GAP_NS = 10**9  # VINS-Mono's own tracker restarts after this.
ID_COUNT = 2**24  # The channels are float32.
MIN_RAY_Z = 0.1  # A ray near 90 degrees does not intersect the plane z = 1 usably.
UNTRACKED_STATES = State.LOST, State.INITIALISING
CHANNEL_NAMES = "id", "camera", "u", "v", "velocity_x", "velocity_y"


@dataclass(frozen=True)
class FeaturePointCloud:
    """The contents of a `sensor_msgs/PointCloud`.

    Attributes:
        points: (N, 2) on the plane z = 1.
        channels: (N,) float32 by name, in the order that VINS reads them.
    """

    points: np.ndarray
    channels: dict[str, np.ndarray]


class VinsTrackSelector:
    """Selects well-spaced tracks at 10 Hz, and assigns ids so that no track has a gap.

    Args:
        fusion: Whether to write VINS-Fusion's channels instead of VINS-Mono's.
    """

    def __init__(self, fusion: bool) -> None:
        self._is_fusion, self._next_id = fusion, 0
        self._last_result: Result | None = None
        self._published_ids: dict[int, int] = {}  # Track id to VINS id, for the last message.
        self._due_ns = 0

    def needs_restart(self, result: Result) -> bool:
        """Return whether the estimator has to start again. Call it before `update`."""
        last = self._last_result
        return last is not None and (
            result.state in UNTRACKED_STATES
            or not 0 <= result.stamp_ns - last.stamp_ns <= MAX_GAP_NS
        )

    def update(self, result: Result) -> FeaturePointCloud | None:
        """Add a frame, and return its message if one is due.

        Raises:
            InputError: If the result has keypoints but no rays.
        """
        if self.needs_restart(result):
            self._last_result, self._published_ids, self._due_ns = None, {}, 0
        last = self._last_result
        if result.features.rays is None and len(result.track_ids):
            raise InputError("VINS needs a calibration; publish CameraInfo or set `calibration`")
        if result.state not in UNTRACKED_STATES:
            self._last_result = result
        if last is None or (step_ns := result.stamp_ns - last.stamp_ns) == 0:
            return None
        if result.stamp_ns + step_ns // 2 < self._due_ns:
            return None
        is_on_time = result.stamp_ns - self._due_ns < PERIOD_NS // 2
        self._due_ns = (self._due_ns if is_on_time else result.stamp_ns) + PERIOD_NS
        return self._build_point_cloud(result, last)

    def _build_point_cloud(self, result: Result, last: Result) -> FeaturePointCloud:
        features, step_s = result.features, (result.stamp_ns - last.stamp_ns) / 1e9
        _, common_indices, last_indices = np.intersect1d(
            result.track_ids, last.track_ids, return_indices=True
        )
        cameras = [(features.keypoints, features.rays, last.features.rays)]
        if self._is_fusion and features.right_keypoints is not None:
            cameras.append(
                (features.right_keypoints, features.right_rays, last.features.right_rays)
            )
        has_point = np.isfinite(_to_plane(features.rays, len(result.track_ids))[:, 0])
        selected = self._select_spaced_tracks(result, np.flatnonzero(has_point), common_indices)
        ids = self._assign_ids(result.track_ids[selected].tolist())

        # VINS-Fusion expects a track's left entry before its right one.
        tables = []
        for camera_index, (keypoints, rays, last_rays) in enumerate(cameras):
            points = _to_plane(rays, len(result.track_ids))
            last_points = _to_plane(last_rays, len(last.track_ids))
            displacements = points[common_indices] - last_points[last_indices]
            velocities = np.zeros_like(points)
            velocities[common_indices] = np.nan_to_num(displacements) / step_s
            columns = (
                ids,
                np.full(len(ids), camera_index),
                keypoints[selected],
                velocities[selected],
            )
            tables.append(np.column_stack([points[selected], *columns]))
        table = np.vstack(tables)
        table = table[np.isfinite(table[:, 0])].astype(np.float32)
        channels = dict(zip(CHANNEL_NAMES, table.T[2:]))
        if self._is_fusion:  # It reads a simulator's true position too, and ignores it.
            channels |= dict.fromkeys(["gx", "gy", "gz"], np.zeros(len(table), np.float32))
        else:
            del channels["camera"]
        return FeaturePointCloud(table[:, :2], channels)

    def _select_spaced_tracks(
        self, result: Result, usable_indices: np.ndarray, common_indices: np.ndarray
    ) -> list[int]:
        """Select published tracks first, then the most precise of those in the last frame too."""
        sigmas_px = np.full(len(result.track_ids), np.inf)
        sigmas_px[result.matches.indices[:, 1]] = result.matches.sigmas_px
        is_published = np.isin(result.track_ids[usable_indices], list(self._published_ids))
        by_precision = usable_indices[np.argsort(sigmas_px[usable_indices])]
        candidates = np.r_[
            usable_indices[is_published], by_precision[np.isin(by_precision, common_indices)]
        ]
        width, height = result.image_size
        scale = GRID_CELLS / min(width, height)
        is_occupied = np.zeros((int(height * scale) + 2, int(width * scale) + 2), np.uint8)
        cells = np.rint(result.features.keypoints * scale).astype(int).tolist()
        selected: list[int] = []
        for index in candidates.tolist():
            x, y = cells[index]
            if len(selected) < MAX_TRACKS and not is_occupied[y, x]:
                selected.append(index)
                cv2.circle(is_occupied, (x, y), SPACING_CELLS, 1, -1)
        return selected

    def _assign_ids(self, track_ids: list[int]) -> list[int]:
        previous_ids, ids_in_use = self._published_ids, set(self._published_ids.values())

        def allocate_id() -> int:
            self._next_id = (self._next_id + 1) % ID_COUNT
            return allocate_id() if self._next_id in ids_in_use else self._next_id

        self._published_ids = {
            track_id: previous_ids[track_id] if track_id in previous_ids else allocate_id()
            for track_id in track_ids
        }
        return list(self._published_ids.values())


def _to_plane(rays: np.ndarray | None, count: int) -> np.ndarray:
    """Intersect `count` rays with the plane z = 1; NaN for a missing or unusable ray."""
    if rays is None:
        return np.full((count, 2), np.nan)
    return rays[:, :2] / np.where(rays[:, 2:] > MIN_RAY_Z, rays[:, 2:], np.nan)
