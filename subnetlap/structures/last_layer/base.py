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

_FEW_UNITS = 32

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
        """The `places` of the weight's entries, and then of the bias's."""
        return torch.cat([self.places(part) for part in self.parts])

    def own(self, values: Tensor) -> Tensor:
        """From values (..., S) for a whole subnet, those that go with `all_places`."""
        return torch.cat([values[..., part.to(values.device).columns] for part in self.parts], -1)

    def matrix_of(self, values: Tensor) -> Tensor:
        """Lay out (..., S) as (..., C, features), with zeros where nothing is selected."""
        flat = values.new_zeros(*values.shape[:-1], math.prod(self.shape))
        flat[..., self.all_places().to(values.device)] = self.own(values)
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
    most_condition: float = math.inf  # of a precision in data space, whose variances cancel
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

    def along(self, vectors: Tensor) -> Tensor:
        """The covariances (R, n, k, k) along k `vectors` (n, k, C) for each row."""
        terms = []
        if self.diagonal is not None:
            terms.append((vectors * self.diagonal.unsqueeze(2)) @ vectors.mT)
        if self.basis is not None and self.gains is not None:
            projected = vectors @ self.basis
            terms.append((projected * self.gains.unsqueeze(2)) @ projected.mT)
        return sum(terms[1:], terms[0])

    def first_matrix(self, dtype: torch.dtype = torch.float64) -> Tensor:
        """The matrices (n, C, C) under the first prior, which need be no better than `dtype`."""
        if self.basis is None or self.gains is None:
            return self.variances()[0].diag_embed()
        if self.diagonal is not None:  # from which the rest may be taken away
            dtype = torch.float64
        basis = self.basis.to(dtype)
        gains = self.gains[0].to(dtype)
        if basis.ndim == 2 and basis.shape[0] <= _FEW_UNITS:  # many small products are slow
            outer = basis.unsqueeze(1) * basis
            matrix = (gains @ outer.flatten(0, 1).T).unflatten(1, outer.shape[:2])
        else:
            matrix = (basis * gains.unsqueeze(1)) @ basis.mT
        return matrix if self.diagonal is None else matrix + self.diagonal[0].diag_embed()


class ClosedForm(Constants, ABC):
    """The tables that turn a last layer's features into its results' covariances."""

    row_elements = 0  # of working memory, for each row of features
    reads = Reads.EVERYTHING

    @abstractmethod
    def forward(self, features: Tensor) -> OutputCovariances:
        """The covariances for features (n, inputs + 1) in float64."""

    def for_gaps(self, features: Tensor) -> OutputCovariances:
        """The same, or only the first prior's with `centred_total`, if that is quicker."""
        return self.forward(features)
