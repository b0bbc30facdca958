"""A detector's systematic sub-pixel offset, which padding, pooling or its teacher gave it."""

import numpy as np
import torch

from feature_frontend.networks.stages import NO_BIAS, Extract, Extractor
from feature_frontend.synthetic.room import render_dead_leaves

IMAGE_SIZE = 320, 256
IMAGE_COUNT = 3
KEYPOINT_COUNT = 300
MAX_DISTANCE_PX = 2.5
MIN_PAIR_COUNT = 150


@torch.no_grad()
def measure_detection_bias(network: Extractor) -> tuple[float, float]:
    """Return the mean x and y error in pixels; zero for a network that repeats too few keypoints.

    An unbiased detector finds mirrored keypoints in an image that is rotated by 180 degrees, so
    half of their mean difference is the bias.
    """
    extract, mask = Extract(network).eval(), torch.ones(1, 1, 1, 1)

    def detect(image: torch.Tensor) -> torch.Tensor:
        keypoints, scores = extract(image[None, None], mask, KEYPOINT_COUNT)[:2]
        return keypoints[scores > 0]

    differences = []
    for seed in range(IMAGE_COUNT):
        image = torch.tensor(render_dead_leaves(np.random.default_rng(seed), IMAGE_SIZE))
        keypoints = detect(image)
        mirrored = torch.tensor(IMAGE_SIZE) - 1 - detect(image.flip(0, 1))
        offsets = (keypoints[:, None] - mirrored).flatten(0, 1)
        differences.append(offsets[offsets.norm(dim=1) < MAX_DISTANCE_PX])
    all_differences = torch.cat(differences)
    if len(all_differences) < MIN_PAIR_COUNT:
        return NO_BIAS
    bias_x, bias_y = (all_differences.mean(0) / 2).tolist()
    return round(bias_x, 2), round(bias_y, 2)
