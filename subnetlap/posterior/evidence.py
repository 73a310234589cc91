"""The Laplace estimate of the log-evidence, as one function of the prior and the noise.

It is in NumPy and gives its own slopes, as autograd would make a small search five times slower.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..structures.base import Covariance
from ..support.devices import CPU

# A function that gives its value and its gradient at a point.
Differentiable = Callable[[np.ndarray], tuple[float, np.ndarray]]


@dataclass(frozen=True, eq=False)
class Evidence:
    """The log-evidence near a posterior, which `FitState.evidence` builds.

    The prior has groups: one, or one for each layer or pattern. So has the noise: one, or one for
    each output or head. A point holds the logarithm of a factor on each prior group and then on
    each noise group. So the value at zero is the posterior's own evidence.
    """

    constant: float  # the log-likelihood at zero, without the term in `squares`
    squares: np.ndarray  # (noise groups,): the squared residuals, in units of the noise
    counts: np.ndarray  # (noise groups,): how many residuals those are
    penalties: np.ndarray  # (prior groups,): Σ prior · (θ − prior mean)²
    temperature: float
    noise_power: int  # the curvature goes as the noise to the minus this
    log_det: Differentiable  # `Covariance.log_det_ratio`, with gains in place of the noises

    def __call__(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        """The log-evidence, which is concave, and its gradient."""
        priors = len(self.penalties)
        powers = np.ones_like(point)
        powers[priors:] = -self.noise_power
        log_det, log_det_slopes = self.log_det(powers * point)
        penalties = self.penalties * np.exp(point[:priors])
        squares = self.squares * np.exp(-2 * point[priors:])
        log_likelihood = self.constant - self.counts @ point[priors:] - squares.sum() / 2
        value = log_likelihood / self.temperature - (penalties.sum() + log_det) / 2
        slopes = np.concatenate([-penalties / 2, (squares - self.counts) / self.temperature])
        return float(value), slopes - powers * log_det_slopes / 2

    def loss(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        """Minus the log-evidence, for a minimiser."""
        value, slopes = self(point)
        return -value, -slopes


def common_log_det(covariance: Covariance) -> Differentiable:
    """`Evidence.log_det` for one factor and one gain. One spectrum serves every point."""
    values, counts = (each.to(CPU).numpy() for each in covariance.eigenvalues())
    counts = counts[values > 0]
    values = values[values > 0]

    def log_det(point: np.ndarray) -> tuple[float, np.ndarray]:
        ratios = values * (math.exp(point[1] - point[0]) / covariance.ridge)
        effective_parameters = counts @ (ratios / (1 + ratios))
        return counts @ np.log1p(ratios), np.array([-effective_parameters, effective_parameters])

    return log_det
