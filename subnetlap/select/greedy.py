"""The default selector: the weights that carry the most predictive variance together.

1. Every weight is scored by two sums of squares, with no Jacobian in all the weights.
2. The best 2n by each score, and the last layer, become candidates.
3. Rows of the curvature and the Jacobian are sampled for those, and weights are taken in rounds.

Logits are centred first, since a shift common to all changes no probability.
"""

import numbers
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from torch import Tensor, nn

from ..data.subsample import Subsample
from ..errors import SubnetlapError, check_positive
from ..subnet import Subnet, bind, weight_count
from ..support import budget
from ..support.devices import at_least_float32, convert_like
from ..support.randomness import Seed, resolve_seed
from ..types import Data, Inputs
from .base import SUBSAMPLE_EXAMPLES, DataSelector, SelectionTask, Selector
from .pivoting import greedy_columns
from .ranking import short_views, to_count
from .sampled_rows import Pieces, RowSampler
from .scoring import Scorer, Scores
from .structural import last_layer

_ALL_ARE_CANDIDATES = 2048  # up to this many weights, scoring them first would save nothing
_ROWS = (6144, 12288)  # bounds; a small subnet is quick to fit, and needs fewer to be chosen well
_ROWS_PER_WEIGHT = 64
_LEAST_ROWS = 384  # with fewer, the weights' own scores are the better guide


@dataclass(frozen=True, eq=False)
class Greedy(DataSelector):
    """Adds, one at a time, the weight that raises the summed predictive variance most.

    The variance is that of the (centred) outputs on the training inputs, or on `inputs`: unlabelled
    inputs or batches of them, such as those you will predict on. `prior_precision` defaults to
    the fit's. `among` keeps to the weights of a `Subnet` or a selector, such as `Trainable()`; a
    fraction `n` is then one of those.

    >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
    >>> data = [(torch.randn(50, 4), torch.randint(3, (50,)))]
    >>> len(sl.select.Greedy(20)(model, data, "classification"))
    20
    >>> sl.select.Greedy(5, among=sl.select.Named("0.bias"))(model, data, "classification").counts
    {'0.bias': 5}
    """

    among: Selector | Subnet | None = field(default=None, kw_only=True)
    prior_precision: float | None = field(default=None, kw_only=True)
    inputs: Inputs | Data | None = field(default=None, kw_only=True, repr=False)
    seed: Seed = field(default=0, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.prior_precision is not None:
            check_positive("prior_precision", self.prior_precision)
        among = self.among
        if isinstance(among, DataSelector) or not isinstance(among, Selector | Subnet | None):
            raise SubnetlapError(
                "among takes a Subnet, or a selector that needs no data, such as "
                f"sl.select.Trainable(); got {among!r}."
            )

    def _size(self, model: nn.Module) -> int:
        pool = self._pool(model)
        if pool is None:
            return super()._size(model)
        if isinstance(self.n, numbers.Integral) and int(self.n) > len(pool):
            raise SubnetlapError(
                f"{self.n} weights were asked for, but among= has {len(pool)}; ask for fewer."
            )
        return to_count(self.n, len(pool))

    def _pool(self, model: nn.Module) -> Subnet | None:
        if isinstance(self.among, Selector):
            return self.among(model)
        return None if self.among is None else bind(self.among, model)

    def _select(self, task: SelectionTask) -> Subnet:
        model = task.model
        limit = task.stream.memory_limit
        seed = resolve_seed(self.seed)
        count = self._size(model)
        pool = self._pool(model)
        if count == (weight_count(model) if pool is None else len(pool)):
            return pool or Subnet.whole(model)
        precision = self.prior_precision or task.prior_precision
        inputs = task.subsample if self.inputs is None else _subsample_of(self.inputs, task)
        scorer = Scorer(task, count, seed, pool)
        itemsize = at_least_float32(next(model.parameters()).dtype).itemsize

        def affordable_rows(candidates: int) -> int:
            wanted = int(np.clip(_ROWS_PER_WEIGHT * count, *_ROWS))
            return min(wanted, budget.SELECTOR_PIVOTS.of(limit) // (itemsize * candidates))

        candidates = scorer.subnet
        few = len(candidates) <= max(_ALL_ARE_CANDIDATES, 5 * count)
        if not few or affordable_rows(len(candidates)) < _LEAST_ROWS:
            sensitivity, gain = _sensitivity_and_gain(scorer, inputs, precision)
            chosen = _candidates(task, scorer, sensitivity, gain, count)
            if affordable_rows(len(chosen)) < _LEAST_ROWS:
                products = partial(map, np.multiply, sensitivity, gain)
                return Subnet.from_indices(model, scorer.largest(products, count))
            candidates = Subnet.from_indices(model, chosen)
            del sensitivity, gain

        sampler = RowSampler(task, candidates, seed + 2, budget.SELECTOR_ROWS.of(limit))
        sampler.differentiator.findings.learn_from(scorer.sampler.differentiator.findings)
        curvature, target = _matrices(sampler, inputs, affordable_rows(len(candidates)) // 3)
        step = task.progress.stage(until=100, steps=count)
        columns = greedy_columns(curvature.div_(precision**0.5), target, count, step)
        return Subnet.from_indices(model, np.sort(candidates.indices.numpy()[columns]))


def _sensitivity_and_gain(
    scorer: Scorer, inputs: Subsample, precision: float
) -> tuple[Scores, Scores]:
    """A weight's gain is the variance that it would add alone: sensitivity over precision."""
    sensitivity, curvature = scorer.both(inputs, until=50)
    for top, bottom in zip(short_views(sensitivity), short_views(curvature), strict=True):
        # In place. A table's unseen rows are not written to, and so take no memory.
        np.divide(top, bottom + precision, out=bottom, where=top + bottom > 0)
    return sensitivity, curvature


def _subsample_of(inputs: Inputs | Data, task: SelectionTask) -> Subsample:
    """Batches go through the fit's adapter, unless they are already in the model's own form."""
    limit = task.stream.memory_limit
    plain = replace(task.call, adapter=None).stream(inputs, limit)
    adapted = replace(plain, adapter=task.stream.adapter, begun=[])
    try:
        return Subsample(SUBSAMPLE_EXAMPLES, limit).read(adapted.inputs("Sample"))
    except Exception:
        if plain.one_shot:
            raise
        with suppress(Exception):
            return Subsample(SUBSAMPLE_EXAMPLES, limit).read(plain.inputs("Sample"))
        raise


def _candidates(
    task: SelectionTask, scorer: Scorer, sensitivity: Scores, gain: Scores, count: int
) -> np.ndarray:
    """The best by gain alone miss weights that the data pins down singly but not together."""
    size = min(len(scorer.subnet), max(2 * count, _ALL_ARE_CANDIDATES // 2))
    best = [scorer.largest(lambda: gain, size), scorer.largest(lambda: sensitivity, size)]
    batch, _ = next(task.subsample.sample(2))
    positions = last_layer(task.call, batch)
    last = {p: g for p, g in zip(scorer.parts, gain, strict=True) if p.position in positions}
    if last:  # a quantised last layer, or one outside the pool, has no scores
        from_last = min(sum(part.count for part in last), 2 * size)
        best.append(scorer.largest(last.values, from_last, list(last)))
    return np.unique(np.concatenate(best))


def _matrices(sampler: RowSampler, inputs: Subsample, third: int) -> tuple[Tensor, Tensor]:
    """Up to two thirds of the rows for the curvature, and one for the Jacobian on `inputs`."""
    curvature = _Transposed(2 * third)
    target = _Transposed(third)
    if inputs is sampler.task.subsample and sampler.exact_rows() <= third:
        with closing(sampler.both(third, until=90)) as pieces:
            for rows, mixing in pieces:
                block = rows.matrix()
                target.add(block)
                by_position = block.unflatten(1, (mixing.shape[1], -1))
                curvature.add(convert_like(mixing, block) @ by_position)
    else:
        curvature.add_all(sampler.curvature(2 * third, until=75))
        target.add_all(sampler.jacobian(inputs, third, until=90))
    return curvature.filled(), target.filled()


class _Transposed:
    """Collects up to `most` rows in a matrix (candidates, rows)."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._count = 0
        self._matrix: Tensor | None = None

    def add(self, rows: Tensor) -> None:
        """Append rows (..., candidates)."""
        rows = rows.flatten(0, -2)
        if self._matrix is None:
            self._matrix = rows.new_empty(rows.shape[1], self._most)
        self._matrix[:, self._count : self._count + len(rows)] = rows.T
        self._count += len(rows)

    def add_all(self, pieces: Pieces) -> None:
        """Append all the rows of a pass."""
        with closing(pieces):
            for rows in pieces:
                self.add(rows.matrix())

    def filled(self) -> Tensor:
        """The part of the matrix that was written to, which must be finite."""
        assert self._matrix is not None
        matrix = self._matrix[:, : self._count]
        if not matrix.sum().isfinite():
            raise SubnetlapError("The model's gradients hold NaN or infinity; mend the model.")
        return matrix if 2 * self._count > self._most else matrix.clone()
