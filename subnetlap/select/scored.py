"""Selectors that rank each weight by itself, by a sum of squares over the data."""

from dataclasses import dataclass, field

import numpy as np

from ..errors import check_positive
from ..subnet import Subnet
from ..support.randomness import Seed, resolve_seed
from .base import DataSelector, SelectionTask
from .scoring import Scorer


@dataclass(frozen=True, eq=False)
class LargestGradient(DataSelector):
    """The `n` weights with the largest mean squared Jacobian, logits centred over the classes.

    >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
    >>> data = [(torch.randn(50, 4), torch.randint(3, (50,)))]
    >>> len(sl.select.LargestGradient(20)(model, data, "classification"))
    20
    """

    seed: Seed = field(default=0, kw_only=True)

    def _select(self, task: SelectionTask) -> Subnet:
        count = self._size(task.model)
        scorer = Scorer(task, count, resolve_seed(self.seed))
        scores = scorer.sensitivity(until=95)
        return Subnet.from_indices(task.model, scorer.largest(lambda: scores, count))


@dataclass(frozen=True, eq=False)
class LargestVariance(DataSelector):
    """The `n` weights with the largest variance under a diagonal Laplace posterior.

    This is the rule of Daxberger et al. (2021). It favours dead weights, which nothing depends on.
    No scalar `prior_precision` changes the ranking.

    >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
    >>> data = [(torch.randn(50, 4), torch.randint(3, (50,)))]
    >>> len(sl.select.LargestVariance(20)(model, data, "classification"))
    20
    """

    prior_precision: float | None = field(default=None, kw_only=True)
    seed: Seed = field(default=0, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.prior_precision is not None:
            check_positive("prior_precision", self.prior_precision)

    def _select(self, task: SelectionTask) -> Subnet:
        count = self._size(task.model)
        scorer = Scorer(task, count, resolve_seed(self.seed))
        curvature = scorer.curvature(until=95)
        chosen = scorer.largest(lambda: map(np.negative, curvature), count)
        return Subnet.from_indices(task.model, chosen)
