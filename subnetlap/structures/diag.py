"""Independent weights: the diagonal of G = RᵀR."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import torch
from torch import Tensor

from ..jacobians.products import Weights, column_squares, self_product
from ..jacobians.rows import Factored, Rows, materialise
from ..subnet import TensorPart
from ..support.devices import to_float64
from ..support.memory import require_memory
from .base import BlockCovariance, sums_by_tensor
from .factorise import kernel_between, sweep_ridges
from .per_weight import PerWeight
from .summed import Summed

_SLAB_ELEMENTS = 2**19  # of float64 rows at once in a sweep


class Diag(Summed):
    """The diagonal of the curvature, (S,)."""

    name = "diag"
    row_bytes = 0

    def __init__(self, parts: Sequence[TensorPart], device: torch.device) -> None:
        super().__init__(parts, device)
        self.require_room(self.size, device, examples=0)
        self.values = torch.zeros(self.size, dtype=torch.float64, device=device)

    @classmethod
    def require_room(cls, size: int, device: torch.device, examples: int) -> None:
        what = f"A diagonal posterior over {size:,} weights"
        require_memory(24 * size, device, what, "Fit a smaller subnet.")

    def add(self, rows: Rows) -> None:
        for part, block in rows:
            columns = part.to(self.device).columns
            self.values[columns] += column_squares(block).to(self.device)

    def add_by_noise_group(self, rows: Rows, groups: Sequence[int]) -> None:
        for index in range(len(rows.parts)):  # so that one tensor's rows exist at a time
            super().add_by_noise_group(rows.of_tensors(index), groups)

    def dense(self) -> Tensor:
        return self.values.diag()

    def traces(self) -> Tensor:
        return sums_by_tensor(self.parts, self.values)

    def independent_values(self) -> Tensor:
        return self.values

    def covariance(self, scale: float, prior: PerWeight) -> "DiagCovariance":
        return DiagCovariance(self, scale, prior)


class DiagCovariance(BlockCovariance):
    """One variance for each weight."""

    curvature: Diag
    scale_free = ("values",)
    row_bytes = 0

    @cached_property
    def values(self) -> Tensor:
        """The diagonal of W^½ G W^½."""
        return self.curvature.values * self.deviations.square()

    @cached_property
    def variances(self) -> Tensor:
        """The diagonal of Ω⁻¹."""
        return self.deviations.square() / (self.values + self.ridge) / self.scale

    def _matmul(self, vectors: Tensor) -> Tensor:
        return vectors * self.variances

    def _precision_matmul(self, vectors: Tensor) -> Tensor:
        return vectors / self.variances

    def _root_matmul(self, vectors: Tensor) -> Tensor:
        return vectors * self.variances.sqrt()

    def eigenvalues(self) -> tuple[Tensor, Tensor]:
        return self.values, self.values.new_ones(()).expand_as(self.values)

    def effective_parameters(self) -> Tensor:
        return sums_by_tensor(self.curvature.parts, self.values / (self.values + self.ridge))

    def between(self, rows: Sequence[Rows], other_rows: Sequence[Rows] | None = None) -> Tensor:
        return kernel_between(rows, other_rows, self._variances_by_tensor(rows[0]))

    def diagonal_blocks(self, rows: Rows, size: int) -> Tensor:
        return self_product(rows, size, self._variances_by_tensor(rows))

    @property
    def blocks(self) -> list[list[int]]:
        return [[index] for index in range(len(self.curvature.parts))]

    def sweep_by_block(self, rows: Rows, size: int, ridges: Tensor) -> Iterator[Tensor]:
        for index, relative_variance in enumerate(self.relative_variances.on(self.device)):
            yield self._sweep_tensor(rows.of_tensors(index), relative_variance, size, ridges)

    def _sweep_tensor(
        self, rows: Rows, relative_variance: float | Tensor, size: int, ridges: Tensor
    ) -> Tensor:
        block = materialise(rows.blocks[0])
        values = self.values[rows.parts[0].to(self.device).columns]
        if isinstance(block, Factored):
            rows = rows.with_blocks([block])
            variances = (relative_variance / (values + ridge) for ridge in ridges)
            return torch.stack([self_product(rows, size, [each]) for each in variances])
        deviations = (values.new_ones(()) * relative_variance).sqrt().expand_as(values)
        total = values.new_zeros(())
        step = max(64, _SLAB_ELEMENTS // len(rows))
        for start in range(0, len(values), step):
            slab = slice(start, start + step)
            coordinates = to_float64(block.values[..., slab]).flatten(0, 1) * deviations[slab]
            total = total + sweep_ridges(coordinates, values[slab], size, ridges)
        return total

    def _variances_by_tensor(self, rows: Rows) -> Weights:
        return [self.variances[part.to(self.device).columns] for part in rows.parts]
