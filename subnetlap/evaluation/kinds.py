"""How predictions are scored, for classes and for real targets.

Everything here has a row for each position, on the CPU. `plain` is what the network says alone,
and the rival multiplies its logits, or its noise's deviation, by a `scale`.
"""

import math
from abc import ABC, abstractmethod
from statistics import NormalDist
from typing import ClassVar

import torch
from scipy.optimize import brentq
from torch import Tensor
from torch.nn.functional import one_hot

from ..decisions.guarantees import Guarantees
from ..likelihoods.links.base import Fields
from ..likelihoods.links.softmax import entropy_of
from ..model.layout import OutputLayout
from ..support.devices import CPU
from . import statistics
from .statistics import Statistic

LEVEL = 0.9  # of the sets and intervals
# For a class that some batches lack, as a question's answer may lie at any position of its text.
ABSENT_CLASS = {"plain": -1e30, "targets": 0.0}
Columns = dict[str, Tensor]
Curve = tuple[Tensor, Tensor]

_BLOCK_ELEMENTS = 2**20
LOG_SCALES = math.log(1e-4), math.log(1e4)
_LARGE_ERRORS = 0.1  # the share of real targets that count as errors to detect


class Kind(ABC):
    rival: ClassVar[str]  # as the report calls it
    axis_labels: ClassVar[tuple[str, str, str]]  # of `reliability`'s two values, and of the loss

    @abstractmethod
    def plain(self, fields: Fields, layout: OutputLayout) -> Tensor:
        """(batch, rows, m), from `likelihood._plain`."""

    @abstractmethod
    def targets(self, observed: Tensor, plain: Tensor) -> tuple[Tensor, Tensor]:
        """From `likelihood._observed`: (batch, rows, m), and which of the rows count."""

    @abstractmethod
    def predicted(self, fields: Fields, layout: OutputLayout) -> Tensor:
        """A prediction's fields, in the form of `plain`."""

    @abstractmethod
    def scaled(self, plain: Tensor, scale: Tensor | float) -> Tensor:
        """By one number, or one for each row."""

    @abstractmethod
    def best_scale(self, plain: Tensor, targets: Tensor) -> float:
        """The one with the lowest NLL."""

    @abstractmethod
    def temperature(self, scale: float) -> float:
        """The scale as people quote it, higher for less sure."""

    @abstractmethod
    def entropy(self, predicted: Tensor) -> Tensor:
        """Of each row, up to a constant."""

    @abstractmethod
    def score(self, predicted: Tensor, targets: Tensor) -> Columns:
        """At least `nll`, `coverage`, `size`, `loss`, and a `doubt` that should rank the loss."""

    @abstractmethod
    def guaranteed(
        self, guarantees: Guarantees, fields: Fields, targets: Tensor, layout: OutputLayout
    ) -> Columns:
        """The conformal `coverage` and `size`, (batch, rows). NaN where nothing is promised."""

    @abstractmethod
    def summarise(self, scores: Columns, owners: Tensor) -> dict[str, Statistic]:
        """The statistics that are not means."""

    @abstractmethod
    def reliability(self, scores: Columns) -> Curve:
        """What was claimed, and what happened."""


class Classes(Kind):
    """A row holds logits, and its target each class's share."""

    rival = "temperature scaling"
    axis_labels = "confidence", "accuracy", "error rate"

    def plain(self, fields: Fields, layout: OutputLayout) -> Tensor:
        return fields["logits"].to(CPU)

    def targets(self, observed: Tensor, plain: Tensor) -> tuple[Tensor, Tensor]:
        if not observed.is_floating_point():
            observed = one_hot(observed + 1, plain.shape[2] + 1)[..., 1:]
        return observed.to(plain.dtype), observed.sum(dim=2) > 0

    def predicted(self, fields: Fields, layout: OutputLayout) -> Tensor:
        probs = layout.fold(fields["probs"].to(CPU))
        if layout.axis is None:  # yes, and no
            probs = torch.cat([probs, (1 - probs).clamp(min=2**-54)], dim=2)
        return probs.clamp(min=1e-300).log()

    def scaled(self, plain: Tensor, scale: Tensor | float) -> Tensor:
        return plain * scale

    def best_scale(self, plain: Tensor, targets: Tensor) -> float:
        # Without an error the best scale is infinite, so then allow for one to come, as Platt did.
        flawless = bool((targets.gather(1, plain.argmax(dim=1, keepdim=True)) == 1).all())
        doubt = 2 / (len(plain) + 2) if flawless else 0.0

        def slope(log_scale: float) -> float:
            total = 0.0
            for logits, shares in zip(blocks(plain), blocks(targets), strict=True):
                present = (logits > ABSENT_CLASS["plain"]).to(shares.dtype)
                shares = (1 - doubt) * shares + doubt * present / present.sum(1, True).clamp(min=1)
                expected = (logits * math.exp(log_scale)).softmax(dim=1) * shares.sum(1, True)
                total += float(((expected - shares) * logits).sum())
            return total

        low, high = LOG_SCALES
        if slope(low) >= 0 or slope(high) <= 0:
            return math.exp(low if slope(low) >= 0 else high)
        scale = math.exp(brentq(slope, low, high, xtol=1e-8))
        return max(scale, 1.0) if flawless else scale  # no error speaks for less confidence

    def temperature(self, scale: float) -> float:
        return 1 / scale

    def entropy(self, predicted: Tensor) -> Tensor:
        return entropy_of(predicted.log_softmax(dim=-1))

    def score(self, predicted: Tensor, targets: Tensor) -> Columns:
        log_probs, order = predicted.log_softmax(dim=1).sort(dim=1, descending=True, stable=True)
        probs = log_probs.exp()
        inside = probs.cumsum(dim=1) - probs < LEVEL  # the fewest classes that reach the level
        shares = targets.gather(1, order)
        return {
            "nll": -(shares * log_probs).sum(dim=1),
            "coverage": (shares * inside).sum(dim=1),
            "size": inside.sum(dim=1).double(),
            "loss": (shares[:, 0] < shares.amax(dim=1)).double(),
            "doubt": log_probs[:, 1:].logsumexp(dim=1),  # exact where the top probability is 1
            "confidence": probs[:, 0],
        }

    def guaranteed(
        self, guarantees: Guarantees, fields: Fields, targets: Tensor, layout: OutputLayout
    ) -> Columns:
        inside = layout.fold(guarantees.prediction_set(fields["probs"], LEVEL).to(CPU))
        promised = targets[..., : layout.width]
        coverage = (promised * inside).sum(dim=2) / promised.sum(dim=2)
        return {"coverage": coverage, "size": inside.sum(dim=2).double()}

    def summarise(self, scores: Columns, owners: Tensor) -> dict[str, Statistic]:
        wrong, confidence = scores["loss"] > 0, scores["confidence"]
        return {
            "accuracy": statistics.mean(~wrong, owners),
            "calibration_error": statistics.calibration_error(confidence, ~wrong, owners),
            "error_auroc": statistics.auroc(scores["doubt"], wrong, owners),
        }

    def reliability(self, scores: Columns) -> Curve:
        confidence = scores["confidence"]
        bins = statistics.confidence_bins(confidence)
        counts = bins.bincount()
        shown = counts >= min(10, int(counts.max()))  # the accuracy of fewer is noise
        claimed, right = (bins.bincount(each) / counts for each in (confidence, 1 - scores["loss"]))
        return claimed[shown], right[shown]


class RealTargets(Kind):
    """A row holds one output's mean and variance, and its target the value."""

    rival = "tuned noise"
    axis_labels = "interval's level", "share of targets inside", "mean absolute error"

    def plain(self, fields: Fields, layout: OutputLayout) -> Tensor:
        pair = [layout.fold(fields[name].to(CPU)) for name in ("target_mean", "total_variance")]
        return torch.stack(pair, dim=3).flatten(1, 2)

    def targets(self, observed: Tensor, plain: Tensor) -> tuple[Tensor, Tensor]:
        return observed.flatten(1).unsqueeze(2), torch.ones_like(plain[..., 0], dtype=torch.bool)

    def predicted(self, fields: Fields, layout: OutputLayout) -> Tensor:
        return self.plain(fields, layout)

    def scaled(self, plain: Tensor, scale: Tensor | float) -> Tensor:
        return torch.cat([plain[..., :1], plain[..., 1:] * scale**2], dim=-1)

    def best_scale(self, plain: Tensor, targets: Tensor) -> float:
        squares = (targets[:, 0] - plain[:, 0]).square() / plain[:, 1]
        return max(float(squares.mean().sqrt()), 1e-30)

    def temperature(self, scale: float) -> float:
        return scale

    def entropy(self, predicted: Tensor) -> Tensor:
        return predicted[..., 1].log() / 2

    def score(self, predicted: Tensor, targets: Tensor) -> Columns:
        error, deviation = (targets[:, 0] - predicted[:, 0]).abs(), predicted[:, 1].sqrt()
        reach = (error / deviation / math.sqrt(2)).erf()
        return {
            "nll": (error / deviation).square() / 2 + (math.sqrt(2 * math.pi) * deviation).log(),
            "coverage": (reach <= LEVEL).double(),
            "size": 2 * NormalDist().inv_cdf((1 + LEVEL) / 2) * deviation,
            "loss": error,
            "doubt": deviation,
            "reach": reach,
        }

    def guaranteed(
        self, guarantees: Guarantees, fields: Fields, targets: Tensor, layout: OutputLayout
    ) -> Columns:
        ends = guarantees.interval(fields["target_mean"], fields["total_variance"], LEVEL)
        low, high = (layout.fold(end.to(CPU)).flatten(1) for end in ends)
        inside = (low <= targets[..., 0]) & (targets[..., 0] <= high)
        return {"coverage": inside.double(), "size": high - low}

    def summarise(self, scores: Columns, owners: Tensor) -> dict[str, Statistic]:
        large = scores["loss"] > scores["loss"].quantile(1 - _LARGE_ERRORS)
        return {
            "calibration_error": statistics.interval_error(scores["reach"], owners),
            "error_auroc": statistics.auroc(scores["doubt"], large, owners),
        }

    def reliability(self, scores: Columns) -> Curve:
        levels = scores["reach"].new_tensor(statistics.LEVELS)
        return levels, torch.stack([(scores["reach"] <= each).double().mean() for each in levels])


def kind_of(plain: Fields) -> Kind | None:
    """None for a user's own likelihood, which has a density and nothing else."""
    if "logits" in plain:
        return Classes()
    return RealTargets() if "total_variance" in plain else None


def blocks(rows: Tensor) -> tuple[Tensor, ...]:
    """Small enough that a few copies cost nothing."""
    return rows.split(max(1, _BLOCK_ELEMENTS // rows.shape[1]))
