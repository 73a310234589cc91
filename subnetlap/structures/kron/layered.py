"""A curvature as a list of layers' blocks, and what can be read from them."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ...errors import SubnetlapError
from ...subnet import TensorPart
from ...support.devices import CPU
from ..noise_groups import ByNoiseGroup
from ..per_weight import PerWeight
from .layer import Layer, LayerShape

_ANY_PRIOR_WEIGHTS = 2048  # a layer this small is multiplied out, if its prior differs by weight


class Layered(ByNoiseGroup):
    """What a covariance reads of `Kron`: its layers, in the model's order."""

    row_bytes = 0

    def __init__(self, parts: Sequence[TensorPart], device: torch.device) -> None:
        super().__init__(parts, device)
        self.parts_by_position = {part.position: part for part in parts}
        self.layers: list[Layer] = []

    def empty_layer(self, shape: LayerShape) -> Layer:
        """A block over some of the selected tensors, which is not among `layers`."""
        return Layer(shape, [self.parts_by_position[p] for p in shape.positions], self.device)

    def unplaced(self) -> list[TensorPart]:
        """The selected tensors that are in no layer, as no output has depended on them."""
        placed = {position for layer in self.layers for position in layer.shape.positions}
        return [part for part in self.parts if part.position not in placed]

    def by_tensor(self, values: Mapping[Layer, Sequence[Tensor]]) -> Tensor:
        """Join a number for each tensor of each layer to (tensors,) on the CPU; others get 0."""
        zero = torch.zeros((), dtype=torch.float64, device=self.device)
        by_position = dict.fromkeys(self.parts_by_position, zero)
        for layer, numbers in values.items():
            by_position |= zip(layer.shape.positions, numbers, strict=True)
        return torch.stack(list(by_position.values())).to(CPU)

    def check_prior(self, prior: PerWeight) -> None:
        """Refuse a prior that differs within a large layer, which would have to be dense."""
        large = [
            part.position
            for layer in self.layers
            if layer.shape.form is not None and layer.size > _ANY_PRIOR_WEIGHTS
            for part in layer.parts
        ]
        if not self.layers:  # before any data, a whole matrix is likely to become such a layer
            matrices = (p for p in self.parts if p.entries is None and len(p.shape) > 1)
            large = [part.position for part in matrices if part.size > _ANY_PRIOR_WEIGHTS]
        for part, values in prior:
            if values.ndim and part.position in large:
                raise SubnetlapError(
                    f"prior_precision differs within {part.name}, but Kronecker factors take one "
                    'number for each tensor; give a mapping by name, or fit with structure="diag".'
                )

    def dense(self) -> Tensor:
        matrix = torch.zeros(self.size, self.size, dtype=torch.float64, device=self.device)
        numbers = torch.arange(self.size, device=self.device)
        for layer in self.layers:
            columns = torch.cat([numbers[part.to(self.device).columns] for part in layer.parts])
            matrix[columns[:, None], columns] = layer.dense()
        return matrix

    def traces(self) -> Tensor:
        return self.by_tensor({layer: layer.traces() for layer in self.layers})

    def describe(self) -> list[tuple[str, str]]:
        lines = [(layer.parts, layer.describe()) for layer in self.layers]
        lines += [([part], "the prior alone: no output depended on it") for part in self.unplaced()]
        lines.sort(key=lambda line: line[0][0].position)
        return [(_names(parts), form) for parts, form in lines]


def _names(parts: Sequence[TensorPart]) -> str:
    """As in "fc.weight, bias": the first tensor's module is not named again."""
    module = parts[0].module
    names = [p.name.removeprefix(f"{module}.") if p.module == module else p.name for p in parts]
    return ", ".join([parts[0].name, *names[1:]])
