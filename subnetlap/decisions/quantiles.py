"""Conformal quantiles of tables of scores (examples, positions), with NaN for no position.

Examples are exchangeable, and the positions of one example are not. So each example has the same
weight, shared between its positions, as in conformal risk control (Angelopoulos et al.).
"""

import math
from typing import Self

import torch
from torch import Tensor


class SortedScores:
    """Scores (n,) in order, with the weight of the examples up to each."""

    def __init__(self, scores: Tensor, weights: Tensor) -> None:
        self.scores, order = scores.double().sort()
        self._below = torch.cat([weights.new_zeros(1), weights[order].cumsum(dim=0)])
        self.examples = round(float(self._below[-1]))

    @classmethod
    def of(cls, table: Tensor) -> Self:
        """Take all of a table's scores."""
        present = ~table.isnan()
        weights = present / present.sum(dim=1, keepdim=True).double()
        return cls(table[present], weights[present])

    def bound(self, level: float) -> float:
        """Find the score that a new example stays within, with a chance of at least `level`.

        It is infinite if the examples are too few.
        """
        if self.examples < fewest_to_cover(level):
            return math.inf
        place = int(torch.searchsorted(self._below[1:], level * (self.examples + 1) - 1e-7))
        return float(self.scores[min(place, len(self.scores) - 1)])

    def p_values(self) -> Tensor:
        """(n + 1,): for a new score with so many below it, the share that are at least as high."""
        return ((1 + self._below[-1] - self._below) / (self.examples + 1)).clamp(max=1)


def by_group(table: Tensor, groups: Tensor) -> dict[int, SortedScores]:
    """Split a table's scores by the whole numbers in `groups`, which is shaped like it.

    An example has its whole weight in each group that it has a score in.
    """
    present = ~table.isnan()
    numbers, order = groups[present].long().sort()
    examples = present.nonzero()[order, 0]
    _, pairs, repeats = (numbers * len(table) + examples).unique(
        return_inverse=True, return_counts=True
    )
    found, sizes = numbers.unique_consecutive(return_counts=True)
    scores = table[present][order].split(sizes.tolist())
    weights = repeats.double().reciprocal()[pairs].split(sizes.tolist())
    return {group: SortedScores(scores[at], weights[at]) for at, group in enumerate(found.tolist())}


def fewest_to_cover(level: float) -> int:
    """Return the number of examples below which no finite bound holds at this `level`."""
    return max(1, math.ceil(level / (1 - level) - 1e-7))
