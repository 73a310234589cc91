"""How predictions are scored: for classes, for a vocabulary, and for real targets.

A scorer works on the rows of its rival (prediction/rival.py), a few at a time, and gives a table
of scores on the CPU. Every table has the `nll`; the `coverage` and `size` of a set or an interval
at `LEVEL`; the `loss`; and a `doubt`, which should rank the loss.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from statistics import NormalDist
from typing import ClassVar

import torch
from torch import Tensor

from ..decisions.guarantees import Guarantees
from ..likelihoods.links.base import Fields
from ..likelihoods.links.softmax import entropy_of
from ..model.layout import OutputLayout
from ..posterior.linearisation import Linearisation
from ..prediction.predictor import Predictor
from ..prediction.ranked import multiplicities, ranked, ranked_softmax, ranks_of, thinned
from ..prediction.rival import RankedTemperatureScaling, Rival, TunedNoise, as_rows, choose_rival
from ..support.devices import CPU
from . import statistics
from .statistics import Curve, Statistic

LEVEL = 0.9
Columns = dict[str, Tensor]

_LARGE_ERRORS = 0.1  # the share of real targets that count as errors to detect
_FEWEST_IN_BIN = 10  # the accuracy of fewer is noise


@dataclass(frozen=True, eq=False)
class Scorer(ABC):
    """Scores the posterior, its rival and the plain network on one kind of target."""

    axis_labels: ClassVar[tuple[str, str, str]]  # of `reliability`'s two values, and of the loss

    rival: Rival
    guarantees: Guarantees | None  # if they reach `LEVEL`

    @abstractmethod
    def predicted(self, fields: Fields, layout: OutputLayout) -> Tensor:
        """Give the posterior's prediction for each of the rival's rows, (examples, rows, m)."""

    @abstractmethod
    def score(self, rows: Tensor, targets: Tensor) -> Columns:
        """Score rows that are `prepared`."""

    def score_predicted(self, predicted: Tensor, targets: Tensor) -> Columns:
        """Score rows of the posterior's prediction."""
        return self.score(predicted, targets)

    @abstractmethod
    def score_guarantee(self, predicted: Tensor, targets: Tensor) -> Columns:
        """Give the conformal `coverage` and `size` of those rows. NaN where nothing is promised."""

    def prepared(self, rows: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Bring a few of the rival's rows, and their targets, into the form that is scored."""
        return rows, targets

    def compact(self, rows: Tensor) -> Tensor:
        """Bring rows that are `prepared` into the form that a sample keeps."""
        return rows

    def without_targets(self, rows: Tensor) -> Tensor:
        """Bring a few of the rival's rows straight into the `compact` form."""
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
    """For classes, and for yes or no. A predicted row holds the probabilities."""

    axis_labels = "confidence", "accuracy", "error rate"

    def predicted(self, fields: Fields, layout: OutputLayout) -> Tensor:
        return layout.fold(fields["probs"].to(CPU).double())

    def score(self, rows: Tensor, targets: Tensor) -> Columns:
        log_probs, order = rows.log_softmax(dim=1).sort(dim=1, descending=True, stable=True)
        probs = log_probs.exp()
        inside = probs.cumsum(dim=1) - probs < LEVEL  # the fewest classes that reach the level
        shares = targets.gather(1, order)
        return {
            "nll": statistics.class_nll(log_probs, shares),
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
        inside = self.guarantees.folded_set(predicted.unsqueeze(1), LEVEL)[:, 0].to(CPU)
        coverage = self._coverage(inside, targets)
        return {"coverage": coverage.double(), "size": inside.sum(dim=1).double()}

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


@dataclass(frozen=True, eq=False)
class VocabularyScorer(ClassScorer):
    """For a vocabulary, whose rows are scored in the ranked form of prediction/ranked.py."""

    rival: RankedTemperatureScaling

    def predicted(self, fields: Fields, layout: OutputLayout) -> Tensor:
        return layout.fold(fields["probs"])

    def score(self, rows: Tensor, targets: Tensor) -> Columns:
        log_probs, masses = ranked_softmax(self.rival.classes, rows)
        counts = multiplicities(self.rival.classes, rows)
        reached = masses.cumsum(dim=1)
        last = (reached < LEVEL).sum(dim=1, keepdim=True).clamp(max=len(counts) - 1)
        spare = (reached.gather(1, last) - LEVEL) / log_probs.gather(1, last).exp()
        size = (counts.cumsum(dim=0)[last] - spare).ceil()[:, 0]
        return {
            "nll": -log_probs[:, 0],
            "coverage": (targets[:, 0] < size).double(),
            "size": size,
            "loss": (targets[:, 0] > 0).double(),
            "doubt": masses[:, 2:].sum(dim=1).clamp(min=1e-300).log(),
            "confidence": masses[:, 1],
        }

    def score_predicted(self, predicted: Tensor, targets: Tensor) -> Columns:
        return super().score_predicted(*self.prepared(predicted, targets))

    def prepared(self, rows: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return ranked(rows, targets).double(), ranks_of(rows, targets)

    def compact(self, rows: Tensor) -> Tensor:
        return thinned(rows)

    def without_targets(self, rows: Tensor) -> Tensor:
        return thinned(ranked(rows, rows.new_zeros(len(rows), 1, dtype=torch.long)))

    def entropy(self, rows: Tensor) -> Tensor:
        log_probs, masses = ranked_softmax(self.rival.classes, rows)
        return -(masses * log_probs.clamp(min=-1e30)).sum(dim=1)

    def _coverage(self, inside: Tensor, targets: Tensor) -> Tensor:
        return inside.gather(1, targets)[:, 0]


class RealScorer(Scorer):
    """For real targets. A predicted row holds mean, variance, and any conformal interval's ends."""

    axis_labels = "interval's level", "share of targets inside", "mean absolute error"

    def predicted(self, fields: Fields, layout: OutputLayout) -> Tensor:
        mean = fields["target_mean"].to(CPU).double()
        variance = fields["total_variance"].to(CPU).double()
        ends = self.guarantees.interval(mean, variance, LEVEL) if self.guarantees else ()
        return as_rows([mean, variance, *ends], layout)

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


def choose_scorer(predictor: Predictor, group: Linearisation) -> Scorer | None:
    """Choose the scorer for outputs like the group's. A user's own likelihood has none."""
    guarantees = predictor.calibration.guarantees if predictor.calibration else None
    if guarantees and not guarantees.reaches(LEVEL):
        guarantees = None
    if not predictor.sweeps_ridges:
        return VocabularyScorer(RankedTemperatureScaling(group.layout.width), guarantees)
    rival = choose_rival(group.likelihood.link, group.layout)
    if isinstance(rival, TunedNoise):
        return RealScorer(rival, guarantees)
    return None if rival is None else ClassScorer(rival, guarantees)
