"""Finding the prior's level in a few rounds, as each needs draws of its own.

A round says by what factor the variances should best be multiplied. They go as the ridge to
a power between −1 and 0, which the last two rounds show.
"""

import math
from typing import NamedTuple

from ...posterior.state import FitState
from ...support.devices import CPU

_FIRST_VARIANCE = 0.02  # of a training position's logits, weighted by their probabilities
_FLATTEST = 0.25  # power that a step relies on


class Round(NamedTuple):
    """What one round at one ridge has shown, in natural logarithms."""

    ridge: float
    variance: float  # its mean over the positions
    factor: float  # on the variances, that would do best


def first_ridge(state: FitState, classes: int, low: float, high: float) -> float:
    """Guess the ridge's logarithm from the curvature, so that training data has little variance."""
    from scipy.optimize import brentq  # slow to import

    values, counts = (tensor.to(CPU).numpy() for tensor in state.covariance.eigenvalues())
    values = values.clip(min=0)
    positions = state.totals.outputs / classes

    def excess(log_ridge: float) -> float:
        determined = float(counts @ (values / (values + math.exp(log_ridge))))
        return determined / state.covariance.scale / positions - _FIRST_VARIANCE

    if excess(high) >= 0:
        return high
    if excess(low) > 0:
        return float(brentq(excess, low, high, xtol=1e-3))
    # A few weights are sure whatever the prior, so start where it begins to matter.
    mean = max(float(values @ counts / counts.sum()), 1e-300)
    return min(max(low, math.log(mean)), high)


def next_ridge(rounds: list[Round], low: float, high: float, *, is_last: bool) -> float:
    """Step to the logarithm of the ridge that should give the last round's best variances.

    A last step is not checked, so towards a wider prior it assumes the steepest power.
    """
    last = rounds[-1]
    power = 1.0
    if len(rounds) > 1 and not (is_last and last.factor > 0):
        run = last.ridge - rounds[-2].ridge
        power = min(1.0, max(_FLATTEST, (rounds[-2].variance - last.variance) / (run or math.inf)))
    return min(max(low, last.ridge - last.factor / power), high)


def at_ridge(state: FitState, log_ridge: float) -> FitState:
    """Give the same fit with its prior rescaled to this ridge."""
    return state.rescaled(math.exp(log_ridge) / state.covariance.ridge, state.noise)
