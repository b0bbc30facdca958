"""Optimal transport with a dustbin: log-domain Sinkhorn over all pairs or over a few candidates."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

RADIX = 32
MIN_EXPONENT = -40.0  # Smaller exponents add nothing, and their products would be slow denormals.


class Scores(Protocol):
    """A score matrix, as Sinkhorn's iterations read it."""

    def reduce_rows(self, columns: Tensor) -> Tensor:
        """Return log Σ exp(score + column's potential), for each row."""

    def reduce_columns(self, rows: Tensor) -> Tensor:
        """Return log Σ exp(score + row's potential), for each column."""


class Potentials(NamedTuple):
    """A pair's log probability is its score plus its row's and its column's potential."""

    rows: Tensor
    columns: Tensor
    row_dustbin: Tensor  # Added to a row's potential, the log probability that it is unmatched.
    column_dustbin: Tensor


def sinkhorn(
    scores: Scores, columns: Tensor, iterations: int, dustbin: "Dustbin | None" = None
) -> Potentials:
    """Normalize the rows and the columns of `scores` in turn.

    Args:
        scores: N × M scores.
        columns: (M,) initial column potentials.
        iterations: The number of iterations.
        dustbin: Takes the unmatched keypoints. By default it has score 0 and no capacity limit.
    """
    row_dustbin = column_dustbin = columns.new_zeros(()) if dustbin is None else dustbin.score
    for _ in range(iterations):
        rows = -_log_add(scores.reduce_rows(columns), row_dustbin)
        if dustbin is not None:
            column_dustbin = dustbin.update_potential(columns, dustbin.valid_columns, row_dustbin)
        columns = -_log_add(scores.reduce_columns(rows), column_dustbin)
        if dustbin is not None:
            row_dustbin = dustbin.update_potential(rows, dustbin.valid_rows, column_dustbin)
    return Potentials(rows, columns, row_dustbin, column_dustbin)


class Dustbin(NamedTuple):
    """SuperGlue's dustbin: a learned score, and capacity for all keypoints of the other image."""

    score: Tensor
    valid_rows: Tensor
    valid_columns: Tensor

    def update_potential(self, potentials: Tensor, valid: Tensor, other_dustbin: Tensor) -> Tensor:
        """Return the dustbin's potential, given those of one image and of the other's dustbin."""
        masked = potentials - 1e4 * (1 - valid)
        maximum = masked.amax().detach()
        total = maximum + torch.log(_exp(masked - maximum).sum())
        return torch.log(valid.sum() + 1e-9) - _log_add(total, other_dustbin - self.score)


def _exp(values: Tensor) -> Tensor:
    return values.clamp(min=MIN_EXPONENT).exp()


def _log_add(a: Tensor, b: Tensor) -> Tensor:
    """TensorRT's own log-sum-exp does not subtract the maximum, and overflows."""
    return torch.maximum(a, b) + torch.log(1 + _exp(-(a - b).abs()))


class DenseScores:
    """(N, M) scores. They are exponentiated once, so an iteration is two matrix-vector products."""

    def __init__(self, scores: Tensor) -> None:
        self._row_maxima, self._column_maxima = scores.amax(1).detach(), scores.amax(0).detach()
        self._by_row = _exp(scores - self._row_maxima[:, None]).T
        self._by_column = _exp(scores - self._column_maxima)

    def reduce_rows(self, columns: Tensor) -> Tensor:
        """See `Scores.reduce_rows`."""
        return self._reduce(columns, self._by_row) + self._row_maxima

    def reduce_columns(self, rows: Tensor) -> Tensor:
        """See `Scores.reduce_columns`."""
        return self._reduce(rows, self._by_column) + self._column_maxima

    @staticmethod
    def _reduce(potentials: Tensor, kernel: Tensor) -> Tensor:
        maximum = potentials.amax().detach()
        return torch.log((_exp(potentials - maximum)[None] @ kernel)[0]) + maximum


class SparseScores:
    """Bounded scores (K, N) that lie in `columns` (K, N) of a matrix `count` wide."""

    def __init__(self, scores: Tensor, columns: Tensor, count: int) -> None:
        self._scores, self._columns = scores, columns
        # TensorRT has no scatter-add without a plugin. With the column written as two digits, a
        # sum by column is one small matrix product, and is deterministic on a GPU too.
        flat = columns.flatten().float()
        high = torch.floor(flat / RADIX)
        high_digits = torch.arange((count + RADIX - 1) // RADIX, device=flat.device).float()
        low_digits = torch.arange(RADIX, device=flat.device).float()
        self._in_high = (1 - (high_digits[:, None] - high).abs()).clamp(min=0)
        self._in_low = (1 - ((flat - RADIX * high)[:, None] - low_digits).abs()).clamp(min=0)
        self._count = count

    def reduce_rows(self, columns: Tensor) -> Tensor:
        """See `Scores.reduce_rows`."""
        return torch.log(_exp(self._scores + columns[self._columns]).sum(0))

    def reduce_columns(self, rows: Tensor) -> Tensor:
        """See `Scores.reduce_columns`."""
        totals = (self._in_high * _exp(self._scores + rows).flatten()) @ self._in_low
        return torch.log(totals.flatten()[: self._count] + 1e-20)
