"""Real targets with Gaussian noise of a known or tuned size."""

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
from ..support.devices import CPU
from ..support.randomness import normal
from .axes import squeezed
from .base import FoldedLikelihood
from .labels import Labels, RealLabels, missing_at_padding, targets_of
from .links.base import Link
from .links.real import LOG_TWO_PI, GaussianLink
from .noise import GaussianNoise, Noise


@dataclass(frozen=True)
class GaussianLikelihood(FoldedLikelihood):
    """Gaussian noise around each output."""

    _noise: GaussianNoise = field(default=GaussianNoise(), repr=False)

    @property
    def labels(self) -> Labels:
        return _NoisyValues(self._noise)

    @property
    def link(self) -> Link:
        return GaussianLink(self.log_prob, self._noise)

    @property
    def noise(self) -> GaussianNoise:
        return self._noise

    def with_noise(self, noise: Noise) -> Self:
        assert isinstance(noise, GaussianNoise)
        return replace(self, _noise=noise)

    def log_prob(self, f: Tensor, y: Tensor) -> Tensor:
        return _log_normaliser(y) - self._noise.squares(f, y).sum(dim=1) / 2

    def hessian_root(self, f: Tensor, y: Tensor) -> Tensor:
        return (self._noise.counts(y) / y[..., 1])[..., None, None]

    def sample(self, f: Tensor, layout: OutputLayout, rng: np.random.Generator) -> Tensor:
        deviations = self._noise.factor * self._noise.folded_pattern(layout, f.device)
        return layout.unfold(f + deviations * normal(rng, tuple(f.shape), f.device))

    def evidence_terms(self, f: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        return _log_normaliser(y).sum(), self._noise.squares(f, y).sum()

    @property
    def format_version(self) -> int:
        return 1 if self._noise.typical is None else 2

    def options(self) -> dict[str, Any]:
        options = {"pattern": self._noise.pattern, "typical": self._noise.typical}
        return {name: value for name, value in options.items() if value is not None}

    @classmethod
    def from_options(cls, options: dict[str, Any]) -> Self:
        return cls(GaussianNoise(pattern=options["pattern"], typical=options.get("typical")))


@dataclass(frozen=True)
class _NoisyValues(RealLabels):
    """Folds to (batch, positions, 2): each target, and its noise at a factor of 1."""

    noise: GaussianNoise

    def configure(self, call: ModelCall) -> ModelCall:
        return call if self.noise.typical is None else replace(call, labelling=NoiseLabelling())

    def fold(self, batch: Batch, layout: OutputLayout) -> Tensor:
        values = super().fold(with_part(batch, 0) if batch.target_parts else batch, layout)
        deviations = self.noise.folded_pattern(layout, values.device).expand_as(values)
        if batch.target_parts:
            assert self.noise.typical is not None
            known = layout.fold(_known_noise(batch, layout.shape))
            deviations = deviations * known / self.noise.typical
        return torch.cat([values, deviations], dim=2)

    def observed(self, y: Tensor) -> Tensor:
        return y[..., :1]

    def placeholders(self, batch: Batch, layout: OutputLayout) -> Tensor:
        targets = torch.zeros(len(batch), *layout.shape, device=CPU)
        return missing_at_padding(targets, batch, layout)


def _log_normaliser(y: Tensor) -> Tensor:
    terms = y[..., 1].log() + LOG_TWO_PI / 2
    return -terms.masked_fill(y[..., 0].isnan(), 0).sum(dim=1)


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
