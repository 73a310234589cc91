"""Which calibration examples back the guarantees, and the scores that are kept of them."""

import math

import numpy as np
import torch
from torch import Tensor

from ..likelihoods.base import FoldedLikelihood
from ..likelihoods.links.base import Fields
from ..model.layout import OutputLayout
from ..support.devices import CPU
from ..support.randomness import generator
from ..support.reservoir import TableSample
from .guarantees import MOST_EXAMPLES, ONE_IN, TABLES, Guarantees, class_scores, top_log_odds

_MOST_POSITIONS = 64  # kept of one example


def held_back(start: int, count: int) -> Tensor:
    """Say which of the calibration examples from number `start` on are held back: (count,).

    A fixed die holds back one of each three neighbours, so sorted or periodic data is split fairly,
    and the split depends on neither the examples' values nor their batches.
    """
    bits = np.random.PCG64(0).advance(start // ONE_IN)
    chosen = bits.random_raw(count // ONE_IN + 2) % ONE_IN
    places = start % ONE_IN + np.arange(count)
    return torch.from_numpy(chosen[places // ONE_IN] == places % ONE_IN)


class HeldBackScores:
    """Makes `Guarantees` from final predictions for examples that nothing was tuned on."""

    def __init__(self, likelihood: FoldedLikelihood) -> None:
        self._labels = likelihood.labels
        self._sample = TableSample(MOST_EXAMPLES, fills=dict.fromkeys(TABLES, math.nan))
        self._axis: int | None = None
        self._real_shapes: set[tuple[int, ...]] = set()
        self._rng = generator(1)

    def add(self, fields: Fields, y: Tensor, layout: OutputLayout) -> None:
        """Score a few examples, from their `Prediction`'s `fields` and their folded targets."""
        self._axis = layout.axis
        # One draw for each example in turn, so that no split into batches changes them.
        draws = torch.from_numpy(self._rng.random((len(y), 2 * layout.positions + 1)))
        keys, order, coins = draws.split([1, layout.positions, layout.positions], dim=1)
        observed = self._labels.observed(y).to(CPU)
        tables = {}
        labels = None
        if "probs" in fields:
            labels = _hard_labels(observed, coins)
            tables = _class_tables(layout.fold(fields["probs"].to(CPU)), labels, order)
        elif "total_variance" in fields:
            errors = layout.unfold(observed) - fields["target_mean"].to(CPU).double()
            scores = errors.abs() / fields["total_variance"].to(CPU).double().sqrt()
            known = ~layout.unfold(observed).isnan().reshape(len(y), -1)
            tables["misfit"] = self._pick_among_all(scores.reshape(len(y), -1), known)
            self._real_shapes.add(tuple(scores.shape[1:]))
        if "novelty" in fields:
            novelty = fields["novelty"].to(CPU).reshape(len(y), -1)
            if labels is not None and novelty.shape == labels.shape:
                tables["novelty"] = _pick(novelty, labels >= 0, order)
            else:
                tables["novelty"] = self._pick_among_all(novelty, torch.ones_like(novelty).bool())
        detached = {name: table.detach() for name, table in tables.items()}
        self._sample.add(detached, keys=keys[:, 0].numpy())

    def finish(self) -> Guarantees:
        """Give the guarantees that a uniform sample of the examples backs."""
        shapes = list(self._real_shapes)
        by_output = len(shapes) == 1 and math.prod(shapes[0]) <= _MOST_POSITIONS
        shape = shapes[0] if by_output else None
        return Guarantees(self._sample.sample(by_key=True), self._axis, shape)

    def _pick_among_all(self, scores: Tensor, counted: Tensor) -> Tensor:
        """`_pick` where any output may count. A few keep their columns, one for each output."""
        if scores.shape[1] <= _MOST_POSITIONS:
            return _worst_for_nan(scores).masked_fill(~counted, math.nan).float()
        numbers = range(self._sample.seen, self._sample.seen + len(scores))
        order = np.stack([generator(2 + number).random(scores.shape[1]) for number in numbers])
        return _pick(scores, counted, torch.from_numpy(order))


def _hard_labels(observed: Tensor, coins: Tensor) -> Tensor:
    """(batch, positions), −1 where ignored. A soft label stands for a class drawn from it."""
    if not observed.is_floating_point():
        return observed
    ends = observed.cumsum(dim=2)
    drawn = (ends <= coins.unsqueeze(2) * ends[..., -1:]).sum(dim=2)
    return drawn.masked_fill(ends[..., -1] == 0, -1)


def _class_tables(probs: Tensor, labels: Tensor, order: Tensor) -> dict[str, Tensor]:
    counted = labels >= 0
    # A set of yes-or-no outputs is to hold those that are true, whose label is 0.
    in_sets = counted & (labels < probs.shape[2])
    scores = class_scores(probs).gather(2, (labels * in_sets).unsqueeze(2)).squeeze(2)
    confidence, guess = top_log_odds(probs)
    return {
        "misfit": _pick(scores, in_sets, order),
        # A binomial bound needs independent trials, so one position speaks for its example.
        "doubt": _pick(-confidence, counted, order, most=1),
        "wrong": _pick((guess != labels).float(), counted, order, most=1),
    }


def _pick(scores: Tensor, counted: Tensor, order: Tensor, most: int = _MOST_POSITIONS) -> Tensor:
    """Take up to `most` counted scores of each row in the random `order`, and then NaN."""
    places = order.masked_fill(~counted, 2).topk(min(most, order.shape[1]), largest=False).indices
    return _worst_for_nan(scores).masked_fill(~counted, math.nan).gather(1, places).float()


def _worst_for_nan(scores: Tensor) -> Tensor:
    return scores.masked_fill(scores.isnan(), math.inf)
