"""Images of tracks, colored by match confidence."""

from collections import deque

import cv2
import numpy as np

from feature_frontend.image.preprocessing import ResizeTransform, preprocess_image
from feature_frontend.results import Result

Color = tuple[int, int, int]  # Blue, green, red.

MAX_CANVAS_PIXELS = 1280 * 720
TRAIL_FRAME_COUNT = 6
SUBPIXEL_BITS = 3  # OpenCV draws in eighths of a pixel.
STEREO_LINE_COUNT = 16  # More lines between the two images would hide them.
TEXT_BAR_HEIGHT_PX = 20
TEXT_COLOR = 255, 255, 255
# By the lowest confidence that gets the color.
CONFIDENCE_COLORS = {
    0.0: (60, 60, 255),
    0.8: (0, 170, 255),
    0.95: (0, 255, 255),
    0.99: (80, 255, 80),
}
UNMATCHED_COLOR = 255, 160, 60
STEREO_COLOR = 255, 80, 255
PALETTE = [UNMATCHED_COLOR, *CONFIDENCE_COLORS.values()]
LEGEND = [
    ("new", UNMATCHED_COLOR),
    ("confidence:", TEXT_COLOR),
    *((f">{low:g}" if low else "low", color) for low, color in CONFIDENCE_COLORS.items()),
]


def get_keypoint_colors(result: Result) -> np.ndarray:
    """Return (N, 3) uint8 BGR: red to green as confidence rises, and blue without a match."""
    return np.array(PALETTE, np.uint8)[_get_palette_indices(result)]


class TrackVisualizer:
    """Draws consecutive frames of one camera, with a trail behind each keypoint."""

    def __init__(self) -> None:
        self._history: deque[tuple[np.ndarray, np.ndarray]] = deque(maxlen=TRAIL_FRAME_COUNT)

    def draw_tracks(
        self, image: np.ndarray, result: Result, right_image: np.ndarray | None = None
    ) -> np.ndarray:
        """Draw the next frame.

        Args:
            image: The image that gave `result`.
            result: Its keypoints, tracks and matches.
            right_image: A stereo pair's right image, to draw with the stereo matches.

        Returns:
            A (height, width, 3) uint8 BGR image, scaled down to `MAX_CANVAS_PIXELS`. It is twice as
            wide with `right_image`.
        """
        gray, scaling = preprocess_image(image, MAX_CANVAS_PIXELS)
        canvas = cv2.cvtColor(gray, cv2.COLOR_GRAY2BGR)
        points = _to_fixed_point(scaling.to_working(result.features.keypoints))
        trails, palette_indices = self._extend_trails(result, points), _get_palette_indices(result)
        for index, color in enumerate(PALETTE):
            _draw_lines(canvas, trails[palette_indices == index], color)
            _draw_points(canvas, points[palette_indices == index], color)
        legend = LEGEND
        if right_image is not None:
            canvas = _append_right_image(canvas, right_image, result, points)
            legend = [*LEGEND, ("stereo match", STEREO_COLOR)]
        _draw_text_bar(canvas[:TEXT_BAR_HEIGHT_PX], [(_format_caption(result), TEXT_COLOR)])
        _draw_text_bar(canvas[-TEXT_BAR_HEIGHT_PX:], legend)
        return canvas

    def _extend_trails(self, result: Result, points: np.ndarray) -> np.ndarray:
        """Return each track's recent positions, newest first, as (N, frame count, 2)."""
        positions = [points]
        for earlier_ids, earlier_points in reversed(self._history):
            _, indices, earlier_indices = np.intersect1d(
                result.track_ids, earlier_ids, assume_unique=True, return_indices=True
            )
            positions.append(positions[-1].copy())
            positions[-1][indices] = earlier_points[earlier_indices]
        self._history.append((result.track_ids, points))
        return np.stack(positions, axis=1)


def _get_palette_indices(result: Result) -> np.ndarray:
    indices = np.zeros(len(result.track_ids), int)
    _, matched = result.matches.indices.T
    indices[matched] = np.digitize(result.matches.confidences, list(CONFIDENCE_COLORS))
    return indices


def _append_right_image(
    canvas: np.ndarray, right_image: np.ndarray, result: Result, left_points: np.ndarray
) -> np.ndarray:
    """Mark every stereo match in the right image, and connect a sample to the left keypoints."""
    height, width = canvas.shape[:2]
    gray, scaling = preprocess_image(right_image, MAX_CANVAS_PIXELS)
    right_canvas = cv2.cvtColor(cv2.resize(gray, (width, height)), cv2.COLOR_GRAY2BGR)
    canvas = np.hstack([canvas, right_canvas])
    if (right_keypoints := result.features.right_keypoints) is None:
        return canvas
    matched = np.flatnonzero(np.isfinite(right_keypoints).all(axis=1))
    scaling = ResizeTransform(scaling.input_size, (width, height))
    right_points = _to_fixed_point(np.add(scaling.to_working(right_keypoints[matched]), (width, 0)))
    # The oldest tracks, so that the lines persist from frame to frame.
    sample = np.argsort(result.track_ids[matched])[:STEREO_LINE_COUNT]
    lines = np.stack([left_points[matched[sample]], right_points[sample]], axis=1)
    _draw_lines(canvas, lines, STEREO_COLOR)
    _draw_points(canvas, right_points, STEREO_COLOR)
    return canvas


def _format_caption(result: Result) -> str:
    features = result.features
    parts = [f"{result.frame_id} {result.state.name.lower()}"]
    parts.append(f"{len(result.matches.indices)} matches")
    if features.right_keypoints is not None:
        parts.append(f"{np.isfinite(features.right_keypoints).all(axis=1).sum()} stereo matches")
    elif features.depths is not None:
        parts.append(f"{np.isfinite(features.depths).sum()} depths")
    if result.is_keyframe:
        parts.append("keyframe")
    return ", ".join(parts)


def _to_fixed_point(points_px: np.ndarray) -> np.ndarray:
    return np.rint(points_px * 2**SUBPIXEL_BITS).astype(np.int32)


def _draw_lines(canvas: np.ndarray, lines: np.ndarray, color: Color, thickness: int = 1) -> None:
    cv2.polylines(canvas, list(lines), False, color, thickness, cv2.LINE_8, SUBPIXEL_BITS)


def _draw_points(canvas: np.ndarray, points: np.ndarray, color: Color) -> None:
    """Draw thick lines of zero length, since that takes one call for all points."""
    _draw_lines(canvas, np.stack([points, points], axis=1), color, thickness=3)


def _draw_text_bar(bar: np.ndarray, labels: list[tuple[str, Color]]) -> None:
    """Darken a strip of the canvas, and write the labels along it."""
    font, font_scale, margin_px = cv2.FONT_HERSHEY_SIMPLEX, 0.45, 6
    bar //= 3
    x = margin_px
    for text, color in labels:
        origin = x, TEXT_BAR_HEIGHT_PX - margin_px
        cv2.putText(bar, text, origin, font, font_scale, color, 1, cv2.LINE_AA)
        (text_width_px, _), _ = cv2.getTextSize(text, font, font_scale, 1)
        x += text_width_px + margin_px
