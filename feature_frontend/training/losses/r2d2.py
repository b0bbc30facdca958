"""R2D2's training pairs and its three losses. It needs no teacher."""

from collections.abc import Sequence

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator
from torch import Tensor

from feature_frontend.geometry.homography import make_rotation, make_translation, transform_points
from feature_frontend.networks.extractors.r2d2 import R2D2
from feature_frontend.networks.layers import l2_normalize, sample
from feature_frontend.training.data import augmentation
from feature_frontend.training.device import autocast_bfloat16
from feature_frontend.training.losses import functional

CROP_SIDE = 112
CROP_SIZE = CROP_SIDE, CROP_SIDE
PATCH_SIDE = 16
KAPPA = 0.5
MAX_LOGIT = 3.0
SATURATION_WEIGHT = 0.02
MIN_NEGATIVE_DISTANCE_PX = 5.0
NEGATIVE_STRIDE_PX = 2
PIXEL_GRID = np.dstack(np.meshgrid(np.arange(CROP_SIDE), np.arange(CROP_SIDE))).astype(float)


class R2D2Losses:
    """A loss function for `trainer.fit`, on `pair_count` warped crops of `images`."""

    def __init__(self, network: R2D2, images: Sequence[np.ndarray], pair_count: int) -> None:
        self.network, self.images, self.pair_count = network, images, pair_count

    def __call__(self, rng: Generator, step: int) -> dict[str, Tensor]:
        """Sample a batch, and return the named loss terms."""
        device, count = next(self.network.parameters()).device, self.pair_count
        first, second, flow = (
            torch.from_numpy(np.stack(part)).to(device, torch.float32)
            for part in zip(*(self._sample_pair(rng) for _ in range(count)), strict=True)
        )
        with autocast_bfloat16(device):
            maps, repeatability, reliability = self.network(torch.cat([first, second])[:, None])
        is_visible = ((flow >= 2) & (flow <= CROP_SIDE - 3)).all(-1)
        warped_repeatability = F.grid_sample(
            repeatability[count:], (2 * flow + 1) / CROP_SIDE - 1, align_corners=False
        )

        x, y = (
            torch.from_numpy(PIXEL_GRID[4::8, 4::8].reshape(-1, 2) + rng.integers(-2, 3, 2))
            .long()
            .T
        )
        points = torch.cat([torch.stack([x, y], 1).to(flow).expand(count, -1, -1), flow[:, y, x]])
        descriptors, point_reliability = (
            sample(values.permute(0, 2, 3, 1), points) for values in (maps, reliability)
        )
        is_query = is_visible[:, y, x]
        precisions = _compute_precisions(descriptors, points[count:], maps[count:], is_query)
        # While the mean AP is below kappa, calling everything unreliable would end all learning.
        kappa = precisions.detach().mean().clamp(max=KAPPA)
        # A saturated softmax has no gradient, and could never learn that a pattern is unreliable.
        logits = self.network.reliability(descriptors.transpose(1, 2)[..., None].float() ** 2)
        return {
            "saturation": SATURATION_WEIGHT * (logits.diff(dim=1).abs() - MAX_LOGIT).relu().mean(),
            "cosim": functional.compute_cosim_loss(
                repeatability[:count], warped_repeatability, is_visible[:, None].float(), PATCH_SIDE
            ),
            "peakiness": functional.compute_peakiness_loss(
                F.avg_pool2d(repeatability, 3, 1), PATCH_SIDE
            ),
            "precision": functional.compute_reliability_loss(
                precisions,
                (point_reliability[:count] + point_reliability[count:])[is_query][:, 0] / 2,
                kappa,
            ),
        }

    def _sample_pair(self, rng: Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return two crops, and where each pixel of the first lies in the second."""
        image = self.images[int(rng.integers(len(self.images)))]
        center = rng.uniform(0.15, 0.85, 2) * image.shape[::-1]
        if rng.random() < 0.15:
            image = _add_checkerboard(rng, image, center)
        similarity = make_rotation(
            rng.normal(0, 0.15), float(augmentation.sample_log_uniform(rng, 0.8, 1.4))
        ) @ make_translation(-center)
        to_crop = make_translation(np.array(CROP_SIZE) / 2)
        first, second = (
            to_crop @ similarity,
            to_crop
            @ augmentation.sample_homography(rng, CROP_SIZE, rng.uniform(0.1, 0.8))
            @ similarity,
        )
        first_image, second_image = (
            augmentation.warp_image(image, homography, CROP_SIZE) for homography in (first, second)
        )
        return (
            first_image,
            augmentation.augment_photometric(rng, second_image),
            transform_points(second @ np.linalg.inv(first), PIXEL_GRID),
        )


def _compute_precisions(
    descriptors: Tensor, positions: Tensor, maps: Tensor, is_query: Tensor
) -> Tensor:
    """Return the AP of each query point of the first crops, ranked among all of its second crop.

    The negatives must be dense: few points of a coarse grid fall where a pattern repeats.
    """
    first, second = l2_normalize(descriptors.float()).chunk(2)
    negatives = l2_normalize(
        maps[:, :, ::NEGATIVE_STRIDE_PX, ::NEGATIVE_STRIDE_PX].flatten(2).transpose(1, 2).float()
    )
    grid = torch.from_numpy(
        PIXEL_GRID[::NEGATIVE_STRIDE_PX, ::NEGATIVE_STRIDE_PX].reshape(-1, 2)
    ).to(positions)
    similarities = torch.cat(
        [(first * second).sum(2, keepdim=True), first @ negatives.transpose(1, 2)], 2
    )[is_query]
    is_ranked = F.pad(
        (torch.cdist(positions[is_query], grid) >= MIN_NEGATIVE_DISTANCE_PX).float(),
        (1, 0),
        value=1,
    )
    is_positive = F.pad(torch.zeros_like(is_ranked[:, 1:]), (1, 0), value=1)
    return functional.compute_average_precision(similarities, is_positive, is_ranked)


def _add_checkerboard(rng: Generator, image: np.ndarray, center: np.ndarray) -> np.ndarray:
    """Add exact repetition, of which real images have too little to learn that it is unreliable."""
    y, x = np.indices(image.shape) // rng.integers(4, 25)
    board = np.where((x + y) % 2, rng.integers(140, 256), rng.integers(0, 100)).astype(np.uint8)
    disc = cv2.circle(
        np.zeros_like(image), center.astype(int).tolist(), int(rng.integers(40, 120)), 1, -1
    )
    return np.where(disc, board, image)
