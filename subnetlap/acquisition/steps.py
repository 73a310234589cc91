"""The steps of `choose`: survey the pool, shortlist it, and pick greedily from the shortlist.

The picks lower a weighted sum, over the targets, of the share of its variance that each has left.
A real target's weight is its variance, so the sum is that of the variances. A class target's is
its *doubt*, (1 − margin)², so those near a boundary count most.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..data.batches import Batch
from ..data.grouping import regrouped
from ..data.replay import Replay
from ..errors import SubnetlapError
from ..jacobians.differentiator import Session
from ..jacobians.held import Held, held
from ..jacobians.products import combinations, times
from ..posterior.state import FitState
from ..support import budget
from ..support.devices import CPU, send
from ..support.forecast import paced
from ..support.randomness import generator, normal
from .greedy import greedy_picks
from .measuring import Measurer, require_finite_variances
from .shortlist import Reader, Survey, selected

REPLAYS = 4  # that share the room for one: the pool and the targets, and a sample of each

_FEWEST_CANDIDATES = 512
_CANDIDATES_FOR_EACH_PICK = 5
_MOST_TARGETS = 1024
_PAIR_BYTES = 24  # for two rows, in the greedy search's three matrices
_PROBES = 16


class _Targets(NamedTuple):
    """A sample of the targets."""

    batches: Iterable[Batch]
    size: int  # the rows of each
    factors: Tensor  # (rows,), under which a target's variance is the weight that it stands for


@dataclass(frozen=True)
class _Sizes:
    """How the work is cut to fit the memory limit."""

    searches: int  # which each take a part of the shortlist, and do not see the others' picks
    candidates: int  # in each search
    targets: int

    @classmethod
    def of(cls, count: int, pool: int, size: int, memory_limit: int) -> "_Sizes":
        """For `count` picks from a `pool` of so many inputs, with `size` rows each."""
        rows = math.isqrt(budget.CANDIDATE_COVARIANCES.of(memory_limit) // _PAIR_BYTES)
        most = max(rows, _FEWEST_CANDIDATES) // size
        searches = 1 if pool <= most else math.ceil(2 * count / most)
        wanted = max(_FEWEST_CANDIDATES, _CANDIDATES_FOR_EACH_PICK * count)
        candidates = min(most, wanted)
        return cls(searches, candidates, min(candidates, _MOST_TARGETS))


def choose(
    session: Session, state: FitState, pool: Reader, count: int, targets: Reader | None
) -> Tensor:
    """(count,) distinct numbers of the pool's inputs, on the CPU. Each reader is called twice."""
    measurer = Measurer(session, state)
    rng = generator(state.totals.examples)  # so that each round of labelling has other samples
    survey = Survey.of(targets or pool, partial(_importance, measurer), measurer)
    if targets is None:
        _require_enough(survey, count)
    with ExitStack() as stack:
        sizes = _Sizes.of(count, len(survey), survey.size, session.memory_limit)
        sample = _sample_targets(measurer, survey, sizes.targets, rng, stack)
        if targets is not None:
            probes = _probes(measurer, sample, rng)
            survey = Survey.of(pool, partial(_first_gains, measurer, probes), measurer)
            del probes
            _require_enough(survey, count)
            sizes = _Sizes.of(count, len(survey), survey.size, session.memory_limit)

        shortlist = survey.shortlist(sizes.searches * sizes.candidates, rng)
        batches = _kept(session, survey.fetch(shortlist), stack)
        order = rng.permutation(len(shortlist))
        picks = np.empty(count, dtype=np.int64)
        for search in paced(range(sizes.searches)):
            part = np.sort(order[search :: sizes.searches])
            own_picks = picks[search :: sizes.searches]
            among, cross = _covariances(measurer, batches, part, survey.size, sample)
            chosen = greedy_picks(among, cross, survey.size, len(own_picks))
            own_picks[:] = shortlist[part[chosen.to(CPU).numpy()]]
            del among, cross
    return torch.from_numpy(picks)


def _require_enough(pool: Survey, count: int) -> None:
    if count > len(pool):
        raise SubnetlapError(
            f"n is {count:,}, but the pool has only {len(pool):,} inputs; ask for at most so many."
        )


def _kept(session: Session, batches: Iterable[Batch], stack: ExitStack) -> Replay:
    """The batches, joined where they can be, for several passes."""
    replay = Replay(regrouped(batches, session.chunk_limit), session.memory_limit // REPLAYS)
    for _ in stack.enter_context(replay):  # to the end, as one pass may later begin inside another
        pass
    return replay


def _importance(measurer: Measurer, batch: Batch) -> Tensor:
    """(examples,): each input's weight as a target. It is as likely to be a useful candidate."""
    if measurer.has_classes:
        return measurer.doubts(batch)
    return _total_variances(measurer, [batch], measurer.size(batch))


def _total_variances(measurer: Measurer, batches: Iterable[Batch], size: int) -> Tensor:
    return torch.cat(list(map(measurer.variances, measurer.rows(batches, size)))).sum(dim=1)


def _sample_targets(
    measurer: Measurer, survey: Survey, count: int, rng: np.random.Generator, stack: ExitStack
) -> _Targets:
    numbers, weights = survey.sample(count, rng)
    batches = _kept(measurer.session, survey.fetch(numbers), stack)
    device = measurer.state.covariance.device
    variances = send(torch.from_numpy(survey.weights[numbers]), device)
    if measurer.has_classes:
        variances = _total_variances(measurer, batches, survey.size)
    factors = (send(torch.from_numpy(weights), device) / variances).sqrt()
    factors = factors.where(variances > 0, 0.0)
    return _Targets(batches, survey.size, factors.repeat_interleave(survey.size))


def _probes(measurer: Measurer, targets: _Targets, rng: np.random.Generator) -> Tensor:
    """Ω⁻¹ times a few random sums of the targets' rows, (probes, S).

    A row's mean square product with them estimates its summed square covariance with the targets.
    """
    covariance = measurer.state.covariance
    weights = covariance.curvature.size
    room = budget.CANDIDATE_COVARIANCES.of(measurer.session.memory_limit)
    count = max(1, min(_PROBES, room // (64 * weights)))
    coefficients = normal(rng, (count, len(targets.factors)), covariance.device) * targets.factors
    sums = coefficients.new_zeros(count, weights)
    for rows in measurer.rows(targets.batches, targets.size, expanded=True):
        sums += combinations(coefficients[:, : len(rows)], rows)
        coefficients = coefficients[:, len(rows) :]
        del rows
    return covariance.matmul(sums)


def _first_gains(measurer: Measurer, probes: Tensor, batch: Batch) -> Tensor:
    """(examples,): about how much each input would gain as the first pick."""
    gains = []
    for rows in measurer.rows([batch], measurer.size(batch), expanded=True):
        squares = times(rows, probes).square().mean(dim=0).view(rows.examples, -1)
        gains.append((squares / (measurer.variances(rows) + 1)).sum(dim=1))
        del rows
    return torch.cat(gains)


def _covariances(
    measurer: Measurer, shortlist: Replay, part: np.ndarray, size: int, targets: _Targets
) -> tuple[Tensor, Tensor]:
    """The covariances of a `part` of the shortlist's rows with themselves, and with the targets'.

    Rows that cannot all be held at once are computed again for each block of the others.
    """
    covariance = measurer.state.covariance
    count = len(part) * size
    among = targets.factors.new_empty(count, count)
    cross = targets.factors.new_empty(count, len(targets.factors))
    start = 0
    for block in _held(measurer, selected(shortlist, part), size):
        stop = start + sum(map(len, block.segments))
        among[start:stop, start:stop] = covariance.between(block.segments)
        if not block.is_last:
            later = _held(measurer, selected(shortlist, part[stop // size :]), size)
            _fill(among[start:stop, stop:], measurer, block, later)
            among[stop:, start:stop] = among[start:stop, stop:].T
        _fill(cross[start:stop], measurer, block, _held(measurer, targets.batches, targets.size))
        start = stop
        del block
    require_finite_variances(among.diagonal())
    return among, cross.mul_(targets.factors)


def _held(measurer: Measurer, batches: Iterable[Batch], size: int) -> Iterator[Held]:
    session = measurer.session
    room = budget.CANDIDATE_ROWS.of(session.chunk_limit)
    row_bytes = measurer.state.covariance.row_bytes
    rows = measurer.rows(batches, size, gathered=True)
    return held(rows, room, row_bytes, session.dtype.itemsize)


def _fill(strip: Tensor, measurer: Measurer, block: Held, others: Iterable[Held]) -> None:
    """Write the covariance between a block of rows and each of the `others`, side by side."""
    for other in others:
        product = measurer.state.covariance.between(block.segments, other.segments)
        strip[:, : product.shape[1]] = product
        strip = strip[:, product.shape[1] :]
        del other, product
