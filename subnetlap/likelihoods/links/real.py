"""The links of the likelihoods whose targets are real numbers with Gaussian noise."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ...model.layout import OutputLayout
from ..labels import residuals
from ..noise import GaussianNoise
from .adjustment import FOR_REAL_TARGETS, Adjustment
from .base import Fields, Link
from .quadrature import Quadrature

LOG_TWO_PI = math.log(2 * math.pi)
_MOST_LOG_NOISE_VARIANCE = 20.0  # a wide prior's would overflow far from the data


class Normal(NamedTuple):
    """Predicted real targets, each (batch, positions, D)."""

    mean: Tensor
    epistemic_variance: Tensor
    noise_variance: Tensor

    def widened(self, novelty: Tensor, by: Adjustment) -> "Normal":
        """With the epistemic variance that calibration gives inputs of this novelty."""
        total = self.epistemic_variance + self.noise_variance
        variance = self.epistemic_variance + (by.widening(novelty).square() - 1) * total
        return Normal(self.mean, variance, self.noise_variance)

    def log_prob(self, values: Tensor) -> Tensor:
        """The log-density of `values`, summed within each example. A missing one adds nothing."""
        variance = self.epistemic_variance + self.noise_variance
        terms = residuals(values, self.mean).square() / variance + variance.log() + LOG_TWO_PI
        return -terms.masked_fill(values.isnan(), 0).sum(dim=(-2, -1)) / 2

    def fields(self, layout: OutputLayout) -> Fields:
        """The tensors that a `Prediction` has of real targets."""
        total = self.epistemic_variance + self.noise_variance
        folded = {
            "target_mean": self.mean,
            "epistemic_variance": self.epistemic_variance,
            "noise_variance": self.noise_variance,
            "total_variance": total,
            "entropy": (2 * math.pi * math.e * total).log() / 2,
            "mutual_information": (self.epistemic_variance / self.noise_variance).log1p() / 2,
        }
        return {name: layout.unfold(values) for name, values in folded.items()}


@dataclass(frozen=True, eq=False)
class GaussianLink(Link):
    """For outputs that are the targets' means. Targets y hold a value, and then its noise."""

    allowance = FOR_REAL_TARGETS

    noise: GaussianNoise
    noise_std: Tensor | None = None  # a module's copy of `noise.std`

    def tensors(self) -> dict[str, Tensor]:
        return {"noise_std": self.noise.std}

    def with_tensors(self, tensors: dict[str, Tensor]) -> Self:
        return type(self)(self.log_prob, self.noise, tensors["noise_std"])

    def from_moments(
        self, f: Tensor, variances: Tensor, statistics: Fields, layout: OutputLayout
    ) -> Fields:
        return Normal(f, variances, self._deviations(f, layout).square()).fields(layout)

    def log_predictive(
        self, f: Tensor, covariance: Tensor, y: Tensor, quadrature: Quadrature
    ) -> Tensor:
        deviations = self.noise.factor * y[..., 1:]
        return Normal(f, covariance[..., 0], deviations.square()).log_prob(y[..., :1])

    def calibrated(
        self, f: Tensor, spread: Tensor, novelty: Tensor, by: Adjustment, layout: OutputLayout
    ) -> Fields:
        return self._calibrated(f, spread, novelty, by, self._deviations(f, layout)).fields(layout)

    def calibrated_log_prob(
        self,
        f: Tensor,
        spread: Tensor,
        novelty: Tensor,
        by: Adjustment,
        y: Tensor,
        quadrature: Quadrature,
    ) -> Tensor:
        deviations = self.noise.factor * y[..., 1:]
        return self._calibrated(f, spread, novelty, by, deviations).log_prob(y[..., :1]).sum()

    def _deviations(self, f: Tensor, layout: OutputLayout) -> Tensor:
        """Those of the noise, shaped like f."""
        if self.noise_std is not None:
            return layout.fold(self.noise_std.expand(f.shape[0], *layout.shape))
        return (self.noise.factor * self.noise.folded_pattern(layout, f.device)).expand_as(f)

    def _calibrated(
        self, f: Tensor, spread: Tensor, novelty: Tensor, by: Adjustment, deviations: Tensor
    ) -> Normal:
        # Calibration sets a free noise itself, and scales a head's in the predictions alone.
        if not self.noise.is_free:
            deviations = by.scale * deviations
        return Normal(f, spread[..., 0], deviations.square()).widened(novelty, by)


class HeteroscedasticLink(Link):
    """For outputs that hold D means and then D log-variances."""

    ignores_correlations = True
    allowance = FOR_REAL_TARGETS

    def from_moments(
        self, f: Tensor, variances: Tensor, statistics: Fields, layout: OutputLayout
    ) -> Fields:
        return _with_log_normal_noise(f, variances).fields(layout)

    def log_predictive(
        self, f: Tensor, covariance: Tensor, y: Tensor, quadrature: Quadrature
    ) -> Tensor:
        return _with_log_normal_noise(f, covariance.diagonal(dim1=-2, dim2=-1)).log_prob(y)

    def calibrated(
        self, f: Tensor, spread: Tensor, novelty: Tensor, by: Adjustment, layout: OutputLayout
    ) -> Fields:
        return self._calibrated(f, spread, novelty, by).fields(layout)

    def calibrated_log_prob(
        self,
        f: Tensor,
        spread: Tensor,
        novelty: Tensor,
        by: Adjustment,
        y: Tensor,
        quadrature: Quadrature,
    ) -> Tensor:
        return self._calibrated(f, spread, novelty, by).log_prob(y).sum()

    def _calibrated(self, f: Tensor, spread: Tensor, novelty: Tensor, by: Adjustment) -> Normal:
        of_mean, of_log_noise = spread.diagonal(dim1=2, dim2=3).chunk(2, dim=2)
        bounded = torch.cat([of_mean, of_log_noise.clamp(max=_MOST_LOG_NOISE_VARIANCE)], dim=2)
        mean, variance, noise = _with_log_normal_noise(f, bounded)
        return Normal(mean, variance, by.scale**2 * noise).widened(novelty, by)


def _with_log_normal_noise(f: Tensor, variances: Tensor) -> Normal:
    """An uncertain log-variance makes the noise log-normal, and its mean is taken."""
    mean, log_noise = f.chunk(2, dim=-1)
    of_mean, of_log_noise = variances.chunk(2, dim=-1)
    return Normal(mean, of_mean, (log_noise + of_log_noise / 2).exp())
