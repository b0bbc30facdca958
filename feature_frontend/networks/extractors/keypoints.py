"""From a score map to a fixed number of keypoints, in operations that TensorRT builds."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from feature_frontend.networks.layers import clamp_indices, get_image_size

BORDER_PX = 4
SPACING_PX = 4.0
NEIGHBORS = [(x, y) for y in (-1, 0, 1) for x in (-1, 0, 1)]


def make_grid(like: Tensor) -> tuple[Tensor, Tensor]:
    """The x (W,) and y (H, 1) of each element of a map (..., H, W)."""
    x = torch.arange(like.shape[-1], device=like.device).float()
    y = torch.arange(like.shape[-2], device=like.device).float()
    return x, y[:, None]


def soft_argmax(cells: Tensor, cell: int, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Centroid x, y and total of the 3×3 scores at integer pixels x, y (N,).

    The scores are read from their cells (cell², h, w), which saves unfolding them into an image.
    """
    _, height, width = cells.shape
    offset_x, offset_y = torch.tensor(NEIGHBORS).to(x).T[..., None]
    columns, rows = (x + offset_x).clamp(min=0), (y + offset_y).clamp(min=0)
    cell_x, cell_y = torch.floor(columns / cell), torch.floor(rows / cell)
    within = ((rows - cell * cell_y) * cell + columns - cell * cell_x).long()
    neighborhood = cells.flatten()[
        (within * height + clamp_indices(cell_y, height)) * width + clamp_indices(cell_x, width)
    ]
    total = neighborhood.sum(0) + 1e-12
    return (
        x + (neighborhood * offset_x).sum(0) / total,
        y + (neighborhood * offset_y).sum(0) / total,
        total,
    )


def select_cell_peaks(probabilities: Tensor, cell: int) -> tuple[Tensor, Tensor, Tensor]:
    """One candidate for each cell of (1, cell², h, w), scored 0 where a better one is close.

    That spreads the keypoints, and is much cheaper than suppression at full resolution.
    """
    peak_indices = probabilities[0].argmax(0).float()
    row = torch.floor(peak_indices / cell)
    cell_x, cell_y = make_grid(peak_indices)
    found = soft_argmax(
        probabilities[0],
        cell,
        (cell * (cell_x - row) + peak_indices).flatten(),
        (cell * cell_y + row).flatten(),
    )
    x, y, score = (values.view_as(peak_indices) for values in found)
    # Neighbors in two cells can share their 3×3 total, but never their peak and position.
    rank = score + 1e-2 * probabilities[0].amax(0) + 1e-6 * (cell_x % 2 + 2 * (cell_y % 2))
    own = torch.stack([x, y, rank])[:, None]
    padded = F.pad(own, (1, 1, 1, 1))
    h, w = peak_indices.shape
    other = torch.cat([padded[..., 1 + j : 1 + j + h, 1 + i : 1 + i + w] for i, j in NEIGHBORS], 1)
    is_close = (other[0] - x) ** 2 + (other[1] - y) ** 2 < SPACING_PX**2
    is_suppressed = (other[2] * is_close).amax(0) > rank
    return x.flatten(), y.flatten(), (score * ~is_suppressed).flatten()


def select_top_k(scores: Tensor, count: Any) -> tuple[Tensor, Tensor]:
    """The `count` best scores and their indices; 0 for both where there are too few.

    `count` is a number, or a tensor while it is traced.
    """
    best, index = torch.cat([scores, scores.new_zeros(count)]).topk(count)
    return best, index * (index < scores.shape[0])


def compute_valid_mask(x: Tensor, y: Tensor, image: Tensor, mask: Tensor | None = None) -> Tensor:
    """Return 1 for the points (N,) off the border and inside `mask`, which may have any size."""
    width, height = get_image_size(image).unbind()
    margin = torch.minimum(torch.minimum(x, width - 1 - x), torch.minimum(y, height - 1 - y))
    is_valid = (margin >= BORDER_PX).float()
    if mask is None:
        return is_valid
    positions = torch.stack([(2 * x + 1) / width - 1, (2 * y + 1) / height - 1]).T[None, None]
    samples = F.grid_sample(mask, positions, padding_mode="border", align_corners=False)
    return is_valid * (samples.flatten() > 0.99).float()


def has_detail(image: Tensor) -> Tensor:
    """0 for a blank image, in which a network's own padding would be all that it sees."""
    return (image.amax() > image.amin()).float()
