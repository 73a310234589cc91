"""Real targets with Gaussian noise that the network predicts."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..data.batches import Batch
from ..model.layout import OutputLayout
from ..support.devices import CPU, to_float64
from ..support.randomness import normal
from .adjustment import FOR_REAL_TARGETS, Adjustment
from .axes import axis_of_pairs, halved
from .base import Fields, FoldedLikelihood
from .gaussian import LOG_TWO_PI, real_fields
from .links import Quadrature
from .targets import aligned, targets_of

_MOST_LOG_NOISE_VARIANCE = 20.0  # a wide prior's would overflow far from the data


@dataclass(frozen=True)
class Heteroscedastic(FoldedLikelihood):
    """Outputs that hold D means and then D log-variances along one axis, for D targets.

    The Hessian in these outputs is indefinite, so the curvature uses its expectation, the Fisher.

    >>> x, y = torch.randn(20, 4), torch.randn(20, 1)
    >>> laplace = sl.fit(nn.Linear(4, 2), [(x, y)], sl.likelihoods.Heteroscedastic(), 10)
    >>> laplace.predict(x).total_variance.shape
    torch.Size([20, 1])
    """

    _allowance = FOR_REAL_TARGETS

    def _layout(
        self, shape: tuple[int, ...], targets: Tensor | None, class_dim: int | None
    ) -> OutputLayout:
        return OutputLayout(shape, axis_of_pairs(shape, targets, class_dim))

    def _targets(self, batch: Batch, layout: OutputLayout) -> Tensor:
        assert layout.axis is not None
        return layout.fold(
            to_float64(aligned(targets_of(batch), halved(layout.shape, layout.axis)))
        )

    def _any_targets(
        self, batch: Batch, layout: OutputLayout, real: Tensor | None
    ) -> Tensor | None:
        assert layout.axis is not None
        return torch.zeros(len(batch), *halved(layout.shape, layout.axis), device=CPU)

    def _log_prob(self, f: Tensor, y: Tensor) -> Tensor:
        mean, log_variance = f.chunk(2, dim=2)
        terms = (y - mean).square() * (-log_variance).exp() + log_variance + LOG_TWO_PI
        return -terms.sum(dim=(1, 2)) / 2

    def _root(self, f: Tensor, y: Tensor) -> Tensor:
        log_variance = f.chunk(2, dim=2)[1]
        halves = [(-log_variance / 2).exp(), torch.full_like(log_variance, math.sqrt(0.5))]
        return torch.cat(halves, dim=2).diag_embed()

    def _draw(self, f: Tensor, layout: OutputLayout, rng: np.random.Generator) -> Tensor:
        mean, log_variance = f.chunk(2, dim=2)
        return layout.unfold(mean + (log_variance / 2).exp() * normal(rng, mean.shape, f.device))

    def _predict_from_moments(
        self, f: Tensor, variances: Tensor, statistics: Fields, layout: OutputLayout
    ) -> Fields:
        return real_fields(*_moments(f, variances), layout)

    def _log_predictive(self, f: Tensor, covariance: Tensor, y: Tensor, link: Quadrature) -> Tensor:
        mean, spread, noise = _moments(f, covariance.diagonal(dim1=2, dim2=3))
        return self._log_prob(torch.cat([mean, (spread + noise).log()], dim=2), y)

    def _adjusted(
        self, f: Tensor, spread: Tensor, novelty: Tensor, by: Adjustment, layout: OutputLayout
    ) -> Fields:
        return real_fields(*_adjusted_moments(f, spread, novelty, by), layout)

    def _adjusted_log_prob(
        self,
        f: Tensor,
        spread: Tensor,
        novelty: Tensor,
        by: Adjustment,
        y: Tensor,
        link: Quadrature,
    ) -> Tensor:
        mean, variances, noises = _adjusted_moments(f, spread, novelty, by)
        return self._log_prob(torch.cat([mean, (variances + noises).log()], dim=2), y).sum()


def _adjusted_moments(
    f: Tensor, spread: Tensor, novelty: Tensor, by: Adjustment
) -> tuple[Tensor, Tensor, Tensor]:
    of_mean, of_log_noise = spread.diagonal(dim1=2, dim2=3).chunk(2, dim=2)
    bounded = torch.cat([of_mean, of_log_noise.clamp(max=_MOST_LOG_NOISE_VARIANCE)], dim=2)
    mean, variances, noises = _moments(f, bounded)
    noises = by.scale**2 * noises
    return mean, by.widened(variances, noises, novelty), noises


def _moments(f: Tensor, variances: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The target's mean, that mean's variance, and the expected (log-normal) noise variance."""
    (mean, log_noise), (spread, log_noise_spread) = f.chunk(2, dim=2), variances.chunk(2, dim=2)
    return mean, spread, (log_noise + log_noise_spread / 2).exp()
