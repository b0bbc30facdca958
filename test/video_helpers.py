"""Video packets for tests, encoded with PyAV."""

from fractions import Fraction

import pytest

ENCODER_OPTIONS = {
    "libx264": {"x264-params": "b-adapt=0:scenecut=0"},
    "libx265": {"x265-params": "log-level=none"},
}


def encode_packets(images, encoder="libx264", b_frame_count=0, keyframe_interval=5):
    """Return (image index, packet bytes) pairs in decoding order."""
    av = pytest.importorskip("av")
    context = av.CodecContext.create(encoder, "w")
    context.height, context.width = images[0].shape
    context.pix_fmt, context.time_base = "yuv420p", Fraction(1, 20)
    context.options = {
        "crf": "12",
        "g": str(keyframe_interval),
        "bf": str(b_frame_count),
        **ENCODER_OPTIONS[encoder],
    }
    packets = []
    for index, image in enumerate(images):
        frame = av.VideoFrame.from_ndarray(image.copy(), format="gray").reformat(
            format="yuv420p", dst_color_range="MPEG"
        )
        frame.pts = index
        packets += context.encode(frame)
    packets += context.encode(None)
    return [(packet.pts, bytes(packet)) for packet in packets]
