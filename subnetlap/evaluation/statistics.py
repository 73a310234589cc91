"""Statistics over positions, with standard errors that take only examples to be independent.

Each comes with its influence function: what every position adds to its error, to first order. The
errors are summed within examples before they are squared, and subtracted for a paired difference.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

BINS = 15
LEVELS = tuple(step / 20 for step in range(1, 20))


class Estimate(NamedTuple):
    value: float
    standard_error: float


@dataclass(frozen=True, eq=False)
class Statistic:
    value: float
    influence: Tensor  # (n,), summing to zero
    owners: Tensor  # (n,), the number of each position's example

    def __sub__(self, other: "Statistic") -> "Statistic":
        return Statistic(self.value - other.value, self.influence - other.influence, self.owners)

    def estimate(self) -> Estimate:
        sums = by_example(self.influence, self.owners)[0]
        if len(sums) < 2 or math.isnan(self.value):
            return Estimate(self.value, math.nan)
        return Estimate(self.value, float(sums.std()) * math.sqrt(len(sums)))


def by_example(values: Tensor, owners: Tensor) -> tuple[Tensor, Tensor]:
    """Each example's sum, and its number of positions."""
    _, index, counts = owners.unique(return_inverse=True, return_counts=True)
    return values.new_zeros(len(counts)).index_add_(0, index, values), counts


def mean(values: Tensor, owners: Tensor) -> Statistic:
    values = values.double()
    return Statistic(float(values.mean()), (values - values.mean()) / len(values), owners)


def confidence_bins(confidence: Tensor) -> Tensor:
    return (confidence * BINS).long().clamp(max=BINS - 1)


def calibration_error(confidence: Tensor, correct: Tensor, owners: Tensor) -> Statistic:
    """As `metrics.calibration_error`: each bin's gap, weighted by its share of the positions."""
    bins, gaps = confidence_bins(confidence), correct.double() - confidence
    return mean(bins.bincount(gaps).sign()[bins] * gaps, owners)


def interval_error(reach: Tensor, owners: Tensor) -> Statistic:
    """The mean gap between an interval's level and its coverage, over `LEVELS`.

    `reach` is the lowest level whose central interval holds the target.
    """
    total = torch.zeros_like(reach)
    for level in LEVELS:
        gaps = (reach <= level).double() - level
        total += gaps * gaps.sum().sign()
    return mean(total / len(LEVELS), owners)


def auroc(scores: Tensor, positive: Tensor, owners: Tensor) -> Statistic:
    """The chance that a positive scores above a negative, with DeLong's placements. Ties halve."""
    high, low = scores[positive], scores[~positive]
    wins, losses = _share_below(high, low), _share_below(low, high)
    influence = torch.zeros_like(scores, dtype=torch.float64)
    influence[positive] = (wins - wins.mean()) / len(high)
    influence[~positive] = (losses.mean() - losses) / len(low)
    return Statistic(float(wins.mean()), influence, owners)


def _share_below(values: Tensor, others: Tensor) -> Tensor:
    others = others.sort().values
    places = torch.searchsorted(others, values) + torch.searchsorted(others, values, right=True)
    return places.double() / (2 * len(others))
