"""Taking a large layer's nearly equal eigenvalues as one, so that trying many priors is cheap."""

import math

import torch
from torch import Tensor

from ...support.devices import CPU, convert_like, send

_SWEEP_RATIO = 1.1
_EVIDENCE_RATIO = 1.01


def merge_rows(table: Tensor, ratio: float) -> tuple[Tensor, Tensor]:
    """Add up the rows (count, count × eigenvalue, ...) whose eigenvalues are within `ratio`.

    Returns the shorter table, and the place in it of each row.
    """
    bins = ((table[:, 1] / table[:, 0]).clamp(min=1e-300).log() / math.log(ratio)).floor()
    distinct, places = bins.unique(return_inverse=True)
    return table.new_zeros(len(distinct), table.shape[1]).index_add_(0, places, table), places


def merged(values: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Turn (n,) values and their counts into fewer, whose mean is the same."""
    table, _ = merge_rows(torch.stack([counts, values * counts], dim=1), _EVIDENCE_RATIO)
    return table[:, 1] / table[:, 0], table[:, 0]


class MergedGrid:
    """The products of a left and a right eigenvalue, with each side's values merged."""

    def __init__(self, left: Tensor, right: Tensor) -> None:
        """Takes one value for each coordinate. Bins are on the host, so that no chunk waits."""
        left_means, self.left_bins = _means_and_bins(left.to(CPU))
        right_means, self.right_bins = _means_and_bins(right.to(CPU))
        self.products = torch.outer(left_means, right_means)


class MergedVariances:
    """1 / (left · right + ridge) on a grid, for several ridges."""

    def __init__(self, grid: MergedGrid, ridges: Tensor) -> None:
        self._grid = grid
        self._table = (send(grid.products, ridges.device).unsqueeze(2) + ridges).reciprocal_()

    def weigh(self, squares: Tensor, place: slice) -> Tensor:
        """Sum (..., the left coordinates at `place`, all right ones) by each ridge's variances."""
        self._table = convert_like(self._table, squares)
        bins = self._grid.left_bins[place]
        first = int(bins.min())
        table = self._table[first : int(bins.max()) + 1]
        rows = squares.new_zeros(*squares.shape[:-2], len(table), squares.shape[-1])
        rows.index_add_(-2, send(bins - first, rows.device), squares)
        cells = rows.new_zeros(*rows.shape[:-1], table.shape[1])
        cells.scatter_add_(-1, send(self._grid.right_bins, rows.device).expand_as(rows), rows)
        return cells.flatten(-2) @ table.flatten(0, 1)


def _means_and_bins(values: Tensor) -> tuple[Tensor, Tensor]:
    table, bins = merge_rows(torch.stack([torch.ones_like(values), values], dim=1), _SWEEP_RATIO)
    return table[:, 1] / table[:, 0], bins
