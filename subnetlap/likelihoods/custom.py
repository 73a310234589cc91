"""A user's own likelihood."""

from dataclasses import dataclass, replace
from typing import Protocol, Self, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from ..data.batches import Batch
from ..errors import SubnetlapError
from ..model.layout import TOGETHER, OutputLayout
from ..support.devices import convert_like, to_float64
from .axes import squeezed
from .base import FoldedLikelihood
from .labels import Labels, refuse_missing, targets_of
from .links.base import Link


@runtime_checkable
class Likelihood(Protocol):
    """Any object with `log_prob` is a likelihood. Outputs reach it in float64.

    Two more methods are optional:

    - `hessian_root(outputs, targets)`: V shaped (batch, K, *outputs.shape[1:]), with VᵀV the
      Hessian (or the Fisher) of −log p for each example. Without it, autograd finds one.
    - `sample(outputs, generator)`: one target for each example, for `Laplace.sample_targets`.

    >>> class Poisson:
    ...     def log_prob(self, outputs, targets):
    ...         return targets * outputs - outputs.exp() - torch.lgamma(targets + 1)
    >>> x, counts = torch.randn(20, 4), torch.ones(20, 1)
    >>> sl.fit(nn.Linear(4, 1), [(x, counts)], Poisson(), 5).predict(x).variance.shape
    torch.Size([20, 1])
    """

    def log_prob(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """log p(targets | outputs), shaped (batch, ...); any further axes are summed."""


@dataclass(frozen=True)
class CustomLikelihood(FoldedLikelihood):
    """Presents a user's `Likelihood` to the package, with all outputs as one position."""

    source: Likelihood
    shape: tuple[int, ...] = ()  # of one example's output, which the user's methods expect back

    @property
    def labels(self) -> Labels:
        return _AsGiven()

    @property
    def link(self) -> Link:
        return _VariancesAlone(self.log_prob)

    def layout(
        self, shape: tuple[int, ...], targets: Tensor | None, class_dim: int | None
    ) -> OutputLayout:
        return OutputLayout(shape, TOGETHER)

    def for_layout(self, layout: OutputLayout) -> Self:
        return replace(self, shape=layout.shape)

    def on_zero_curvature(self) -> None:
        raise SubnetlapError(
            "The likelihood has no curvature in the outputs on any example, as the absolute error "
            "has none, so the posterior would be the prior. Give it a hessian_root method that "
            'returns a root of its Fisher, or fit with curvature="ef".'
        )

    def log_prob(self, f: Tensor, y: Tensor) -> Tensor:
        values = self.source.log_prob(f.reshape(len(f), *self.shape), y)
        if values.shape[:1] != f.shape[:1]:
            raise SubnetlapError(
                f"log_prob returned shape {tuple(values.shape)} for {len(f)} examples; "
                "it must keep the examples on axis 0."
            )
        return values.reshape(len(f), -1).sum(dim=1)

    def hessian_root(self, f: Tensor, y: Tensor) -> Tensor:
        if not hasattr(self.source, "hessian_root"):
            return self._root_by_autograd(f, y)
        root = self.source.hessian_root(f.reshape(len(f), *self.shape), y)
        if root.ndim < 2 or (len(root), *root.shape[2:]) != (len(f), *self.shape):
            raise SubnetlapError(
                f"hessian_root returned shape {tuple(root.shape)}; "
                f"it must be {(len(f), 'K', *self.shape)}."
            )
        root = convert_like(root.detach(), f).reshape(len(f), 1, root.shape[1], -1)
        return root if root.shape[2] <= f.shape[2] else torch.linalg.qr(root, mode="r").R

    def _root_by_autograd(self, f: Tensor, y: Tensor) -> Tensor:
        f = f.detach().requires_grad_()
        (slope,) = torch.autograd.grad(-self.log_prob(f, y).sum(), f, create_graph=True)
        if not slope.requires_grad:
            return f.detach().new_zeros(len(f), 1, 1, f.shape[2])
        rows = [
            torch.autograd.grad(entry.sum(), f, retain_graph=True, materialize_grads=True)[0]
            for entry in slope.unbind(dim=2)
        ]
        values, vectors = torch.linalg.eigh(torch.stack(rows, dim=2))
        if bool((values < -1e-9 * values.abs().amax(dim=2, keepdim=True) - 1e-12).any()):
            raise SubnetlapError(
                "The likelihood's -log_prob is not convex in the outputs, so it has no GGN. Give "
                "it a hessian_root method that returns a root of its Fisher, or fit with "
                'curvature="ef".'
            )
        return values.clamp(min=0).sqrt().unsqueeze(3) * vectors.mT

    def sample(self, f: Tensor, layout: OutputLayout, rng: np.random.Generator) -> Tensor:
        if not hasattr(self.source, "sample"):
            raise SubnetlapError("To draw targets, give the likelihood sample(outputs, generator).")
        generator = torch.Generator(f.device).manual_seed(int(rng.integers(2**62)))
        return self.source.sample(layout.unfold(f), generator)


class _AsGiven(Labels):
    """Leaves the targets in whatever shape the user's formula takes."""

    def fold(self, batch: Batch, layout: OutputLayout) -> Tensor:
        refuse_missing(batch)
        targets = targets_of(batch).clone()
        if targets.is_floating_point():
            targets = to_float64(targets)
        if squeezed(targets.shape[1:]) == squeezed(layout.shape):
            # (N,) against (N, 1) would broadcast to (N, N) in the user's formula.
            return targets.reshape(len(targets), *layout.shape)
        return targets


class _VariancesAlone(Link):
    """Adds no field to a prediction, which so needs no covariance between the outputs."""

    def covariance_layout(self, layout: OutputLayout) -> OutputLayout:
        return OutputLayout(layout.shape, None)
