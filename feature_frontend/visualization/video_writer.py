"""A video of the tracks, at the recording's frame rate."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from feature_frontend.errors import InputError
from feature_frontend.results import Result
from feature_frontend.utils.timestamps import DEFAULT_FRAME_PERIOD_NS, NS_PER_S
from feature_frontend.visualization.drawing import TrackVisualizer

SUFFIXES = ".mp4", ".m4v", ".mov", ".mkv", ".avi"
RATE_SAMPLE_FRAME_COUNT = 31  # These are buffered until their stamps give the frame rate.
MIN_FRAME_RATE = 0.1
MAX_FRAME_RATE = 600  # MPEG-4 stores the rate in 16 bits, here in hundredths.


class TrackVideoWriter:
    """Writes an MPEG-4 video with the size of its first frame.

    Args:
        path: The file to write, with one of `SUFFIXES`.
        is_stereo: Whether to show the right image and the stereo matches too.

    Attributes:
        picture: The last frame drawn, as BGR.

    Raises:
        InputError: The suffix is unsupported.
    """

    def __init__(self, path: Path | str, is_stereo: bool = False) -> None:
        self._path = Path(path).resolve()
        if self._path.suffix.lower() not in SUFFIXES:
            raise InputError(f"the video {self._path.name} must end in {', '.join(SUFFIXES)}")
        self._is_stereo = is_stereo
        self._visualizer, self._writer = TrackVisualizer(), cv2.VideoWriter()
        self._buffer: list[tuple[int, np.ndarray]] = []
        self._size = 0, 0
        self._frame_count = 0
        self.picture: np.ndarray | None = None

    def add(self, image: np.ndarray, result: Result, right_image: np.ndarray | None = None) -> None:
        """Append a frame. See `TrackVisualizer.draw_tracks` for the arguments."""
        if self._is_stereo and right_image is None:
            right_image = np.zeros(image.shape[:2], np.uint8)
        self.picture = self._visualizer.draw_tracks(image, result, right_image)
        self._buffer.append((result.stamp_ns, self.picture))
        if self._frame_count or len(self._buffer) == RATE_SAMPLE_FRAME_COUNT:
            self._flush()

    def close(self) -> None:
        """Finish the file.

        Raises:
            InputError: The file is incomplete, as on a full disk.
        """
        self._flush()
        self._writer.release()
        # OpenCV reports no write errors.
        if self._frame_count and not cv2.VideoCapture(str(self._path), cv2.CAP_FFMPEG).grab():
            raise InputError(f"cannot write {self._path.name}; check the free disk space")

    def _flush(self) -> None:
        frames, self._buffer = self._buffer, []
        if frames and not self._frame_count:
            stamps_ns, canvases = zip(*frames)
            height, width = canvases[0].shape[:2]
            self._size = width // 2 * 2, height // 2 * 2  # YUV 4:2:0 needs even sides.
            codec, frame_rate = cv2.VideoWriter_fourcc(*"mp4v"), estimate_frame_rate(stamps_ns)
            if not self._writer.open(
                str(self._path), cv2.CAP_FFMPEG, codec, frame_rate, self._size
            ):
                raise InputError(f"cannot write {self._path}; choose an existing directory")
        for _, canvas in frames:
            self._writer.write(cv2.resize(canvas, self._size))
            self._frame_count += 1


def estimate_frame_rate(stamps_ns: Sequence[int]) -> float:
    """Return frames per second, ignoring dropped frames and jumps of the clock."""
    periods_ns = np.diff(stamps_ns)
    periods_ns = np.sort(periods_ns[periods_ns > 0])
    if len(periods_ns):
        median_ns = periods_ns[(len(periods_ns) - 1) // 2]
        # The mean cancels jitter, and the rounding of stamps to milliseconds.
        period_ns = periods_ns[abs(periods_ns - median_ns) < median_ns / 2].mean()
        if MIN_FRAME_RATE <= NS_PER_S / period_ns <= MAX_FRAME_RATE:
            return round(float(NS_PER_S / period_ns), 2)
    return NS_PER_S / DEFAULT_FRAME_PERIOD_NS
