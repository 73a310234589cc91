"""How the posterior, its rival and the plain network are scored, for classes and real targets.

The *rival* is the plain network with one scale that is fitted on labelled data. The scale
multiplies the logits, or the deviation of a real target's noise. A *row* is what a method says of
one target: of a position's class, or of one real output.

A scorer works on a few rows at a time, and gives a table of scores on the CPU. Every table has the
`nll`; the `coverage` and `size` of a set or an interval at `LEVEL`; the `loss`; and a `doubt`,
which should rank the loss.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from ..cpu.few_classes import log_softmax
from ..decisions.guarantees import Guarantees
from ..likelihoods.links.base import Fields, Link
from ..likelihoods.links.softmax import entropy_of
from ..model.layout import OutputLayout
from ..support.devices import CPU, to_float64
from ..support.pieces import slices
from ..support.reservoir import TableSample
from . import statistics
from .statistics import Curve, Statistic

LEVEL = 0.9
Columns = dict[str, Tensor]

_LARGE_ERRORS = 0.1  # the share of real targets that count as errors to detect
_FEWEST_IN_BIN = 10  # the accuracy of fewer is noise
_MOST_ROWS = 2**18  # in a sample
_LOG_SCALES = math.log(1e-4), math.log(1e4)
# For a class that some batches lack, as a question's answer may lie at any position of its text.
_ABSENT_LOGIT = -1e30


@dataclass(frozen=True, eq=False, kw_only=True)
class Scorer(ABC):
    """Scores the posterior, its rival and the plain network on one kind of target."""

    rival: ClassVar[str]  # as a report calls it
    temperature_power: ClassVar[int]  # of the scale, as people quote it: higher for less sure
    axis_labels: ClassVar[tuple[str, str, str]]  # of `reliability`'s two values, and of the loss

    guarantees: Guarantees | None = None  # if they reach `LEVEL`

    @abstractmethod
    def rows(self, link: Link, outputs: Tensor, layout: OutputLayout) -> Tensor:
        """Turn the plain network's folded outputs into rows, (examples, rows, m)."""

    @abstractmethod
    def targets(self, observed: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Line up `Labels.observed` with `rows` on the CPU, and say which of the rows count."""

    @abstractmethod
    def scaled(self, rows: Tensor, scale: Tensor | float) -> Tensor:
        """Scale rows (n, m) by one number, or by one for each, (n, 1)."""

    @abstractmethod
    def best_scale(self, rows: Tensor, targets: Tensor) -> float:
        """Find the scale with the lowest NLL, for rows (n, m)."""

    @abstractmethod
    def predicted(self, fields: Fields, layout: OutputLayout) -> Tensor:
        """Give the posterior's prediction for each of the `rows`, (examples, rows, m)."""

    @abstractmethod
    def score(self, rows: Tensor, targets: Tensor) -> Columns:
        """Score rows that are `prepared`."""

    def score_predicted(self, predicted: Tensor, targets: Tensor) -> Columns:
        """Score rows of the posterior's prediction."""
        return self.score(predicted, targets)

    @abstractmethod
    def score_guarantee(self, predicted: Tensor, targets: Tensor) -> Columns:
        """Give the conformal `coverage` of those rows, NaN where nothing is promised, and `size`.

        Sets of a softmax's classes also give whether they are `empty`, and the target's `class`.
        """

    def prepared(self, rows: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Bring a few of the `rows`, and their targets, into the form that is scored."""
        return rows, targets

    def compact(self, rows: Tensor) -> Tensor:
        """Bring rows that are `prepared` into the form that a sample keeps."""
        return rows

    def without_targets(self, rows: Tensor) -> Tensor:
        """Bring a few of the `rows` straight into the `compact` form."""
        return rows

    @abstractmethod
    def entropy(self, rows: Tensor) -> Tensor:
        """Give the entropy of each `compact` row, up to a constant."""

    @abstractmethod
    def summarise(self, scores: Columns, examples: Tensor) -> dict[str, Statistic]:
        """Compute the statistics that this kind of target has, besides the scores' means."""

    @abstractmethod
    def reliability(self, scores: Columns) -> Curve:
        """Give what happened against what was claimed."""


class ClassScorer(Scorer):
    """For classes, and for yes or no.

    A row holds logits, a predicted one probabilities, and a target each class's share.
    """

    rival = "temperature scaling"
    temperature_power = -1
    axis_labels = "confidence", "accuracy", "error rate"

    def rows(self, link: Link, outputs: Tensor, layout: OutputLayout) -> Tensor:
        return link.without_variance(to_float64(outputs), layout)["logits"].to(CPU)

    def targets(self, observed: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        shares = observed.to(CPU)
        if not shares.is_floating_point():
            shares = one_hot(shares + 1, rows.shape[2] + 1)[..., 1:]
        return shares.to(rows.dtype), shares.sum(dim=2) > 0

    def scaled(self, rows: Tensor, scale: Tensor | float) -> Tensor:
        return rows * scale

    def best_scale(self, rows: Tensor, targets: Tensor) -> float:
        # Without an error the best scale is infinite, so then allow for one to come, as Platt did.
        is_flawless = bool((targets.gather(1, rows.argmax(dim=1, keepdim=True)) == 1).all())
        smoothing = 2 / (len(rows) + 2) if is_flawless else 0.0

        totals = rows.new_empty(len(rows))  # of each row's shares
        observed = rows.new_empty(len(rows))  # its logits' sum under them
        for block in slices(len(rows), rows.shape[1], CPU):
            present = (rows[block] > _ABSENT_LOGIT).to(targets.dtype)
            uniform = present / present.sum(dim=1, keepdim=True).clamp(min=1)
            shares = targets[block].lerp(uniform, smoothing)
            totals[block] = shares.sum(dim=1)
            observed[block] = (shares * rows[block]).sum(dim=1)

        def slope(scale: float, block: slice) -> Tensor:
            logits = rows[block]
            expected = (log_softmax(logits * scale).exp() * logits).sum(dim=1)
            return expected * totals[block] - observed[block]

        # No error speaks for less confidence.
        return scale_without_slope(slope, rows, floor=1.0 if is_flawless else 0.0)

    def predicted(self, fields: Fields, layout: OutputLayout) -> Tensor:
        return layout.fold(fields["probs"].to(CPU).double())

    def score(self, rows: Tensor, targets: Tensor) -> Columns:
        log_probs, order = rows.log_softmax(dim=1).sort(dim=1, descending=True, stable=True)
        probs = log_probs.exp()
        inside = probs.cumsum(dim=1) - probs < LEVEL  # the fewest classes that reach the level
        shares = targets.gather(1, order)
        return {
            "nll": -statistics.at_targets(log_probs, shares),
            "coverage": (shares * inside).sum(dim=1),
            "size": inside.sum(dim=1).double(),
            "loss": (shares[:, 0] < shares.amax(dim=1)).double(),
            "doubt": log_probs[:, 1:].logsumexp(dim=1),  # exact where the top probability is 1
            "confidence": probs[:, 0],
        }

    def score_predicted(self, predicted: Tensor, targets: Tensor) -> Columns:
        if predicted.shape[1] == 1:  # yes, and no
            predicted = torch.cat([predicted, (1 - predicted).clamp(min=2**-54)], dim=1)
        return self.score(predicted.clamp(min=1e-300).log(), targets)

    def score_guarantee(self, predicted: Tensor, targets: Tensor) -> Columns:
        assert self.guarantees is not None
        inside = self.guarantees.set_rule(LEVEL).folded(predicted.unsqueeze(1))[:, 0].to(CPU)
        size = inside.sum(dim=1)
        scores = {"coverage": self._coverage(inside, targets).double(), "size": size.double()}
        if inside.shape[1] == 1:  # yes or no
            return scores
        labels = targets.argmax(dim=1) if targets.is_floating_point() else targets[:, 0]
        return scores | {"empty": size == 0, "class": labels}

    def entropy(self, rows: Tensor) -> Tensor:
        return entropy_of(rows.log_softmax(dim=1))

    def summarise(self, scores: Columns, examples: Tensor) -> dict[str, Statistic]:
        correct = scores["loss"] == 0
        confidence = scores["confidence"]
        return {
            "accuracy": statistics.mean(correct, examples),
            "calibration_error": statistics.calibration_error(confidence, correct, examples),
            "error_auroc": statistics.auroc(scores["doubt"], ~correct, examples),
        }

    def reliability(self, scores: Columns) -> Curve:
        correct = scores["loss"] == 0
        return statistics.reliability_curve(scores["confidence"], correct, fewest=_FEWEST_IN_BIN)

    def _coverage(self, inside: Tensor, targets: Tensor) -> Tensor:
        promised = targets[:, : inside.shape[1]]  # a set promises nothing about a no
        return (promised * inside).sum(dim=1) / promised.sum(dim=1)


class RealScorer(Scorer):
    """For real targets. A row holds one output's mean and variance, and a target its value.

    A predicted row also has the ends of any conformal interval.
    """

    rival = "tuned noise"
    temperature_power = 1
    axis_labels = "interval's level", "share of targets inside", "mean absolute error"

    def rows(self, link: Link, outputs: Tensor, layout: OutputLayout) -> Tensor:
        fields = link.without_variance(to_float64(outputs), layout)
        return _as_rows([fields["target_mean"], fields["total_variance"]], layout)

    def targets(self, observed: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        values = observed.to(CPU).flatten(1)
        return values.unsqueeze(2), ~values.isnan()

    def scaled(self, rows: Tensor, scale: Tensor | float) -> Tensor:
        return torch.cat([rows[:, :1], rows[:, 1:] * scale**2], dim=1)

    def best_scale(self, rows: Tensor, targets: Tensor) -> float:
        squares = (targets[:, 0] - rows[:, 0]).square() / rows[:, 1]
        return max(float(squares.mean().sqrt()), 1e-30)

    def predicted(self, fields: Fields, layout: OutputLayout) -> Tensor:
        mean = fields["target_mean"].to(CPU).double()
        variance = fields["total_variance"].to(CPU).double()
        moments = {"target_mean": mean, "total_variance": variance}
        ends = self._intervals(moments) if self.guarantees else {}
        return _as_rows([mean, variance, *ends.values()], layout)

    def score(self, rows: Tensor, targets: Tensor) -> Columns:
        error = (targets[:, 0] - rows[:, 0]).abs()
        deviation = rows[:, 1].sqrt()
        holding_level = (error / deviation / math.sqrt(2)).erf()
        return {
            "nll": statistics.gaussian_nll(error, rows[:, 1]),
            "coverage": (holding_level <= LEVEL).double(),
            "size": 2 * NormalDist().inv_cdf((1 + LEVEL) / 2) * deviation,
            "loss": error,
            "doubt": deviation,
            "holding_level": holding_level,
        }

    def score_guarantee(self, predicted: Tensor, targets: Tensor) -> Columns:
        low, high = predicted[:, 2:].unbind(dim=1)
        inside = (low <= targets[:, 0]) & (targets[:, 0] <= high)
        return {"coverage": inside.double(), "size": high - low}

    def entropy(self, rows: Tensor) -> Tensor:
        return rows[:, 1].log() / 2

    def summarise(self, scores: Columns, examples: Tensor) -> dict[str, Statistic]:
        large = scores["loss"] > scores["loss"].quantile(1 - _LARGE_ERRORS)
        return {
            "calibration_error": statistics.interval_error(scores["holding_level"], examples),
            "error_auroc": statistics.auroc(scores["doubt"], large, examples),
        }

    def reliability(self, scores: Columns) -> Curve:
        return statistics.coverage_curve(scores["holding_level"])

    @cached_property
    def _intervals(self) -> Callable[[Fields], Fields]:
        assert self.guarantees is not None
        return self.guarantees.interval_rule(LEVEL)


def scorer_for(
    link: Link, layout: OutputLayout, guarantees: Guarantees | None = None
) -> Scorer | None:
    """Choose by what the link says of such outputs. A user's own likelihood has no scorer."""
    outputs = torch.zeros(1, layout.positions, layout.width, dtype=torch.float64, device=CPU)
    fields = link.without_variance(outputs, layout)
    if "logits" in fields:
        return ClassScorer(guarantees=guarantees)
    return RealScorer(guarantees=guarantees) if "total_variance" in fields else None


def row_sample(most_bytes: int) -> TableSample:
    """Start a bounded sample, whose columns "rows" and "targets" may differ in their classes."""
    return TableSample(_MOST_ROWS, most_bytes, fills={"rows": _ABSENT_LOGIT, "targets": 0.0})


def scale_without_slope(
    slope: Callable[[float, slice], Tensor], rows: Tensor, floor: float = 0.0
) -> float:
    """Find the scale at which the NLL is flat, but at least `floor`; or else an end of the range.

    `slope` gives the terms of the NLL's slope at a scale, for a block of the `rows`.
    """
    from scipy.optimize import brentq  # slow to import

    def total(log_scale: float) -> float:
        blocks = slices(len(rows), rows.shape[1], CPU)
        return sum(float(slope(math.exp(log_scale), block).sum()) for block in blocks)

    low, high = _LOG_SCALES
    if total(low) >= 0:
        return math.exp(low)
    if total(high) <= 0:
        return math.exp(high)
    return max(math.exp(brentq(total, low, high, xtol=1e-8)), floor)


def _as_rows(values: list[Tensor], layout: OutputLayout) -> Tensor:
    """Put m tensors that are shaped like real targets side by side: (examples, rows, m)."""
    return torch.stack([layout.fold(v.to(CPU)).flatten(1).double() for v in values], dim=2)
