"""RTAB-Map's input: `rtabmap_msgs/RGBDImage` with features, so that it detects none itself."""

import struct
import zlib
from typing import Any

import numpy as np
from sensor_msgs.msg import CameraInfo, Image

from feature_frontend.errors import InputError
from feature_frontend.frontend import Frontend
from feature_frontend.geometry.camera import Camera
from feature_frontend.geometry.depth import DEFAULT_DEPTH_UNIT_M, to_meters
from feature_frontend.geometry.rig import CameraRig
from feature_frontend.image.preprocessing import Size, to_uint8
from feature_frontend.results import Features, Result
from feature_frontend.ros.conversion import make_header, to_image_msg, to_ros_array
from feature_frontend.sources import SensorFrame

CV_32F = 5
KEYPOINT_SIZE_PX = 16.0
SUPPORTED_ENCODINGS = "mono8", "mono16", "rgb8", "bgr8"  # Both for stereo and with depth.


def compress_descriptors(descriptors: np.ndarray) -> bytes:
    """Encode as `rtabmap::compressData` does. Floats do not compress, so the level is 0."""
    if not len(descriptors):
        return b""
    content = zlib.compress(descriptors.astype("<f4").tobytes(), 0)
    return content + struct.pack("<3i", *descriptors.shape, CV_32F)


class RtabMapPublisher:
    """Publishes `rgbd_image` on `node`, for the results of `frontend`.

    Raises:
        InputError: If `rtabmap_msgs` is missing, or the settings give no depths or descriptors.
    """

    def __init__(self, node: Any, frontend: Frontend) -> None:
        try:
            from rtabmap_msgs import msg
        except ImportError:
            raise InputError(
                "rtabmap_msgs is not installed; run `apt install ros-$ROS_DISTRO-rtabmap-ros`"
            ) from None
        if frontend.config.sensor == "mono":
            raise InputError("RTAB-Map needs depth; set `sensor` to rgbd or stereo")
        if not frontend.config.float_descriptors:
            raise InputError("RTAB-Map needs descriptors; set float_descriptors to true")
        self._types, self._is_stereo = msg, frontend.config.sensor == "stereo"
        self._publisher = node.create_publisher(msg.RGBDImage, "rgbd_image", 5)

    def publish(self, sensor_frame: SensorFrame, image: np.ndarray, result: Result) -> None:
        """Publish one frame, if there is a subscriber and it has its right or depth image.

        Raises:
            InputError: If RTAB-Map cannot use the calibration.
        """
        if not self._publisher.get_subscription_count() or sensor_frame.secondary is None:
            return
        features, rig = result.features, result.rig
        if rig is None or features.rays is None or features.depths is None:
            raise InputError(
                "RTAB-Map needs a calibration; for stereo, rectified images and a baseline too"
            )
        if self._is_stereo and not rig.is_rectified:
            raise InputError("RTAB-Map needs rectified stereo images; subscribe to image_rect")
        header = make_header(result.stamp_ns, sensor_frame.tf_frame_id)
        secondary_image = self._convert_secondary_image(sensor_frame.secondary.load(), rig)
        secondary_size = secondary_image.shape[1], secondary_image.shape[0]
        secondary_camera = rig.cameras[1] if self._is_stereo else rig.camera
        points = features.rays / features.rays[:, 2:] * features.depths[:, None]
        descriptors = np.frombuffer(compress_descriptors(features.descriptors), np.uint8)
        message = self._types.RGBDImage(
            header=header,
            rgb_camera_info=_make_camera_info(rig.camera, result.image_size, header),
            depth_camera_info=_make_camera_info(secondary_camera, secondary_size, header),
            depth=to_image_msg(secondary_image, header),
            key_points=self._make_keypoints(features),
            points=[self._types.Point3f(x=x, y=y, z=z) for x, y, z in points.tolist()],
            descriptors=to_ros_array(descriptors),
        )
        # The camera's own message preserves the map's color.
        if (
            isinstance(sensor_frame.message, Image)
            and sensor_frame.message.encoding in SUPPORTED_ENCODINGS
        ):
            message.rgb = sensor_frame.message
        elif hasattr(sensor_frame.message, "format"):
            message.rgb_compressed = sensor_frame.message
        else:
            message.rgb = to_image_msg(to_uint8(image), header)
        self._publisher.publish(message)

    def _convert_secondary_image(self, image: np.ndarray, rig: CameraRig) -> np.ndarray:
        if self._is_stereo:
            return to_uint8(image)
        unit_m = rig.depth_unit_m or DEFAULT_DEPTH_UNIT_M
        return image if unit_m == DEFAULT_DEPTH_UNIT_M else to_meters(image, unit_m)

    def _make_keypoints(self, features: Features) -> list[Any]:
        return [
            self._types.KeyPoint(
                pt=self._types.Point2f(x=x, y=y),
                size=KEYPOINT_SIZE_PX,
                angle=-1.0,
                response=score,
                class_id=-1,
            )
            for x, y, score in np.c_[features.keypoints, features.scores].tolist()
        ]


def _make_camera_info(camera: Camera, size: Size, header: Any) -> CameraInfo:
    """Describe `camera` scaled to images of `size`."""
    if camera.lens not in ("plumb_bob", "equidistant"):
        raise InputError(f"RTAB-Map has no {camera.lens} camera model; give it rectified images")
    scale = np.divide(size, camera.size or size)
    fx, fy = camera.focal_px * scale
    cx, cy = np.add(camera.centre_px, 0.5) * scale - 0.5
    counts = (4,) if camera.lens == "equidistant" else (5, 8, 14)
    count = next(count for count in counts if not any(camera.distortion[count:]))
    return CameraInfo(
        header=header,
        width=size[0],
        height=size[1],
        distortion_model="rational_polynomial" if count > 5 else camera.lens,
        d=[*camera.distortion, *[0.0] * count][:count],
        k=[fx, 0.0, cx, 0.0, fy, cy, 0.0, 0.0, 1.0],
        r=np.eye(3).ravel(),
        p=[fx, 0.0, cx, -fx * camera.baseline_m, 0.0, fy, cy, 0.0, 0.0, 0.0, 1.0, 0.0],
    )
