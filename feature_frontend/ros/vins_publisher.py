"""The feature tracker topics of VINS-Mono and VINS-Fusion."""

from typing import Any

import numpy as np
from geometry_msgs.msg import Point32
from sensor_msgs.msg import ChannelFloat32, PointCloud
from std_msgs.msg import Bool

from feature_frontend.backends.vins import VinsTrackSelector
from feature_frontend.results import Result
from feature_frontend.ros.conversion import make_header, to_ros_array
from feature_frontend.sources import SensorFrame


class VinsPublisher:
    """Publishes on `node` for VINS-Fusion if `fusion` is true, else for VINS-Mono."""

    def __init__(self, node: Any, fusion: bool) -> None:
        self._selector = VinsTrackSelector(fusion)
        self._cloud_publisher = node.create_publisher(PointCloud, "feature_tracker/feature", 1000)
        restart_topic = "vins_restart" if fusion else "feature_tracker/restart"
        self._restart_publisher = node.create_publisher(Bool, restart_topic, 10)

    def publish(self, sensor_frame: SensorFrame, image: np.ndarray, result: Result) -> None:
        """Publish a restart and the frame's tracks, if they are due and there is a subscriber.

        Raises:
            InputError: If the result has no rays.
        """
        if not self._cloud_publisher.get_subscription_count():
            return
        if self._selector.needs_restart(result):
            self._restart_publisher.publish(Bool(data=True))
        if (cloud := self._selector.update(result)) and len(cloud.points):
            header = make_header(result.stamp_ns, sensor_frame.tf_frame_id)
            points = [Point32(x=x, y=y, z=1.0) for x, y in cloud.points.tolist()]
            channels = [
                ChannelFloat32(name=name, values=to_ros_array(values))
                for name, values in cloud.channels.items()
            ]
            self._cloud_publisher.publish(
                PointCloud(header=header, points=points, channels=channels)
            )
