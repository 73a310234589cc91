"""The calibrated link's numbers for the new data."""

import math
from dataclasses import replace

import numpy as np
import torch

from ..likelihoods.links.adjustment import Adjustment
from .estimate import Estimate
from .readings import Readings, at_guesses
from .shares import restoring, with_offsets

_FLATTEST = 1e-3  # of the calibrated scale


def corrected(readings: Readings, by: Adjustment, estimate: Estimate) -> Adjustment:
    """Adapt the link `by` to the inputs that gave these readings. Its bias is on the CPU."""
    if estimate.mean_probs is None:
        return _with_bias(readings, by, estimate.offsets)
    # The scale now answers for inputs like these, and novelty only for stranger ones.
    by = replace(by, onset=by.onset + max(0.0, float(readings.novelty.median())))
    by = replace(by, scale=_scale_for_accuracy(readings, by, estimate))
    offsets = estimate.offsets
    if estimate.imbalance:
        probs = with_offsets(readings.probs(by), offsets)
        offsets = offsets + restoring(probs, estimate.mean_probs)
    return _with_bias(readings, by, offsets)


def _scale_for_accuracy(readings: Readings, by: Adjustment, estimate: Estimate) -> float:
    """The scale at which the guesses' mean probability is the accuracy, but never a higher one."""
    from scipy.optimize import brentq  # slow to import

    guesses = readings.guesses()

    def excess(log_factor: float) -> float:
        probs = readings.probs(replace(by, scale=by.scale * math.exp(log_factor)))
        confidences = at_guesses(with_offsets(probs, estimate.offsets), guesses)
        return float(confidences.mean()) - estimate.accuracy

    if excess(0) <= 0:
        return by.scale
    if excess(math.log(_FLATTEST)) >= 0:
        return by.scale * _FLATTEST
    return by.scale * math.exp(brentq(excess, math.log(_FLATTEST), 0, xtol=1e-4))


def _with_bias(readings: Readings, by: Adjustment, offsets: np.ndarray) -> Adjustment:
    """The link adds its bias before it scales and heats the logits."""
    if not offsets.any():
        return by
    bias = torch.from_numpy(offsets) * readings.typical_heat(by) / by.scale
    if readings.layout.width == 1:  # a sigmoid's logit is that of yes against no
        bias = bias[:1] - bias[1:]
    if by.bias is not None:
        bias = bias + by.bias.to(bias.device)
    return replace(by, bias=bias)
