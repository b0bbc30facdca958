"""The robustness test: the minimum match count over a video, also subsampled and darkened."""

import numpy as np

from feature_frontend.config import Config
from feature_frontend.evaluation.scenes import Scene
from feature_frontend.frontend import Frontend

READ_NOISE = 1.5  # gray levels
ELECTRONS_PER_LEVEL = 8
# The frame stride, and whether to darken.
VARIANTS = {"original": (1, False), "every third frame": (3, False), "dark": (1, True)}


def darken(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a uint8 image with an eighth of the light, and with shot and read noise."""
    mean = image / 8
    sigma = np.sqrt(READ_NOISE**2 + mean / ELECTRONS_PER_LEVEL)
    return rng.normal(mean, sigma).round().clip(0, 255).astype(np.uint8)


def compute_min_match_counts(config: Config, scene: Scene) -> dict[str, float]:
    """Return the fewest matches on any frame after the first, for each of `VARIANTS`."""
    frontend, rng, min_counts = Frontend(config), np.random.default_rng(0), {}
    for name, (stride, is_dark) in VARIANTS.items():
        frontend.reset()
        match_counts = []
        for index in range(0, len(scene.sensor_frames), stride):
            image = darken(scene.load_image(index), rng) if is_dark else scene.load_image(index)
            result = frontend.process(image, scene.sensor_frames[index].stamp_ns)
            match_counts.append(len(result.matches.indices))
        min_counts[name] = float(min(match_counts[1:]))
    return min_counts
