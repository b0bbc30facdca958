"""Camera estimates as poses of the robot's base in the `odom` frame (REP 103 and REP 105)."""

from dataclasses import replace

import cv2
import numpy as np

from feature_frontend.geometry.rotation import invert_pose, make_cross_matrix, make_pose
from feature_frontend.odometry.estimates import Estimate, Status
from feature_frontend.utils.timestamps import NS_PER_S

# An optical frame (x right, y down, z forward) in a body frame (x forward, y left, z up).
OPTICAL_IN_BODY = make_pose(np.array([[0.0, 0, 1], [-1, 0, 0], [0, -1, 0]]), np.zeros(3))
# Reported for translations of unknown scale, so that no filter takes them for meters.
UNKNOWN_SCALE_VARIANCE = 1e6
MAX_EXTRAPOLATION_S = 0.2


class OdomFrameConverter:
    """Moves estimates from the camera to the base, and from the estimator's world to `odom`.

    `odom` starts at the base's first pose. It is continuous, as REP 105 requires: where the
    estimate may jump, the world is attached to `odom` anew.

    Args:
        is_gravity_aligned: The estimator's z axis points up, and so must that of `odom`.
    """

    def __init__(self, is_gravity_aligned: bool) -> None:
        self._is_gravity_aligned = is_gravity_aligned
        self._camera_in_base = OPTICAL_IN_BODY
        self._world_in_odom: np.ndarray | None = None
        self._previous: Estimate | None = None

    def set_camera_pose(self, camera_in_base: np.ndarray) -> None:
        """Set the 4x4 pose of the camera's optical frame in the base frame."""
        if not np.array_equal(camera_in_base, self._camera_in_base):
            self._camera_in_base = camera_in_base
            self._world_in_odom = None

    def convert(self, estimate: Estimate) -> Estimate:
        """Return `estimate` with its pose and landmarks in `odom`, and its twist in the base."""
        camera_in_base = self._camera_in_base.copy()
        if not estimate.is_metric:
            camera_in_base[:3, 3] = 0  # An offset in meters cannot be added to unscaled positions.
        base_in_world = estimate.pose @ invert_pose(camera_in_base)
        if self._world_in_odom is None or estimate.status is Status.RECOVERED:
            self._world_in_odom = self._attach_world(base_in_world, estimate.stamp_ns)
        world_rotation, world_translation = self._world_in_odom[:3, :3], self._world_in_odom[:3, 3]

        # A rotation of the camera also moves the base, which is at the end of a lever arm.
        lever_arm = base_in_world[:3, 3] - estimate.pose[:3, 3]
        pose_jacobian = np.kron(np.eye(2), world_rotation)
        pose_jacobian[:3, 3:] = -world_rotation @ make_cross_matrix(lever_arm)
        adjoint = np.kron(np.eye(2), camera_in_base[:3, :3])
        adjoint[:3, 3:] = make_cross_matrix(camera_in_base[:3, 3]) @ camera_in_base[:3, :3]
        scale_covariance = np.zeros((6, 6))
        if not estimate.is_metric:
            scale_covariance[:3, :3] = UNKNOWN_SCALE_VARIANCE * np.eye(3)

        self._previous = replace(
            estimate,
            pose=self._world_in_odom @ base_in_world,
            covariance=pose_jacobian @ estimate.covariance @ pose_jacobian.T + scale_covariance,
            twist=adjoint @ estimate.twist,
            twist_covariance=adjoint @ estimate.twist_covariance @ adjoint.T + scale_covariance,
            landmarks=estimate.landmarks @ world_rotation.T + world_translation,
        )
        return self._previous

    def _attach_world(self, base_in_world: np.ndarray, stamp_ns: int) -> np.ndarray:
        """Return the world's pose in `odom` that puts the base where it is expected."""
        base_in_odom = self._predict_base_pose(stamp_ns)
        rotation = base_in_odom[:3, :3] @ base_in_world[:3, :3].T
        if self._is_gravity_aligned:  # The closest rotation about the vertical.
            yaw = np.arctan2(rotation[1, 0] - rotation[0, 1], rotation[0, 0] + rotation[1, 1])
            rotation = cv2.Rodrigues(np.array([0.0, 0.0, yaw]))[0]
        return make_pose(rotation, base_in_odom[:3, 3] - rotation @ base_in_world[:3, 3])

    def _predict_base_pose(self, stamp_ns: int) -> np.ndarray:
        if self._previous is None:
            return np.eye(4)
        elapsed_s = (stamp_ns - self._previous.stamp_ns) / NS_PER_S
        motion = self._previous.twist * np.clip(elapsed_s, 0, MAX_EXTRAPOLATION_S)
        return self._previous.pose @ make_pose(cv2.Rodrigues(motion[3:])[0], motion[:3])
