"""Gathering the statistics of the training data's activations, at a bounded cost.

Example number i is watched with the chance min(1, K / i), and weighted by the inverse of that. So N
examples take about K · (1 + ln(N / K)) more forward passes, and their order does not bias the sums.
Which are watched depends on their numbers alone, and so not on their batches.
"""

from functools import reduce
from operator import add

import numpy as np

from ..activations.choosing import choose_layers
from ..activations.passes import WatchedPasses
from ..activations.statistics import MOST_EMBEDDINGS, ActivationStatistics
from ..activations.watched import Projections
from ..posterior.linearisation import Linearisation
from ..posterior.state import FitState
from ..support.devices import CPU
from ..support.ranks import Ranks


class TrainingWatch:
    """Watches a sample of one rank's examples, while they are added to the fit `state`."""

    def __init__(self, state: FitState, rank: int) -> None:
        self._earlier = state.activations
        self._rank = rank
        self._passes: WatchedPasses | None = None
        self._statistics: ActivationStatistics | None = None
        # With a bound on what each example adds, nothing of single examples is kept.
        is_first = not state.totals.examples and state.spec.clip is None and not state.output.pairs
        self._may_begin = is_first or self._earlier is not None

    def add(self, group: Linearisation, first_number: int) -> None:
        """Watch some of the group's examples, whose numbers go on from `first_number`."""
        if self._may_begin:
            self._begin(group)
        if self._passes is None:
            return
        bits = np.random.PCG64(self._rank).advance(first_number)
        draws = np.random.Generator(bits).random(len(group.batch))
        chances = np.minimum(1, MOST_EMBEDDINGS / (first_number + 1 + np.arange(len(draws))))
        counted = group.likelihood.labels.counted(group.y, group.layout).to(CPU).numpy()
        weights = (draws < chances) / chances
        for new in self._passes.statistics(group.batch, group.layout, counted, weights, draws):
            self._statistics = new if self._statistics is None else self._statistics + new

    def merged(self, ranks: Ranks) -> ActivationStatistics | None:
        """The statistics of the earlier data, and of all ranks that watched the same layers."""
        own = None if self._statistics is None else self._statistics.on_host()
        parts = [part for part in (self._earlier, *ranks.gather(own)) if part is not None]
        if not parts:
            return None
        return reduce(add, [part for part in parts if part.watched == parts[0].watched])

    def _begin(self, group: Linearisation) -> None:
        self._may_begin = False
        watched = None
        if self._earlier is not None:
            watched = self._earlier.watched
        elif not group.likelihood.link.needs_draws(group.layout):
            watched = choose_layers(group.session, group.batch, group.layout)
        if watched is not None:
            self._passes = WatchedPasses(group.session, Projections(watched, group.session.device))
