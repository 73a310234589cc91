"""Abstention as calibrations of format version 2 have it, so that their files keep their numbers.

They rank by the calibrated log-odds, at one position of each held-back example. The tests are
binomial, as in abstention.py, but start at fixed probabilities.
"""

import math

import numpy as np
from scipy.special import bdtr

_STEP = 0.02  # in log-odds
_STEPS_ABOVE = 150
_STEPS_BELOW = 1000
# Steps below the confidence 1 − risk, and their shares. If the probabilities are calibrated, the
# evidence is strongest just above it. The other starts are for when they are not.
_STARTS = {-_STEPS_ABOVE: 0.1, -80: 0.15, -30: 0.6, 30: 0.08, 100: 0.04, _STEPS_BELOW: 0.03}


def lowest_safe_log_odds(
    log_odds: np.ndarray, wrong: np.ndarray, risk: float, confidence: float
) -> float:
    """Find the log-odds above which the error rate is at most `risk`; infinite if there are none.

    `log_odds` and `wrong` (n,) are those of the likeliest class, for independent examples.
    """
    steps = np.arange(-_STEPS_ABOVE, _STEPS_BELOW + 1)
    # The offset keeps round probabilities, which many examples may share, off the grid.
    thresholds = math.log((1 - risk) / risk) - _STEP * (steps + 0.382)
    thresholds[-1] = -math.inf
    trials = _count_above(log_odds, thresholds)
    p_values = bdtr(_count_above(log_odds[wrong], thresholds), trials, risk)
    lowest = math.inf
    share = 0.0
    for step, threshold, p_value in zip(steps, thresholds, p_values, strict=True):
        share += _STARTS.get(int(step), 0)
        if share and p_value <= share * (1 - confidence):
            lowest = float(threshold)
        else:
            share = 0.0
    return lowest


def _count_above(values: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    return len(values) - np.searchsorted(np.sort(values), thresholds, side="right")
