import pytest

torch = pytest.importorskip("torch")

from feature_frontend.networks.layers import l2_normalize
from feature_frontend.networks.matchers.attention import (
    RotaryPropagation,
    Tokens,
    compute_rotary_encoding,
)
from feature_frontend.networks.matchers.guided_matching import (
    compute_guidance,
    fit_robust_motion_field,
)

AFFINE = torch.tensor([[0.9, 0.25], [-0.2, 1.1]])


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@torch.no_grad()
def test_rotary_self_attention_depends_on_relative_positions_only():
    layer = RotaryPropagation(32, 2)
    torch.nn.init.normal_(layer.mlp[-1].weight)
    states, positions = l2_normalize(torch.randn(1, 20, 32)), torch.rand(1, 20, 2) - 0.5

    def propagate(positions):
        tokens = Tokens(states, torch.ones(1, 20), compute_rotary_encoding(positions, 16))
        return layer(tokens, tokens, is_cross=False)[0]

    torch.testing.assert_close(propagate(positions + 0.3), propagate(positions), atol=1e-4, rtol=0)
    assert (propagate(2 * positions) - propagate(positions)).abs().max() > 1e-2


def test_the_motion_field_ignores_outliers_and_guides_them_to_their_matches():
    first = torch.rand(300, 2) * 480
    second = first @ AFFINE.T + 40
    matched = torch.cat([second[:200], torch.rand(100, 2) * 480])
    field = fit_robust_motion_field(first, matched, torch.ones(300))
    assert (field.positions - second).norm(dim=1).median() < 1
    torch.testing.assert_close(field.jacobians.median(0).values, AFFINE, atol=0.03, rtol=0)
    is_correct = compute_guidance(field, second).argmax(1) == torch.arange(300)
    assert is_correct[200:].float().mean() > 0.9


def test_guidance_is_finite_without_matches():
    points = torch.zeros(16, 2)
    field = fit_robust_motion_field(points, points, torch.zeros(16))
    assert all(values.isfinite().all() for values in (*field, compute_guidance(field, points)))
