"""SuperPoint (DeTone et al., 2018), which the official SuperGlue checkpoints need."""

from collections import OrderedDict
from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from feature_frontend.networks.extractors.keypoints import has_detail, select_cell_peaks
from feature_frontend.networks.layers import get_image_size, l2_normalize, sample

CELL = 8
MIN_SCORE = 0.005


def make_vgg_stages(widths: Sequence[int]) -> "OrderedDict[str, nn.Module]":
    """Return stages of two 3×3 convolutions and a max-pool, numbered as in the checkpoints."""
    return OrderedDict(
        (
            f"stage{i}",
            nn.Sequential(
                nn.Conv2d(input_width, width, 3, padding=1),
                nn.ReLU(),
                nn.Conv2d(width, width, 3, padding=1),
                nn.ReLU(),
                nn.MaxPool2d(2),
            ),
        )
        for i, (input_width, width) in enumerate(zip([1, *widths], widths), 1)
    )


class Trunk(nn.Module):
    """The backbone and both heads."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        stages = make_vgg_stages([64, 64, 128, 128])
        del stages["stage4"][-1]  # type: ignore[operator]
        self.stages = nn.Sequential(stages)
        self.keypoint_head, self.descriptor_head = (
            nn.Sequential(nn.Conv2d(128, 256, 3, padding=1), nn.ReLU(), nn.Conv2d(256, width, 1))
            for width in (CELL * CELL + 1, dim)
        )

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Map images (B, 1, H, W) to cell logits and descriptors, each (B, C, H/8, W/8)."""
        x = self.stages(images)
        return self.keypoint_head(x), self.descriptor_head(x)


class SuperPoint(nn.Module):
    """An extractor with descriptors of dimension `dim`; see `stages.Extractor`."""

    def __init__(self, dim: int = 256) -> None:
        super().__init__()
        self.settings, self.dim, self.trunk = dict(dim=dim), dim, Trunk(dim)

    def detect(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the candidates' x, y and score, and the descriptor map of (1, 1, H, W)."""
        logits, descriptors = self.trunk(image / 255)
        probabilities = logits.softmax(1)[:, :-1]
        x, y, scores = select_cell_peaks(probabilities, CELL)
        peaks = probabilities[0].amax(0).flatten()  # SuperGlue was trained on these as scores.
        is_kept = (scores > 0) & (peaks > MIN_SCORE)
        return (
            x,
            y,
            peaks * is_kept * has_detail(image),
            F.normalize(descriptors).permute(0, 2, 3, 1),
        )

    def describe(self, maps: Tensor, keypoints: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
        """Sample descriptors on the authors' slightly contracted grid, which SuperGlue expects."""
        cell_counts, center = get_image_size(maps.permute(0, 3, 1, 2)), (CELL - 1) / 2
        sample_points = (keypoints - center) * CELL * (cell_counts - 1) / (
            CELL * cell_counts - center - 1
        ) + center
        descriptors = l2_normalize(sample(maps, sample_points, CELL))
        return descriptors, 0 * descriptors[..., :3]
