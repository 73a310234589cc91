"""The eigenvectors of one factor, and coordinates along them."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from ...cpu.products import matmul
from ...support.devices import convert_like


@dataclass(frozen=True, eq=False)
class Basis:
    """The eigenbasis of each group's factor of order n, with rows and columns times `deviations`.

    With r < n vectors, all other directions have the last of r + 1 values. A vector's coordinates
    are then its r components followed by the n entries of what is left of it, which keeps every
    inner product without a basis for that remainder.
    """

    values: Tensor  # (groups, r or r + 1)
    vectors: Tensor | None  # (groups, n, r); None for the standard basis
    deviations: Tensor | None = None  # (n,): of the prior, relative to the layer's weight's
    _cast: dict[tuple[torch.dtype, torch.device], Tensor] = field(default_factory=dict, repr=False)

    @property
    def order(self) -> int:
        """The order n of the factor."""
        return self.values.shape[1] if self.vectors is None else self.vectors.shape[1]

    @property
    def has_remainder(self) -> bool:
        """Whether the vectors span only part of the space."""
        return self.vectors is not None and self.vectors.shape[2] < self.order

    @property
    def coordinate_count(self) -> int:
        """How many coordinates a vector has."""
        return self.order + (self.values.shape[1] - 1) * self.has_remainder

    @property
    def counts(self) -> Tensor:
        """How many directions have each value."""
        counts = self.values.new_ones(self.values.shape[1])
        counts[-1] += self.order - len(counts)
        return counts

    @property
    def coordinate_values(self) -> Tensor:
        """The eigenvalue of each coordinate, (groups, coordinates)."""
        return self.by_coordinate(self.values)

    def by_coordinate(self, values: Tensor) -> Tensor:
        """Repeat (..., one for each value) to (..., one for each coordinate)."""
        if not self.has_remainder:
            return values
        remainder = values[..., -1:].expand(*values.shape[:-1], self.order)
        return torch.cat([values[..., :-1], remainder], dim=-1)

    def by_value(self, squares: Tensor) -> Tensor:
        """Add up (..., one for each coordinate) to (..., one for each value)."""
        if not self.has_remainder:
            return squares
        rank = self.values.shape[1] - 1
        return torch.cat([squares[..., :rank], squares[..., rank:].sum(-1, keepdim=True)], dim=-1)

    def scaled(self, x: Tensor) -> Tensor:
        """(..., n) times the deviations."""
        return x if self.deviations is None else x * convert_like(self.deviations, x)

    def unscaled(self, x: Tensor) -> Tensor:
        """The reverse of `scaled`."""
        return x if self.deviations is None else x / convert_like(self.deviations, x)

    def coordinates(self, x: Tensor) -> Tensor:
        """Rotate (..., groups, T, n) to (..., groups, T, coordinates), in x's precision."""
        if self.vectors is None:
            return x
        vectors = self._vectors_like(x)
        along = _times(x, vectors)
        if not self.has_remainder:
            return along
        return torch.cat([along, x - _times(along, vectors.mT)], dim=-1)

    def vector(self, coordinates: Tensor) -> Tensor:
        """The reverse of `coordinates`, also after each was scaled by a function of its value."""
        if self.vectors is None:
            return coordinates
        rank = self.vectors.shape[2]
        inside = _times(coordinates[..., :rank], self._vectors_like(coordinates).mT)
        return inside + coordinates[..., rank:] if self.has_remainder else inside

    def diagonal(self, values: Tensor) -> Tensor:
        """The diagonal (groups, n) of the matrix with these vectors and other `values`."""
        if self.vectors is None:
            return values
        remainder = values[:, -1:] * self.has_remainder
        excess = values[:, None, : self.vectors.shape[2]] - remainder[:, None]
        return (self.vectors.square() * excess).sum(dim=2) + remainder

    def matrix(self) -> Tensor:
        """The factor that the basis stands for, (groups, n, n)."""
        eye = torch.eye(self.order, dtype=self.values.dtype, device=self.values.device)
        coordinates = self.coordinates(eye.expand(len(self.values), -1, -1))
        return self.vector(coordinates * self.coordinate_values.unsqueeze(1))

    def _vectors_like(self, x: Tensor) -> Tensor:
        assert self.vectors is not None
        key = (x.dtype, x.device)
        if key not in self._cast:
            self._cast[key] = self.vectors.to(x.dtype).to(x.device)
        return self._cast[key]


def _times(x: Tensor, matrices: Tensor) -> Tensor:
    """(..., groups, T, n) · (groups, n, r). For one group, x keeps its order in memory."""
    if len(matrices) > 1:
        grouped = x.movedim(-3, 0)
        product = grouped.reshape(len(grouped), -1, x.shape[-1]) @ matrices
        return product.view(*grouped.shape[:-1], -1).movedim(0, -3)
    order = sorted(range(x.ndim - 1), key=lambda axis: (x.shape[axis] > 1, -x.stride()[axis]))
    laid_out = x.permute(*order, -1)
    if laid_out.stride(-2) < laid_out.stride(-1) < laid_out.stride(-3) and laid_out.shape[-3] > 1:
        stack = laid_out.mT.flatten(0, -3)
        product = torch.bmm(matrices.mT.expand(len(stack), -1, -1), stack).mT
    else:
        product = matmul(laid_out.flatten(0, -2), matrices[0])
    return product.view(*laid_out.shape[:-1], -1).movedim(tuple(range(len(order))), tuple(order))
