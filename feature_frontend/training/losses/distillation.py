"""The losses of a LiftFeat backbone that learns from rendered crops and a trained LiftFeat.

The teacher labels keypoints and normals on the clean image, and the student sees the image after
the sensor effects. The descriptors learn from the renderer's correspondences alone.
"""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator
from torch import Tensor

from feature_frontend.networks.extractors.liftfeat import CELL, LiftFeat
from feature_frontend.training.device import (
    autocast_bfloat16,
    compile_for_gpu,
    sample_gaussian_like,
    upload,
)
from feature_frontend.training.losses.functional import compute_weighted_mean
from feature_frontend.training.rendering.ray_casting import (
    Views,
    make_pixel_grid,
    render_views,
    reproject_points,
)
from feature_frontend.training.rendering.scenes import SceneDistribution, sample_views
from feature_frontend.training.rendering.sensor import simulate_sensor

CROP_SIDE = 320
CROPS = SceneDistribution((CROP_SIDE, CROP_SIDE), planar_fraction=0.4, aim_sigma=0.07)
POINT_COUNT = 256
SHARED_NEGATIVE_COUNT = 2048
TEMPERATURE = 1 / 20
MIN_NEGATIVE_DISTANCE_PX = 9.0
FULL_WEIGHT_SCORE = 0.02


class DistillationLoss:
    """A loss function for `trainer.fit`.

    Args:
        student: The network to train.
        teacher: A trained network, on the device of `atlas`.
        atlas: The textures.
        texture_indices: The rows of `atlas` to use.
        pair_count: The batch size.
    """

    def __init__(
        self,
        student: LiftFeat,
        teacher: LiftFeat,
        atlas: Tensor,
        texture_indices: np.ndarray,
        pair_count: int,
    ) -> None:
        self._student, self._teacher = student, teacher
        self._atlas, self._texture_indices, self._pair_count = atlas, texture_indices, pair_count
        self._cell_centers = make_pixel_grid(CROPS.size, atlas.device, CELL)

    def __call__(self, rng: Generator, step: int) -> dict[str, Tensor]:
        """Render a batch, in which views `2i` and `2i + 1` are a pair, and return its losses."""
        device = self._atlas.device
        views = sample_views(rng, CROPS, self._pair_count, self._texture_indices, device)
        clean = render_views(views, self._atlas, CROPS.size)
        cell_labels, normal_labels = self._label_images(rng, clean)
        points, weights = self._select_points(rng, views, cell_labels)

        # A crop of a standardized frame has any mean and contrast.
        log_gain, offset = upload(rng.normal(0, 0.35, (2, len(clean), 1, 1, 1)), device)
        images = LiftFeat.standardize(simulate_sensor(rng, clean)) * (log_gain - 0.2).exp() + offset
        trunk = self._student.trunk
        with autocast_bfloat16(device):
            maps = (compile_for_gpu(trunk, device) if trunk.training else trunk)(images)
        logits, descriptor_map, normal_map = (values.float() for values in maps)

        cell_losses = F.kl_div(logits.log_softmax(1), cell_labels, reduction="none").sum(1)
        normal_cosines = (F.normalize(normal_map, dim=1) * normal_labels).sum(1)
        return {
            "keypoints": 1.5 * cell_losses.mean(),
            "matches": self._compute_descriptor_loss(rng, descriptor_map, points, weights),
            "normals": 0.5 * (normal_labels.norm(dim=1) - normal_cosines).mean(),
        }

    @torch.no_grad()
    def _label_images(self, rng: Generator, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return cell probabilities (B, 65, h, w) and unit normals (B, 3, h, w), or zeros.

        The teacher sees randomly mirrored images, so that its localization bias averages out.
        """
        flipped_axes = [axis for axis in (2, 3) if rng.random() < 0.5]
        inputs = LiftFeat.standardize(255 * images.clamp(0, 1)).flip(flipped_axes)
        with autocast_bfloat16(images.device):
            logits, _, normals = self._teacher.trunk(inputs)
        probabilities = logits.float().softmax(1)
        heatmap = F.pixel_shuffle(probabilities[:, :-1], CELL).flip(flipped_axes)
        dustbin = probabilities[:, -1:].flip(flipped_axes)
        normals = F.normalize(normals.float(), dim=1).flip(flipped_axes)
        if 3 in flipped_axes:
            normals[:, 0] *= -1
        is_upright = 2 not in flipped_axes  # The teacher has seen no inverted room.
        return torch.cat([F.pixel_unshuffle(heatmap, CELL), dustbin], 1), normals * is_upright

    def _select_points(
        self, rng: Generator, views: Views, cell_labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return corresponding points (B, POINT_COUNT, 2) in all views, and their loss weights."""
        peaks, offsets = (values.flatten(1) for values in cell_labels[::2, :-1].max(1))
        cells = (peaks * (0.5 * sample_gaussian_like(rng, peaks)).exp()).topk(POINT_COUNT).indices
        scores, offsets = peaks.gather(1, cells), offsets.gather(1, cells)
        corners = self._cell_centers[cells] - (CELL - 1) / 2
        first = corners + torch.stack([offsets % CELL, offsets // CELL], -1)
        second, is_visible = reproject_points(
            views.select(slice(0, None, 2)), views.select(slice(1, None, 2)), first
        )
        points = torch.stack([first, second.clamp(0, CROP_SIDE)], 1).flatten(0, 1)
        # Points in textureless regions would only add noise to the gradient.
        weights = is_visible * (scores / FULL_WEIGHT_SCORE - 0.1).clamp(0, 1)
        return points + 0.5 * sample_gaussian_like(rng, points), weights.repeat_interleave(2, 0)

    def _compute_descriptor_loss(
        self, rng: Generator, descriptor_map: Tensor, points: Tensor, weights: Tensor
    ) -> Tensor:
        grid = (2 * points[:, None] + 1) / CROP_SIDE - 1
        sampled = F.grid_sample(descriptor_map, grid, padding_mode="border", align_corners=False)
        descriptors = F.normalize(sampled[:, :, 0].mT, dim=-1).contiguous()
        cell_descriptors = F.normalize(descriptor_map, dim=1).flatten(2).contiguous()
        shared_indices = rng.integers(weights.numel(), size=SHARED_NEGATIVE_COUNT)
        compute_loss = compute_info_nce_loss
        if descriptors.requires_grad:
            compute_loss = compile_for_gpu(compute_loss, points.device)
        with autocast_bfloat16(points.device):
            return compute_loss(
                descriptors,
                cell_descriptors,
                points,
                self._cell_centers,
                weights,
                upload(shared_indices, points.device),
            )


def compute_info_nce_loss(
    descriptors: Tensor,
    cell_descriptors: Tensor,
    points: Tensor,
    cell_centers: Tensor,
    weights: Tensor,
    shared_indices: Tensor,
) -> Tensor:
    """Return the InfoNCE loss of each point against its match in the pair's other view.

    Args:
        descriptors: (B, N, D) unit vectors. Views `2i` and `2i + 1` have corresponding points.
        cell_descriptors: (B, D, C) unit vectors. The other view's cells are negatives, except
            those near the match.
        points: (B, N, 2) pixels.
        cell_centers: (C, 2) pixels.
        weights: (B, N) weights of the points' losses.
        shared_indices: Indices into all B * N points. They are negatives for the other pairs.
    """

    def swap_views(values: Tensor) -> Tensor:
        return values.unflatten(0, (-1, 2)).flip(1).flatten(0, 1)

    def reduce_negatives(similarities: Tensor, is_excluded: Tensor) -> Tensor:
        return (similarities.float() / TEMPERATURE).masked_fill(is_excluded, -1e3).logsumexp(-1)

    positives = (descriptors * swap_views(descriptors)).sum(-1) / TEMPERATURE
    dx, dy = (swap_views(points)[..., i, None] - cell_centers[:, i] for i in (0, 1))
    is_near = dx * dx + dy * dy < MIN_NEGATIVE_DISTANCE_PX**2
    cell_totals = reduce_negatives(descriptors @ swap_views(cell_descriptors), is_near)

    view_count, point_count, _ = descriptors.shape
    pair_indices = torch.arange(view_count, device=points.device)[:, None, None] // 2
    is_same_pair = shared_indices // (2 * point_count) == pair_indices
    shared = descriptors.flatten(0, 1)[shared_indices]
    shared_totals = reduce_negatives(descriptors @ shared.T, is_same_pair)
    margins = torch.logaddexp(cell_totals, shared_totals) - positives
    return compute_weighted_mean(F.softplus(margins), weights)
