"""IMU samples: resampling between frames, and preintegration."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from dataclasses import astuple, dataclass

import gtsam
import numpy as np

from feature_frontend.geometry.rig import ImuNoise
from feature_frontend.odometry.observations import cross_columns
from feature_frontend.sources.imu import ImuSample, stack_imu_samples
from feature_frontend.utils.timestamps import NS_PER_S

GRAVITY_M_S2 = 9.81
DEFAULT_NOISE = ImuNoise(3e-4, 3e-5, 4e-3, 1e-3)  # A consumer MEMS IMU.
# Allan variances are measured at rest. They exclude scale and axis errors, and vibration.
NOISE_INFLATION = ImuNoise(4.0, 4.0, 2.0, 4.0)
MAX_SAMPLE_PERIOD_S = 0.1  # A longer interval is a gap in the data.
GAP_NOISE = ImuNoise(1.0, 0.0, 4.0, 0.0)  # The unknown motion during a gap.
MAX_BUFFERED_SAMPLES = 20_000


@dataclass(frozen=True)
class ImuInterval:
    """The measurements from one frame to the next, as S steps of constant value.

    Attributes:
        durations_s: (S,) length of each step.
        angular_velocities: (S, 3) rad/s.
        accelerations: (S, 3) specific force in m/s².
        is_gap: (S,) whether the step has no sample nearby.
        final_angular_velocity: (3,) at the frame.
        final_acceleration: (3,) at the frame.
    """

    durations_s: np.ndarray
    angular_velocities: np.ndarray
    accelerations: np.ndarray
    is_gap: np.ndarray
    final_angular_velocity: np.ndarray
    final_acceleration: np.ndarray


class ImuBuffer:
    """The samples that have not been integrated yet. All timestamps are on the IMU's clock."""

    def __init__(self) -> None:
        self._samples: list[ImuSample] = []

    def __len__(self) -> int:
        return len(self._samples)

    def extend(self, samples: Iterable[ImuSample]) -> None:
        """Append samples. Repeated, reordered and non-finite samples are ignored."""
        for sample in samples:
            if not np.isfinite(sum(sample.angular_velocity) + sum(sample.linear_acceleration)):
                continue
            if self._samples and sample.stamp_ns < self._samples[-1].stamp_ns - NS_PER_S:
                self._samples.clear()  # The clock was reset, as when a bag loops.
            if not self._samples or sample.stamp_ns > self._samples[-1].stamp_ns:
                self._samples.append(sample)
        del self._samples[:-MAX_BUFFERED_SAMPLES]

    def covers(self, stamp_ns: int) -> bool:
        """Return whether a sample at or after `stamp_ns` has arrived."""
        return bool(self._samples) and self._samples[-1].stamp_ns >= stamp_ns

    def pop_interval(self, start_ns: int, end_ns: int) -> ImuInterval:
        """Interpolate the samples over an interval, and discard those that precede its end."""
        first = max(bisect_right(self._samples, start_ns, key=_get_stamp_ns) - 1, 0)
        last = bisect_left(self._samples, end_ns, key=_get_stamp_ns)
        stamps_ns, angular_velocities, accelerations = stack_imu_samples(
            self._samples[first : last + 1]
        )
        del self._samples[: max(last - 1, 0)]

        sample_times_s = (stamps_ns - start_ns) / NS_PER_S
        duration_s = (end_ns - start_ns) / NS_PER_S
        is_inside = (sample_times_s > 0) & (sample_times_s < duration_s)
        edges_s = np.array([0, *sample_times_s[is_inside], duration_s])
        midpoints_s = (edges_s[:-1] + edges_s[1:]) / 2
        query_times_s = np.append(midpoints_s, duration_s)
        channels = np.hstack([angular_velocities, accelerations]).T
        values = np.array([np.interp(query_times_s, sample_times_s, row) for row in channels]).T
        sample_periods_s = np.diff(sample_times_s, prepend=-np.inf, append=np.inf)
        is_gap = (
            sample_periods_s[np.searchsorted(sample_times_s, midpoints_s)] > MAX_SAMPLE_PERIOD_S
        )
        rates, forces = values[:, :3], values[:, 3:]
        return ImuInterval(np.diff(edges_s), rates[:-1], forces[:-1], is_gap, rates[-1], forces[-1])


def _get_stamp_ns(sample: ImuSample) -> int:
    return sample.stamp_ns


class Preintegrator:
    """GTSAM's preintegration without gravity, which is a variable of the window."""

    def __init__(self, noise: ImuNoise | None, bias: gtsam.imuBias.ConstantBias) -> None:
        densities = np.multiply(astuple(noise or DEFAULT_NOISE), astuple(NOISE_INFLATION))
        self._noise = noise = ImuNoise(*densities)
        self._parameters = gtsam.PreintegrationCombinedParams(np.zeros(3))
        self._parameters.setIntegrationCovariance(1e-9 * np.eye(3))
        self._parameters.setBiasOmegaCovariance(_to_covariance(noise.gyroscope_random_walk))
        self._parameters.setBiasAccCovariance(_to_covariance(noise.accelerometer_random_walk))
        self._set_white_noise(noise)
        self.measurements = gtsam.PreintegratedCombinedMeasurements(self._parameters, bias)

    def integrate(self, interval: ImuInterval) -> None:
        """Add the steps of `interval`."""
        # GTSAM applies a step's acceleration in the body frame at its start, not at its midpoint.
        half_rotations = interval.angular_velocities.T * interval.durations_s / 2
        half_rotations[:, interval.is_gap] = 0
        corrections = cross_columns(half_rotations, interval.accelerations.T).T
        steps = zip(
            interval.accelerations + corrections,
            interval.angular_velocities,
            interval.durations_s.tolist(),
            interval.is_gap.tolist(),
        )
        for acceleration, angular_velocity, duration_s, is_gap in steps:
            if is_gap:
                self.integrate_gap(acceleration, angular_velocity, duration_s)
            else:
                self.measurements.integrateMeasurement(acceleration, angular_velocity, duration_s)

    def integrate_gap(
        self, acceleration: np.ndarray, angular_velocity: np.ndarray, duration_s: float
    ) -> None:
        """Add a step whose motion is only a guess, with a covariance to match."""
        self._set_white_noise(GAP_NOISE)
        for _ in range(2):  # One step would correlate the position and velocity errors perfectly.
            self.measurements.integrateMeasurement(acceleration, angular_velocity, duration_s / 2)
        self._set_white_noise(self._noise)

    def _set_white_noise(self, noise: ImuNoise) -> None:
        self._parameters.setGyroscopeCovariance(_to_covariance(noise.gyroscope_noise_density))
        self._parameters.setAccelerometerCovariance(
            _to_covariance(noise.accelerometer_noise_density)
        )


def _to_covariance(density: float) -> np.ndarray:
    return density**2 * np.eye(3)
