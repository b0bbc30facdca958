from contextlib import closing

import cv2
import numpy as np
import pytest
from result_helpers import make_results

from feature_frontend.errors import InputError
from feature_frontend.visualization import drawing
from feature_frontend.visualization.video_writer import TrackVideoWriter, estimate_frame_rate

IMAGE = np.full((240, 320), 128, np.uint8)


@pytest.mark.parametrize(
    ("stamps_ms", "expected"),
    [
        (np.rint(np.arange(31) * 1000 / 30), 30),  # Rounded to milliseconds, as in Matroska.
        ([0, 100, 200, 400, 500, 0, 100], 10),  # A dropped frame, and a loop.
        ([0, 0, 0], 20),
        ([5], 20),
        ([0, 0.001], 20),
    ],
)
def test_frame_rate_comes_from_the_stamps(stamps_ms, expected):
    assert estimate_frame_rate([int(stamp * 10**6) for stamp in stamps_ms]) == expected


@pytest.mark.parametrize("frame_count", [3, 40])
def test_stereo_video_has_every_frame_at_the_recorded_rate(tmp_path, frame_count):
    with closing(TrackVideoWriter(str(tmp_path / "tracks.mp4"), is_stereo=True)) as writer:
        for result in make_results(frame_count, period_ns=100_000_000):
            writer.add(IMAGE, result, IMAGE if result.frame_id else None)
    video = cv2.VideoCapture(str(tmp_path / "tracks.mp4"))
    properties = cv2.CAP_PROP_FPS, cv2.CAP_PROP_FRAME_COUNT, cv2.CAP_PROP_FRAME_WIDTH
    assert list(map(video.get, properties)) == [10, frame_count, 640]


def test_unwritten_video_is_an_error(tmp_path):
    writer = TrackVideoWriter(tmp_path / "tracks.mp4")
    for result in make_results(40):
        writer.add(IMAGE, result)
    (tmp_path / "tracks.mp4").unlink()
    with pytest.raises(InputError, match="cannot write"):
        writer.close()


def test_image_shows_the_legend_and_every_stereo_match():
    (result,) = make_results(1)
    canvas = drawing.TrackVisualizer().draw_tracks(IMAGE, result, IMAGE)
    x, y = np.rint(result.features.right_keypoints[::2]).astype(int).T
    assert (canvas[y, x + 320] == drawing.STEREO_COLOR).all()
    legend = canvas[-drawing.TEXT_BAR_HEIGHT_PX :].astype(int)
    for color in (*drawing.PALETTE, drawing.STEREO_COLOR):
        assert np.abs(legend - color).max(axis=2).min() < 40
