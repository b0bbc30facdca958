import struct
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from PIL import Image

from feature_frontend.errors import InputError
from feature_frontend.image.decoding import (
    decode_file,
    decode_message,
    read_exif_orientation,
    read_image,
    read_mask,
)
from feature_frontend.image.preprocessing import preprocess_image

RED, GREEN, BLUE = 200, 100, 30
GRAY = round(0.299 * RED + 0.587 * GREEN + 0.114 * BLUE)


def make_image_msg(encoding, image, padding=0, big_endian=False):
    image = image.astype(image.dtype.newbyteorder(">" if big_endian else "<"))
    data = b"".join(row.tobytes() + b"\xff" * padding for row in image)
    height, width = image.shape[:2]
    return SimpleNamespace(
        encoding=encoding,
        height=height,
        width=width,
        step=len(data) // height,
        is_bigendian=big_endian,
        data=data,
    )


def make_uniform_image(values, dtype=np.uint8):
    return np.tile(np.array(values, dtype), (6, 8, 1))


def encode_image(suffix, image):
    return cv2.imencode(suffix, image)[1].tobytes()


@pytest.mark.parametrize(("padding", "big_endian"), [(0, False), (3, True)])
@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize(
    "name",
    ["mono", "rgb", "bgr", "rgba", "bgra", "bayer_rggb", "bayer_bggr", "bayer_gbrg", "bayer_grbg"],
)
def test_color_becomes_its_luminance(name, bits, padding, big_endian):
    scale, value = 2 ** (bits - 8), {"r": RED, "g": GREEN, "b": BLUE, "a": 7}
    if name.startswith("bayer"):
        image = np.tile(np.reshape([value[c] for c in name[-4:]], (2, 2)), (3, 4))
    else:
        image = make_uniform_image([GRAY] if name == "mono" else [value[c] for c in name], int)
    image = decode_message(
        make_image_msg(
            f"{name}{bits}", (image * scale).astype(f"u{bits // 8}"), padding, big_endian
        )
    )
    assert image.shape == (6, 8)
    np.testing.assert_allclose(image / scale, GRAY, atol=1)


@pytest.mark.parametrize(
    ("encoding", "image"),
    [
        ("yuv422", make_uniform_image([5, GRAY])),
        ("yuv422_yuy2", make_uniform_image([GRAY, 5])),
        ("nv21", make_uniform_image([GRAY])),
        ("8UC1", make_uniform_image([GRAY])),
        ("16SC1", make_uniform_image([GRAY], np.int16)),
        ("32FC1", make_uniform_image([GRAY], np.float32)),
        ("64FC3", make_uniform_image([GRAY] * 3, np.float64)),
    ],
)
def test_other_encodings(encoding, image):
    np.testing.assert_array_equal(decode_message(make_image_msg(encoding, image, 5, True)), GRAY)


def test_compressed_images_keep_their_depth():
    deep = np.arange(48, dtype=np.uint16).reshape(6, 8) * 1000
    np.testing.assert_array_equal(
        decode_message(SimpleNamespace(format="png", data=encode_image(".png", deep))), deep
    )
    for image in (make_uniform_image([GRAY]), make_uniform_image([BLUE, GREEN, RED])):
        image = decode_message(SimpleNamespace(format="jpeg", data=encode_image(".jpg", image)))
        np.testing.assert_allclose(image, GRAY, atol=2)


def test_compressed_depth_is_in_metres():
    data = struct.pack("<iff", 0, 1000, -100) + encode_image(
        ".png", np.array([[0, 400]], np.uint16)
    )
    depth = decode_message(SimpleNamespace(format="32FC1; compressedDepth", data=data))
    np.testing.assert_allclose(depth, [[0, 2]])


@pytest.mark.parametrize("suffix", [".jpg", ".png"])
def test_a_truncated_file_is_rejected(frames, suffix):
    content = encode_image(suffix, frames[0])
    with pytest.raises(InputError, match="truncated"):
        decode_file(content[: len(content) // 2])


def test_a_jpeg_may_have_a_thumbnail_and_padding(frames):
    plain, thumbnail = encode_image(".jpg", frames[0]), encode_image(".jpg", frames[0][::16, ::16])
    segment = b"\xff\xe0" + struct.pack(">H", len(thumbnail) + 8) + b"JFXX\0\x10" + thumbnail
    content = plain[:2] + segment + plain[2:]
    np.testing.assert_array_equal(decode_file(content + bytes(99)), decode_file(plain))
    with pytest.raises(InputError, match="truncated"):
        decode_file(content[:-999])


def test_a_huge_image_is_rejected_from_its_header():
    with pytest.raises(InputError, match="past the limit"):
        decode_file(b"P5 16000 16000 255 ")
    with pytest.raises(InputError, match="past the limit"):
        decode_message(
            SimpleNamespace(
                **{**vars(make_image_msg("mono8", make_uniform_image([0]))), "width": 2**31}
            )
        )


def test_one_hot_pixel_does_not_flatten_a_thermal_image(frames):
    thermal = frames[0].astype(np.uint16) + 29_000
    thermal[0, 0] = 65_535
    assert preprocess_image(thermal, 10**6)[0].std() > 0.9 * frames[0].std()


def test_any_message_gives_an_image_or_an_input_error(frames):
    rng, outcomes = np.random.default_rng(0), set()
    files = [
        encode_image(suffix, frames[0][:24, :32]) for suffix in (".jpg", ".png", ".tif", ".bmp")
    ]
    for _ in range(1500):
        if rng.random() < 0.5:
            data = bytearray(files[rng.integers(4)])
            for index in rng.integers(0, min(len(data), 200), rng.integers(0, 4)):
                data[index] = rng.integers(256)
            image_format = rng.choice(
                ["jpeg", "", "bayer_rggb8; jpeg compressed", "32FC1; compressedDepth"]
            )
            message = SimpleNamespace(
                format=image_format, data=bytes(data[: rng.integers(2 * len(data))])
            )
        else:
            encoding = rng.choice(
                ["mono8", "bgra16", "bayer_rggb8", "yuyv", "32FC3", "8SC4", "8UC2", "", "?"]
            )
            width, height, step = rng.integers(0, [6, 6, 70])
            message = SimpleNamespace(
                encoding=encoding,
                width=width,
                height=height,
                step=step,
                is_bigendian=rng.integers(2),
                data=rng.bytes(rng.integers(400)),
            )
        try:
            outcomes.add(preprocess_image(decode_message(message), 10_000)[0].dtype.name)
        except InputError:
            outcomes.add("rejected")
    assert outcomes == {"uint8", "rejected"}


@pytest.mark.parametrize(
    ("stored_encoding", "is_mosaic"),
    [("mono8", False), ("bgr8", False), ("", True), ("bayer_rggb8", True)],
)
def test_bayer_is_demosaiced_exactly_once(frames, stored_encoding, is_mosaic):
    image_format = f"bayer_rggb8; png compressed {stored_encoding}"
    message = SimpleNamespace(format=image_format, data=encode_image(".png", frames[0]))
    expected = cv2.cvtColor(frames[0], cv2.COLOR_BayerBG2GRAY) if is_mosaic else frames[0]
    np.testing.assert_array_equal(decode_message(message), expected)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize(
    ("top", "bottom", "expected"),
    [
        ((0, 0), (0, 255), [255, 0]),  # Black strokes on a transparent layer.
        ((0, 0), (0, 100), [255, 0]),  # The same, at a low opacity.
        ((255, 0), (0, 255), [255, 0]),
        ((0, 0), (255, 255), [0, 255]),  # White strokes.
        ((255, 255), (0, 255), [255, 0]),  # Opaque.
    ],
)
def test_mask_on_a_transparent_layer(tmp_path, mode, top, bottom, expected):
    layer = Image.fromarray(np.array([[top], [bottom]], np.uint8)).convert("RGBA")
    layer = layer.quantize() if mode == "P" else layer.convert(mode)
    layer.save(tmp_path / "mask.png")
    assert read_mask(str(tmp_path / "mask.png")).ravel().tolist() == expected


@pytest.mark.parametrize(
    ("values", "message"),
    [([(0, 0)], "has nothing"), ([(0, 0), (0, 255), (255, 255)], "both dark and light")],
)
def test_ambiguous_mask_is_rejected(tmp_path, values, message):
    Image.fromarray(np.array([values], np.uint8)).save(tmp_path / "mask.png")
    with pytest.raises(InputError, match=message):
        read_mask(tmp_path / "mask.png")


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif"])
def test_exif_orientation_describes_the_decoded_pixels(tmp_path, frames, suffix):
    path, exif = tmp_path / f"photo{suffix}", Image.Exif()
    exif[0x0112] = 6  # Turn clockwise to display.
    Image.fromarray(np.rot90(frames[0])).save(path, exif=exif, quality=100)
    quarter_turns = {1: 0, 6: -1}[read_exif_orientation(path)]
    np.testing.assert_allclose(np.rot90(read_image(path), quarter_turns), frames[0], atol=3)
