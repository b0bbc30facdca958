"""Training images as mipmapped textures on the device."""

from collections.abc import Sequence

import cv2
import numpy as np
import torch
from torch import Tensor

TEXTURE_SIZE = 512, 384
MIP_LEVEL_COUNT = 6


def build_atlas(images: Sequence[np.ndarray], device: torch.device) -> Tensor:
    """Return one uint8 row for each image: its mip levels, finest first, each row by row."""
    return torch.from_numpy(np.stack([_build_mipmap(image) for image in images])).to(device)


def _build_mipmap(image: np.ndarray) -> np.ndarray:
    is_portrait = image.shape[0] > image.shape[1]
    level = image.T if is_portrait else image
    levels = []
    for index in range(MIP_LEVEL_COUNT):
        size = TEXTURE_SIZE[0] >> index, TEXTURE_SIZE[1] >> index
        interpolation = cv2.INTER_AREA if level.shape[1] > size[0] else cv2.INTER_CUBIC
        level = cv2.resize(level, size, interpolation=interpolation)
        levels.append(level.ravel())
    return np.concatenate(levels)


def sample_atlas(atlas: Tensor, texture: Tensor, s: Tensor, t: Tensor, level: Tensor) -> Tensor:
    """Sample textures trilinearly.

    Args:
        atlas: The result of `build_atlas`.
        texture: Each sample's row of `atlas`. The other arguments have the same shape.
        s: Horizontal coordinates, in texels of the finest level.
        t: Vertical coordinates.
        level: Fractional mip levels.

    Returns:
        Intensities from 0 to 1.
    """
    level = level.clamp(0, MIP_LEVEL_COUNT - 1.001)
    start = texture.long() * atlas.shape[1]
    finer, coarser = (
        _sample_level(atlas.flatten(), start, s, t, level.floor() + step) for step in (0, 1)
    )
    return torch.lerp(finer, coarser, level.frac()) / 255


def _sample_level(texels: Tensor, start: Tensor, s: Tensor, t: Tensor, level: Tensor) -> Tensor:
    scale = torch.exp2(-level)
    width, height = ((length * scale).round() for length in TEXTURE_SIZE)
    # The sizes of the finer levels are a geometric series.
    level_start = ((TEXTURE_SIZE[0] * TEXTURE_SIZE[1] - width * height) * (4 / 3)).round()
    x = torch.minimum((s * scale - 0.5).clamp(min=0), width - 1.001)
    y = torch.minimum((t * scale - 0.5).clamp(min=0), height - 1.001)
    top_left = start + (level_start + y.floor() * width + x.floor()).long()
    top, bottom = (
        torch.lerp(texels[left].float(), texels[left + 1].float(), x.frac())
        for left in (top_left, top_left + width.long())
    )
    return torch.lerp(top, bottom, y.frac())
