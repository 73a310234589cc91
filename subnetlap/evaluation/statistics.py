"""Each metric and curve, for `evaluate`, `sl.metrics` and `sl.plot` alike. All is on the CPU.

A statistic over positions has a standard error that takes only examples to be independent, so it
is told the number of each position's example. Without those, each position is an example.

It comes with its influence function: what every position adds to its error, to first order. The
errors are summed within examples before they are squared, and subtracted for a paired difference.
"""

import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..support.devices import CPU

_BINS = 15
_LEVELS = tuple(step / 20 for step in range(1, 20))  # at which intervals are checked


class Estimate(NamedTuple):
    """A number that was measured on a sample, with its standard error."""

    value: float
    standard_error: float


class Curve(NamedTuple):
    """Points to draw. On a reliability curve, x was claimed and y happened."""

    x: Tensor
    y: Tensor
    weights: Tensor  # the share of the data behind each point


@dataclass(frozen=True, eq=False)
class Statistic:
    """A metric's value, with what it takes to find its standard error."""

    value: float
    influence: Tensor  # (n,), summing to zero
    examples: Tensor | None  # (n,)

    def __add__(self, other: "Statistic") -> "Statistic":
        return Statistic(self.value + other.value, self.influence + other.influence, self.examples)

    def __sub__(self, other: "Statistic") -> "Statistic":
        return Statistic(self.value - other.value, self.influence - other.influence, self.examples)

    def estimate(self) -> Estimate:
        """Give the value with its standard error, which is NaN for a single example."""
        sums = self.influence
        if self.examples is not None:
            sums, _ = by_example(sums, self.examples)
        if len(sums) < 2 or math.isnan(self.value):
            return Estimate(self.value, math.nan)
        return Estimate(self.value, float(sums.std()) * math.sqrt(len(sums)))


def at_targets(values: Tensor, targets: Tensor) -> Tensor:
    """Of `values` (n, classes), take each label's entry, or the mean under the classes' shares."""
    if targets.is_floating_point():
        return (values * targets).sum(dim=1)
    return values.gather(1, targets.unsqueeze(1)).squeeze(1)


def gaussian_nll(errors: Tensor, variances: Tensor) -> Tensor:
    """Give the negative log-density of each error under a centred Gaussian."""
    return (errors.square() / variances + (2 * math.pi * variances).log()) / 2


def by_example(values: Tensor, examples: Tensor) -> tuple[Tensor, Tensor]:
    """Sum `values` (n,) within each example, and count its positions."""
    _, index, counts = examples.unique(return_inverse=True, return_counts=True)
    return values.new_zeros(len(counts)).index_add_(0, index, values), counts


def mean(values: Tensor, examples: Tensor | None = None) -> Statistic:
    """Take the mean of `values` (n,) over the positions."""
    values = values.double()
    return Statistic(float(values.mean()), (values - values.mean()) / len(values), examples)


def weighted_mean(values: Tensor, weights: Tensor, examples: Tensor) -> Statistic:
    """Take the mean of `values` (n,) under `weights`. A position of weight 0 is left out."""
    counted = weights > 0
    shares = weights[counted] / weights.sum()
    values = values[counted].double()
    value = float((shares * values).sum() / shares.sum())
    return Statistic(value, shares * (values - value), examples[counted])


def calibration_error(
    confidence: Tensor, correct: Tensor, examples: Tensor | None = None, *, bins: int = _BINS
) -> Statistic:
    """Average the gap between confidence and accuracy over equal bins, by their positions."""
    which = _bin_of(confidence, bins)
    gaps = correct.double() - confidence
    by_bin = (mean(gaps * (which == number), examples) for number in which.unique())
    return _sum(map(_absolute, by_bin))


def reliability_curve(
    confidence: Tensor, correct: Tensor, *, bins: int = _BINS, fewest: int = 1
) -> Curve:
    """Give accuracy against confidence, for the fullest bin and any with `fewest` positions."""
    which = _bin_of(confidence, bins)
    counts = which.bincount()
    shown = counts >= min(fewest, int(counts.max()))
    claimed = which.bincount(confidence) / counts
    accuracy = which.bincount(correct.double()) / counts
    return Curve(claimed[shown], accuracy[shown], counts[shown] / len(which))


def interval_error(holding_levels: Tensor, examples: Tensor) -> Statistic:
    """Average the gap between an interval's level and its coverage over several levels.

    `holding_levels` (n,) are the lowest levels whose central intervals hold the targets.
    """
    gaps = (((holding_levels <= level).double() - level) / len(_LEVELS) for level in _LEVELS)
    return _sum(_absolute(mean(each, examples)) for each in gaps)


def coverage_curve(holding_levels: Tensor) -> Curve:
    """Give the intervals' coverage against their level, from what `interval_error` takes."""
    levels = holding_levels.new_tensor(_LEVELS)
    coverage = torch.stack([(holding_levels <= level).double().mean() for level in levels])
    return Curve(levels, coverage, torch.full_like(levels, 1 / len(levels)))


def risk_curve(doubt: Tensor, loss: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Give shares of the positions, and the mean loss of the least doubtful. Ties share losses."""
    _, index, counts = doubt.unique(return_inverse=True, return_counts=True)
    shares = np.linspace(0.05, 1, 96)
    taken = np.cumsum([0, *counts.tolist()])
    lost = np.cumsum([0, *index.bincount(loss).tolist()])
    return shares, np.interp(shares * len(loss), taken, lost) / (shares * len(loss))


def auroc(scores: Tensor, positive: Tensor, examples: Tensor | None = None) -> Statistic:
    """Find the chance that a positive scores above a negative, by DeLong's method. Ties halve."""
    wins = _share_below(scores[positive], scores[~positive])
    losses = _share_below(scores[~positive], scores[positive])
    influence = torch.zeros_like(scores, dtype=torch.float64)
    influence[positive] = (wins - wins.mean()) / len(wins)
    influence[~positive] = (losses.mean() - losses) / len(losses)
    return Statistic(float(wins.mean()), influence, examples)


def detection_auroc(familiar: Tensor, unfamiliar: Tensor) -> Statistic:
    """Find the chance that an unfamiliar example scores above a familiar one."""
    scores = torch.cat([familiar, unfamiliar])
    return auroc(scores, torch.arange(len(scores), device=CPU) >= len(familiar))


def _absolute(gap: Statistic) -> Statistic:
    """The size of a gap. Near zero it varies less than the gap does, as its sign is folded away."""
    error = gap.estimate().standard_error
    shrinkage = 1.0
    if error > 0:
        # In standard errors, and less what noise adds to its square. Beyond 6, no sign flips.
        size = min(6.0, math.sqrt(max(0.0, (gap.value / error) ** 2 - 1)))
        folded = math.sqrt(2 / math.pi) * math.exp(-(size**2) / 2) + size * math.erf(size / 2**0.5)
        shrinkage = math.sqrt(1 + size**2 - folded**2)
    influence = math.copysign(shrinkage, gap.value) * gap.influence
    return Statistic(abs(gap.value), influence, gap.examples)


def _sum(terms: Iterable[Statistic]) -> Statistic:
    return reduce(operator.add, terms)


def _bin_of(confidence: Tensor, bins: int) -> Tensor:
    """A confidence of exactly 1 belongs in the last bin, and not in one of its own."""
    edges = torch.linspace(0, 1, bins + 1, dtype=confidence.dtype, device=CPU)
    return torch.bucketize(confidence.contiguous(), edges[1:-1], right=True)


def _share_below(values: Tensor, reference: Tensor) -> Tensor:
    reference = reference.sort().values
    below = torch.searchsorted(reference, values)
    at_most = torch.searchsorted(reference, values, right=True)
    return (below + at_most).double() / (2 * len(reference))
