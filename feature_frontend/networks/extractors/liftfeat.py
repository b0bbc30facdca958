"""LiftFeat (Liu et al., ICRA 2025): keypoints, descriptors and normals, joined by 3D-GFL."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from feature_frontend.networks.extractors.keypoints import has_detail, select_cell_peaks
from feature_frontend.networks.extractors.liftfeat_released import ReleasedTrunk
from feature_frontend.networks.layers import get_image_size, l2_normalize, mlp, sample

CELL = 8
COARSEST = 32
MIN_SCORE = 0.01
NOISE_FLOOR = 2.0  # Gray levels; keeps a blank image from being stretched into texture.
PAPER: dict[str, Any] = dict(design="pooled", widths=(4, 8, 16, 32, 64), depths=(2,) * 5)
RELEASED: dict[str, Any] = dict(design="released", widths=(24, 24, 64, 64, 128))


def conv(width_in: int, width_out: int, kernel: int, stride: int = 1) -> nn.Sequential:
    """Return a convolution with batch normalization."""
    padding = (kernel - stride) // 2
    return nn.Sequential(
        nn.Conv2d(width_in, width_out, kernel, stride, padding, bias=False),
        nn.BatchNorm2d(width_out),
    )


class Residual(nn.Module):
    """A residual block of `depth` 3×3 convolutions."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        layers = [layer for _ in range(depth) for layer in (conv(width, width, 3), nn.ReLU())]
        self.body = nn.Sequential(*layers[:-1])

    def forward(self, x: Tensor) -> Tensor:
        """Map (B, C, H, W) to the same shape."""
        return F.relu(self.body(x) + x)


def stage(width_in: int, width: int, kernel: int, depth: int) -> nn.Sequential:
    """Halve the resolution, then apply `depth` 3×3 convolutions in residual pairs."""
    blocks = [Residual(width, min(2, depth - done)) for done in range(0, depth, 2)]
    return nn.Sequential(conv(width_in, width, kernel, 2), nn.ReLU(), *blocks)


def pooled_stage(width_in: int, width: int, kernel: int, depth: int) -> nn.Sequential:
    """The paper's: 3×3 convolutions and then a max-pool. Narrow at full resolution, it is slow."""
    widths = pairwise([width_in, *[width] * depth])
    return nn.Sequential(
        *(m for pair in widths for m in (conv(*pair, 3), nn.ReLU())), nn.MaxPool2d(2)
    )


class Trunk(nn.Module):
    """Five stages, the last three fused at 1/8, and the three heads."""

    def __init__(
        self, widths: Sequence[int], depths: Sequence[int], dim: int, pooled: bool
    ) -> None:
        super().__init__()
        self.stages = nn.ModuleList(
            map(pooled_stage if pooled else stage, [1, *widths], widths, [4, 2, 2, 2, 2], depths),
        )
        self.laterals = nn.ModuleList(conv(width, dim, 1) for width in widths[2:])
        self.fusion = nn.Sequential(nn.ReLU(), conv(dim, dim, 3), nn.ReLU())
        self.fine = conv(widths[1], dim, 2, 2)
        self.context = conv(widths[2], dim, 1)
        self.keypoint_head = nn.Sequential(
            nn.ReLU(), conv(dim, dim, 1), nn.ReLU(), nn.Conv2d(dim, CELL * CELL + 1, 1)
        )
        self.descriptor_head = nn.Conv2d(dim, dim, 1)
        self.normal_head = nn.Sequential(conv(dim, 32, 1), nn.ReLU(), nn.Conv2d(32, 3, 1))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """(B, 1, H, W) -> cell logits, descriptors and normals, each (B, C, H/8, W/8)."""
        levels = []
        for block in self.stages:
            x = block(x)
            levels.append(x)
        fused = self.laterals[2](levels[4])
        for i in (1, 0):
            coarse = F.interpolate(fused, scale_factor=2.0, mode="bilinear")
            fused = self.laterals[i](levels[2 + i]) + coarse
        fused = self.fusion(fused)
        logits = self.keypoint_head(self.fine(levels[1]) + self.context(levels[2]))
        return logits, self.descriptor_head(fused), self.normal_head(fused)


class LinearAttention(nn.Module):
    """Self-attention whose cost is linear in the number of keypoints."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.query, self.key = nn.Linear(dim, dim // 2), nn.Linear(dim, dim // 2)
        self.value = nn.Linear(dim, dim)
        self.feed_forward = mlp(dim, dim, dim)

    def forward(self, x: Tensor, valid: Tensor) -> Tensor:
        """Update features (B, N, C) from those where `valid` (B, N, 1) is 1."""
        keys = torch.sigmoid(self.key(x)) * valid
        keys = keys / (keys.sum(1, keepdim=True) + 1e-3)
        summary = self.value(keys.transpose(1, 2) @ x)
        return x + self.feed_forward(x + self.query(x).softmax(-1) @ summary)


class GeometryLifting(nn.Module):
    """3D-GFL: align descriptor and normal, add the position, and attend."""

    def __init__(self, dim: int, layers: int) -> None:
        super().__init__()
        self.descriptor = mlp(dim, dim, dim)
        self.normal = mlp(3, 16, dim)
        self.position = mlp(2, 16, dim)
        self.layers = nn.ModuleList(LinearAttention(dim) for _ in range(layers))

    def forward(
        self, descriptors: Tensor, normals: Tensor, positions: Tensor, valid: Tensor
    ) -> Tensor:
        """Return lifted descriptors (B, N, D), before normalization."""
        x = descriptors * descriptors.shape[-1] ** 0.5
        x = x + self.descriptor(x) + self.normal(normals) + self.position(positions)
        for layer in self.layers:
            x = layer(x, valid)
        return x


class LiftFeat(nn.Module):
    """The `liftfeat` extractor. Its parameter and attribute names are stored with its weights."""

    def __init__(
        self,
        widths: Sequence[int] = (16, 32, 48, 64, 96),
        depths: Sequence[int] = (0, 1, 2, 4, 2),
        dim: int = 64,
        attention_layers: int = 3,
        design: Literal["strided", "pooled", "released"] = "strided",
    ) -> None:
        """The defaults are the bundled model's. `PAPER` and `RELEASED` are the authors'."""
        super().__init__()
        self.settings = dict(
            widths=widths, depths=depths, dim=dim, attention_layers=attention_layers, design=design
        )
        self.trunk: Trunk | ReleasedTrunk
        self.dim, self.lifting = dim, None
        if design == "released":  # It lifts every cell inside its trunk, and not the keypoints.
            self.trunk = ReleasedTrunk(widths, dim, attention_layers)
        else:
            self.trunk = Trunk(widths, depths, dim, design == "pooled")
            self.lifting = GeometryLifting(dim, attention_layers) if attention_layers else None

    @staticmethod
    def standardize(images: Tensor) -> Tensor:
        """Give each image (B, 1, H, W) zero mean and unit variance."""
        rows = images[:, :, ::7]  # Enough to tell the exposure.
        mean = rows.mean((2, 3), keepdim=True)
        variance = ((rows - mean) ** 2).mean((2, 3), keepdim=True)
        return (images - mean) * torch.rsqrt(variance + NOISE_FLOOR**2)

    def detect(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """(1, 1, H, W) -> candidates' x, y and score, and the maps that `describe` reads."""
        right, bottom = -image.shape[3] % COARSEST, -image.shape[2] % COARSEST
        padded = F.pad(self.standardize(image), (0, right, 0, bottom), mode="replicate")
        logits, descriptors, normals = self.trunk(padded)
        x, y, scores = select_cell_peaks(logits.softmax(1)[:, :-1], CELL)
        return (
            x,
            y,
            scores * (scores > MIN_SCORE) * has_detail(image),
            self.join(descriptors, normals),
        )

    @staticmethod
    def join(descriptors: Tensor, normals: Tensor) -> Tensor:
        """Return the maps (B, h, w, D + 3) that `describe` reads."""
        return torch.cat([descriptors, normals], 1).permute(0, 2, 3, 1)

    @staticmethod
    def read(maps: Tensor, keypoints: Tensor) -> tuple[Tensor, Tensor]:
        """Descriptors before lifting, and normals, at keypoints (B, N, 2)."""
        sampled = sample(maps, keypoints, CELL)
        return l2_normalize(sampled[..., :-3]), l2_normalize(sampled[..., -3:])

    def describe(self, maps: Tensor, keypoints: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
        """See `stages.Extractor`."""
        plain, normals = self.read(maps, keypoints)
        if self.lifting is None:
            return plain, normals
        positions = keypoints / (CELL * get_image_size(maps.permute(0, 3, 1, 2))) - 0.5
        return l2_normalize(self.lifting(plain, normals, positions, valid[..., None])), normals
