"""The odometry: results and IMU samples in, one pose per frame out."""

from collections import deque
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from feature_frontend.errors import InputError, require_extra

with require_extra("gtsam"):
    import gtsam  # noqa: F401  # Before the modules that need it, to name the missing extra.

from feature_frontend.geometry.rig import CameraRig, ImuCalibration
from feature_frontend.odometry.estimates import Estimate, Status
from feature_frontend.odometry.imu import ImuBuffer
from feature_frontend.odometry.imu_validation import ImuValidator
from feature_frontend.odometry.initialization import Initializer
from feature_frontend.odometry.observations import Observations, extract_observations
from feature_frontend.odometry.tracker import Frame, LocalEstimate, PoseTracker
from feature_frontend.odometry.world_frame import WorldFrame
from feature_frontend.results import Result
from feature_frontend.sources.imu import ImuSample
from feature_frontend.utils import blas
from feature_frontend.utils.timestamps import NS_PER_S

IMU_TIMEOUT_S = 1.0  # How long a result waits for the IMU samples that cover it.
GRAVITY_ALIGNMENT_S = 1.0  # How long the first estimates are withheld while gravity converges.


class Odometry:
    """Sliding-window odometry for a stereo, RGB-D or single camera, with an optional IMU.

    Each method returns the estimates that have become available, in order. They depend only on
    the sequence of results and the sequence of samples, not on how the two are interleaved. Calls
    must not overlap.

    Attributes:
        status: That of the last estimate, or INITIALIZING before the first.
    """

    def __init__(self, use_imu: bool = False) -> None:
        self.status = Status.INITIALIZING
        self._use_imu = use_imu
        self._imu_buffer, self._imu_validator = ImuBuffer(), ImuValidator()
        self._queued_results: deque[tuple[Result, Observations]] = deque()
        self._rig: CameraRig | None = None
        self._imu: ImuCalibration | None = None
        self._last_frame: Frame | None = None
        self._last_frame_id = 0
        self._has_depth_sensor = False
        self._initializer: Initializer | None = None
        self._tracker: PoseTracker | None = None
        self._world = WorldFrame()
        self._withheld: list[LocalEstimate] = []

    def add_result(self, result: Result) -> list[Estimate]:
        """Process one frame, as soon as the IMU samples up to its timestamp have been added.

        Args:
            result: The front-end's output. It needs rays, and a `rig` to use an IMU.

        Raises:
            InputError: The calibration, the IMU's pose or its samples are missing, or the samples
                have the wrong units or contradict the images. The frame is dropped, and the
                object remains usable.
        """
        observations = extract_observations(result)
        if self._use_imu and not (result.rig and result.rig.imu):
            raise InputError(
                "odometry with an IMU needs the transform between the IMU and the camera; give a "
                "calibration that has it, such as Kalibr's T_cam_imu, or publish it on /tf_static"
            )
        self._queued_results.append((result, observations))
        return self._process_queue()

    def add_imu(self, samples: Iterable[ImuSample]) -> list[Estimate]:
        """Add samples in the IMU's own frame and clock. Raises as `add_result` does."""
        if not self._use_imu:
            return []
        self._imu_buffer.extend(samples)
        return self._process_queue()

    def flush(self) -> list[Estimate]:
        """Return the remaining estimates at the end of the input. Raises as `add_result` does."""
        return self._process_queue(is_final=True) + self._release_withheld()

    def _process_queue(self, is_final: bool = False) -> list[Estimate]:
        estimates, queue = [], self._queued_results
        while queue and (is_final or self._is_ready(queue[0][0])):
            try:
                with blas.single_threaded():
                    estimates += self._process_result(*queue.popleft())
            except InputError:
                self._withheld.clear()  # The window has integrated invalid samples.
                self._discard_window()
                raise
        return estimates

    def _is_ready(self, result: Result) -> bool:
        if not self._use_imu or self._imu_buffer.covers(_to_imu_clock(result, result.stamp_ns)):
            return True
        waited_ns = self._queued_results[-1][0].stamp_ns - result.stamp_ns
        return not 0 <= waited_ns <= IMU_TIMEOUT_S * NS_PER_S

    def _process_result(self, result: Result, observations: Observations) -> list[Estimate]:
        estimates = []
        last_frame = self._last_frame
        if last_frame and result.stamp_ns == last_frame.stamp_ns:
            return []
        # After a restart of the clock or of the front-end, track ids no longer mean the same.
        is_restart = last_frame is not None and (
            result.stamp_ns < last_frame.stamp_ns or result.frame_id < self._last_frame_id
        )
        # The first depths end a monocular window, whose scale may be arbitrary.
        has_depths = result.features.depths is not None or observations.count_distances() > 0
        if is_restart or result.rig != self._rig or (has_depths and not self._has_depth_sensor):
            estimates += self._restart(result)
        self._has_depth_sensor |= has_depths
        frame = self._create_frame(result, observations)

        local = self._tracker.track(frame) if self._tracker else None
        if local and not np.isfinite(local.covariance).all():  # The optimization has diverged.
            local, self._withheld = None, []
            self._discard_window()
        if local:
            estimates += self._emit(local)
            if local.status != Status.LOST:
                self._initializer = None
                return estimates
        elif self.status != Status.INITIALIZING:
            estimates.append(self._world.hold_pose(frame.stamp_ns))
        return estimates + self._initialize(frame)

    def _restart(self, result: Result) -> list[Estimate]:
        estimates = self._release_withheld()
        self._rig, self._imu = result.rig, result.rig.imu if result.rig and self._use_imu else None
        self._last_frame = None
        self._discard_window()
        return estimates

    def _discard_window(self) -> None:
        self._tracker = self._initializer = None
        if self.status != Status.INITIALIZING:
            self.status = Status.LOST

    def _create_frame(self, result: Result, observations: Observations) -> Frame:
        previous, interval = self._last_frame, None
        if self._use_imu:
            if not len(self._imu_buffer):
                raise InputError(
                    "odometry with an IMU received no IMU samples; check the IMU's topic, and "
                    "write a result bag with `run --imu`"
                )
            start_ns = previous.stamp_ns if previous else result.stamp_ns
            interval = self._imu_buffer.pop_interval(
                _to_imu_clock(result, start_ns), _to_imu_clock(result, result.stamp_ns)
            )
        frame = self._last_frame = Frame(result.stamp_ns, observations, interval)
        self._last_frame_id = result.frame_id
        if interval and previous:
            self._imu_validator.validate(interval, previous.observations, observations)
        return frame

    def _initialize(self, frame: Frame) -> list[Estimate]:
        """Try to start a new window. After a loss, it continues from the extrapolated pose."""
        if self._initializer is None:
            distance = (
                1 / self._tracker.window.table.median_inverse_distance if self._tracker else 1
            )
            self._initializer = Initializer(self._imu, distance)
        initial = self._initializer.add_frame(frame, self._has_depth_sensor)
        if initial is None:
            return []

        self._tracker, local_estimates = self._initializer.replay_frames(initial)
        self._initializer = None
        if self.status == Status.INITIALIZING:
            self._withheld = local_estimates[:-1]
            return self._emit(local_estimates[-1])
        self._world.attach_window(local_estimates[0])
        return []

    def _emit(self, local: LocalEstimate) -> list[Estimate]:
        self._withheld.append(local)
        is_aligning = self.status == Status.INITIALIZING and self._imu is not None
        withheld_s = (local.stamp_ns - self._withheld[0].stamp_ns) / NS_PER_S
        if is_aligning and withheld_s < GRAVITY_ALIGNMENT_S and local.status != Status.LOST:
            return []
        return self._release_withheld()

    def _release_withheld(self) -> list[Estimate]:
        if not self._withheld:
            return []
        assert self._tracker is not None
        window = self._tracker.window
        if self.status == Status.INITIALIZING:
            self._world.set_origin(self._withheld[0].pose, window)
        self._world.align_to_gravity(window)
        estimates = []
        for local in self._withheld:
            is_recovered = local.status == Status.TRACKING and self.status in (
                Status.INERTIAL,
                Status.LOST,
            )
            self.status = Status.RECOVERED if is_recovered else local.status
            is_metric = self._has_depth_sensor or self._use_imu
            estimates.append(self._world.convert(replace(local, status=self.status), is_metric))
        self._withheld = []
        return estimates


def _to_imu_clock(result: Result, stamp_ns: int) -> int:
    assert result.rig is not None and result.rig.imu is not None
    return stamp_ns - round(result.rig.imu.time_offset_s * NS_PER_S)
