"""SuperGlue's loss, on batches of rendered pairs."""

import torch
from numpy.random import Generator
from torch import Tensor

from feature_frontend.networks.matchers.attention import propagate
from feature_frontend.networks.matchers.superglue import SuperGlue
from feature_frontend.training.data.pairs import PairSampler
from feature_frontend.training.device import autocast_bfloat16, compile_for_gpu
from feature_frontend.training.losses.functional import compute_assignment_loss

KEYPOINT_COUNTS = 512, 512, 512, 1024  # Each is compiled separately.
MAX_DESCRIPTOR_NOISE = 0.5


def compute_superglue_losses(
    network: SuperGlue, sampler: PairSampler, rng: Generator, step: int
) -> dict[str, Tensor]:
    """Sample a batch, and return the negative log-likelihood of its ground-truth assignment."""
    keypoint_count = KEYPOINT_COUNTS[rng.integers(len(KEYPOINT_COUNTS))]
    pairs = sampler.sample(rng, step, keypoint_count, MAX_DESCRIPTOR_NOISE)
    labels = pairs.compute_labels()
    first, second = network.encode(
        pairs.first.to_matcher_input(),
        pairs.second.to_matcher_input(),
        pairs.first_views.sizes,
        pairs.second_views.sizes,
    )
    device = network.dustbin.device
    # All layers share one compiled graph, which takes seconds to build instead of minutes.
    layers = [compile_for_gpu(layer, device) for layer in network.trunk.layers]
    with autocast_bfloat16(device):
        states = propagate(layers if network.training else network.trunk.layers, first, second)
    assignment = torch.vmap(network.assign)(*states, first.valid, second.valid)
    log_matches = assignment.log_pairs.gather(2, labels.match_indices[..., None])[..., 0]
    loss = compute_assignment_loss(
        log_matches,
        labels.is_matched,
        torch.cat(assignment.log_unmatched, 1),
        torch.cat(labels.is_unmatched, 1),
    )
    return {"assignment": loss}
