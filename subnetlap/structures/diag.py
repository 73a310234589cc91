"""Independent weights: the diagonal of G = RᵀR."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import torch
from torch import Tensor

from ..jacobians.products import Weights, column_squares, kernel_of_all, self_product
from ..jacobians.rows import Factored, Rows, materialise
from ..subnet import TensorPart
from ..support.devices import CPU, to_float64
from ..support.memory import require_memory
from ..support.saved import Saved
from .base import Covariance, sums_by_tensor
from .factorise import sweep_ridges
from .per_weight import PerWeight
from .response import Response, SearchSpace, block_response
from .summed import Summed

_SLAB_ELEMENTS = 2**19  # of float64 rows at once in a sweep


class Diag(Summed):
    name = "diag"

    def __init__(self, parts: Sequence[TensorPart], device: torch.device) -> None:
        super().__init__(parts, device)
        self.require_room(self.size, device, 0)
        self.values = torch.zeros(self.size, dtype=torch.float64, device=device)

    @classmethod
    def require_room(cls, size: int, device: torch.device, examples: int) -> None:
        what = f"A diagonal posterior over {size:,} weights"
        require_memory(24 * size, device, what, "Fit a smaller subnet.")

    def add(self, rows: Rows) -> None:
        for part, block in rows:
            columns = part.to(self.device).columns
            self.values[columns] += column_squares(block).to(self.device)

    def add_by_output(self, rows: Rows, outputs: Sequence[int]) -> None:
        for index in range(len(rows.parts)):  # so that one tensor's rows exist at a time
            super().add_by_output(rows.of_tensor(index), outputs)

    def dense(self) -> Tensor:
        return self.values.diag()

    def traces(self) -> Tensor:
        return sums_by_tensor(self.parts, self.values)

    def independent_values(self) -> Tensor:
        return self.values

    def covariance(self, scale: float, prior: PerWeight) -> "DiagCovariance":
        return DiagCovariance(self, scale, prior)

    def saved(self) -> Saved:
        return Saved({}, {"curvature": self.values})

    def restore(self, saved: Saved, model_device: torch.device) -> None:
        self.values.copy_(saved.shaped("curvature", self.size))


class DiagCovariance(Covariance[Diag]):
    scale_free = ("values",)

    @cached_property
    def values(self) -> Tensor:
        """The diagonal of W^½ G W^½."""
        return self.curvature.values * self.deviations.square()

    @cached_property
    def variances(self) -> Tensor:
        return self.deviations.square() / (self.values + self.ridge) / self.scale

    def log_det_ratio(self) -> float:
        return float((self.values / self.ridge).log1p().sum())

    def effective_parameters(self) -> Tensor:
        return sums_by_tensor(self.curvature.parts, self.values / (self.values + self.ridge))

    def effective_parameters_by_output(self) -> Tensor:
        traces = [share.values @ self.variances for share in self.curvature.shares]
        return self.scale * torch.stack(traces).to(CPU)

    def response(self, freedom: SearchSpace, width: int, room: int) -> Response:
        return block_response(self, freedom, width, room)

    @property
    def blocks(self) -> list[list[int]]:
        return [[index] for index in range(len(self.curvature.parts))]

    def eigenvalues(self) -> tuple[Tensor, Tensor]:
        return self.values, self.values.new_ones(()).expand_as(self.values)

    @property
    def row_bytes(self) -> int:
        return 0

    def diagonal_blocks(self, rows: Rows, group: int) -> Tensor:
        return self_product(rows, group, _by_part(rows, self.variances))

    def sweep(self, rows: Rows, group: int, ridges: Tensor) -> Tensor:
        return sum(self.sweep_by_block(rows, group, ridges), ridges.new_zeros(()))

    def sweep_by_block(self, rows: Rows, group: int, ridges: Tensor) -> Iterator[Tensor]:
        for index, spread in enumerate(self.relative_variances.on(self.device)):
            own, columns = rows.of_tensor(index), rows.parts[index].to(self.device).columns
            block, values = materialise(own.blocks[0]), self.values[columns]
            if isinstance(block, Factored):
                own = own.with_blocks([block])
                yield torch.stack(
                    [self_product(own, group, [spread / (values + ridge)]) for ridge in ridges]
                )
                continue
            deviations = (values.new_ones(()) * spread).sqrt().expand_as(values)
            total, step = values.new_zeros(()), max(64, _SLAB_ELEMENTS // len(rows))
            for some in (slice(start, start + step) for start in range(0, len(values), step)):
                coordinates = to_float64(block.values[..., some]).flatten(0, 1) * deviations[some]
                total = total + sweep_ridges(coordinates, values[some], group, ridges)
            yield total

    def precision_matmul(self, vector: Tensor) -> Tensor:
        return vector / self.variances

    def matmul(self, vector: Tensor) -> Tensor:
        return vector * self.variances

    def between(self, segments: Sequence[Rows]) -> Tensor:
        return kernel_of_all(segments, _by_part(segments[0], self.variances))

    def root_matmul(self, noise: Tensor) -> Tensor:
        return noise * self.variances.sqrt()


def _by_part(rows: Rows, variances: Tensor) -> Weights:
    return [variances[part.to(variances.device).columns] for part in rows.parts]
