"""Real targets with Gaussian noise of a known or tuned size."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ..data.batches import Batch
from ..data.labelling import with_part
from ..data.noise import NoiseLabelling
from ..errors import SubnetlapError
from ..model.calling import ModelCall
from ..model.layout import OutputLayout
from ..support.devices import CPU, send, to_float64
from ..support.numbers import check_values, host_values
from ..support.randomness import normal
from ..types import Numbers
from .adjustment import FOR_REAL_TARGETS, Adjustment
from .axes import squeezed
from .base import Fields, FoldedLikelihood
from .links import Quadrature
from .targets import aligned, targets_of

LOG_TWO_PI = math.log(2 * math.pi)


@dataclass(frozen=True)
class Gaussian(FoldedLikelihood):
    """Noise around each output, of size `fit(..., noise_std=)`; what `"regression"` stands for.

    >>> x, y = torch.randn(20, 4), torch.randn(20, 2)
    >>> laplace = sl.fit(nn.Linear(4, 2), [(x, y)], sl.likelihoods.Gaussian(), 10, noise_std=0.5)
    >>> laplace.predict(x).noise_variance[0]
    tensor([0.2500, 0.2500])
    """

    _has_noise = True
    _allowance = FOR_REAL_TARGETS

    # A noise per output as nested lists. It is part of the stored curvature; a factor on it is not.
    _pattern: Any = field(default=1.0, repr=False, kw_only=True)
    _factor: float = field(default=1.0, repr=False, kw_only=True)
    # If examples may bring their own noise: the value of theirs that `_pattern` stands for.
    _typical: float | None = field(default=None, repr=False, kw_only=True)

    def _reading(self, call: ModelCall) -> ModelCall:
        return call if self._typical is None else replace(call, labelling=NoiseLabelling())

    def _deviations(self, layout: OutputLayout, device: torch.device) -> Tensor:
        """(1, positions, 1)."""
        pattern = np.array(self._pattern, dtype=np.float64)
        try:
            spread = np.broadcast_to(pattern, (1, *layout.shape)).copy()
        except ValueError:
            raise SubnetlapError(
                f"noise_std has shape {pattern.shape}, but one example's output has shape "
                f"{layout.shape}; give one number, or one for each output."
            ) from None
        return send(layout.fold(torch.from_numpy(spread)), device)

    def _targets(self, batch: Batch, layout: OutputLayout) -> Tensor:
        """(batch, positions, 2): each target, and its noise."""
        own = with_part(batch, 0) if batch.target_parts else batch
        values = layout.fold(to_float64(aligned(targets_of(own), layout.shape)))
        noises = self._deviations(layout, values.device).expand_as(values)
        if batch.target_parts:
            assert self._typical is not None
            noises = noises * layout.fold(_known_noise(batch, layout.shape)) / self._typical
        return torch.cat([values, noises], dim=2)

    def _any_targets(
        self, batch: Batch, layout: OutputLayout, real: Tensor | None
    ) -> Tensor | None:
        return torch.zeros(len(batch), *layout.shape, device=CPU)

    def _observed(self, y: Tensor) -> Tensor:
        return y[..., :1]

    def _squares(self, f: Tensor, y: Tensor) -> Tensor:
        return ((f[..., 0] - y[..., 0]) / y[..., 1]).square()

    def _log_normaliser(self, y: Tensor) -> Tensor:
        return -(y[..., 1].log() + LOG_TWO_PI / 2).sum(dim=1)

    def _log_prob(self, f: Tensor, y: Tensor) -> Tensor:
        return self._log_normaliser(y) - self._squares(f, y).sum(dim=1) / 2

    def _root(self, f: Tensor, y: Tensor) -> Tensor:
        return y[..., 1, None, None].reciprocal()

    def _draw(self, f: Tensor, layout: OutputLayout, rng: np.random.Generator) -> Tensor:
        deviations = self._factor * self._deviations(layout, f.device)
        return layout.unfold(f + deviations * normal(rng, tuple(f.shape), f.device))

    def _fit_terms(self, f: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        return self._log_normaliser(y).sum(), self._squares(f, y).sum()

    def _predict_from_moments(
        self, f: Tensor, variances: Tensor, statistics: Fields, layout: OutputLayout
    ) -> Fields:
        noises = (self._factor * self._deviations(layout, f.device)).square().expand_as(f)
        return real_fields(f, variances, noises, layout)

    def _log_predictive(self, f: Tensor, covariance: Tensor, y: Tensor, link: Quadrature) -> Tensor:
        return self._log_predictives(f, covariance[None], y, link)[0]

    def _log_predictives(
        self, f: Tensor, covariances: Tensor, y: Tensor, link: Quadrature
    ) -> Tensor:
        total = covariances[..., 0, 0] / y[..., 1].square() + self._factor**2
        return self._log_normaliser(y) - (total.log() + self._squares(f, y) / total).sum(dim=-1) / 2

    def _adjusted(
        self, f: Tensor, spread: Tensor, novelty: Tensor, by: Adjustment, layout: OutputLayout
    ) -> Fields:
        noises = (self._factor * self._deviations(layout, f.device)).square().expand_as(f)
        return real_fields(f, by.widened(spread[..., 0], noises, novelty), noises, layout)

    def _adjusted_log_prob(
        self,
        f: Tensor,
        spread: Tensor,
        novelty: Tensor,
        by: Adjustment,
        y: Tensor,
        link: Quadrature,
    ) -> Tensor:
        variances = by.widened(spread[..., 0], (self._factor * y[..., 1:]).square(), novelty)
        return self._log_predictive(f, variances.unsqueeze(3), y, link).sum()

    @property
    def _noise_factor(self) -> float:
        return self._factor

    @property
    def _noise_std(self) -> Tensor:
        return self._factor * host_values("noise_std", self._pattern)

    def _with_noise(self, noise_std: Numbers) -> Self:
        check_values("noise_std", noise_std)
        noise = host_values("noise_std", noise_std)
        if noise.numel() == 1:
            return replace(self, _pattern=1.0, _factor=float(noise))
        factor = float(noise.log().mean().exp())  # so that equal values behave as one number does
        return replace(self, _pattern=(noise / factor).tolist(), _factor=factor)

    def _with_fitted_noise(self, noise_std: Numbers) -> Self:
        old, new = host_values("noise_std", self._pattern), self._with_noise(noise_std)._noise_std
        if old.shape == new.shape or not (old.ndim and new.ndim):
            ratios = new / old
            if ratios.max() <= ratios.min() * (1 + 1e-6):
                return self._at_noise_factor(float(ratios.mean()))
        raise SubnetlapError(
            "noise_std can change by a common factor only, as its proportions between the outputs "
            "are part of the curvature; fit again for others."
        )

    def _at_noise_factor(self, factor: float) -> Self:
        return replace(self, _factor=factor)

    def _with_typical_noise(self, typical: float) -> Self:
        return replace(self, _pattern=typical, _factor=1.0, _typical=typical)

    def _at_unit_factor(self) -> Self:
        return replace(self, _pattern=self._noise_std.tolist(), _factor=1.0)

    def _with_noise_held(self) -> FoldedLikelihood:
        return _HeldNoise(_pattern=self._noise_std.tolist())

    def _with_more_noise(self, y: Tensor, factors: Tensor) -> Tensor:
        return torch.cat([y[..., :1], y[..., 1:2] * factors[:, None], y[..., 2:]], dim=2)

    def _options(self) -> dict[str, Any]:
        known = {} if self._typical is None else {"typical": self._typical}
        return {"pattern": self._pattern, **known}

    @classmethod
    def _from_options(cls, options: dict[str, Any]) -> Self:
        return cls(_pattern=options["pattern"], _typical=options.get("typical"))

    @property
    def _format_version(self) -> int:
        return 1 if self._typical is None else 2


@dataclass(frozen=True)
class _HeldNoise(Gaussian):
    """Calibration scales its noise in the predictions alone."""

    _has_noise = False

    def _adjusted(
        self, f: Tensor, spread: Tensor, novelty: Tensor, by: Adjustment, layout: OutputLayout
    ) -> Fields:
        return self._scaled(by)._adjusted(f, spread, novelty, by, layout)

    def _adjusted_log_prob(
        self,
        f: Tensor,
        spread: Tensor,
        novelty: Tensor,
        by: Adjustment,
        y: Tensor,
        link: Quadrature,
    ) -> Tensor:
        return self._scaled(by)._adjusted_log_prob(f, spread, novelty, by, y, link)

    def _scaled(self, by: Adjustment) -> Gaussian:
        return Gaussian(_pattern=self._pattern, _factor=by.scale)


def _known_noise(batch: Batch, shape: tuple[int, ...]) -> Tensor:
    """(batch, *shape), from one value for each example or for each of its outputs."""
    noise = targets_of(with_part(batch, 1)).double()
    if noise[0].numel() == 1:
        return noise.reshape(-1, *[1] * len(shape)).expand(-1, *shape)
    if squeezed(noise.shape[1:]) != squeezed(shape):
        raise SubnetlapError(
            f"One example's noise_std has shape {tuple(noise.shape[1:])}, but its output has shape "
            f"{shape}; give one value for each example, or one for each of its outputs."
        )
    return noise.reshape(-1, *shape)


def real_fields(mean: Tensor, variances: Tensor, noises: Tensor, layout: OutputLayout) -> Fields:
    """For a target with this mean, whose variance is the weights' and the noise's together."""
    fields = {
        "target_mean": mean,
        "epistemic_variance": variances,
        "noise_variance": noises,
        "total_variance": variances + noises,
        "entropy": (2 * math.pi * math.e * (variances + noises)).log() / 2,
        "mutual_information": (variances / noises).log1p() / 2,
    }
    return {name: layout.unfold(value) for name, value in fields.items()}
