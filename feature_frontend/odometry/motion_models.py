"""Predictions of the pose. 6-vectors list the rotation first, as in GTSAM."""

import gtsam
import numpy as np
from gtsam.symbol_shorthand import B, V

from feature_frontend.geometry.rig import ImuNoise
from feature_frontend.odometry.imu import ImuInterval, Preintegrator
from feature_frontend.odometry.window import GRAVITY_KEY, IMU_CORRECTION_KEY, SlidingWindow, State

VELOCITY_DECAY_S = 0.3
ANGULAR_VELOCITY_SIGMA_RAD_S = 1.5
LINEAR_VELOCITY_SIGMA_PER_S = 0.5  # Relative to the median landmark distance.
POSE_NOISE_RAD = 3e-4  # Of a pose relative to its landmarks.
GYROSCOPE_SAMPLE_SIGMA_RAD_S = 0.005


def get_velocity_sigmas(window: SlidingWindow) -> np.ndarray:
    """Return the (6,) sigmas of a velocity that is not measured."""
    linear_sigma = LINEAR_VELOCITY_SIGMA_PER_S / window.table.median_inverse_distance
    return np.repeat([ANGULAR_VELOCITY_SIGMA_RAD_S, linear_sigma], 3)


def get_pose_noise(window: SlidingWindow) -> np.ndarray:
    """Return the (6,) sigmas of a tracked pose relative to its landmarks."""
    return POSE_NOISE_RAD * np.repeat([1, 1 / window.table.median_inverse_distance], 3)


def extrapolate_pose(
    window: SlidingWindow, pose: gtsam.Pose3, twist: np.ndarray, elapsed_s: float
) -> tuple[gtsam.Pose3, np.ndarray]:
    """Return the pose after `elapsed_s` at a decaying velocity, and its (6,) variances."""
    effective_s = VELOCITY_DECAY_S * np.tanh(elapsed_s / VELOCITY_DECAY_S)
    speeds = np.linalg.norm(twist.reshape(2, 3), axis=1).repeat(3)
    sigmas = np.hypot(get_velocity_sigmas(window) * elapsed_s, speeds * (elapsed_s - effective_s))
    return pose * gtsam.Pose3.Expmap(twist * effective_s), sigmas**2


class InertialPredictor:
    """Integrates the IMU from the window's newest keyframe. Each keyframe needs a new predictor.

    Attributes:
        preintegrator: The measurements since the keyframe.
    """

    def __init__(self, window: SlidingWindow, noise: ImuNoise | None) -> None:
        index, covariances = window.newest_index, window.covariances
        self._window, self._keyframe, self._noise = window, window.states[index], noise
        self.preintegrator = Preintegrator(noise, self._keyframe.bias)

        # The largest variance of each vector stands for all of its components.
        bias_variances = covariances[B(index)].diagonal()
        correction_variances = covariances[IMU_CORRECTION_KEY].diagonal()
        self._velocity_variance = covariances[V(index)].diagonal().max()
        self._acceleration_variance = (
            bias_variances[:3].max() + covariances[GRAVITY_KEY].diagonal().max()
        )
        self._gyroscope_variance = bias_variances[3:].max()
        self._mounting_variance, self._delay_variance = (
            correction_variances[:3].max(),
            correction_variances[3],
        )
        self._pose_noise = get_pose_noise(window)

    def predict_state(self, interval: ImuInterval) -> tuple[State, np.ndarray]:
        """Integrate `interval`, and return the body's state and the (6,) variances of its pose."""
        self.preintegrator.integrate(interval)
        keyframe, gravity = self._keyframe, self._window.gravity
        measurements = self.preintegrator.measurements
        elapsed_s = measurements.deltaTij()
        weightless = measurements.predict(
            gtsam.NavState(keyframe.pose, keyframe.velocity), keyframe.bias
        )
        state = State(
            gtsam.Pose3(weightless.attitude(), weightless.position() + gravity * elapsed_s**2 / 2),
            weightless.velocity() + gravity * elapsed_s,
            keyframe.bias,
            interval.final_angular_velocity - keyframe.bias.gyroscope(),
        )

        rate_change = state.angular_velocity - keyframe.angular_velocity
        velocity_change = state.velocity - keyframe.velocity
        rotation = gtsam.Rot3.Logmap(measurements.deltaRij())
        rotation_variance = (
            self._gyroscope_variance * elapsed_s**2
            + self._mounting_variance * (rotation @ rotation)
            + self._delay_variance * (rate_change @ rate_change)
        )
        position_variance = (
            self._velocity_variance * elapsed_s**2
            + self._acceleration_variance * elapsed_s**4 / 4
            + self._delay_variance * (velocity_change @ velocity_change)
        )
        noise_variances = measurements.preintMeasCov().diagonal()[:6] + self._pose_noise**2
        return state, noise_variances + np.repeat([rotation_variance, position_variance], 3)

    def compute_twist_variances(self) -> np.ndarray:
        """Return the (6,) variances of the velocity at the end of the integrated time."""
        elapsed_s = self.preintegrator.measurements.deltaTij()
        angular_variance = self._gyroscope_variance + GYROSCOPE_SAMPLE_SIGMA_RAD_S**2
        linear_variance = self._velocity_variance + self._acceleration_variance * elapsed_s**2
        return np.repeat([angular_variance, linear_variance], 3)

    def discard_measurements(self) -> None:
        """Replace the measurements since the keyframe by a gap, as after a saturated sample."""
        duration_s = self.preintegrator.measurements.deltaTij()
        force_at_rest = -self._keyframe.pose.rotation().unrotate(self._window.gravity)
        self.preintegrator = Preintegrator(self._noise, self._keyframe.bias)
        self.preintegrator.integrate_gap(force_at_rest, np.zeros(3), duration_s)
