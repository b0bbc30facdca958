"""Guided matching: a local affine motion field, fitted to the matches, adjusts the match scores.

It has no trained parameters. Keypoints run along the last axis, as in `local_affine`.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from feature_frontend.networks.extractors.keypoints import select_top_k
from feature_frontend.networks.matchers.local_affine import (
    MOMENTS,
    TentativeMatches,
    compute_kernels,
    compute_moments,
    fit_affine,
    init_identity_affine,
    to_pixels,
    to_units,
)

ANCHOR_COUNT = 320
REWEIGHTING_ITERATIONS = 3
# The kernel-weighted support at which an anchor's weight, or the field's reliability, is halved.
ANCHOR_HALF_SUPPORT = 0.3
FIELD_HALF_SUPPORT = 0.015
HALF_RESIDUAL_PX = 6.0  # The same, for the residual of the local fit.
MIN_SIGMA_PX = 3.0
# In logits: for a keypoint at the predicted position, and for one far from it.
MAX_BONUS, MAX_PENALTY = 4.0, 12.0
PENALTY_SLOPE = 3.0
SCORE_OFFSET = -1.0


class MotionField(NamedTuple):
    """The predicted motion of N keypoints."""

    positions: Tensor  # (N, 2) pixels
    jacobians: Tensor  # (N, 2, 2)
    variances: Tensor  # (N,) the local fit's mean squared residual, in px²
    support: Tensor  # (N,) the kernel-weighted count of nearby anchors


def fit_robust_motion_field(first: Tensor, matched: Tensor, probabilities: Tensor) -> MotionField:
    """Fit the field to the most probable matches, downweighting those that move unlike the rest.

    Args:
        first: (N, 2) keypoints of the first image.
        matched: (N, 2) their tentative matches in the second image.
        probabilities: (N,) probabilities of those matches.
    """
    endpoints = torch.cat([to_units(first), to_units(matched)])
    anchor_probabilities, indices = select_top_k(probabilities, ANCHOR_COUNT)
    anchors = init_identity_affine(endpoints[:, indices])
    moments = compute_moments(anchors.ends)

    def fit_locally(points: TentativeMatches, weights: Tensor, kernel: Tensor) -> list[Tensor]:
        support, sums = ((moments * weights) @ kernel).split([1, MOMENTS - 1])
        affine, positions, quality = fit_affine((sums / (support + 1e-20))[:, None], points)
        # `fit_affine` gives the fit's residual in units of 16 px², and the point's in 4 px².
        variances, errors = 16 * quality[0, 0], 4 * quality[3, 0]
        return [affine[:, 0].clamp(-4, 4), positions[:, 0], variances, errors, support[0]]

    weights = priors = anchor_probabilities.sqrt()
    _, wide, coherent = compute_kernels(anchors, anchors)
    for _ in range(REWEIGHTING_ITERATIONS):
        affine, _, _, errors, _ = fit_locally(anchors, weights, coherent + 1e-6 * wide)
        anchors = TentativeMatches(anchors.ends, affine)
        coherent = compute_kernels(anchors, anchors)[2]
        support = (weights[None] @ coherent)[0]
        weights = priors * _saturate(support, ANCHOR_HALF_SUPPORT) * _weight_residual(errors)

    mean_affine = (anchors.affine * weights).sum(1, keepdim=True) / (weights.sum() + 1e-9)
    points = TentativeMatches(endpoints, mean_affine)
    near, wide, _ = compute_kernels(points, anchors)
    affine, positions, variances, _, support = fit_locally(points, weights, near + 0.01 * wide)
    return MotionField(*to_pixels(positions, affine), variances, support)


def compute_guidance(field: MotionField, second: Tensor) -> Tensor:
    """Return logits (N, M) that favor the keypoints `second` (M, 2) near the field's positions."""
    reliability = _saturate(field.support, FIELD_HALF_SUPPORT) * _weight_residual(field.variances)
    dx, dy = (field.positions[:, axis, None] - second[:, axis] for axis in (0, 1))
    distances = (dx * dx + dy * dy) / (MIN_SIGMA_PX**2 + field.variances)[:, None]
    # The cap lets a distinctive descriptor win across a depth discontinuity.
    penalties = (PENALTY_SLOPE * torch.log(1 + distances)).clamp(max=MAX_PENALTY)
    return (MAX_BONUS * reliability + SCORE_OFFSET)[:, None] - penalties


def _saturate(support: Tensor, half_support: float) -> Tensor:
    return support / (support + half_support)


def _weight_residual(squared_px: Tensor) -> Tensor:
    return 1 / (1 + squared_px / HALF_RESIDUAL_PX**2)
