"""The compact SuperGlue: encode, attend, and solve optimal transport with a dustbin.

It attends among tentative matches instead of keypoints, and sees only positions and ratios of
descriptor distances. So it is small, nearly linear in the keypoints, and fits any extractor.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from feature_frontend.networks.extractors.keypoints import select_top_k
from feature_frontend.networks.matchers.candidates import Candidates, find_candidates
from feature_frontend.networks.matchers.local_affine import (
    ANCHORS,
    HEADS,
    MOMENTS,
    PIXEL,
    TentativeMatches,
    compute_kernels,
    compute_moments,
    compute_squared_length,
    fit_affine,
    init_identity_affine,
    to_pixels,
    to_units,
)
from feature_frontend.networks.matchers.sinkhorn import SparseScores, sinkhorn
from feature_frontend.networks.stages import FeatureTensors

MESSAGE = 6
TOP_CANDIDATE_COUNT = 2
MAX_LOGIT = 12.0


class Prediction(NamedTuple):
    """The matcher's output, with keypoints along the last axis."""

    columns: Tensor  # (TOP_CANDIDATE_COUNT, N)
    log_pairs: Tensor  # (TOP_CANDIDATE_COUNT, N)
    log_unmatched: Tensor  # (N,)
    positions: Tensor  # (N, 2) where the motion around each keypoint takes it, in pixels
    affine: Tensor  # (N, 2, 2)
    candidate_logits: Tensor  # (K, N); from here on, for training only
    anchors: Tensor  # (A,)
    seed_logits: Tensor  # (N,)
    anchor_logits: Tensor  # (layers, A)


class Dense(nn.Linear):
    """A linear layer for inputs (features, N)."""

    def forward(self, input: Tensor) -> Tensor:
        """Map (in_features, N) to (out_features, N)."""
        return self.weight @ input + self.bias[:, None]


def make_dense_mlp(width_in: int, hidden: int, width_out: int) -> nn.Sequential:
    """Return a perceptron with one hidden layer, for inputs (width_in, N)."""
    return nn.Sequential(Dense(width_in, hidden), nn.ReLU(), Dense(hidden, width_out))


class MotionAttention(nn.Module):
    """Each head attends to trusted anchors under its kernel, and fits their affine motion."""

    def __init__(self, dim: int, by_content: bool) -> None:
        super().__init__()
        self.query_key = Dense(dim, 16) if by_content else None
        self.gate_value = Dense(dim, HEADS + MESSAGE)
        self.update = make_dense_mlp(dim + HEADS * (MESSAGE + 5), 2 * dim, dim + HEADS)

    def forward(
        self,
        matches: TentativeMatches,
        state: Tensor,
        anchors: TentativeMatches,
        anchor_state: Tensor,
        valid: Tensor,
    ) -> tuple[TentativeMatches, Tensor, Tensor]:
        """Return matches, state (dim, N), and positions (2, H + 1, N) per head and blended."""
        weights = compute_kernels(matches, anchors)
        if self.query_key:
            queries, keys = self.query_key(anchor_state).split(8)
            content = torch.sigmoid(keys.T @ queries) + 1e-4
            weights = [kernel * content for kernel in weights]
        gates, message = self.gate_value(anchor_state).split([HEADS, MESSAGE])
        gates = (torch.exp(8 * torch.tanh(gates / 4)) * valid).split(1)
        values = torch.cat([compute_moments(anchors.ends), message])
        attended = torch.stack([(values * g) @ kernel for g, kernel in zip(gates, weights)], 1)
        support, sums = attended.split([1, MOMENTS - 1 + MESSAGE])
        means, messages = (sums / (support + 1e-20)).split([MOMENTS - 1, MESSAGE])
        affine, positions, quality = fit_affine(means, matches)
        fit_features = 0.3 * torch.log(torch.cat([quality + 1, support + 1e-6]))
        inputs = torch.cat([state, messages.flatten(0, 1), fit_features.flatten(0, 1)])
        change, blend = self.update(inputs).split([state.shape[0], HEADS])
        blended = (torch.cat([affine, positions]) * blend.softmax(0)).sum(1)
        updated = TentativeMatches(matches.ends, blended[:4].clamp(-4, 4))
        return updated, state + change, torch.cat([positions, blended[4:, None]], 1)


class CompactSuperGlue(nn.Module):
    """The `compact` matcher. Its parameter and attribute names are stored with its weights."""

    def __init__(self, dim: int = 32, layers: int = 3, anchors: int = ANCHORS, iterations: int = 3):
        super().__init__()
        self.settings = dict(dim=dim, layers=layers, anchors=anchors, iterations=iterations)
        self.anchor_count, self.iterations = anchors, iterations
        self.encoder = make_dense_mlp(5, dim, dim)
        self.seed = Dense(dim, 1)
        self.among_anchors = nn.ModuleList(MotionAttention(dim, True) for _ in range(layers))
        self.verdict = Dense(dim, 1)
        self.to_all = MotionAttention(dim, False)
        self.node_term, self.edge_term = Dense(dim, 16), Dense(5 + HEADS + 1, 16)
        self.score = Dense(16, 1)

    def forward(self, keypoints0: Tensor, keypoints1: Tensor, candidates: Candidates) -> Prediction:
        """Rate the `candidates` between keypoints (N, 2) and (M, 2)."""
        first, second = to_units(keypoints0), to_units(keypoints1)
        targets = second[:, candidates.columns]
        state, ends = self.encoder(candidates.log_ratios[:, 0]), torch.cat([first, targets[:, 0]])
        seed_logits = self.seed(state)[0]
        seed_scores, anchor_indices = select_top_k(
            seed_logits.sigmoid() * candidates.valid[0], self.anchor_count
        )

        anchors, anchor_state, valid = (
            init_identity_affine(ends[:, anchor_indices]),
            state[:, anchor_indices],
            (seed_scores > 0).float(),
        )
        anchor_logits = []
        for layer in self.among_anchors:
            anchors, anchor_state, _ = layer(anchors, anchor_state, anchors, anchor_state, valid)
            anchor_logits.append(self.verdict(anchor_state)[0])

        weights = anchor_logits[-1].sigmoid() * valid + 1e-6
        mean_affine = (anchors.affine * weights).sum(1, keepdim=True) / weights.sum()
        matches, state, expected = self.to_all(
            TentativeMatches(ends, mean_affine), state, anchors, anchor_state, valid
        )

        log_residuals = torch.log(
            compute_squared_length(expected[:, :, None] - targets[:, None])[0] / (4 * PIXEL) + 1
        )
        edges = self.edge_term(torch.cat([candidates.log_ratios, 0.5 * log_residuals]).flatten(1))
        hidden = F.relu(edges.view(16, -1, state.shape[1]) + self.node_term(state)[:, None])
        raw = self.score(hidden.flatten(1)).view_as(candidates.valid)
        logits = MAX_LOGIT * torch.tanh(raw * (3 / MAX_LOGIT)) - 40 * (1 - candidates.valid)
        top_logits, ranks = logits.topk(TOP_CANDIDATE_COUNT, dim=0)
        columns = candidates.columns.gather(0, ranks)
        count = keypoints1.shape[0]
        potentials = sinkhorn(
            SparseScores(top_logits, columns, count), first.new_zeros(count), self.iterations
        )
        return Prediction(
            columns,
            top_logits + potentials.rows + potentials.columns[columns],
            potentials.rows,
            *to_pixels(expected[:, -1], matches.affine),
            logits,
            anchor_indices,
            seed_logits,
            torch.stack(anchor_logits),
        )

    def match(
        self, first: FeatureTensors, second: FeatureTensors, size: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """See `stages.Matcher`."""
        valid = (first[2] > 0).float(), (second[2] > 0).float()
        prediction = self(first[0], second[0], find_candidates(first[1], second[1], *valid))
        best, ranks = prediction.log_pairs.max(0)
        return (
            prediction.columns.gather(0, ranks[None])[0],
            best.exp(),
            prediction.positions,
            prediction.affine,
        )
