"""The odometry node: `features`, `rig` and `imu` in; poses, a path and landmarks out."""

import logging
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from diagnostic_msgs.msg import DiagnosticStatus
from feature_frontend_msgs.msg import CameraRig as CameraRigMessage
from feature_frontend_msgs.msg import Features
from std_srvs.srv import Trigger

from feature_frontend import messages
from feature_frontend.config import Config, OdometryNodeSettings, select_settings
from feature_frontend.errors import InputError
from feature_frontend.geometry.rig import CameraRig
from feature_frontend.geometry.transform_tree import TransformTree
from feature_frontend.odometry.estimates import Estimate, Status
from feature_frontend.odometry.estimator import Odometry
from feature_frontend.ros import parameters
from feature_frontend.ros.adaptive_subscription import AdaptiveSubscription
from feature_frontend.ros.base_node import BaseNode
from feature_frontend.ros.diagnostics import make_status
from feature_frontend.ros.odometry_frames import OPTICAL_IN_BODY, OdomFrameConverter
from feature_frontend.ros.odometry_publisher import OdometryPublisher
from feature_frontend.ros.subscriptions import CHECK_PERIOD_S, subscribe_to_imu
from feature_frontend.sources.imu import ImuSample
from feature_frontend.streaming.health import DIAGNOSTIC_TTL_S, HealthMonitor
from feature_frontend.utils.timestamps import get_stamp_ns

FEATURES_HISTORY_DEPTH = 100
RIG_HISTORY_DEPTH = 10
RIG_TIMEOUT_FRAMES = 50
# A camera's first images may precede its CameraInfo and the first IMU sample.
STARTUP_FRAMES = 5


class OdometryNode(BaseNode):
    """Runs the reference back-end on one front-end node's output; see docs/ros.md.

    Raises:
        InputError: A setting is invalid.
    """

    def __init__(self) -> None:
        super().__init__("feature_odometry")
        config = select_settings(Config, self.given_settings)
        self._settings = select_settings(OdometryNodeSettings, self.given_settings)
        parameters.declare_settings(self, config, ["imu"])
        parameters.declare_settings(self, self._settings)
        self._uses_imu = config.imu
        self._health = HealthMonitor()
        self._publisher = OdometryPublisher(self, self._settings)
        self._reset_estimator()

        self._transforms = TransformTree()
        self._static_frames: set[str] = set()
        self._camera_frame = ""
        self._rig: CameraRig | None = None
        self._pending_rigs: deque[CameraRigMessage] = deque(maxlen=RIG_HISTORY_DEPTH)
        self._pending_features: deque[Features] = deque()
        self._last_frame_id: int | None = None

        self.subscribe_to_static_transforms(self._add_transforms)
        self._imu = subscribe_to_imu(self) if config.imu else None
        self._rigs = AdaptiveSubscription(
            self,
            [self.resolve_topic_name("rig")],
            {messages.RIG_TYPE: CameraRigMessage},
            None,
            RIG_HISTORY_DEPTH,
            accepts_latched=True,
        )
        self._features = AdaptiveSubscription(
            self,
            [self.resolve_topic_name("features")],
            {messages.FEATURES_TYPE: Features},
            self._add_features,
            FEATURES_HISTORY_DEPTH,
        )
        self.create_service(Trigger, "reset_odometry", self._serve_reset)
        self.create_steady_timer(CHECK_PERIOD_S, self._check_inputs)
        self.publish_diagnostics(self._get_status)
        parameters.handle_parameter_changes(self)

    def _reset_estimator(self) -> None:
        self._odometry = Odometry(self._uses_imu)
        self._converter = OdomFrameConverter(is_gravity_aligned=self._uses_imu)
        self._last_estimate: Estimate | None = None
        self._last_estimate_s = 0.0  # on the monotonic clock
        self._publisher.clear_path()

    def _serve_reset(self, *_: Any) -> Trigger.Response:
        self._reset_estimator()
        return Trigger.Response(success=True, message="the next pose starts a new odom frame")

    def _add_transforms(self, message: Any) -> None:
        for transform in message.transforms:
            self._transforms.add_transform(transform)
            frames = transform.header.frame_id, transform.child_frame_id
            self._static_frames.update(frame.lstrip("/") for frame in frames)

    def _add_features(self, message: Features) -> None:
        if self._last_frame_id is not None:
            self._health.counts["missed"] += max(message.frame_id - self._last_frame_id - 1, 0)
        self._last_frame_id = message.frame_id
        self._pending_features.append(message)
        self._process_inputs()

    def _check_inputs(self) -> None:
        had_publisher = self._features.has_publisher
        for subscription in filter(None, (self._features, self._rigs, self._imu)):
            subscription.match_publisher_qos()
        self._process_inputs()
        # The executor may not report the messages that a departed publisher left in the history.
        for message in self._features.take_messages():
            self._add_features(message)
        if had_publisher and not self._features.has_publisher:  # The end of a replay.
            self._run_estimator(self._odometry.flush)

    def _process_inputs(self) -> None:
        if self._imu:
            samples = [ImuSample.from_message(message) for message in self._imu.take_messages()]
            self._run_estimator(self._odometry.add_imu, samples)
        # A frame without rays has no rig, so a message without cameras adds nothing.
        self._pending_rigs.extend(rig for rig in self._rigs.take_messages() if rig.cameras)
        while self._pending_features:
            message = self._pending_features[0]
            self._update_rig(get_stamp_ns(message))
            if len(message.rays) and self._rig is None:
                if len(self._pending_features) < RIG_TIMEOUT_FRAMES:
                    return  # DDS does not order the messages of two topics.
                error = f"no message on {self._rigs.topic}; publish or replay it with `features`"
                self._health.report_diagnostic("rig", error, logging.ERROR)
            else:
                self._camera_frame = message.header.frame_id
                self._health.counts["frames"] += 1
                result = messages.from_message(message, self._rig if len(message.rays) else None)
                self._run_estimator(self._odometry.add_result, result)
            self._pending_features.popleft()

    def _update_rig(self, stamp_ns: int) -> None:
        """Apply each received rig from the frame that its header names."""
        pending = self._pending_rigs
        # The first, latched rig may have a later stamp than the frames, if the clock restarted.
        while pending and (self._rig is None or get_stamp_ns(pending[0]) <= stamp_ns):
            self._rig = messages.from_rig_message(pending.popleft())

    def _run_estimator(self, method: Callable[..., list[Estimate]], *arguments: object) -> None:
        try:
            for estimate in method(*arguments):
                self._publish_estimate(estimate)
        except InputError as error:
            if self._health.counts["frames"] > STARTUP_FRAMES:
                self._health.report_diagnostic("input", str(error), logging.ERROR)

    def _publish_estimate(self, estimate: Estimate) -> None:
        self._update_camera_pose()
        self._publisher.publish(self._converter.convert(estimate))
        self._last_estimate, self._last_estimate_s = estimate, time.monotonic()
        self._health.counts["poses"] += 1
        if estimate.status in (Status.INERTIAL, Status.LOST):
            source = "the IMU alone" if estimate.status is Status.INERTIAL else "the last velocity"
            message = f"too few landmarks are tracked; the pose follows {source}"
            self._health.report_diagnostic("lost", message)
        if not estimate.is_metric:
            message = "positions have an arbitrary scale; for meters, set `sensor` or `imu`"
            self._health.report_diagnostic("scale", message, logging.INFO)

    def _update_camera_pose(self) -> None:
        """Look up where the camera is on the base. Without that frame, the base is the camera."""
        base_frame, camera_frame = self._settings.base_frame, self._camera_frame
        camera_in_base = self._transforms.find_pose(base_frame, camera_frame)
        if camera_in_base is None:
            if base_frame.lstrip("/") in self._static_frames:
                raise InputError(
                    f"no static transform joins base_frame '{base_frame}' and the camera's frame "
                    f"'{camera_frame}'; publish one on /tf_static, or change base_frame"
                )
            camera_in_base = OPTICAL_IN_BODY
            message = f"'{base_frame}' is not on /tf_static, so it is placed at the camera"
            self._health.report_diagnostic("base_frame", message, logging.INFO)
        self._converter.set_camera_pose(camera_in_base)

    def _get_status(self) -> DiagnosticStatus:
        problems = [(entry.level, entry.message) for entry in self._health.get_active_diagnostics()]
        estimate, state = self._last_estimate, self._odometry.status.name.lower()
        is_stale = estimate and time.monotonic() - self._last_estimate_s > DIAGNOSTIC_TTL_S
        if is_stale or not self._health.counts["frames"]:
            state = f"waiting for {self._features.topic}"
        values = {
            "inliers": estimate.inlier_count if estimate else 0,
            **{name: self._health.counts[name] for name in ("frames", "poses", "missed")},
        }
        return make_status(state, problems, values)
