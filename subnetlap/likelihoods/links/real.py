"""The links of the likelihoods whose targets are real numbers with Gaussian noise."""

import math
from abc import ABC, abstractmethod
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

    @property
    def total_variance(self) -> Tensor:
        """That of the target."""
        return self.epistemic_variance + self.noise_variance

    @property
    def share(self) -> Tensor:
        """The epistemic variance over the noise's."""
        return self.epistemic_variance / self.noise_variance

    def by_output(self, factors: Tensor | None, layout: OutputLayout) -> "Normal":
        """With each output's two variances times its `Adjustment.by_output`."""
        if factors is None:
            return self
        epistemic, noise = folded_factors(factors, self.mean, layout).unbind()
        return Normal(self.mean, epistemic * self.epistemic_variance, noise * self.noise_variance)

    def widened(self, novelty: Tensor, by: Adjustment) -> "Normal":
        """With the epistemic variance that calibration gives inputs of this novelty."""
        excess = (by.widening(novelty, self.share).square() - 1) * self.total_variance
        return Normal(self.mean, self.epistemic_variance + excess, self.noise_variance)

    def log_prob(self, values: Tensor) -> Tensor:
        """The log-density of `values`, summed within each example. A missing one adds nothing."""
        variance = self.total_variance
        terms = residuals(values, self.mean).square() / variance + variance.log() + LOG_TWO_PI
        return -terms.masked_fill(values.isnan(), 0).sum(dim=(-2, -1)) / 2

    def fields(self, layout: OutputLayout) -> Fields:
        """The tensors that a `Prediction` has of real targets."""
        total = self.total_variance
        folded = {
            "target_mean": self.mean,
            "epistemic_variance": self.epistemic_variance,
            "noise_variance": self.noise_variance,
            "total_variance": total,
            "entropy": (2 * math.pi * math.e * total).log() / 2,
            "mutual_information": self.share.log1p() / 2,
        }
        return {name: layout.unfold(values) for name, values in folded.items()}


class RealLink(Link, ABC):
    """What the links of real targets share. The first entries of a target y are its values."""

    allowance = FOR_REAL_TARGETS

    @abstractmethod
    def for_targets(self, f: Tensor, spread: Tensor, scale: float, y: Tensor) -> Normal:
        """The prediction of y at an adjustment's `scale`, before any widening."""

    def calibrated_log_prob(
        self,
        f: Tensor,
        spread: Tensor,
        novelty: Tensor,
        by: Adjustment,
        y: Tensor,
        quadrature: Quadrature,
    ) -> Tensor:
        # Positions are scored on their own, so any factors `by_output` must be in y already.
        normal = self.for_targets(f, spread, by.scale, y).widened(novelty, by)
        return normal.log_prob(y[..., : normal.mean.shape[2]]).sum()


@dataclass(frozen=True, eq=False)
class GaussianLink(RealLink):
    """For outputs that are the targets' means. Targets y hold a value, and then its noise."""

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
        normal = self._scaled(f, spread, by.scale, self._deviations(f, layout))
        return normal.by_output(by.by_output, layout).widened(novelty, by).fields(layout)

    def for_targets(self, f: Tensor, spread: Tensor, scale: float, y: Tensor) -> Normal:
        return self._scaled(f, spread, scale, self.noise.factor * y[..., 1:])

    def _deviations(self, f: Tensor, layout: OutputLayout) -> Tensor:
        """Those of the noise, shaped like f."""
        if self.noise_std is not None:
            return layout.fold(self.noise_std.expand(f.shape[0], *layout.shape))
        return (self.noise.factor * self.noise.folded_pattern(layout, f.device)).expand_as(f)

    def _scaled(self, f: Tensor, spread: Tensor, scale: float, deviations: Tensor) -> Normal:
        # Calibration sets a free noise itself, and scales a head's in the predictions alone.
        if not self.noise.is_free:
            deviations = scale * deviations
        return Normal(f, spread[..., 0], deviations.square())


class HeteroscedasticLink(RealLink):
    """For outputs that hold D means and then D log-variances."""

    ignores_correlations = True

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
        normal = self._scaled(f, spread, by.scale)
        return normal.by_output(by.by_output, layout).widened(novelty, by).fields(layout)

    def for_targets(self, f: Tensor, spread: Tensor, scale: float, y: Tensor) -> Normal:
        return self._scaled(f, spread, scale)

    def _scaled(self, f: Tensor, spread: Tensor, scale: float) -> Normal:
        of_mean, of_log_noise = spread[..., 0].chunk(2, dim=2)
        bounded = torch.cat([of_mean, of_log_noise.clamp(max=_MOST_LOG_NOISE_VARIANCE)], dim=2)
        mean, variance, noise = _with_log_normal_noise(f, bounded)
        return Normal(mean, variance, scale**2 * noise)


def folded_factors(factors: Tensor, mean: Tensor, layout: OutputLayout) -> Tensor:
    """Line up factors (k, *shape) with folded means: (k, positions, D).

    Along an axis of another length than they were found for, they are averaged. An exported length
    may be any, so that choice is made by an index.
    """
    lengths = layout.unfold(mean[:1]).shape[1:]
    factors = factors.to(mean.device)
    if len(lengths) != factors.ndim - 1:
        factors = factors.flatten(1).mean(dim=1).view(-1, *[1] * len(lengths))
    for axis, length in enumerate(lengths, start=1):
        known = factors.shape[axis]
        places = torch.arange(length, device=mean.device)
        places = torch.where(places[-1:] == known - 1, places, known)
        average = factors.sum(dim=axis, keepdim=True) / known
        factors = torch.cat([factors, average], dim=axis).index_select(axis, places)
    return layout.fold(factors)


def _with_log_normal_noise(f: Tensor, variances: Tensor) -> Normal:
    """An uncertain log-variance makes the noise log-normal, and its mean is taken."""
    mean, log_noise = f.chunk(2, dim=-1)
    of_mean, of_log_noise = variances.chunk(2, dim=-1)
    return Normal(mean, of_mean, (log_noise + of_log_noise / 2).exp())
