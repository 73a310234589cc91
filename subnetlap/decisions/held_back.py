"""Which calibration examples back the guarantees, and the scores that are kept of them."""

import math
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ..likelihoods.axes import squeezed
from ..likelihoods.base import FoldedLikelihood
from ..likelihoods.links.base import Fields
from ..likelihoods.links.classes import ClassLink
from ..model.layout import OutputLayout
from ..support.devices import CPU
from ..support.randomness import generator
from ..support.reservoir import TableSample
from .guarantees import MOST_EXAMPLES, MOST_POSITIONS, ONE_IN, TABLES, Guarantees
from .scores import class_scores, top_log_odds, top_margin

_MOST_OUTPUTS = 1024  # real ones, that each keep a column
_PURPOSES = ("labels", "misfit", "class", "novelty", "wrong")  # each has its own random numbers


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
    """Makes `Guarantees` from scores that were not tuned on the examples that they are of.

    Those are the final predictions for the held-back examples, and the network's own margins for
    all. `keeps_order` is false if calibration may change the likeliest class. The margins then say
    nothing of its errors, and abstention rests on the held-back examples too.
    """

    def __init__(self, likelihood: FoldedLikelihood, keeps_order: bool = True) -> None:
        self._labels = likelihood.labels
        self._by_margin = keeps_order and isinstance(likelihood.link, ClassLink)
        self._sample = TableSample(MOST_EXAMPLES, fills=dict.fromkeys(TABLES, math.nan))
        self._record = TableSample(MOST_EXAMPLES, fills=dict.fromkeys(TABLES, math.nan))
        self._axis: int | None = None
        self._classes: int | None = None
        self._has_tokens = False
        self._real_shapes: set[tuple[int, ...]] = set()
        self._rngs = {name: generator(1 + number) for number, name in enumerate(_PURPOSES)}

    def add(
        self,
        fields: Fields,
        y: Tensor,
        layout: OutputLayout,
        real: Tensor | None = None,
        has_tokens: bool = False,
    ) -> None:
        """Score a few held-back examples, from their `Prediction`'s fields and folded targets.

        `real` is their `real_rows`, if any may be padding. `has_tokens` says that the outputs
        follow the input's length, so that a place among them is no output of its own.
        """
        self._has_tokens |= has_tokens
        self._axis = layout.axis
        tables = {}
        novelty = fields["novelty"].to(CPU).reshape(len(y), -1)
        counted = torch.ones_like(novelty, dtype=torch.bool)
        if "probs" in fields:
            labels = self._hard_labels(y)
            tables = self._class_tables(layout.fold(fields["probs"].to(CPU)), labels, layout)
            if novelty.shape == labels.shape:
                counted = labels >= 0
        elif "total_variance" in fields:
            tables["misfit"] = self._real_table(fields, y, layout)
            if has_tokens and len(layout.shape) > 1:
                counted = self._labels.counted(y, layout).to(CPU)
        tables["novelty"] = _pick(novelty, self._order("novelty", counted))
        tables["example_novelty"] = _as_table(
            mean_novelty(novelty, real), torch.ones_like(counted[:, :1])
        )
        self._sample.add(tables)

    def add_margins(self, pieces: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Score examples by the network's folded outputs and targets, if abstention reads those."""
        if self._by_margin:
            for outputs, y in pieces:
                self._add_to_record("margin", *top_margin(outputs), self._hard_labels(y))

    def finish(self, tuning_novelties: Tensor | None = None) -> Guarantees:
        """Give the guarantees that a uniform sample of the examples backs.

        The other examples' `tuning_novelties`, (n,), serve a monitor alone.
        """
        shapes = list(self._real_shapes)
        by_output = len(shapes) == 1 and math.prod(shapes[0]) <= _MOST_OUTPUTS
        shape = shapes[0] if by_output and not self._has_tokens else None
        tables = self._sample.sample(by_key=True) | self._record.sample(by_key=True)
        if tuning_novelties is not None:
            tables["tuning_novelty"] = tuning_novelties.to(CPU).float().unsqueeze(1)
        return Guarantees(tables, self._axis, shape, self._classes)

    def _class_tables(self, probs: Tensor, labels: Tensor, layout: OutputLayout) -> Fields:
        if not self._by_margin:
            self._add_to_record("log_odds", *top_log_odds(probs), labels)
        # A set of yes-or-no outputs is to hold those that are true, whose label is 0.
        in_sets = (labels >= 0) & (labels < layout.width)
        scores = class_scores(probs).gather(2, (labels * in_sets).unsqueeze(2)).squeeze(2)
        tables = {"misfit": _pick(scores, self._order("misfit", in_sets))}
        if layout.axis:
            count = layout.width
        elif len(squeezed(layout.shape)) < 2:  # each yes-or-no output is a class
            count = layout.positions
            labels = torch.arange(count, device=CPU).expand_as(labels)
        else:
            return tables
        self._classes = max(count, self._classes or 0)
        order, most = _classes_in_turn(labels, self._order("class", in_sets))
        tables["class_misfit"] = _pick(scores, order, most)
        tables["class"] = _pick(labels.float(), order, most)
        return tables

    def _real_table(self, fields: Fields, y: Tensor, layout: OutputLayout) -> Tensor:
        targets = layout.unfold(self._labels.observed(y).to(CPU))
        self._real_shapes.add(tuple(targets.shape[1:]))
        errors = (targets - fields["target_mean"].to(CPU).double()).abs()
        scores = (errors / fields["total_variance"].to(CPU).double().sqrt()).reshape(len(y), -1)
        known = ~targets.isnan().reshape(len(y), -1)
        if scores.shape[1] <= _MOST_OUTPUTS and not self._has_tokens:
            return _as_table(scores, known)
        table = _pick(scores, self._order("misfit", known))
        return pad(table, (0, MOST_POSITIONS - table.shape[1]), value=math.nan)

    def _add_to_record(self, name: str, sureness: Tensor, guess: Tensor, labels: Tensor) -> None:
        order = self._order("wrong", labels >= 0)
        wrong = (guess.to(CPU) != labels).float()
        self._record.add({name: _pick(sureness.to(CPU), order), "wrong": _pick(wrong, order)})

    def _hard_labels(self, y: Tensor) -> Tensor:
        """(batch, positions), −1 where ignored. A soft label stands for a class drawn from it."""
        observed = self._labels.observed(y).to(CPU)
        if not observed.is_floating_point():
            return observed
        ends = observed.cumsum(dim=2)
        counted = ends[..., -1] > 0
        coins = self._order("labels", counted).unsqueeze(2)
        return (ends <= coins * ends[..., -1:]).sum(dim=2).masked_fill(~counted, -1)

    def _order(self, purpose: str, counted: Tensor) -> Tensor:
        """A uniform number for each position that is `counted`, and infinity for the others.

        They are drawn in turn, so that neither padding nor the split into batches changes them.
        """
        draws = torch.from_numpy(self._rngs[purpose].random(int(counted.sum())))
        return draws.new_full(counted.shape, math.inf).masked_scatter(counted, draws)


def mean_novelty(novelty: Tensor, real: Tensor | None) -> Tensor:
    """Each example's mean over its `real` positions that are not NaN, (examples, 1)."""
    novelty = novelty.reshape(len(novelty), -1)
    if real is not None:
        novelty = novelty.masked_fill(~real.to(CPU).reshape(novelty.shape), math.nan)
    return novelty.float().nanmean(dim=1, keepdim=True)


def _classes_in_turn(labels: Tensor, order: Tensor) -> tuple[Tensor, int]:
    """Reorder each example's positions so that its classes take turns, and none is left out.

    Also gives how many positions to keep at most, which is more than usual for many classes.
    """
    keys, places = (labels + order).sort(dim=1)
    turns = torch.arange(keys.shape[1], device=CPU) - torch.searchsorted(keys, keys.floor())
    order = order + torch.empty_like(turns).scatter(1, places, turns)
    classes = (order < 1).sum(dim=1, keepdim=True)
    is_late = order.argsort(dim=1).argsort(dim=1) >= classes.clamp(min=MOST_POSITIONS)
    return order.masked_fill(is_late, math.inf), max(MOST_POSITIONS, int(classes.max()))


def _pick(scores: Tensor, order: Tensor, most: int = MOST_POSITIONS) -> Tensor:
    """Take up to `most` scores of each row, in the `order` that is finite, and then NaN."""
    firsts, places = order.topk(min(most, order.shape[1]), largest=False)
    return _as_table(scores.gather(1, places), firsts.isfinite())


def _as_table(scores: Tensor, counted: Tensor) -> Tensor:
    """NaN is for no position, so a score of NaN becomes the highest."""
    scores = scores.detach().masked_fill(scores.isnan(), math.inf)
    return scores.masked_fill(~counted, math.nan).float()
