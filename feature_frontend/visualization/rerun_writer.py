"""Results as a recording for the Rerun viewer. Needs the `rerun` extra."""

from pathlib import Path

import numpy as np

from feature_frontend.errors import require_extra
from feature_frontend.image.preprocessing import to_gray, to_uint8
from feature_frontend.results import Result
from feature_frontend.visualization.drawing import get_keypoint_colors

PIXEL_CENTER = 0.5  # Rerun's origin is the image's top-left corner.
POINT_RADIUS_PX = 1.5


class RerunWriter:
    """Writes images, keypoints and matches to the `.rrd` file at `path`.

    Raises:
        InputError: The `rerun` extra is not installed.
    """

    def __init__(self, path: Path | str) -> None:
        with require_extra("rerun"):
            import rerun
        self._rerun, self._stream = rerun, rerun.RecordingStream("feature_frontend")
        self._stream.save(path)

    def add(self, image: np.ndarray, result: Result, right_image: np.ndarray | None = None) -> None:
        """Append a frame. See `TrackVisualizer.draw_tracks` for the arguments."""
        features, matches = result.features, result.matches
        colors = get_keypoint_colors(result)[:, ::-1]  # RGB
        _, matched = matches.indices.T
        lines = np.stack([matches.keyframe_keypoints, features.keypoints[matched]], axis=1)
        self._stream.set_time("frame", sequence=result.frame_id)
        self._log_view("camera", image, features.keypoints, colors)
        line_strips = self._rerun.LineStrips2D(lines + PIXEL_CENTER, colors=colors[matched])
        self._stream.log("camera/matches", line_strips)
        self._stream.log("matches", self._rerun.Scalars(len(lines)))
        if right_image is not None and features.right_keypoints is not None:
            is_matched = np.isfinite(features.right_keypoints).all(axis=1)
            right_keypoints = features.right_keypoints[is_matched]
            self._log_view("right_camera", right_image, right_keypoints, colors[is_matched])

    def close(self) -> None:
        """Finish the file."""
        self._stream.disconnect()

    def _log_view(
        self, entity: str, image: np.ndarray, keypoints: np.ndarray, colors: np.ndarray
    ) -> None:
        points = self._rerun.Points2D(
            keypoints + PIXEL_CENTER, colors=colors, radii=POINT_RADIUS_PX
        )
        self._stream.log(entity, self._rerun.Image(to_uint8(to_gray(image))))
        self._stream.log(f"{entity}/keypoints", points)
