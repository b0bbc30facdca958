"""R2D2 (Revaud et al., NeurIPS 2019): a dilated L2-Net with repeatability and reliability maps."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from feature_frontend.networks.extractors.keypoints import make_grid
from feature_frontend.networks.layers import get_image_size, l2_normalize, sample

CELL = 4
RGB_MEAN, RGB_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def l2_net(multiplier: int, pooled: bool, dim: int) -> nn.Sequential:
    """Layers in the order of the released checkpoints. `pooled` is Faster2D2's half resolution."""
    widths = [multiplier * width for width in (8, 8, 16, 16, 32, 32, 32, 32)] + [dim]
    dilations = (1, 1, 1, 1, 1, 2, 2, 4, 8) if pooled else (1, 1, 1, 2, 2, 4, 4, 8, 16)
    layers: list[nn.Module] = []
    for i, (width_in, width, dilation) in enumerate(zip([3, *widths], widths, dilations)):
        kernel = 3 if i < 6 else 2
        padding = (kernel - 1) * dilation // 2
        layers.append(nn.Conv2d(width_in, width, kernel, padding=padding, dilation=dilation))
        if i < 8:
            layers.append(nn.BatchNorm2d(width, affine=False))
        if i < 6:
            layers.append(nn.ReLU())
        if i == 2 and pooled:
            layers.append(nn.MaxPool2d(2))
    if pooled:
        layers.append(nn.Upsample(scale_factor=2, mode="bilinear"))
    return nn.Sequential(*layers)


def _select_best_in_cells(scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Reduce scores (H, W) to x, y and score of one candidate per cell, which shortens `TopK`."""
    padded = F.pad(scores, (0, -scores.shape[1] % CELL, 0, -scores.shape[0] % CELL))
    cells = padded.view(padded.shape[0] // CELL, CELL, -1, CELL).permute(1, 3, 0, 2).flatten(0, 1)
    best_scores, indices = cells.amax(0), cells.argmax(0).float()
    rows = torch.floor(indices / CELL)
    cell_x, cell_y = make_grid(best_scores)
    x, y = CELL * (cell_x - rows) + indices, CELL * cell_y + rows
    return x.flatten(), y.flatten(), best_scores.flatten()


class R2D2(nn.Module):
    """The `r2d2` extractor. Its parameter and attribute names are stored with its weights."""

    def __init__(
        self,
        multiplier: int = 4,
        pooled: bool = False,
        dim: int = 128,
        threshold: float = 0.7,
        levels: int = 1,
    ) -> None:
        """The defaults are the paper's, but for `levels` of the pyramid, each 2^(1/4) smaller."""
        super().__init__()
        self.settings = dict(
            multiplier=multiplier, pooled=pooled, dim=dim, threshold=threshold, levels=levels
        )
        self.dim, self.threshold, self.levels = dim, threshold, levels
        self.trunk = l2_net(multiplier, pooled, dim)
        self.reliability, self.repeatability = nn.Conv2d(dim, 2, 1), nn.Conv2d(dim, 1, 1)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Gray or RGB in 0–255 -> descriptors before normalization, repeatability, reliability."""
        mean, std = (
            torch.tensor(v, device=images.device)[:, None, None] for v in (RGB_MEAN, RGB_STD)
        )
        maps = self.trunk((images / 255 - mean) / std)
        energy = maps * maps
        peaks = F.softplus(self.repeatability(energy).float())
        return maps, peaks / (1 + peaks), self.reliability(energy).float().softmax(1)[:, 1:]

    def detect(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """See `stages.Extractor`."""
        maps, repeatability, reliability = self._select_best_levels(image)
        x, y = make_grid(repeatability)
        # Where neighbors tie, this ramp leaves one maximum; a blank area gives none.
        rank = repeatability + 2e-7 * (x % 3 + 3 * (y % 3))
        textured = F.max_pool2d(image, 5, 1, 2) > -F.max_pool2d(-image, 5, 1, 2)
        peak = (rank >= F.max_pool2d(rank, 3, 1, 1)) & textured[..., : y.shape[0], : x.shape[0]]
        kept = peak & (torch.minimum(repeatability, reliability) >= self.threshold)
        scores = (repeatability * reliability * kept)[0, 0]
        return *_select_best_in_cells(scores), maps.permute(0, 2, 3, 1)

    def describe(self, maps: Tensor, keypoints: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
        """Descriptors, and zeros for the normals that R2D2 does not predict."""
        descriptors = l2_normalize(sample(maps, keypoints))
        return descriptors, 0 * descriptors[..., :3]

    def _select_best_levels(self, image: Tensor) -> list[Tensor]:
        """Each pixel takes the level that scores it best, so a position has one keypoint."""
        best = list(self(image))
        for _ in range(1, self.levels):
            half = (
                get_image_size(image) * (2**-0.25 / 2) + 0.5
            ).long()  # Even, for the pooled network.
            image = F.interpolate(image, (2 * half[1], 2 * half[0]), mode="bilinear")  # type: ignore[arg-type]
            level = [
                F.interpolate(values, best[0].shape[2:], mode="bilinear") for values in self(image)
            ]
            better = level[1] * level[2] > best[1] * best[2]
            best = [torch.where(better, new, old) for new, old in zip(level, best)]
        return best
