"""What the tracker takes, tries and returns for one frame."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from feature_frontend.config import Config
from feature_frontend.geometry.camera import Camera
from feature_frontend.image.preprocessing import ResizeTransform
from feature_frontend.results import State
from feature_frontend.tracking.graph_runner import FrameInput, GraphOutput
from feature_frontend.tracking.keyframe import Keyframe
from feature_frontend.tracking.tables import Correspondences, FeatureSet


@dataclass(frozen=True)
class Frame:
    """One image with all that tracking needs to know about it."""

    id: int
    stamp_ns: int
    input: FrameInput
    transform: ResizeTransform
    camera: Camera | None
    mask: np.ndarray | None
    config: Config
    is_on_demand: bool


class TrackingHypothesis(NamedTuple):
    """One attempt to find a keyframe's tracks in a frame."""

    keyframe: Keyframe
    output: GraphOutput
    correspondences: Correspondences
    state: State
    fixed_points: np.ndarray | None  # (K, 2) confirmed as fixed to the camera


class TrackingResult(NamedTuple):
    """One tracked frame, in working pixels."""

    features: FeatureSet  # The tracked points come first.
    track_ids: np.ndarray
    keyframe: Keyframe  # The one that was matched against; the frame's own if there was none.
    correspondences: Correspondences
    state: State
    is_keyframe: bool
    networks_ran: bool
    right_positions: np.ndarray | None  # (3, N) x, y, and 1 where it was found
