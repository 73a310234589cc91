"""What every structure's closed form for a last layer takes and gives."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ...jacobians.outer import MatrixForm
from ...subnet import TensorPart
from ...support.buffers import Constants
from ...support.devices import CPU


@dataclass(frozen=True)
class LastLayer:
    """Its C outputs are a matrix times the features: its inputs, and then a 1 for the bias."""

    form: MatrixForm
    weight: TensorPart | None  # what is selected of each
    bias: TensorPart | None

    @property
    def parts(self) -> list[TensorPart]:
        return [part for part in (self.weight, self.bias) if part is not None]

    def places(self, part: TensorPart) -> Tensor:
        """(count,) on the CPU: each entry's flat index in that matrix."""
        units, width = self.form.outputs, self.form.inputs + 1
        numbers = torch.arange(units * width, device=CPU).view(1, units, width)
        own = numbers[0, :, -1] if part is self.bias else self.form.to_flat(numbers[..., :-1])
        return part.pick(own)

    def all_places(self, size: int) -> Tensor:
        """(S,) on the CPU, for a subnet that is all in this layer."""
        places = torch.empty(size, dtype=torch.long, device=CPU)
        for part in self.parts:
            places[part.to(CPU).columns] = self.places(part)
        return places

    def matrix_of(self, values: Tensor) -> Tensor:
        """(..., S) -> (..., C, features), with zeros where nothing is selected."""
        flat = values.new_zeros(*values.shape[:-1], self.form.outputs * (self.form.inputs + 1))
        for part in self.parts:
            own = values[..., part.to(values.device).columns]
            flat[..., self.places(part).to(values.device)] = own
        return flat.unflatten(-1, (self.form.outputs, -1))


class OutputCovariances(NamedTuple):
    """diag(diagonal) + basis · diag(gains) · basisᵀ, for R priors and n rows, in float64."""

    diagonal: Tensor | None  # (R, n, C)
    basis: Tensor | None = None  # (n, C, m), or (C, m) for all rows
    gains: Tensor | None = None  # (R, n or 1, m)
    squares: Tensor | None = None  # of a basis for all rows, transposed
    sums: Tensor | None = None  # (n, 2): the features' square lengths, for `log_sizes`
    centred_total: Tensor | None = None  # (R, n): in place of all entries off the diagonal

    def variances(self) -> Tensor:
        """(R, n, C)."""
        if self.basis is None or self.gains is None:
            assert self.diagonal is not None
            return self.diagonal
        if self.squares is not None:
            variances = self.gains @ self.squares
        else:
            variances = (self.basis.square() @ self.gains.permute(1, 2, 0)).permute(2, 0, 1)
        return variances if self.diagonal is None else (variances + self.diagonal).clamp(min=0)

    def of_first_prior(self) -> "OutputCovariances":
        diagonal, gains = (
            each if each is None else each[:1] for each in (self.diagonal, self.gains)
        )
        return OutputCovariances(diagonal, self.basis, gains, self.squares)

    def of_units(self, units: Tensor) -> "OutputCovariances":
        """Between these distinct units (n, k) of each row."""
        diagonal, basis = self.diagonal, self.basis
        if diagonal is not None:
            diagonal = diagonal.gather(2, units.expand(diagonal.shape[0], -1, -1))
        if basis is not None and basis.ndim == 2:
            basis = basis[units]
        elif basis is not None:
            basis = basis.gather(1, units.unsqueeze(2).expand(-1, -1, basis.shape[2]))
        return OutputCovariances(diagonal, basis, self.gains)

    def scaled(self, slopes: Tensor) -> "OutputCovariances":
        """Of the outputs times `slopes` (n, C)."""
        diagonal = None if self.diagonal is None else self.diagonal * slopes.square()
        basis = None if self.basis is None else self.basis * slopes.unsqueeze(2)
        return OutputCovariances(diagonal, basis, self.gains)

    def centred_variances(self, shares: Tensor | None = None) -> Tensor:
        """(R, n, C): of the outputs less their mean, which `shares` (n, C) may weight."""
        basis, diagonal = self.basis, self.diagonal
        if basis is not None:
            mean = basis.mean(dim=-2, keepdim=True) if shares is None else shares[:, None] @ basis
            basis = basis - mean
        if diagonal is not None:
            weights = 1 / diagonal.shape[2] if shares is None else shares
            common = (diagonal * weights**2).sum(dim=2, keepdim=True)
            diagonal = diagonal * (1 - 2 * weights) + common
        squares = basis.square().T if basis is not None and basis.ndim == 2 else None
        return OutputCovariances(diagonal, basis, self.gains, squares).variances()

    def first_matrix(self) -> Tensor:
        """(n, C, C), under the first prior."""
        if self.basis is None or self.gains is None:
            return self.variances()[0].diag_embed()
        matrix = (self.basis * self.gains[0].unsqueeze(1)) @ self.basis.mT
        return matrix if self.diagonal is None else matrix + self.diagonal[0].diag_embed()


class ClosedForm(Constants):
    """From a last layer's features (n, inputs + 1) in float64, to its outputs' covariances."""

    row_elements = 0  # of working memory, for each row of features
    has_score = False  # whether it gives `OutputCovariances.sums`
    needs_plain_logits = False  # whether it gives `centred_total`, which no later step keeps true

    def forward(self, features: Tensor) -> OutputCovariances:
        raise NotImplementedError
