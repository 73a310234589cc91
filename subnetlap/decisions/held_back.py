"""Which calibration examples back the guarantees, and the scores that are kept of them."""

import math
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ..likelihoods.base import FoldedLikelihood
from ..likelihoods.links.base import Fields
from ..model.layout import OutputLayout
from ..support.devices import CPU
from ..support.randomness import generator
from .guarantees import MOST_EXAMPLES, ONE_IN, Guarantees, class_scores, top_log_odds

_MOST_POSITIONS = 64  # kept of one example
_REAL_FIELDS = ("target_mean", "total_variance")


def held_back(start: int, count: int) -> Tensor:
    """(count,) booleans on the CPU, for the calibration examples from number `start` on.

    A fixed die holds back one of each three neighbours, so sorted or periodic data is split fairly,
    and the split depends on neither the examples' values nor their batches.
    """
    bits = np.random.PCG64(0).advance(start // ONE_IN)
    chosen = bits.random_raw(count // ONE_IN + 2) % ONE_IN
    places = start % ONE_IN + np.arange(count)
    return torch.from_numpy(chosen[places // ONE_IN] == places % ONE_IN)


@dataclass(eq=False)
class HeldBackScores:
    """Makes `Guarantees` from final predictions for examples that nothing was tuned on."""

    likelihood: FoldedLikelihood
    _tables: dict[str, list[Tensor]] = field(default_factory=dict)
    _axis: int | None = None
    _real_shapes: set[tuple[int, ...]] = field(default_factory=set)
    _rng: np.random.Generator = field(default_factory=lambda: generator(1))
    _rows: int = 0
    _examples: int = 0

    def add(self, fields: Fields, y: Tensor, layout: OutputLayout) -> None:
        """`fields` as a `Prediction` has them, and `y` as `likelihood._targets` gives them."""
        if not len(y):
            return
        self._axis = layout.axis
        # One draw for each example in turn, so that no split into batches changes them.
        draws = torch.from_numpy(self._rng.random((len(y), 2 * layout.positions + 1)))
        key, order, coins = draws.split([1, layout.positions, layout.positions], dim=1)
        observed = self.likelihood.labels.observed(y).to(CPU)
        tables, counted = {"key": key}, torch.ones_like(order, dtype=torch.bool)
        if "probs" in fields:
            labels = _labels(observed, coins)
            counted = labels >= 0
            tables |= _of_classes(layout.fold(fields["probs"].detach().to(CPU)), labels, order)
        elif "total_variance" in fields:
            mean, variance = (fields[name].detach().to(CPU).double() for name in _REAL_FIELDS)
            scores = ((layout.unfold(observed) - mean).abs() / variance.sqrt()).reshape(len(y), -1)
            tables["misfit"] = self._some(scores)
            self._real_shapes.add(tuple(mean.shape[1:]))
        if "novelty" in fields:
            novelty = fields["novelty"].detach().to(CPU).reshape(len(y), -1)
            alike = novelty.shape == counted.shape and "probs" in fields
            tables["novelty"] = _some(novelty, counted, order) if alike else self._some(novelty)
        for name, table in tables.items():
            self._tables.setdefault(name, []).append(table)
        self._rows, self._examples = self._rows + len(y), self._examples + len(y)
        if self._rows > 2 * MOST_EXAMPLES:
            self._thin()

    def finish(self) -> Guarantees:
        self._thin()
        tables = {name: each[0].float() for name, each in self._tables.items() if name != "key"}
        shapes = list(self._real_shapes)
        by_output = len(shapes) == 1 and math.prod(shapes[0]) <= _MOST_POSITIONS
        return Guarantees(tables, self._axis, shapes[0] if by_output else None)

    def _some(self, scores: Tensor) -> Tensor:
        """Of scores that all count."""
        if scores.shape[1] <= _MOST_POSITIONS:
            return _worst_for_nan(scores).float()
        numbers = range(self._examples, self._examples + len(scores))
        order = np.stack([generator(2 + number).random(scores.shape[1]) for number in numbers])
        return _some(scores, torch.ones_like(scores, dtype=torch.bool), torch.from_numpy(order))

    def _thin(self) -> None:
        """Join the tables, and keep a uniform sample of the examples."""
        if not self._rows:
            return
        kept = torch.cat(self._tables["key"])[:, 0].argsort()[:MOST_EXAMPLES]
        for name, pieces in self._tables.items():
            width = max(piece.shape[1] for piece in pieces)
            padded = [pad(piece, (0, width - piece.shape[1]), value=math.nan) for piece in pieces]
            self._tables[name] = [torch.cat(padded)[kept]]
        self._rows = len(kept)


def _labels(observed: Tensor, coins: Tensor) -> Tensor:
    """(batch, positions), −1 where ignored. A soft label stands for a class drawn from it."""
    if not observed.is_floating_point():
        return observed
    ends = observed.cumsum(dim=2)
    drawn = (ends <= coins.unsqueeze(2) * ends[..., -1:]).sum(dim=2)
    return drawn.masked_fill(ends[..., -1] == 0, -1)


def _of_classes(probs: Tensor, labels: Tensor, order: Tensor) -> dict[str, Tensor]:
    counted = labels >= 0
    # A set of yes-or-no outputs is to hold those that are true, whose label is 0.
    in_sets = counted & (labels < probs.shape[2])
    scores = class_scores(probs).gather(2, (labels * in_sets).unsqueeze(2)).squeeze(2)
    confidence, guess = top_log_odds(probs)
    return {
        "misfit": _some(scores, in_sets, order),
        # A binomial bound needs independent trials, so one position speaks for its example.
        "doubt": _some(-confidence, counted, order, 1),
        "wrong": _some((guess != labels).float(), counted, order, 1),
    }


def _some(scores: Tensor, counted: Tensor, order: Tensor, most: int = _MOST_POSITIONS) -> Tensor:
    """Of each row, up to `most` counted scores at random, and then NaN."""
    places = order.masked_fill(~counted, 2).topk(min(most, order.shape[1]), largest=False).indices
    return _worst_for_nan(scores).masked_fill(~counted, math.nan).gather(1, places).float()


def _worst_for_nan(scores: Tensor) -> Tensor:
    return scores.masked_fill(scores.isnan(), math.inf)
