"""Temperature scaling, for the logits (members, examples, classes) of one network or several."""

import math

from scipy.optimize import brentq, minimize_scalar
from torch import Tensor

import subnetlap as sl

TOLERANCE = 0.01  # nats; `calibrate` allows itself a little less, which favours its rival
_HIGHEST_LOG = 9


def tempered(logits: Tensor, temperature: float) -> Tensor:
    """Return the members' mean probabilities (examples, classes), in float64."""
    return (logits.double() / temperature).softmax(dim=2).mean(dim=0)


def best_temperature(logits: Tensor, y: Tensor) -> float:
    """Find the temperature with the lowest NLL."""
    return math.exp(minimize_scalar(_nll, bounds=(-3, 3), args=(logits, y), method="bounded").x)


def hottest_temperature(logits: Tensor, y: Tensor) -> float:
    """Find the highest temperature whose NLL is within `TOLERANCE` of the lowest."""
    best = math.log(best_temperature(logits, y))
    most = _nll(best, logits, y) + TOLERANCE
    if _nll(_HIGHEST_LOG, logits, y) <= most:
        return math.exp(_HIGHEST_LOG)
    return math.exp(brentq(lambda log: _nll(log, logits, y) - most, best, _HIGHEST_LOG))


def _nll(log_temperature: float, logits: Tensor, y: Tensor) -> float:
    return sl.metrics.nll(tempered(logits, math.exp(log_temperature)), y)
