"""The class shares and the network's accuracy on unlabelled inputs.

A shift of the inputs and a change of the shares both unbalance the predictions, and they call for
opposite corrections. Known shares settle which it is. Otherwise the traits have to show it.

With shares, the mean probabilities are moved towards them by entropic optimal transport, but only
by what exceeds sampling noise. The accuracy is the mean of two estimates from the moved
probabilities of the guesses: their mean, and the share above a threshold from the calibration data.
Without shares, EM's offsets fade out as any trait's mean is off by over two standard errors.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..likelihoods.links.adjustment import Adjustment
from . import shares as class_shares
from .baseline import Baseline
from .readings import Readings, at_guesses
from .shares import Shares, with_offsets

# Both were settled on other networks and shifts than those of experiments/quality/adapt.py.
_MOST_CHANGE = 0.15  # within classes, at which EM is no longer trusted at all
_AS_IF_FAMILIAR = 0.25  # the weight of an accuracy that overlooks novelty
_RESAMPLES = 24


class Inputs(NamedTuple):
    """n unlabelled examples."""

    probs: np.ndarray  # (n, C), of the calibrated link
    familiar_probs: np.ndarray  # (n, C), the same if no input were more novel than usual
    guesses: np.ndarray  # (n,)
    traits: np.ndarray  # (n, K)

    @classmethod
    def of(cls, readings: Readings, by: Adjustment) -> "Inputs":
        """Read them under the calibrated link `by`."""
        familiar = replace(readings, novelty=readings.novelty.clamp(max=0))
        traits = readings.traits.numpy()
        return cls(readings.probs(by), familiar.probs(by), readings.guesses(), traits)


class Estimate(NamedTuple):
    """What the inputs show. Its arrays are (C,)."""

    accuracy: float  # of the plain network
    shares: np.ndarray  # those that were given, or else estimated
    offsets: np.ndarray  # for the change of shares alone
    mean_probs: np.ndarray | None  # what those should become, if the shares were given
    likeness: float  # from 0 to 1: how well a change of shares alone explains the inputs
    imbalance: float = 0.0  # from 0 to 1: how clearly the predictions miss the given shares


def estimate(inputs: Inputs, baseline: Baseline, given: Shares) -> Estimate:
    """Estimate from the `inputs`, whose class shares may be `given`."""
    likeliest = class_shares.likeliest(inputs.probs, baseline.mean_probs)
    change = baseline.change_within_classes(inputs.traits, likeliest)
    likeness = max(0.0, 1 - change / _MOST_CHANGE)
    if given is not None:
        return _for_given_shares(inputs, baseline, given, likeness)
    offsets = likeness * class_shares.offsets_between(baseline.mean_probs, likeliest)
    probs = with_offsets(inputs.probs, offsets)
    accuracy = _accuracy(probs, inputs.guesses, baseline)
    shares = likeliest if likeness else probs.mean(axis=0)  # under a shift, EM runs to extremes
    return Estimate(accuracy, shares, offsets, None, likeness)


def standard_errors(inputs: Inputs, baseline: Baseline, given: Shares) -> tuple[float, np.ndarray]:
    """Those of the accuracy and the shares (C,), by a bootstrap of the inputs and the baseline."""
    draws = np.random.default_rng(0)
    count = len(inputs.probs)
    estimates = []
    for _ in range(_RESAMPLES):
        rows = draws.integers(count, size=count)
        resampled = Inputs(*(column[rows] for column in inputs))
        other_baseline = baseline.resampled(draws.integers(len(baseline), size=len(baseline)))
        estimates.append(estimate(resampled, other_baseline, given))
    accuracies = [each.accuracy for each in estimates]
    shares = np.stack([each.shares - estimates[0].shares for each in estimates])
    return float(np.std(accuracies, ddof=1)), shares.std(axis=0, ddof=1)


def _for_given_shares(
    inputs: Inputs, baseline: Baseline, given: Shares, likeness: float
) -> Estimate:
    examples = float(len(inputs.probs))
    if isinstance(given, np.ndarray):
        shares = given
        offsets = class_shares.offsets_between(baseline.mean_probs, shares)
    else:
        shares = baseline.class_shares()
        offsets = np.zeros_like(shares)
        examples = 1 / (1 / examples + 1 / len(baseline))  # as the shares are noisy themselves
    seen = with_offsets(inputs.probs, offsets).mean(axis=0)
    imbalance = class_shares.beyond_chance(seen, shares, examples)
    mean_probs = seen + imbalance * (shares - seen)

    def accuracy_by(probs: np.ndarray) -> float:
        probs = with_offsets(probs, offsets)
        if imbalance:
            probs = with_offsets(probs, class_shares.restoring(probs, mean_probs))
        return _accuracy(probs, inputs.guesses, baseline)

    # Novelty shows harm that the shares do not, but it is also high where no harm is done.
    accuracy = accuracy_by(inputs.probs)
    accuracy += _AS_IF_FAMILIAR * (accuracy_by(inputs.familiar_probs) - accuracy)
    return Estimate(accuracy, shares, offsets, mean_probs, likeness, imbalance)


def _accuracy(probs: np.ndarray, guesses: np.ndarray, baseline: Baseline) -> float:
    """Under a shift the mean confidence errs high, and the share above the threshold errs low."""
    confidences = at_guesses(probs, guesses)
    return float(confidences.mean() + np.mean(confidences > baseline.threshold())) / 2
