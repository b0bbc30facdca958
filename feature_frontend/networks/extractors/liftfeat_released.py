"""The backbone of LiftFeat's official checkpoint, which differs from the network of its paper.

The authors' wrapper normalizes descriptors across keypoints, ignores `top_k`, and samples up to
half a pixel off. None of that is part of the weights, so here descriptors have unit length,
`max_keypoints` applies, and cells are sampled at their centers.
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from feature_frontend.networks.extractors.superpoint import CELL, make_vgg_stages
from feature_frontend.networks.layers import mlp


def _make_conv_block(
    input_width: int, width: int, *activation: nn.Module, affine: bool = True
) -> nn.Sequential:
    convolution = nn.Conv2d(input_width, width, 3, padding=1, bias=affine)
    return nn.Sequential(convolution, nn.BatchNorm2d(width, affine=affine), *activation)


def _upsample(x: Tensor) -> Tensor:
    return F.interpolate(x, scale_factor=2.0, mode="bilinear")


class AttentionFree(nn.Module):
    """An attention-free transformer layer: each cell gates one summary of all cells."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.query, self.key, self.value, self.proj = (nn.Linear(dim, dim) for _ in range(4))
        self.feed_forward = mlp(dim, 2 * dim, dim)

    def forward(self, x: Tensor) -> Tensor:
        """Update the cells' features (B, N, dim)."""
        summary = (self.key(x).softmax(1) * self.value(x)).sum(1, keepdim=True)
        x = x + self.proj(self.query(x) * summary)
        return x + self.feed_forward(x)


class ReleasedTrunk(nn.Module):
    """The backbone, the three heads, and 3D-GFL applied to every cell."""

    def __init__(self, widths: Sequence[int], dim: int, layers: int) -> None:
        super().__init__()
        self.stages = nn.ModuleDict(make_vgg_stages(widths))
        _, _, third, fourth, fifth = widths
        leaky = nn.LeakyReLU(0.1)
        # Two upsampling blocks fuse the stages at 1/8; a, b and c bring the normals to full size.
        upsampling_widths = {
            "from5": fifth,
            "from4": fourth,
            "a": third,
            "b": third // 2,
            "c": third // 4,
        }
        self.rises = nn.ModuleDict(
            {name: _make_conv_block(w, w // 2, leaky) for name, w in upsampling_widths.items()}
        )
        self.merges = nn.ModuleDict(
            {
                "from5": nn.Conv2d(fourth + fifth // 2, fourth, 3, padding=1),
                "from4": nn.Conv2d(third + fourth // 2, third, 3, padding=1),
                **{
                    k: _make_conv_block(upsampling_widths[k] * 3 // 2, w, leaky)
                    for k, w in zip("abc", (third // 2, third // 4, 3))
                },
            }
        )
        hidden = [
            _make_conv_block(*pair, nn.ReLU(), affine=False)
            for pair in pairwise([third, 32, 32, 64, 64, 128])
        ]
        self.keypoint_head = nn.Sequential(*hidden, _make_conv_block(128, CELL * CELL + 1))
        linear = [_make_conv_block(*pair, affine=False) for pair in pairwise([32, 32, 64, dim])]
        self.descriptor_head = nn.Sequential(
            _make_conv_block(third, 32, nn.ReLU(), affine=False), *linear
        )
        self.descriptor_encoder = mlp(dim, 64, 64, dim)
        self.normal_encoder = nn.Sequential(
            *(nn.Linear(*pair) for pair in pairwise([3 * CELL * CELL, 128, 64, 64, dim]))
        )
        self.layers = nn.Sequential(*(AttentionFree(dim) for _ in range(layers)))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return cell logits, lifted descriptors and each cell's mean normal, at 1/8."""
        levels = []
        for stage in self.stages.values():
            x = stage(x)
            levels.append(x)
        for name, finer in (("from5", levels[3]), ("from4", levels[2])):
            x = self.merges[name](torch.cat([finer, self.rises[name](_upsample(x))], 1))
        normals = x
        for name in "abc":
            normals = _upsample(normals)
            normals = self.merges[name](torch.cat([normals, self.rises[name](normals)], 1))
        normals = F.normalize(normals, eps=1e-4)  # The usual 1e-12 is zero in FP16.

        unlifted = self.descriptor_head(x)
        cells, cell_normals = (
            v.flatten(2).transpose(1, 2) for v in (unlifted, F.pixel_unshuffle(normals, CELL))
        )
        lifted = self.layers(
            cells + self.descriptor_encoder(cells) + self.normal_encoder(cell_normals)
        )
        return (
            self.keypoint_head(x),
            lifted.transpose(1, 2).reshape_as(unlifted),
            F.avg_pool2d(normals, CELL),
        )
