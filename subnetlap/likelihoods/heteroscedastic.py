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
from .axes import axis_of_pairs, halved
from .base import FoldedLikelihood
from .labels import Labels, RealLabels, aligned, missing_at_padding, residuals, targets_of
from .links.base import Link
from .links.real import LOG_TWO_PI, HeteroscedasticLink


@dataclass(frozen=True)
class HeteroscedasticLikelihood(FoldedLikelihood):
    """The outputs at a position are D means and then D log-variances."""

    @property
    def labels(self) -> Labels:
        return _OneForEachMean()

    @property
    def link(self) -> Link:
        return HeteroscedasticLink(self.log_prob)

    def log_prob(self, f: Tensor, y: Tensor) -> Tensor:
        mean, log_variance = f.chunk(2, dim=2)
        terms = residuals(y, mean).square() * (-log_variance).exp() + log_variance + LOG_TWO_PI
        return -terms.masked_fill(y.isnan(), 0).sum(dim=(1, 2)) / 2

    def hessian_root(self, f: Tensor, y: Tensor) -> Tensor:
        # The Hessian is indefinite, so this is a root of its expectation, the Fisher.
        _, log_variance = f.chunk(2, dim=2)
        halves = [(-log_variance / 2).exp(), torch.full_like(log_variance, math.sqrt(0.5))]
        is_missing = y.isnan().repeat(1, 1, 2)
        return torch.cat(halves, dim=2).masked_fill(is_missing, 0).diag_embed()

    def sample(self, f: Tensor, layout: OutputLayout, rng: np.random.Generator) -> Tensor:
        mean, log_variance = f.chunk(2, dim=2)
        return layout.unfold(mean + (log_variance / 2).exp() * normal(rng, mean.shape, f.device))

    def layout(
        self, shape: tuple[int, ...], targets: Tensor | None, class_dim: int | None
    ) -> OutputLayout:
        return OutputLayout(shape, axis_of_pairs(shape, targets, class_dim))


class _OneForEachMean(RealLabels):
    """Folds to (batch, positions, D)."""

    def fold(self, batch: Batch, layout: OutputLayout) -> Tensor:
        return layout.fold(to_float64(aligned(targets_of(batch), _target_shape(layout))))

    def placeholders(self, batch: Batch, layout: OutputLayout) -> Tensor:
        targets = torch.zeros(len(batch), *_target_shape(layout), device=CPU)
        return missing_at_padding(targets, batch, layout)


def _target_shape(layout: OutputLayout) -> tuple[int, ...]:
    assert layout.axis is not None
    return halved(layout.shape, layout.axis)
