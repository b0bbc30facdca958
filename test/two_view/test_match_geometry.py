"""The geometry of two-view matching, which needs no engine."""

import numpy as np
import pytest

from feature_frontend.two_view.affine import fit_affine, interpolate_motion
from feature_frontend.two_view.association import find_mutual_neighbors
from feature_frontend.two_view.matches import MIN_SPACING_PX, ImageMatches, merge_matches


def test_merging_keeps_the_most_confident_of_close_matches():
    rng = np.random.default_rng(0)
    first = rng.uniform(0, 40, (300, 2))
    second = 10.0 * np.arange(600).reshape(-1, 2)
    confidences = rng.random(300)
    matches = ImageMatches(first, second, confidences, np.ones(300))
    is_close = np.linalg.norm(first[:, None] - first, axis=2) < MIN_SPACING_PX
    is_expected = ~(is_close & (confidences > confidences[:, None])).any(1)
    merged = merge_matches([matches[:100], matches[100:]])
    assert 50 < len(merged) < 300
    np.testing.assert_array_equal(merged.confidences, np.sort(confidences[is_expected])[::-1])


def test_motion_is_interpolated_separately_on_each_surface():
    first = np.random.default_rng(0).uniform(0, 600, (400, 2))
    second = np.where(first[:, :1] < 300, np.add(first, (5, 0)), 1.1 * first)
    positions, jacobians = interpolate_motion(first, second, np.array([[100, 300], [500, 300.0]]))
    np.testing.assert_allclose(positions, [[105, 300], [550, 330]], atol=0.2)
    np.testing.assert_allclose(jacobians, [np.eye(2), 1.1 * np.eye(2)], atol=0.02)


@pytest.mark.parametrize("scales", [(-1, 1), (20, 20), (0.05, 0.05), (1, 0.1), (0, 0)])
def test_a_fit_that_no_viewpoint_explains_is_rejected(scales):
    points = np.random.default_rng(0).uniform(0, 600, (50, 2)).astype(np.float32)
    assert fit_affine(points, points * np.float32(scales), 3) is None
    assert fit_affine(points, points * 2, 3)[1].all()


@pytest.mark.parametrize("extent_px", [(100, 100), (1, 300), (3000, 3000)])
def test_mutual_neighbors_equal_those_of_an_exhaustive_search(extent_px):
    rng = np.random.default_rng(0)
    points, targets = (rng.random((count, 2)) * extent_px for count in (200, 150))
    distances = np.linalg.norm(points[:, None] - targets, axis=2)
    is_nearest = (distances == distances.min(0)) & (distances == distances.min(1, keepdims=True))
    expected = np.nonzero(is_nearest & (distances < 4))
    np.testing.assert_array_equal(find_mutual_neighbors(points, targets, 4), expected)
