"""One camera of a ROS 1 or ROS 2 bag; on request also its right or depth images and its IMU."""

import logging
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from feature_frontend.errors import InputError, format_error
from feature_frontend.image.video_decoding import VIDEO_MESSAGE_DEFINITIONS
from feature_frontend.sources import topics
from feature_frontend.sources.frame_assembler import FrameAssembler
from feature_frontend.sources.recording import Recording, SensorFrame, TopicSelection
from feature_frontend.sources.rosbag_storage import RosbagStorage, SerializedMessage, Topic

log = logging.getLogger(__name__)

STATIC_TRANSFORMS = Topic("/tf_static", "tf2_msgs/msg/TFMessage")
MAX_PRELOADED_TRANSFORM_MESSAGES = 16
IMAGE_TYPES = topics.IMAGE, topics.COMPRESSED, *VIDEO_MESSAGE_DEFINITIONS
EXTRA_DEFINITIONS = {
    STATIC_TRANSFORMS.message_type: "geometry_msgs/TransformStamped[] transforms",
    **VIDEO_MESSAGE_DEFINITIONS,
}


def read_recording(path: Path, selection: TopicSelection) -> Recording:
    """Open a bag.

    Raises:
        InputError: If it is unreadable, or a topic is missing or ambiguous.
    """
    bag, is_stereo = RosbagReader(path), selection.sensor == "stereo"

    def is_depth(topic: Topic) -> bool:
        return "depth" in topic.name.lower()

    def is_right(topic: Topic) -> bool:
        return bool(re.search("right|cam1|infra2|fisheye2", topic.name.lower()))

    def is_primary(topic: Topic) -> bool:
        return not (is_depth(topic) or (is_stereo and is_right(topic)))

    images = [bag.select_topic(selection.image_topic, "image", IMAGE_TYPES, is_primary)]
    imu = None
    if selection.imu_topic is not None:
        imu = bag.select_topic(selection.imu_topic, "IMU", [topics.IMU])
    if selection.sensor != "mono":
        is_likely = is_right if is_stereo else is_depth
        images.append(
            bag.select_topic(selection.partner_topic, "partner", IMAGE_TYPES, is_likely, images[0])
        )
    return Recording(
        bag.storage.message_counts[images[0]], bag.read_frames(selection.sensor, images, imu)
    )


class RosbagReader:
    """Deserializes a bag's sensor messages and passes them to a `FrameAssembler`."""

    def __init__(self, path: Path) -> None:
        self.storage = RosbagStorage(path)
        self._logged_topics: set[str] = set()
        is_ros1 = self.storage.is_ros1
        types = get_typestore(Stores.ROS1_NOETIC if is_ros1 else Stores.ROS2_HUMBLE)
        for message_type, definition in EXTRA_DEFINITIONS.items():
            if message_type not in types.types:
                types.register(get_types_from_msg(definition, message_type))
        self._deserialize = types.deserialize_ros1 if is_ros1 else types.deserialize_cdr

    def select_topic(
        self,
        name: str,
        role: str,
        message_types: Collection[str],
        is_likely: Callable[[Topic], bool] = bool,
        excluded: Topic | None = None,
    ) -> Topic:
        """Return the topic called `name`, or if that is empty the only likely one of its type.

        Raises:
            InputError: If there is none or several. The message calls it the `role` topic.
        """
        counts = self.storage.message_counts
        available = sorted(
            t for t in counts if counts[t] and t.message_type in message_types and t != excluded
        )
        if name:
            names = [name.strip("/") + transport for transport in ("", *topics.TRANSPORTS)]
            candidates = [topic for topic in available if topic.name.strip("/") in names][:1]
        else:
            candidates = list(filter(is_likely, available)) or available
        if len(candidates) == 1:
            return candidates[0]
        problem = f"several {role} topics" if candidates else f"no {role} topic {name}".strip()
        hint = f"set the {role.lower()} topic to one of" if available else "it holds only"
        listing = ", ".join(topic.name for topic in available or sorted(counts))
        raise InputError(f"{self.storage.path} has {problem}; {hint}: {listing}")

    def read_frames(
        self, sensor: str, images: Sequence[Topic], imu: Topic | None
    ) -> Iterator[SensorFrame]:
        """Yield the frames of `images[0]`, paired with those of `images[1]` if it is given."""
        assembler = FrameAssembler(sensor, images[0].name, images[1].name if images[1:] else "")
        infos = [
            Topic(topics.get_camera_info_topic(topic.name), topics.CAMERA_INFO)
            for topic in images[: 2 if sensor == "stereo" else 1]
        ]
        # These are often recorded just after the first image, which needs them too.
        preload_counts = dict.fromkeys(infos, 1)
        if imu or sensor != "mono":
            preload_counts[STATIC_TRANSFORMS] = MAX_PRELOADED_TRANSFORM_MESSAGES
        for topic, limit in preload_counts.items():
            for record in islice(
                self.storage.read_messages([topic]), min(self.storage.message_counts[topic], limit)
            ):
                self._add_metadata(assembler, record, infos)
        for record in self.storage.read_messages({*images, *preload_counts, *filter(None, [imu])}):
            if record.topic in images:
                yield from self._add_image(assembler, record, record.topic != images[0])
            else:
                self._add_metadata(assembler, record, infos)
        yield from assembler.finish()

    def _add_image(
        self, assembler: FrameAssembler, record: SerializedMessage, is_secondary: bool
    ) -> list[SensorFrame]:
        try:
            return assembler.add_image(self._read_message(record), is_secondary)
        except InputError as error:
            if is_secondary:
                self._log_once(record.topic, "skipped a message of", error)
                return []
            # The consumer counts the frame as skipped when it loads the image.
            load = partial(_raise_error, str(error))
            return assembler.add_frame(SensorFrame(record.received_ns, load))

    def _add_metadata(
        self, assembler: FrameAssembler, record: SerializedMessage, infos: Sequence[Topic]
    ) -> None:
        try:
            message = self._read_message(record)
            if record.topic == STATIC_TRANSFORMS:
                assembler.add_transforms(message)
            elif record.topic.message_type == topics.IMU:
                assembler.add_imu(message)
            for index, topic in enumerate(infos):
                if record.topic == topic:
                    assembler.add_camera_info(message, is_secondary=bool(index))
        except InputError as error:
            effect = "no rays from" if record.topic in infos else "skipped a message of"
            self._log_once(record.topic, effect, error)

    def _log_once(self, topic: Topic, effect: str, error: InputError) -> None:
        if topic.name not in self._logged_topics:
            self._logged_topics.add(topic.name)
            log.error("%s %s: %s", effect, topic.name, error)

    def _read_message(self, record: SerializedMessage) -> Any:
        try:
            return self._deserialize(record.data, record.topic.message_type)
        except Exception as error:  # The parser can raise anything on a corrupt message.
            raise InputError(
                f"a message on {record.topic.name} is corrupt: {format_error(error)}"
            ) from None


def _raise_error(message: str) -> np.ndarray:
    raise InputError(message)
