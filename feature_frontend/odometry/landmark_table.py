"""The landmarks of the window, and their observations in each keyframe."""

from dataclasses import replace

import numpy as np

from feature_frontend.odometry.observations import (
    INVERSE_DISTANCE,
    INVERSE_DISTANCE_WEIGHT,
    RAY,
    ROW_COUNT,
    Observations,
)
from feature_frontend.odometry.visual_factor import Landmarks

MAX_TRACKED_LANDMARKS = 300
RETIRED_TRACK_ID = -1


class LandmarkTable:
    """L landmarks and a dense (K, ROW_COUNT, L) array of their measurements in K keyframes."""

    def __init__(self) -> None:
        self.landmarks = Landmarks.create_empty()
        self.measurements = np.zeros((0, ROW_COUNT, 0))
        self.median_inverse_distance = 0.5  # The initial value of a landmark without a depth.
        self._last_observations: Observations | None = None

    def get_visibility(self) -> np.ndarray:
        """Return a (K, L) mask of the observations."""
        return self.measurements[:, RAY].any(1)

    def get_damping(self) -> np.ndarray:
        """Return a weak (3, 3, 1) landmark prior, which bounds steps of an unknown distance."""
        return np.diag([1.0, 1.0, self.median_inverse_distance**-2])[:, :, None]

    def add_keyframe(self, observations: Observations, camera_pose: np.ndarray) -> None:
        """Append a keyframe's observations, and create landmarks for some of its other tracks."""
        tracked = observations.get_measurements(self.landmarks.track_ids)
        self.measurements = np.concatenate([self.measurements, tracked[None]])

        columns = self._select_new_tracks(observations)
        track_ids = observations.track_ids[columns]
        measurements = np.zeros((len(self.measurements), ROW_COUNT, len(columns)))
        measurements[-1] = newest = observations.measurements[:, columns]
        if self._last_observations is not None:
            measurements[-2] = self._last_observations.get_measurements(track_ids)
        has_distance = newest[INVERSE_DISTANCE_WEIGHT] > 0
        new_landmarks = Landmarks(
            track_ids,
            camera_pose[:3, 3:].repeat(len(columns), 1),
            camera_pose[:3, :3] @ newest[RAY],
            np.where(has_distance, newest[INVERSE_DISTANCE].clip(0), self.median_inverse_distance),
            self.get_damping().repeat(len(columns), 2),
        )
        self.landmarks = self.landmarks.concatenate(new_landmarks)
        self.measurements = np.concatenate([self.measurements, measurements], 2)
        self._last_observations = observations

    def remove_keyframe(self, index: int) -> None:
        """Discard the observations of one keyframe."""
        self.measurements = np.delete(self.measurements, index, 0)

    def remove_landmarks(self, mask: np.ndarray) -> None:
        """Discard the landmarks for which the (L,) `mask` is true."""
        self.landmarks = self.landmarks.select(~mask)
        self.measurements = self.measurements.compress(~mask, 2)

    def reject_observations(self, is_outlier: np.ndarray) -> None:
        """Discard the observations in a (K, L) mask.

        A track that is an outlier in the newest keyframe has slipped. It is detached from its
        landmark, and can start a new one.
        """
        self.measurements *= ~is_outlier[:, None]
        track_ids = np.where(is_outlier[-1], RETIRED_TRACK_ID, self.landmarks.track_ids)
        self.landmarks = replace(self.landmarks, track_ids=track_ids)

    def update_median_distance(self) -> None:
        """Recompute `median_inverse_distance` from the triangulated landmarks."""
        values = np.sort(self.landmarks.inverse_distances[self.landmarks.has_known_distance(0.5)])
        if len(values) >= 10:
            self.median_inverse_distance = float(values[len(values) // 2])

    def _select_new_tracks(self, observations: Observations) -> np.ndarray:
        """Return the columns of new tracks, taken first from the emptiest cells of the image."""
        _, tracked_columns = observations.find_tracks(self.landmarks.track_ids)
        is_candidate = np.ones(len(observations), bool)
        is_candidate[tracked_columns] = False
        candidates = np.flatnonzero(is_candidate)

        # The stable sort keeps the front-end's order, oldest track first, within each cell.
        candidates = candidates[np.argsort(observations.cells[candidates], kind="stable")]
        cells = observations.cells[candidates]
        ranks = np.arange(len(cells)) - np.searchsorted(cells, cells)
        occupancy = np.bincount(observations.cells[tracked_columns], None, cells.max(initial=0) + 1)
        capacity = max(MAX_TRACKED_LANDMARKS - len(tracked_columns), 0)
        return candidates[np.argsort(ranks + occupancy[cells], kind="stable")[:capacity]]
