"""Finding the prior's level in a few measurements, as each needs draws of its own.

A measurement says by what factor the variances should best be multiplied. They go as the ridge to
a power between −1 and 0, which the last two measurements show.
"""

import math
from typing import NamedTuple

from scipy.optimize import brentq

from ...posterior.state import FitState
from ...support.devices import CPU

_FIRST_VARIANCE = 0.02  # of a training position's logits, weighted by their probabilities
_FLATTEST = 0.25  # power that a step relies on


class Measurement(NamedTuple):
    """Natural logarithms."""

    ridge: float
    variance: float  # its mean over the positions
    factor: float


def first_ridge(state: FitState, classes: int, low: float, high: float) -> float:
    """Its logarithm: where the training data would have a small variance, by the curvature."""
    values, counts = (each.to(CPU).numpy() for each in state.covariance.eigenvalues())
    values, positions = values.clip(min=0), state.totals.outputs / classes

    def excess(log_ridge: float) -> float:
        determined = float(counts @ (values / (values + math.exp(log_ridge))))
        return determined / state.covariance.scale / positions - _FIRST_VARIANCE

    if excess(high) >= 0:
        return high
    if excess(low) > 0:
        return float(brentq(excess, low, high, xtol=1e-3))
    # A few weights are sure whatever the prior, so start where it begins to matter.
    return min(max(low, math.log(max(float(values @ counts / counts.sum()), 1e-300))), high)


def next_ridge(seen: list[Measurement], low: float, high: float, is_last: bool) -> float:
    """A last step is not checked, so towards a wider prior it assumes the steepest power."""
    last, power = seen[-1], 1.0
    if len(seen) > 1 and not (is_last and last.factor > 0):
        run = last.ridge - seen[-2].ridge
        power = min(1.0, max(_FLATTEST, (seen[-2].variance - last.variance) / (run or math.inf)))
    return min(max(low, last.ridge - last.factor / power), high)


def at_ridge(state: FitState, log_ridge: float) -> FitState:
    return state.rescaled(math.exp(log_ridge) / state.covariance.ridge, state.noise)
