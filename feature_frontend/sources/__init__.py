"""Recordings: one reader for each format."""

from pathlib import Path

from feature_frontend.errors import InputError
from feature_frontend.sources.recording import Recording, SensorFrame, TopicSelection

__all__ = ["Recording", "SensorFrame", "TopicSelection", "open_recording"]

INPUT_HINT = "name a bag, a video or a directory of images"


def open_recording(path: Path | str, selection: TopicSelection | None = None) -> Recording:
    """Open a bag, a video, a directory of images, or a TUM, EuRoC, TUM-VI or KITTI sequence.

    Args:
        path: The file or directory.
        selection: The sensors to read; by default, the only camera.

    Raises:
        InputError: If the path is none of those, or lacks a selected sensor.
    """
    # Imported here, so that the node does not load the bag and video libraries.
    from feature_frontend.sources import (
        euroc,
        image_directory,
        kitti,
        rosbag,
        rosbag_storage,
        tum,
        video,
    )

    path, selection = Path(path).expanduser(), selection or TopicSelection()
    if not path.exists():
        raise InputError(f"{path} does not exist; {INPUT_HINT}")
    if path.name == "metadata.yaml":
        path = path.parent
    for reader in (tum, euroc, kitti) if path.is_dir() else ():
        if recording := reader.read_recording(path, selection):
            _validate_sensor(path, selection.sensor, reader.SENSORS)
            return recording
    if rosbag_storage.list_bag_files(path):
        return rosbag.read_recording(path, selection)
    if not (recording := (image_directory if path.is_dir() else video).read_recording(path)):
        raise InputError(f"{path} holds no images; {INPUT_HINT}")
    _validate_sensor(path, selection.sensor, ("mono",))
    return recording


def _validate_sensor(path: Path, sensor: str, supported_sensors: tuple[str, ...]) -> None:
    if sensor not in supported_sensors:
        raise InputError(
            f"{path} is not {sensor}; name a bag, a stereo sequence of KITTI, EuRoC or TUM-VI, "
            "or a TUM RGB-D sequence with depth.txt"
        )
