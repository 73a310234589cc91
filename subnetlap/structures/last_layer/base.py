"""What every structure's closed form for a last layer takes and gives."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import torch
from torch import Tensor

from ...jacobians.outer import MatrixForm
from ...subnet import TensorPart
from ...support.buffers import Constants
from ...support.devices import CPU

Priors = tuple[tuple[float, float], ...]  # a ridge and a curvature scale for each of R priors


@dataclass(frozen=True)
class LastLayer:
    """A layer whose results are a (C, features) matrix times the features, and what is selected."""

    form: MatrixForm
    weight: TensorPart | None
    bias: TensorPart | None

    @property
    def parts(self) -> list[TensorPart]:
        """What is selected of the weight, and then of the bias."""
        return [part for part in (self.weight, self.bias) if part is not None]

    @property
    def shape(self) -> tuple[int, int]:
        """That of the matrix."""
        return self.form.outputs, self.form.inputs + 1

    def places(self, part: TensorPart) -> Tensor:
        """The flat index in the matrix of each of a part's entries, (count,) on the CPU."""
        numbers = torch.arange(math.prod(self.shape), device=CPU).view(1, *self.shape)
        if part is self.bias:
            return part.pick(numbers[0, :, -1])
        return part.pick(self.form.to_flat(numbers[..., :-1]))

    def all_places(self) -> Tensor:
        """The `places` (S,) of a subnet that lies all in this layer."""
        places = torch.empty(sum(part.count for part in self.parts), dtype=torch.long, device=CPU)
        for part in self.parts:
            places[part.to(CPU).columns] = self.places(part)
        return places

    def matrix_of(self, values: Tensor) -> Tensor:
        """Lay out (..., S) as (..., C, features), with zeros where nothing is selected."""
        flat = values.new_zeros(*values.shape[:-1], math.prod(self.shape))
        flat[..., self.all_places().to(values.device)] = values
        return flat.unflatten(-1, self.shape)


class Reads(Enum):
    """How much of the covariances is read. A form may give no more than that."""

    EVERYTHING = auto()
    VARIANCES = auto()
    GAPS = auto()  # the first prior's variances, and `OutputCovariances.centred_total`


@dataclass(frozen=True)
class FormSpec:
    """What a closed form is to compute, and what making it may cost."""

    priors: Priors | None  # None stands for two: the posterior, and its prior alone
    dtype: torch.dtype  # of the model's Jacobians
    most_bytes: float = math.inf  # of its tables
    most_factorised: float = math.inf  # the order of a matrix that nothing else has to factorise
    reads: Reads = Reads.EVERYTHING


class OutputCovariances(NamedTuple):
    """diag(diagonal) + basis · diag(gains) · basisᵀ, for R priors and n rows, in float64."""

    diagonal: Tensor | None  # (R, n, C)
    basis: Tensor | None = None  # (n, C, m), or (C, m) for all rows
    gains: Tensor | None = None  # (R, n or 1, m)
    squares: Tensor | None = None  # of a basis for all rows, transposed
    lengths: Tensor | None = None  # (n, 2): the features' square lengths, for `log_sizes`
    centred_total: Tensor | None = None  # (R, n): in place of all entries off the diagonal

    def variances(self) -> Tensor:
        """The diagonals, (R, n, C)."""
        if self.basis is None or self.gains is None:
            assert self.diagonal is not None
            return self.diagonal
        if self.squares is not None:
            variances = self.gains @ self.squares
        else:
            variances = (self.basis.square() @ self.gains.permute(1, 2, 0)).permute(2, 0, 1)
        return variances if self.diagonal is None else (variances + self.diagonal).clamp(min=0)

    def of_first_prior(self) -> "OutputCovariances":
        """The covariances with R = 1."""
        diagonal = None if self.diagonal is None else self.diagonal[:1]
        gains = None if self.gains is None else self.gains[:1]
        return OutputCovariances(diagonal, self.basis, gains, self.squares)

    def of_units(self, units: Tensor) -> "OutputCovariances":
        """The covariances between these distinct units (n, k) of each row."""
        diagonal = self.diagonal
        if diagonal is not None:
            diagonal = diagonal.gather(2, units.expand(diagonal.shape[0], -1, -1))
        basis = self.basis
        if basis is not None and basis.ndim == 2:
            basis = basis[units]
        elif basis is not None:
            basis = basis.gather(1, units.unsqueeze(2).expand(-1, -1, basis.shape[2]))
        return OutputCovariances(diagonal, basis, self.gains)

    def scaled(self, slopes: Tensor | None) -> "OutputCovariances":
        """The covariances of the results times any `slopes` (n, C)."""
        if slopes is None:
            return self
        diagonal = None if self.diagonal is None else self.diagonal * slopes.square()
        basis = None if self.basis is None else self.basis * slopes.unsqueeze(2)
        return OutputCovariances(diagonal, basis, self.gains)

    def centred_variances(self, shares: Tensor | None = None) -> Tensor:
        """The variances (R, n, C) of the results less their mean, which `shares` may weight."""
        basis = self.basis
        squares = None
        if basis is not None:
            mean = basis.mean(dim=-2, keepdim=True) if shares is None else shares[:, None] @ basis
            basis = basis - mean
            squares = basis.square().T if basis.ndim == 2 else None
        diagonal = self.diagonal
        if diagonal is not None:
            weights = 1 / diagonal.shape[2] if shares is None else shares
            common = (diagonal * weights**2).sum(dim=2, keepdim=True)
            diagonal = diagonal * (1 - 2 * weights) + common
        return OutputCovariances(diagonal, basis, self.gains, squares).variances()

    def first_matrix(self) -> Tensor:
        """The matrices (n, C, C) under the first prior."""
        if self.basis is None or self.gains is None:
            return self.variances()[0].diag_embed()
        matrix = (self.basis * self.gains[0].unsqueeze(1)) @ self.basis.mT
        return matrix if self.diagonal is None else matrix + self.diagonal[0].diag_embed()


class ClosedForm(Constants, ABC):
    """The tables that turn a last layer's features into its results' covariances."""

    row_elements = 0  # of working memory, for each row of features
    reads = Reads.EVERYTHING

    @abstractmethod
    def forward(self, features: Tensor) -> OutputCovariances:
        """The covariances for features (n, inputs + 1) in float64."""
