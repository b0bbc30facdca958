"""Conversions between integer nanoseconds and ROS time."""

from collections.abc import Callable
from typing import Any, TypeVar

NS_PER_S = 10**9
DEFAULT_FRAME_PERIOD_NS = 50_000_000  # For input that has no timestamps.

Time = TypeVar("Time")


def to_nanoseconds(time: Any) -> int:
    """Convert a `builtin_interfaces/Time` to nanoseconds."""
    return int(time.sec) * NS_PER_S + int(time.nanosec)


def to_time_msg(stamp_ns: int, time_class: Callable[..., Time]) -> Time:
    """Convert nanoseconds to `time_class`, the `builtin_interfaces/Time` of rclpy or rosbags."""
    return time_class(sec=stamp_ns // NS_PER_S, nanosec=stamp_ns % NS_PER_S)


def get_stamp_ns(message: Any) -> int:
    """Return the stamp in a message's header, in nanoseconds."""
    return to_nanoseconds(message.header.stamp)
