"""The layers' covariances together. Layers are independent, so their terms add up."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import torch
from torch import Tensor

from ...jacobians.rows import Rows
from ...subnet import assemble
from ...support.devices import CPU, send
from ..base import BlockCovariance
from .inputs import KronInputScores
from .layer import Layer, LayerShape
from .layered import Layered
from .solve import LayerCovariance, Power
from .tiles import layer_between, layer_sweep

NO_DATA = 1e18  # a ridge beside which no curvature counts, and whose inverse float32 holds


class KronCovariance(BlockCovariance):
    """A block for each layer, and one of the prior alone for each tensor that no output used."""

    curvature: Layered
    scale_free = ("layers",)
    root_takes_float32 = True

    @cached_property
    def layers(self) -> list[LayerCovariance]:
        """Each block under its prior."""
        by_position = {part.position: values for part, values in self.relative_variances}
        unused = [
            self.curvature.empty_layer(LayerShape.of_others([part], largest_whole=0))
            for part in self.curvature.unplaced()
        ]
        covariances = []
        for layer in [*self.curvature.layers, *unused]:
            variances = [by_position[position] for position in layer.shape.positions]
            if layer.shape.form is not None and any(values.ndim for values in variances):
                layer = self._multiplied_out(layer)
            covariances.append(LayerCovariance(layer, variances))
        return covariances

    def _matmul(self, vectors: Tensor) -> Tensor:
        return self._power_matmul(vectors, Power.INVERSE).div_(self.scale)

    def _precision_matmul(self, vectors: Tensor) -> Tensor:
        return self._power_matmul(vectors, Power.PRECISION).mul_(self.scale)

    def _root_matmul(self, vectors: Tensor) -> Tensor:
        return self._power_matmul(vectors, Power.INVERSE_ROOT).div_(self.scale**0.5)

    def eigenvalues(self) -> tuple[Tensor, Tensor]:
        values, counts = zip(*(each.eigenvalues() for each in self.layers), strict=True)
        return torch.cat(values), torch.cat(counts)

    def log_det_ratio(self) -> float:
        return float(torch.stack([each.log_det_ratio(self.ridge) for each in self.layers]).sum())

    def effective_parameters(self) -> Tensor:
        values = {each.layer: each.effective_parameters(self.ridge) for each in self.layers}
        return self.curvature.by_tensor(values)

    @property
    def row_bytes(self) -> int:
        return 40 * max(each.layer.shape.groups * each.left.order for each in self.layers)

    def between(self, rows: Sequence[Rows], other_rows: Sequence[Rows] | None = None) -> Tensor:
        terms = (layer_between(each, rows, other_rows, self.ridge) for each in self.layers)
        return sum(terms, self.layers[0].left.values.new_zeros(())) / self.scale

    def diagonal_blocks(self, rows: Rows, size: int) -> Tensor:
        ridge = torch.full((1,), self.ridge, dtype=torch.float64, device=self.device)
        return self.sweep(rows, size, ridge)[0] / self.scale

    def with_prior(self, rows: Rows, size: int) -> Tensor:
        ridges = torch.tensor([self.ridge, NO_DATA], dtype=torch.float64, device=CPU)
        posterior, prior = self.sweep(rows, size, send(ridges, self.device))
        return torch.stack([posterior / self.scale, prior * (NO_DATA / self.level)])

    @property
    def blocks(self) -> list[list[int]]:
        indices = {part.position: index for index, part in enumerate(self.curvature.parts)}
        return [[indices[p] for p in each.layer.shape.positions] for each in self.layers]

    def sweep_by_block(self, rows: Rows, size: int, ridges: Tensor) -> Iterator[Tensor]:
        return (layer_sweep(each, rows, size, ridges) for each in self.layers)

    @cached_property
    def layer_inputs(self) -> KronInputScores:
        return KronInputScores(self.layers)

    def _power_matmul(self, vectors: Tensor, power: Power) -> Tensor:
        parts = [part.to(self.device) for part in self.curvature.parts]
        pieces = {part.position: vectors[:, part.columns] for part in parts}
        for each in self.layers:
            positions = each.layer.shape.positions
            products = each.matmul([pieces[position] for position in positions], self.ridge, power)
            pieces |= zip(positions, products, strict=True)
        return assemble(parts, list(pieces.values()))

    def _multiplied_out(self, layer: Layer) -> Layer:
        """The same block as an exact one, which takes any prior."""
        shape = LayerShape.of_others(layer.parts, largest_whole=2 * layer.size)
        block = self.curvature.empty_layer(shape)
        left, right, count = block.sums[False].tensors
        right.copy_(layer.dense())
        left.fill_(1)
        count.fill_(1)
        return block
