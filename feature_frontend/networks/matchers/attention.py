"""SuperGlue's attentional graph network: alternating self-attention and cross-attention.

`Propagation` is the published layer. `RotaryPropagation` has layer normalization and the rotary
position encoding of LightGlue (Lindenberger et al., ICCV 2023) in self-attention.
"""

import math
from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MASKED_LOGIT = -1e4  # Small enough to be ignored, and large enough for FP16.
MAX_FREQUENCY = 48.0  # Radians per unit of normalized position; a period of about 60 px at VGA.
GOLDEN_ANGLE = math.pi * (3 - 5**0.5)


class Tokens(NamedTuple):
    """The N keypoints of one image of each of B pairs."""

    states: Tensor  # (B, N, width)
    valid: Tensor  # (B, N) 1, or 0 for an unused slot
    rotation: tuple[Tensor, Tensor] | None  # The result of `compute_rotary_encoding`.


def make_residual_mlp(*widths: int, batch_norm: bool = True) -> nn.Sequential:
    """Return an MLP whose output starts at zero, so training starts from nearest neighbors."""
    layers: list[nn.Module] = []
    for input_width, width in pairwise(widths[:-1]):
        normalization = [nn.BatchNorm1d(width)] if batch_norm else []
        layers += [nn.Linear(input_width, width), *normalization, nn.ReLU()]
    output = nn.Linear(widths[-2], widths[-1])
    nn.init.zeros_(output.weight)
    nn.init.zeros_(output.bias)
    return nn.Sequential(*layers, output)


def compute_rotary_encoding(positions: Tensor, head_width: int) -> tuple[Tensor, Tensor]:
    """Return cosines and signed sines (B, 1, N, head_width) for positions (B, N, 2).

    Channel `i` is paired with channel `i + head_width / 2`. The frequencies lie on a spiral. The
    last quarter of the pairs is not rotated, and compares content only.
    """
    pair_count = head_width // 2
    rotated_count = pair_count * 3 // 4
    index = torch.arange(pair_count, device=positions.device).float()
    frequencies = MAX_FREQUENCY ** (index / (rotated_count - 1)) * (index < rotated_count)
    x, y = positions[:, None].split(1, -1)
    direction = GOLDEN_ANGLE * index
    angles = x * (frequencies * direction.cos()) + y * (frequencies * direction.sin())
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


class Propagation(nn.Module):
    """One layer of message passing, as published."""

    def __init__(self, width: int, head_count: int) -> None:
        super().__init__()
        self.head_count = head_count
        self.proj = nn.ModuleList(nn.Linear(width, width) for _ in range(3))
        self.merge = nn.Linear(width, width)
        self.mlp = make_residual_mlp(2 * width, 2 * width, width)

    def forward(self, first: Tokens, second: Tokens, is_cross: bool) -> tuple[Tensor, Tensor]:
        """Return the new states of both images."""
        sources = (second, first) if is_cross else (first, second)
        messages = [self._attend(x.states, source) for x, source in zip((first, second), sources)]
        # One batch normalization for both images, in training as in inference.
        states = torch.cat([first.states, second.states], 1)
        inputs = torch.cat([states, torch.cat(messages, 1)], -1)
        states = states + self.mlp(inputs.flatten(0, 1)).view_as(states)
        first_count = first.states.shape[1]
        return states[:, :first_count], states[:, first_count:]

    def _attend(self, states: Tensor, source: Tokens) -> Tensor:
        # The official checkpoints interleave the heads. Export folds this permutation away.
        order = torch.arange(self.merge.in_features).view(-1, self.head_count).T.flatten()
        query, key, value = (
            _split_heads(F.linear(x, layer.weight[order], layer.bias[order]), self.head_count)  # type: ignore[index]
            for layer, x in zip(self.proj, (states, source.states, source.states))
        )
        bias = MASKED_LOGIT * (1 - source.valid[:, None, None])
        message = _merge_heads(F.scaled_dot_product_attention(query, key, value, bias))
        return F.linear(message, self.merge.weight[:, order], self.merge.bias)


class RotaryPropagation(nn.Module):
    """One layer of message passing, whose self-attention depends on relative positions."""

    def __init__(self, width: int, head_count: int) -> None:
        super().__init__()
        self.head_count = head_count
        self.norm = nn.LayerNorm(width)
        self.query, self.key, self.value = (nn.Linear(width, width) for _ in range(3))
        self.mlp = make_residual_mlp(2 * width, 2 * width, width, batch_norm=False)
        is_mask_channel = torch.arange(width // head_count) == width // head_count - 1
        self.mask_channel: Tensor
        self.register_buffer("mask_channel", is_mask_channel.float(), persistent=False)

    def forward(self, first: Tokens, second: Tokens, is_cross: bool) -> tuple[Tensor, Tensor]:
        """Return the new states of both images."""
        images = first, second
        normalized = [self.norm(tokens.states) for tokens in images]
        projections = [self._project(x, tokens, is_cross) for x, tokens in zip(normalized, images)]
        states = []
        for index, tokens in enumerate(images):
            query, (_, key, value) = projections[index][0], projections[index ^ is_cross]
            message = _merge_heads(F.scaled_dot_product_attention(query, key, value))
            states.append(tokens.states + self.mlp(torch.cat([normalized[index], message], -1)))
        return states[0], states[1]

    def _project(self, x: Tensor, tokens: Tokens, is_cross: bool) -> tuple[Tensor, Tensor, Tensor]:
        query, key, value = (
            _split_heads(layer(x), self.head_count) for layer in (self.query, self.key, self.value)
        )
        if tokens.rotation and not is_cross:
            query, key = _rotate(query, *tokens.rotation), _rotate(key, *tokens.rotation)
        # One channel of each head carries the mask, since the fastest attention kernels take none.
        bias = MASKED_LOGIT * (1 - tokens.valid[:, None, :, None])
        query = query * (1 - self.mask_channel) + self.mask_channel
        key = key * (1 - self.mask_channel) + self.mask_channel * bias
        return query, key, value


class Trunk(nn.Module):
    """The layers. Its name in the exported graph selects half precision."""

    def __init__(self, layers: Iterable[nn.Module]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, first: Tokens, second: Tokens) -> tuple[Tensor, Tensor]:
        """Return the final states of both images."""
        return propagate(self.layers, first, second)


def propagate(layers: Iterable[nn.Module], first: Tokens, second: Tokens) -> tuple[Tensor, Tensor]:
    """Apply `layers` as self-attention and cross-attention in turn, and return the states."""
    for index, layer in enumerate(layers):
        states = layer(first, second, index % 2 == 1)
        first, second = first._replace(states=states[0]), second._replace(states=states[1])
    return first.states, second.states


def _split_heads(x: Tensor, head_count: int) -> Tensor:
    return x.reshape(x.shape[0], x.shape[1], head_count, -1).transpose(1, 2)


def _merge_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


def _rotate(x: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    return x * cos + torch.cat([x[..., half:], x[..., :half]], -1) * signed_sin
