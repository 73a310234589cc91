"""Telling whether two passes gave the same outputs, up to rounding."""

import math

from torch import Tensor

from ..support.devices import CPU


def rounding_bounds(epsilon: float) -> tuple[float, float]:
    """The gap that rounding stays below in most models, and in all, at this machine epsilon."""
    if epsilon < 1e-10:
        return 1e-11, 1e-6
    if epsilon < 1e-5:
        return 1e-5, 3e-3
    return 1e-3, 0.2


def gap(first: Tensor, second: Tensor, context: Tensor | None = None) -> float:
    """The largest difference between two outputs, relative to their size.

    `context` holds more outputs of the same model, whose typical size counts too.
    """
    if first.shape != second.shape:
        return math.inf
    sample = (first if context is None else context).flatten()
    sample = sample[:: 1 + len(sample) // 4096 * 2]
    first, second, sample = map(finite_on_host, (first, second, sample))
    scale = max(float(sizes_of(first).max()), float(sizes_of(sample).quantile(0.75)), 1e-300)
    return float(((first - second).abs() / first.abs().clamp(min=scale)).max())


def finite_on_host(outputs: Tensor) -> Tensor:
    """The outputs in float64 on the CPU, with zero in place of NaN and infinity."""
    return outputs.detach().to(CPU).double().nan_to_num(nan=0, posinf=0, neginf=0)


def sizes_of(outputs: Tensor) -> Tensor:
    """The absolute values, with 0 for a logit that is masked to −1e9, which tells no size."""
    return (outputs * (outputs > -1e4)).abs()
