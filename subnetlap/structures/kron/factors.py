"""One side of a layer: Σ x xᵀ for each group, whole, as a diagonal, or as a sketch.

Each form is linear in the data. So batches, ranks and updates add up to the same factor.
"""

import math
from abc import ABC, abstractmethod
from copy import copy
from functools import cached_property
from typing import ClassVar, Self

import torch
from torch import Tensor

from ... import cpu
from ...support.devices import CPU, convert_like
from ...support.memory import require_memory
from ...support.randomness import signs
from ..factorise import eigen
from .basis import Basis

_PANEL = 48  # rows of a triangle in one product
_SKETCH_SEED = 0  # saved sketches depend on it


class Factor(ABC):
    """The sum Σ x xᵀ for each group, held in `values` (groups, order, columns) in float64."""

    kind: ClassVar[str]

    def __init__(self, groups: int, order: int, columns: int, device: torch.device) -> None:
        what = f"A Kronecker factor of order {order:,}"
        # Its eigenvectors count too.
        require_memory(24 * groups * order * columns, device, what, "Select fewer layers.")
        self.values = torch.zeros(groups, order, columns, dtype=torch.float64, device=device)

    def with_values(self, values: Tensor) -> Self:
        """A factor of the same form with other sums."""
        twin = copy(self)
        twin.values = values
        return twin

    @abstractmethod
    def add(self, x: Tensor) -> None:
        """Add vectors (groups, sets, vectors, order), or tokens that stand for one-hot ones."""

    @abstractmethod
    def diagonal(self) -> Tensor:
        """The factor's diagonal, (groups, order)."""

    @abstractmethod
    def basis(self, count: Tensor, deviations: Tensor | None = None) -> Basis:
        """The eigenbasis of the factor with its rows and columns times `deviations` (order,).

        `count` () says over how many positions it is summed.
        """

    def describe(self) -> str:
        """The order and the form, for a printed posterior."""
        return f"{self.values.shape[1]:,}"

    def saved(self) -> Tensor:
        """The sums as they go into a file."""
        return self.values

    def restore(self, saved: Tensor) -> None:
        """Take the sums from a file. A ValueError says that they have another shape."""
        if saved.shape != self.values.shape:
            raise ValueError("a factor's shape")
        self.values.copy_(saved)

    def _count(self, tokens: Tensor) -> Tensor:
        """(groups, order): the diagonal that one-hot vectors add, and they add nothing else."""
        tokens = tokens.flatten(1).to(self.values.device)
        counts = self.values.new_zeros(self.values.shape[:2])
        return counts.scatter_add_(1, tokens, counts.new_ones(tokens.shape))


class WholeFactor(Factor):
    """The exact factor. Only the lower triangle of `values` has a meaning."""

    kind = "whole"

    def add(self, x: Tensor) -> None:
        if not x.is_floating_point():
            self.diagonal().add_(self._count(x))
            return
        order = self.values.shape[1]
        on_cpu = cpu.tuning_applies(x.device)
        # Long sets get a product each: that needs no copy, and a narrow one is quicker so.
        if x.shape[2] < 2 * order or x.shape[1] == 1:
            x = x.flatten(1, 2)
            # Threads divide a narrow product badly, so give each some of the vectors.
            threads = torch.get_num_threads() if on_cpu and x.shape[1] >= 256 else 1
            x = x.unflatten(1, (math.gcd(threads, x.shape[1]), -1))
        step = _PANEL * (1 + order // (8 * _PANEL)) if on_cpu and order > 2 * _PANEL else order
        for start in range(0, order, step):
            stop = min(order, start + step)
            product = x[..., start:stop].mT @ x[..., :stop]
            product = product.sum(dim=1) if x.shape[1] > 1 else product[:, 0]
            self.values[:, start:stop, :stop] += product.to(self.values.device)

    def diagonal(self) -> Tensor:
        return self.values.diagonal(dim1=1, dim2=2)

    def basis(self, count: Tensor, deviations: Tensor | None = None) -> Basis:
        if deviations is None:
            return Basis(*eigen(self.values))
        return Basis(*eigen(self.values * deviations * deviations[:, None]), deviations)

    def saved(self) -> Tensor:
        return self.values.to(CPU)[:, self._triangle()]

    def restore(self, saved: Tensor) -> None:
        groups, order, _ = self.values.shape
        if saved.shape != (groups, order * (order + 1) // 2):
            raise ValueError("a factor's shape")
        lower = torch.zeros_like(self.values, device=CPU)
        self.values.copy_(lower.masked_scatter_(self._triangle(), saved))

    def _triangle(self) -> Tensor:
        return torch.ones(self.values.shape[1:], dtype=torch.bool, device=CPU).tril_()


class DiagonalFactor(Factor):
    """The diagonal alone, which is exact for one-hot vectors, such as an embedding's."""

    kind = "diagonal"

    def add(self, x: Tensor) -> None:
        if x.is_floating_point():
            self.values[..., 0] += x.square().sum(dim=(1, 2)).to(self.values.device)
        else:
            self.diagonal().add_(self._count(x))

    def diagonal(self) -> Tensor:
        return self.values[..., 0]

    def basis(self, count: Tensor, deviations: Tensor | None = None) -> Basis:
        values = self.diagonal() * (1 if deviations is None else deviations.square())
        return Basis(values, vectors=None, deviations=deviations)

    def describe(self) -> str:
        return f"{super().describe()} (diagonal)"


class SketchedFactor(Factor):
    """The factor times fixed random signs, and in one more column its diagonal.

    Nyström's approximation recovers from that a matrix of low rank, which is the factor itself if
    its rank is lower still. What is left of the trace goes evenly to all directions, as far as the
    data can have reached them all.

    That is the share 1 − n / N of it, for the order n and N positions seen, and none while N < n.
    """

    kind = "sketched"

    @cached_property
    def _signs(self) -> Tensor:
        _, order, columns = self.values.shape
        return signs(_SKETCH_SEED, 0, (order, columns - 1), self.values.device).float()

    def add(self, x: Tensor) -> None:
        if not x.is_floating_point():
            counts = self._count(x)
            self.values[..., :-1].addcmul_(counts.unsqueeze(2), self._signs)
            self.diagonal().add_(counts)
            return
        x = x.flatten(1, 2)
        self.values[..., :-1] += (x.mT @ (x @ convert_like(self._signs, x))).to(self.values.device)
        self.values[..., -1] += x.square().sum(dim=1).to(self.values.device)

    def diagonal(self) -> Tensor:
        return self.values[..., -1]

    def basis(self, count: Tensor, deviations: Tensor | None = None) -> Basis:
        sketch = self.values[..., :-1]
        order = self.values.shape[1]
        core = self._signs.double().T @ sketch
        # The core is symmetric but for rounding, whose size this shows.
        rounding = (core - core.mT).norm(dim=(1, 2))[:, None]
        values, vectors = eigen((core + core.mT) / 2)
        root = sketch @ (vectors * torch.where(values > rounding, values.rsqrt(), 0)[:, None])
        trace_left = (self.diagonal().sum(dim=1) - root.square().sum(dim=(1, 2))).clamp(min=0)
        # Variances go by the harmonic mean of the eigenvalues left, which for a sum of N random
        # outer products is 1 − order / N times their mean, and zero while some are still zero.
        reached = (1 - order / count.clamp(min=1)).clamp(min=0)
        remainder = reached * trace_left[:, None] / order
        weights = torch.ones_like(values)
        if deviations is not None:  # only the bias's differs from 1, which takes one more direction
            bias = root.new_zeros(len(root), order, 1)
            bias[:, -1] = 1
            root = torch.cat([root * deviations[:, None], bias], dim=2)
            weights = torch.cat([weights, remainder * (deviations[-1] ** 2 - 1)], dim=1)
        span, triangle = torch.linalg.qr(root)
        values, vectors = torch.linalg.eigh(triangle * weights[:, None] @ triangle.mT)
        values = torch.cat([(values + remainder).clamp(min=0), remainder], dim=1)
        return Basis(values, span @ vectors, deviations)

    def describe(self) -> str:
        return f"{super().describe()} (rank {self.values.shape[2] - 1} and a remainder)"


FACTORS: dict[str, type[Factor]] = {
    kind.kind: kind for kind in (WholeFactor, DiagonalFactor, SketchedFactor)
}
