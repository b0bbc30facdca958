"""Tracks from this package, from ORB and from KLT, behind one interface."""

from collections.abc import Callable
from typing import NamedTuple

import cv2
import numpy as np

from feature_frontend.config import Config
from feature_frontend.frontend import Frontend

UNMATCHED_SIGMA_PX = 0.5  # A track's first point defines it, and so is no worse than the rest.
# A match's sigma is relative to the keyframe. A track also drifts, and a camera model has errors.
SIGMA_FLOOR_PX = 0.3


class TrackObservations(NamedTuple):
    """One frame's track ids (N,), positions in pixels (N, 2) and standard deviations (N,)."""

    ids: np.ndarray
    pixels: np.ndarray
    sigmas_px: np.ndarray


class LearnedTracker:
    """`Frontend`, with each match's confidence folded into its sigma."""

    def __init__(self, config: Config) -> None:
        self._frontend = Frontend(config)

    def __call__(self, image: np.ndarray, stamp_ns: int) -> TrackObservations:
        """Track the next image."""
        result = self._frontend.process(image, stamp_ns)
        matches = result.matches
        sigmas_px = np.full(len(result.track_ids), UNMATCHED_SIGMA_PX)
        inflated_sigmas_px = np.hypot(matches.sigmas_px, SIGMA_FLOOR_PX)
        sigmas_px[matches.indices[:, 1]] = inflated_sigmas_px / np.sqrt(matches.confidences)
        return TrackObservations(result.track_ids, result.features.keypoints, sigmas_px)


class KltTracker:
    """Pyramidal Lucas-Kanade with a forward-backward check, refilled with Shi-Tomasi corners."""

    SPACING_PX = 8
    SIGMA_PX = 0.5
    MAX_BACKWARD_ERROR_PX = 0.5

    def __init__(self, config: Config) -> None:
        self._max_keypoints, self._next_id = config.max_keypoints, 0
        self._ids, self._points_px = np.zeros(0, int), np.zeros((0, 2), np.float32)
        self._previous_image: np.ndarray | None = None

    def __call__(self, image: np.ndarray, stamp_ns: int = 0) -> TrackObservations:
        """Track the next gray uint8 image."""
        if len(self._ids):
            self._propagate_tracks(image)
        if len(self._ids) < self._max_keypoints:
            self._add_corners(image)
        self._previous_image = image
        return TrackObservations(self._ids, self._points_px, np.full(len(self._ids), self.SIGMA_PX))

    def _propagate_tracks(self, image: np.ndarray) -> None:
        previous = self._previous_image
        forward_px, status, _ = cv2.calcOpticalFlowPyrLK(previous, image, self._points_px, None)
        backward_px = cv2.calcOpticalFlowPyrLK(image, previous, forward_px, None)[0]
        errors_px = np.linalg.norm(backward_px - self._points_px, axis=1)
        is_inside = ((forward_px > 1) & (forward_px < np.array(image.shape[::-1]) - 2)).all(1)
        is_tracked = (status[:, 0] > 0) & (errors_px < self.MAX_BACKWARD_ERROR_PX) & is_inside
        self._ids, self._points_px = self._ids[is_tracked], forward_px[is_tracked]

    def _add_corners(self, image: np.ndarray) -> None:
        mask = np.full_like(image, 255)
        for x, y in self._points_px.round().astype(int).tolist():
            cv2.circle(mask, (x, y), self.SPACING_PX, 0, -1)
        capacity = self._max_keypoints - len(self._ids)
        corners = cv2.goodFeaturesToTrack(image, capacity, 0.01, self.SPACING_PX, mask=mask)
        if corners is not None:
            self._ids = np.r_[self._ids, self._next_id + np.arange(len(corners))]
            self._points_px = np.r_[self._points_px, corners[:, 0]]
            self._next_id += len(corners)


class OrbTracker:
    """As ORB-SLAM tracks: near the last position, by distance and ratio, with a sigma per octave.

    A track survives a few frames in which its corner is not detected.
    """

    SEARCH_RADIUS_PX = 100
    MAX_HAMMING_DISTANCE = 50
    MAX_DISTANCE_RATIO = 0.8
    MAX_UNOBSERVED_FRAMES = 4
    SCALE_FACTOR = 1.2

    def __init__(self, config: Config) -> None:
        self._orb = cv2.ORB_create(config.max_keypoints, self.SCALE_FACTOR, fastThreshold=7)
        self._next_id = 0
        self._ids, self._frames_since_observed = np.zeros((2, 0), int)
        self._points_px = np.zeros((0, 2), np.float32)
        self._descriptors = np.zeros((0, 32), np.uint8)

    def __call__(self, image: np.ndarray, stamp_ns: int = 0) -> TrackObservations:
        """Track the next gray uint8 image."""
        keypoints, descriptors = self._orb.detectAndCompute(image, None)
        if descriptors is None:
            return TrackObservations(self._ids[:0], self._points_px[:0], np.zeros(0))
        scales = self.SCALE_FACTOR ** np.array([keypoint.octave for keypoint in keypoints])
        # OpenCV scales a level's pixels about their corner, which shifts the coarse ones.
        points_px = (cv2.KeyPoint_convert(keypoints) + (scales[:, None] - 1) / 2).astype(np.float32)
        ids = self._next_id + np.arange(len(descriptors))
        self._next_id += len(descriptors)
        is_occluded = self._frames_since_observed < self.MAX_UNOBSERVED_FRAMES
        for track_index, keypoint_index in self._match_tracks(points_px, descriptors).items():
            ids[keypoint_index], is_occluded[track_index] = self._ids[track_index], False
        self._ids = np.r_[ids, self._ids[is_occluded]]
        self._frames_since_observed = np.r_[
            np.zeros_like(ids), self._frames_since_observed[is_occluded] + 1
        ]
        self._points_px = np.r_[points_px, self._points_px[is_occluded]]
        self._descriptors = np.r_[descriptors, self._descriptors[is_occluded]]
        return TrackObservations(ids, points_px, scales)

    def _match_tracks(self, points_px: np.ndarray, descriptors: np.ndarray) -> dict[int, int]:
        """Map track indices to keypoint indices."""
        if not len(self._ids):
            return {}
        distances_px = np.hypot(*(points_px.T[..., None] - self._points_px.T[:, None]))
        mask = (distances_px < self.SEARCH_RADIUS_PX).view(np.uint8)
        nearest = cv2.BFMatcher(cv2.NORM_HAMMING).knnMatch(descriptors, self._descriptors, 2, mask)
        matches = [
            best
            for best, *others in filter(None, nearest)
            if best.distance <= self.MAX_HAMMING_DISTANCE
            and all(best.distance < self.MAX_DISTANCE_RATIO * m.distance for m in others)
        ]
        # Where several keypoints match one track, the closest comes last and wins.
        return {m.trainIdx: m.queryIdx for m in sorted(matches, key=lambda m: -m.distance)}


TRACKERS: dict[str, Callable[[Config], Callable[[np.ndarray, int], TrackObservations]]] = {
    "learned": LearnedTracker,
    "orb": OrbTracker,
    "klt": KltTracker,
}
