"""From any ordinary image to the 8-bit gray one, of bounded size, that the networks read."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import cv2
import numpy as np

from feature_frontend.errors import InputError

Size = tuple[int, int]  # width, height

MAX_SIDE = 16_384
MAX_PIXELS = 2**27
MIN_WORKING_SIDE = 32
MASK_CELL = 4


@dataclass(frozen=True)
class ResizeTransform:
    """The relation between the input's pixels and those of the working image."""

    input_size: Size
    working_size: Size

    @classmethod
    @lru_cache(maxsize=64)
    def fit(cls, size: Size, working_pixels: int) -> "ResizeTransform":
        """Return the transform that scales an image of `size` down to `working_pixels`.

        Raises:
            InputError: `size` is past `MAX_SIDE` or `MAX_PIXELS`.
        """
        check_size(size)
        factor = min(1.0, (working_pixels / (size[0] * size[1])) ** 0.5)
        width, height = (max(MIN_WORKING_SIDE, round(side * factor)) for side in size)
        return cls(size, (width, height))

    @cached_property
    def factors(self) -> np.ndarray:
        """Input pixels per working pixel, along x and y."""
        return np.divide(self.input_size, self.working_size, dtype=np.float32)

    @cached_property
    def max_factor(self) -> float:
        """The larger of `factors`."""
        return float(self.factors.max())

    def to_input(self, points_px: np.ndarray) -> np.ndarray:
        """Convert working positions (..., 2) to a new array of input positions."""
        if self.input_size == self.working_size and points_px.dtype.kind == "f":
            return points_px.copy()
        return (points_px + 0.5) * self.factors - 0.5

    def to_working(self, points_px: np.ndarray) -> np.ndarray:
        """Convert input positions (..., 2) to working positions."""
        return (points_px + 0.5) / self.factors - 0.5


def check_size(size: Size) -> None:
    """Raise `InputError` if `size` (width, height) is past the limits."""
    if max(size) > MAX_SIDE or size[0] * size[1] > MAX_PIXELS:
        raise InputError(
            f"a {size[0]}x{size[1]} image is past the limit of {MAX_SIDE} pixels a side and "
            f"{MAX_PIXELS // 10**6} megapixels; scale it down first"
        )


def check_shape(image: np.ndarray) -> Size:
    """Return an image's width and height, or raise `InputError` if it is not an image."""
    if not isinstance(image, np.ndarray) or image.dtype.kind not in "uif":
        kind = getattr(image, "dtype", type(image).__name__)
        raise InputError(f"an image must be a numpy array of integers or floats, not {kind}")
    if not image.size or image.shape[2:] not in ((), (1,), (3,), (4,)) or image.ndim < 2:
        raise InputError(
            f"an image must be (height, width) or have 1, 3 or 4 channels; got shape {image.shape}"
        )
    return image.shape[1], image.shape[0]


def preprocess_image(image: np.ndarray, working_pixels: int) -> tuple[np.ndarray, ResizeTransform]:
    """Return the 8-bit gray working image, which may share `image`, and its transform."""
    transform = ResizeTransform.fit(check_shape(image), working_pixels)
    return to_uint8(_resize(to_gray(image), transform.working_size)), transform


def to_gray(image: np.ndarray) -> np.ndarray:
    """Convert to one channel; raise `InputError` for NaN or infinity."""
    if image.dtype not in (np.uint8, np.uint16):
        with np.errstate(over="ignore"):
            image = image.astype(np.float32)
        if not np.isfinite(image).all():
            raise InputError("the image holds NaN or infinity; replace those pixels first")
    if image.shape[2:] in ((3,), (4,)):
        return cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)
    return image.reshape(image.shape[:2])


def to_uint8(gray: np.ndarray) -> np.ndarray:
    """Stretch deeper images over the range that they use: 12-bit and thermal data fill little."""
    if gray.dtype == np.uint8:
        return gray
    low, high = np.percentile(gray[::4, ::4], [0.1, 99.9]).tolist()  # Hot pixels do not count.
    if high == low:
        low, high = float(gray.min()), float(gray.max())
    gain = 255 / (high - low) if high > low else 0.0
    return cv2.addWeighted(gray, gain, gray, 0, -low * gain, dtype=cv2.CV_8U)


def _resize(gray: np.ndarray, size: Size) -> np.ndarray:
    # Halving and then one bilinear step is several times faster than INTER_AREA at any ratio.
    while gray.shape[1] >= 2 * size[0] and gray.shape[0] >= 2 * size[1]:
        half = (gray.shape[1] + 1) // 2, (gray.shape[0] + 1) // 2
        gray = cv2.resize(gray, half, interpolation=cv2.INTER_LINEAR)
    return gray if gray.shape[::-1] == size else cv2.resize(gray, size)


def get_mask_shape(working_size: Size) -> tuple[int, int]:
    """Return the rows and columns of a mask, which has one element for each cell."""
    return working_size[1] // MASK_CELL, working_size[0] // MASK_CELL


def prepare_mask(mask: np.ndarray | None, transform: ResizeTransform) -> np.ndarray:
    """1 where keypoints may lie: a patch's reach away from every dark pixel of `mask`."""
    shape = get_mask_shape(transform.working_size)
    if mask is None:
        return np.ones(shape, np.float32)
    if mask.shape[::-1] != transform.input_size:
        raise InputError(
            f"the mask is {mask.shape[1]}x{mask.shape[0]} but the image is "
            f"{transform.input_size[0]}x{transform.input_size[1]}; draw it on a camera image"
        )
    is_white = (mask > mask.max() / 2).astype(np.float32)
    is_valid = cv2.resize(is_white, shape[::-1], interpolation=cv2.INTER_AREA) > 0.999
    valid_cells = cv2.erode(is_valid.astype(np.float32), np.ones((3, 3), np.uint8))
    if not valid_cells.any():
        raise InputError(
            "the mask leaves no area for keypoints; it must be white where the scene is visible"
        )
    return valid_cells
