"""The few most similar descriptors for each keypoint: the matcher's only quadratic step."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

CANDIDATE_COUNT = 6
GROUPS = 32
LEVELS = 56  # Similarities become integers below 2¹², which leaves float32 12 bits for an index.
INDICES = 4096
INVALID = -(LEVELS**2)


class Candidates(NamedTuple):
    """The `CANDIDATE_COUNT` most similar descriptors for each keypoint of the first image."""

    columns: Tensor  # (K, N) indices into the second image, best first
    log_ratios: Tensor  # (5, K, N) log ratios of descriptor distances
    valid: Tensor  # (K, N)


def find_candidates(first: Tensor, second: Tensor, valid0: Tensor, valid1: Tensor) -> Candidates:
    """Descriptors (N, D) and (M, D) with float masks; invalid descriptors must be zero.

    The log_ratios holds only ratios of distances, so it means the same for any descriptor.
    """
    # ArgMax and TopK over N×M cost several times the product itself. So the descriptors are
    # rounded and the index is stored in the product's fraction, where a plain maximum carries it.
    padding = -second.shape[0] % GROUPS
    second, valid1 = F.pad(second, (0, 0, 0, padding)), F.pad(valid1, (0, padding))
    index = torch.arange(second.shape[0], device=second.device).float()
    # Two short digits, so that the product is exact in any arithmetic that sums in float32.
    high = torch.floor(index / 64)
    extra = torch.stack([high / 64, (index - 64 * high) / INDICES, INVALID * (1 - valid1)])
    packed = torch.cat([torch.round(LEVELS * second), extra.T], 1) @ (
        F.pad(torch.round(LEVELS * first), (0, 3), value=1.0).T
    )
    in_groups = packed.view(GROUPS, -1, first.shape[0]).amax(1)
    best = in_groups.topk(CANDIDATE_COUNT, dim=0).values
    columns = ((best - torch.floor(best)) * INDICES).long()

    def log_distance(similarity: Tensor) -> Tensor:
        return torch.log((1 - similarity / LEVELS**2).clamp(min=0) + 0.03)

    own = log_distance(best)
    competing = log_distance(packed.amax(1))[columns]
    typical = log_distance(in_groups.clamp(min=0).mean(0))
    log_ratios = [own - own[0], own - own[1], own - own[-1], own - competing, own - typical]
    valid = valid0 * valid1[columns]
    return Candidates(columns * valid.long(), torch.stack(log_ratios), valid)
