"""The layers' posteriors together. Layers are independent, so their shares add up."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ...jacobians.rows import Rows
from ...subnet import assemble
from ...support.devices import CPU, send
from ..base import Covariance, LogDet
from ..response import Response, SearchSpace, block_response
from .evidence import layer_log_det
from .inputs import has_inputs, input_score
from .layer import Layer, LayerShape
from .powers import times_power
from .solve import LayerCovariance

if TYPE_CHECKING:
    from .structure import Kron

# From a layer, vectors for each of its tensors and the ridge, to such vectors.
_LayerMap = Callable[[LayerCovariance, Sequence[Tensor], float], Sequence[Tensor]]

_NO_DATA = 1e18  # a ridge beside which no curvature counts, and float32 holds the gain


class KronCovariance(Covariance["Kron"]):
    scale_free = ("layers",)
    root_takes_float32 = True

    @cached_property
    def layers(self) -> list[LayerCovariance]:
        kron, spreads = (
            self.curvature,
            {part.position: values for part, values in self.relative_variances},
        )
        unseen = [
            Layer(LayerShape.of_others([part], 0), kron.parts_by_position, self.device)
            for part in kron.unplaced()
        ]
        posteriors = []
        for layer in [*kron.layers, *unseen]:
            own = [spreads[position] for position in layer.shape.positions]
            if layer.shape.form is not None and any(values.ndim for values in own):
                layer = _multiplied_out(layer, kron)
            posteriors.append(LayerCovariance(layer, own))
        return posteriors

    def log_det_ratio(self) -> float:
        return float(torch.stack([each.log_det_ratio(self.ridge) for each in self.layers]).sum())

    def effective_parameters(self) -> Tensor:
        values = [each.effective_parameters(self.ridge) for each in self.layers]
        return self.curvature.by_tensor([each.layer for each in self.layers], values)

    def eigenvalues(self) -> tuple[Tensor, Tensor]:
        values, counts = zip(*(each.eigenvalues() for each in self.layers), strict=True)
        return torch.cat(values), torch.cat(counts)

    def log_det_near(self, freedom: SearchSpace) -> LogDet:
        fitted = {layer.shape.positions: layer for layer in self.curvature.layers}
        terms = []
        for each, block in zip(self.layers, self.blocks, strict=True):
            if (layer := fitted.get(each.layer.shape.positions)) is not None:
                groups = [freedom.groups[index] for index in block]
                mixed, shared = len(set(groups)) > 1, layer if freedom.by_output else None
                terms.append((groups, layer_log_det(each, self.ridge, mixed, shared)))
        return lambda factors, gains: sum(
            (term(factors[groups], gains) for groups, term in terms), 0 * factors.sum()
        )

    def response(self, freedom: SearchSpace, width: int, room: int) -> Response:
        return block_response(self, freedom, width, room)

    @property
    def blocks(self) -> list[list[int]]:
        numbers = {part.position: index for index, part in enumerate(self.curvature.parts)}
        return [[numbers[p] for p in each.layer.shape.positions] for each in self.layers]

    def sweep_by_block(self, rows: Rows, group: int, ridges: Tensor) -> Iterator[Tensor]:
        return self.sweep_by_layer(rows, group, ridges)

    @property
    def row_bytes(self) -> int:
        return 40 * max(each.layer.shape.groups * each.left.order for each in self.layers)

    def diagonal_blocks(self, rows: Rows, group: int) -> Tensor:
        ridge = torch.full((1,), self.ridge, dtype=torch.float64, device=self.device)
        return self.sweep(rows, group, ridge)[0] / self.scale

    def sweep(self, rows: Rows, group: int, ridges: Tensor) -> Tensor:
        total = ridges.new_zeros(len(ridges), len(rows) // group, group, group)
        for share in self.sweep_by_layer(rows, group, ridges):
            total = total + share
        return total

    def sweep_by_layer(self, rows: Rows, group: int, ridges: Tensor) -> Iterator[Tensor]:
        """Each of `layers`' share of `sweep`."""
        for each in self.layers:
            if rows.unreached.issuperset(each.layer.shape.positions):
                yield ridges.new_zeros(len(ridges), len(rows) // group, group, group)
            else:
                yield each.covariances(rows, group, ridges)

    def with_prior(self, rows: Rows, group: int) -> Tensor:
        ridges = send(
            torch.tensor([self.ridge, _NO_DATA], dtype=torch.float64, device=CPU), self.device
        )
        covariance, prior = self.sweep(rows, group, ridges)
        return torch.stack([covariance / self.scale, prior * (_NO_DATA / self.level)])

    def input_scores(self, rows: Rows) -> Tensor | None:
        scores = [input_score(each, rows) for each in self._with_inputs]
        return torch.stack(scores, dim=1) if scores else None

    def last_layer_score(self, rows: Rows, outputs: int) -> Tensor | None:
        for head in self._with_inputs[-1:]:
            products = head.layer.products_in(rows)
            if products is not None and products.is_flat and products.form.outputs == outputs:
                return input_score(head, rows)[:, 0]
        return None

    @cached_property
    def _with_inputs(self) -> list[LayerCovariance]:
        """In the model's order, whichever layer a fit or its ranks came upon first."""
        layers = (each for each in self.layers if has_inputs(each))
        return sorted(layers, key=lambda each: each.layer.shape.positions)

    def between(self, segments: Sequence[Rows]) -> Tensor:
        total = self.layers[0].between(segments, self.ridge)
        for each in self.layers[1:]:
            total = total + each.between(segments, self.ridge)
        return total / self.scale

    def root_matmul(self, noise: Tensor) -> Tensor:
        return self._by_layer(LayerCovariance.root_matmul, noise).div_(self.scale**0.5)

    def precision_matmul(self, vector: Tensor) -> Tensor:
        return self._by_layer(partial(times_power, inverse=False), vector[None])[0] * self.scale

    def matmul(self, vector: Tensor) -> Tensor:
        return self._by_layer(partial(times_power, inverse=True), vector[None])[0] / self.scale

    def _by_layer(self, function: _LayerMap, vectors: Tensor) -> Tensor:
        """(n, S) -> (n, S)."""
        parts = [part.to(self.device) for part in self.curvature.parts]
        pieces = {part.position: vectors[:, part.columns] for part in parts}
        for each in self.layers:
            positions = each.layer.shape.positions
            own = function(each, [pieces[position] for position in positions], self.ridge)
            pieces |= zip(positions, own, strict=True)
        return assemble(parts, list(pieces.values()))


def _multiplied_out(layer: Layer, kron: "Kron") -> Layer:
    """The same block as an exact one, which takes any prior."""
    shape = LayerShape.of_others(layer.parts, 2 * layer.size)
    block = Layer(shape, kron.parts_by_position, kron.device)
    left, right, positions = block.sums[False].tensors
    right.copy_(layer.dense())
    left.fill_(1)
    positions.fill_(1)
    return block
