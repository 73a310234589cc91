"""Validation examples that stand in for training data whose activations the fit did not keep.

That is so with `clip`, for a reward model, and for a file of an older version. Only the link for
`backward=False` needs them, and it is tuned on the other examples.
"""

from collections.abc import Iterable, Iterator
from functools import reduce
from itertools import chain
from operator import add
from typing import NamedTuple

import numpy as np

from ..activations.choosing import choose_layers
from ..activations.passes import WatchedPasses
from ..activations.statistics import ActivationStatistics
from ..activations.watched import Projections
from ..data.batches import Batch
from ..decisions.held_back import held_back
from ..jacobians.differentiator import Session
from ..posterior.linearisation import linearise
from ..posterior.state import FitState
from ..support import budget
from ..support.devices import CPU
from ..support.randomness import generator

_MOST_EXAMPLES = 3000  # that are read ahead
_ONE_IN = 3  # of those that are not held back


class StandIn(NamedTuple):
    """Statistics of some examples' activations, and those examples' places in the data."""

    statistics: ActivationStatistics
    numbers: np.ndarray


def find_stand_in(
    session: Session, state: FitState, groups: Iterable[Batch]
) -> tuple[StandIn | None, Iterator[Batch]]:
    """Watch some of the first examples, if any layer can be watched. Returns all the groups too."""
    groups = iter(groups)
    batches = _read_ahead(groups, budget.SAMPLE.of(session.memory_limit))
    ahead = [linearise(session, state.spec, batch) for batch in batches]
    groups = chain(batches, groups)
    watched = choose_layers(session, ahead[0].batch, ahead[0].layout) if ahead else None
    if watched is None:
        return None, groups

    passes = WatchedPasses(session, Projections(watched, session.device))
    count = min(_MOST_EXAMPLES, sum(map(len, batches)))
    numbers = np.flatnonzero(~held_back(0, count).numpy())[::_ONE_IN]
    rng = generator(0)
    parts: list[ActivationStatistics] = []
    start = 0
    for group in ahead:
        size = len(group.batch)
        weights = np.isin(start + np.arange(size), numbers).astype(float)
        counted = group.likelihood.labels.counted(group.y, group.layout).to(CPU).numpy()
        parts += passes.statistics(group.batch, group.layout, counted, weights, rng.random(size))
        start += size
    return (StandIn(reduce(add, parts).on_host(), numbers) if parts else None), groups


def _read_ahead(groups: Iterator[Batch], most_bytes: int) -> list[Batch]:
    batches = []
    examples = 0
    for batch in groups:
        batches.append(batch)
        examples += len(batch)
        most_bytes -= len(batch) * batch.example_bytes
        if examples >= _MOST_EXAMPLES or most_bytes <= 0:
            break
    return batches
