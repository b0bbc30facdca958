"""Each loss against a value computed analytically."""

from math import e, log, sqrt

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from feature_frontend.training.data.images import FOCAL_PER_WIDTH, compute_normals
from feature_frontend.training.losses import functional

tensor = torch.tensor


def test_keypoints():
    logits, heatmap = torch.zeros(1, 65, 1, 3), torch.zeros(1, 1, 8, 24)
    logits[0, 8 * 2 + 3, 0, 0] = logits[0, 64, 0, 1] = log(64)  # Each then has half the chance.
    heatmap[0, 0, 2, 3:5] = 0.5
    first, empty = 0.5 * log(2) + 0.5 * log(128), log(2)
    assert functional.compute_keypoint_loss(
        logits, heatmap, tensor([[[1.0, 1, 0]]])
    ) == pytest.approx((first + empty) / 2)


def test_cosine_skips_what_has_no_label():
    assert functional.compute_cosine_loss(
        tensor([[1.0, 0], [1, 0]]), tensor([[0.6, 0.8], [0, 0]])
    ) == pytest.approx(0.4)


def test_descriptors():
    ignored = tensor([[0, 1, 0], [1, 0, 0], [0, 0, 0]]).bool()
    expected = (2 * log(1 + e**-2) + log(1 + 2 * e**-2)) / 3
    assert functional.compute_descriptor_loss(
        torch.eye(3), torch.eye(3), ignored, 0.5
    ) == pytest.approx(expected)


def test_cosim_and_peakiness():
    first, second = tensor([[[[1.0, 0], [0, 1]]]]), tensor([[[[1.0, 1], [1, 1]]]])
    assert functional.compute_cosim_loss(first, second, second, 2) == pytest.approx(1 - 1 / sqrt(2))
    spike = torch.zeros(1, 1, 4, 4)
    spike[..., 1, 2] = 0.8
    assert functional.compute_peakiness_loss(spike, 4) == pytest.approx(1 - 0.8 + 0.05)


def test_average_precision_and_reliability():
    similarities, positive = (
        tensor([[1.0, 0.75, 0.5, 0.25]] * 2),
        tensor([[1.0, 0, 1, 0], [0, 0, 1, 0]]),
    )
    precisions = functional.compute_average_precision(
        similarities, positive, tensor([[1.0, 1, 1, 1], [0, 1, 1, 1]]), bin_count=5
    )
    np.testing.assert_allclose(precisions, [(1 + 2 / 3) / 2, 1 / 2], rtol=1e-6)
    assert functional.compute_reliability_loss(
        tensor([0.9, 0.1]), tensor([1.0, 0.25])
    ) == pytest.approx(1 - (0.9 + 0.4) / 2)


def test_assignment():
    log_matches, log_unmatched = tensor([[0.5, 0.1]]).log(), tensor([[0.4, 0.25, 2.0]]).log()
    is_matched, is_unmatched = tensor([[True, False]]), tensor([[False, True, True]])
    loss = functional.compute_assignment_loss(log_matches, is_matched, log_unmatched, is_unmatched)
    prior_count = functional.PAIR_MEAN_PRIOR_COUNT
    assert loss == pytest.approx(log(2) / (1 + prior_count) + log(4) / (2 + prior_count))


def test_normals_of_a_tilted_plane_at_any_scale():
    normal, (y, x) = np.array([0.36, -0.48, -0.8]), np.mgrid[:60, :80]
    rays = np.dstack([x - 39.5, y - 29.5, np.full(x.shape, 80 * FOCAL_PER_WIDTH)])
    for scale in (1, 5000):
        normals = compute_normals(-scale / (rays @ normal))
        np.testing.assert_allclose(normals[10:-10, 10:-10] @ normal, 1, atol=1e-4)
