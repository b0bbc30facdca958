"""Pairing each image with the right or depth image that has the nearest stamp."""

import heapq
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace

from feature_frontend.sources.recording import Recording, SensorFrame
from feature_frontend.utils.timestamps import NS_PER_S

# Stereo cameras share a trigger. A depth camera often runs on its own clock.
TOLERANCE_NS = {"stereo": 5_000_000, "rgbd": 20_000_000}
MAX_PENDING_IMAGES = 5
MAX_SECONDARY_IMAGES = 30
# Under half a frame period, or the previous frame's secondary image would be accepted.
MAX_PERIOD_FRACTION = 0.45


class ApproximateTimeSynchronizer:
    """Emits every image in order: paired, or unpaired once its secondary image cannot arrive."""

    def __init__(self, sensor: str) -> None:
        self._max_tolerance_ns = self._tolerance_ns = TOLERANCE_NS[sensor]
        self._pending: deque[SensorFrame] = deque()
        self._secondaries: deque[SensorFrame] = deque(maxlen=MAX_SECONDARY_IMAGES)
        self._last_stamp_ns: int | None = None
        self._has_timed_out = False  # Until a secondary image arrives again, no image is delayed.

    @property
    def has_pending_images(self) -> bool:
        """Whether an image is waiting for its secondary image."""
        return bool(self._pending)

    def add_frame(self, sensor_frame: SensorFrame, is_secondary: bool) -> list[SensorFrame]:
        """Add an image, and return the frames that are now complete."""
        stamp_ns = sensor_frame.stamp_ns
        if is_secondary:
            if self._secondaries and stamp_ns < self._secondaries[-1].stamp_ns:
                self._secondaries.clear()  # The clock jumped back.
            self._secondaries.append(sensor_frame)
            self._has_timed_out = False
        else:
            if self._last_stamp_ns is not None and stamp_ns > self._last_stamp_ns:
                limit_ns = int((stamp_ns - self._last_stamp_ns) * MAX_PERIOD_FRACTION)
                self._tolerance_ns = min(self._max_tolerance_ns, limit_ns)
            self._last_stamp_ns = stamp_ns
            self._pending.append(sensor_frame)
        return self.flush() if len(self._pending) > MAX_PENDING_IMAGES else self._pop_complete()

    def flush(self) -> list[SensorFrame]:
        """Return every pending image, paired if possible."""
        self._has_timed_out = True
        return self._pop_complete()

    def _pop_complete(self) -> list[SensorFrame]:
        complete = []
        while self._pending:
            stamp_ns = self._pending[0].stamp_ns
            gaps_ns = [abs(secondary.stamp_ns - stamp_ns) for secondary in self._secondaries]
            has_later_one = gaps_ns and 0 < self._secondaries[-1].stamp_ns - stamp_ns < NS_PER_S
            if gaps_ns and min(gaps_ns) <= self._tolerance_ns:
                for _ in range(gaps_ns.index(min(gaps_ns))):
                    self._secondaries.popleft()
                secondary = self._secondaries.popleft()
                complete.append(replace(self._pending.popleft(), secondary=secondary))
            elif self._has_timed_out or has_later_one:
                complete.append(self._pending.popleft())
            else:
                break
        return complete


def synchronize_frames(
    sensor_frames: Iterable[tuple[SensorFrame, bool]], sensor: str
) -> Iterator[SensorFrame]:
    """Pair `(frame, is_secondary)` entries that are in their order of arrival."""
    synchronizer = ApproximateTimeSynchronizer(sensor)
    for sensor_frame, is_secondary in sensor_frames:
        yield from synchronizer.add_frame(sensor_frame, is_secondary)
    yield from synchronizer.flush()


def merge_recordings(images: Recording, secondaries: Recording, sensor: str) -> Recording:
    """Pair two recordings. Each secondary image is added early, so that no image times out."""
    merged = heapq.merge(
        ((sensor_frame, True) for sensor_frame in secondaries.sensor_frames),
        ((sensor_frame, False) for sensor_frame in images.sensor_frames),
        key=lambda entry: entry[0].stamp_ns - entry[1] * TOLERANCE_NS[sensor],
    )
    return Recording(images.length, synchronize_frames(merged, sensor))
