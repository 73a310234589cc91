"""Temperature scaling, for the logits (members, examples, classes) of one network or several."""

import math

from scipy.optimize import brentq, minimize_scalar
from torch import Tensor

import subnetlap as sl

TOLERANCE = 0.01  # nats; `calibrate` allows itself a little less, which favours its rival
_HIGHEST_LOG = 9


def tempered(logits: Tensor, temperature: float, floor: float = 0.0) -> Tensor:
    """Return the members' mean probabilities (examples, classes), with a uniform share `floor`."""
    probs = (logits.double() / temperature).softmax(dim=2).mean(dim=0)
    return (1 - floor) * probs + floor / probs.shape[1]


def best_temperature(logits: Tensor, y: Tensor, floor: float = 0.0) -> float:
    """Find the temperature with the lowest NLL."""
    result = minimize_scalar(_nll, bounds=(-3, 3), args=(logits, y, floor), method="bounded")
    return math.exp(result.x)


def hottest_temperature(logits: Tensor, y: Tensor) -> float:
    """Find the highest temperature whose NLL is within `TOLERANCE` of the lowest."""
    best = math.log(best_temperature(logits, y))
    most = _nll(best, logits, y) + TOLERANCE
    if _nll(_HIGHEST_LOG, logits, y) <= most:
        return math.exp(_HIGHEST_LOG)
    return math.exp(brentq(lambda log: _nll(log, logits, y) - most, best, _HIGHEST_LOG))


def highest_floor(logits: Tensor, y: Tensor) -> float:
    """Find the largest uniform share that costs at most `TOLERANCE`, at its best temperature."""

    def lowest_nll(floor: float) -> float:
        return _nll(math.log(best_temperature(logits, y, floor)), logits, y, floor)

    most = lowest_nll(0.0) + TOLERANCE
    if lowest_nll(1.0) <= most:
        return 1.0
    return brentq(lambda floor: lowest_nll(floor) - most, 0, 1, xtol=1e-4)


def _nll(log_temperature: float, logits: Tensor, y: Tensor, floor: float = 0.0) -> float:
    return sl.metrics.nll(tempered(logits, math.exp(log_temperature), floor), y)
