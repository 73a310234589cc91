"""A block for each layer: Kronecker factors, or else an exact or a diagonal one."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any, Self

import torch
from torch import Tensor

from ...errors import SubnetlapError
from ...jacobians.outer import MatrixForm, OuterProducts
from ...jacobians.rows import Rows
from ...subnet import TensorPart
from ...support.devices import CPU
from ...support.ranks import Ranks
from ...support.saved import Saved
from ..base import Structure
from ..outputs import SHARES_BYTES
from ..per_weight import PerWeight
from .covariance import KronCovariance
from .layer import Layer, LayerShape, Sums
from .sizes import FactorSize, largest_whole_order

_ANY_PRIOR_WEIGHTS = 2048  # a layer this small is multiplied out, if its prior differs by weight


class Kron(Structure):
    """A tensor joins a layer when the outputs first depend on it, which shows how it is used."""

    name = "kron"
    by_layer = True
    format_version = 2

    def __init__(self, parts: Sequence[TensorPart], device: torch.device) -> None:
        super().__init__(parts, device)
        self.parts_by_position = {part.position: part for part in parts}
        self.layers: list[Layer] = []

    @classmethod
    def require_room(cls, size: int, device: torch.device, examples: int) -> None:
        """The layers' shapes set the size, and each factor checks for its own."""

    def check_prior(self, prior: PerWeight) -> None:
        large = {
            part.position
            for layer in self.layers
            if layer.shape.form is not None and layer.size > _ANY_PRIOR_WEIGHTS
            for part in layer.parts
        }
        for part, values in prior:
            likely = not self.layers and part.entries is None and len(part.shape) > 1
            if values.ndim and (
                part.position in large or likely and part.size > _ANY_PRIOR_WEIGHTS
            ):
                raise SubnetlapError(
                    f"prior_precision differs within {part.name}, but Kronecker factors take one "
                    'number for each tensor; give a mapping by name, or fit with structure="diag".'
                )

    def add(self, rows: Rows) -> None:
        self.add_by_output(rows, ())

    def add_by_output(self, rows: Rows, outputs: Sequence[int]) -> None:
        self._place_new_tensors(rows)
        for layer in self.layers:
            if not rows.unreached.issuperset(layer.shape.positions):
                layer.add(rows, outputs)

    def finish(self) -> None:
        for _, sums in self._all_sums():
            sums.finish()

    def keep_outputs(self, count: int) -> None:
        self.outputs = count
        for layer in self.layers:
            layer.keep_outputs(count)

    def reweighted(self, gains: Tensor) -> Self:
        twin = self.copy()
        for _, sums in twin._all_sums():
            for share, gain in zip(sums.shares, gains.tolist(), strict=True):
                share.values *= gain
        twin.finish()
        return twin

    def saved_outputs(self) -> Saved:
        tensors = {
            f"outputs.{output}.{stem}share": share.saved()
            for stem, sums in self._all_sums()
            for output, share in enumerate(sums.shares)
        }
        return Saved({}, tensors)

    def restore_outputs(self, saved: Saved, count: int, model_device: torch.device) -> None:
        self.keep_outputs(count)
        for stem, sums in self._all_sums():
            for output, share in enumerate(sums.shares):
                share.restore(saved.tensors[f"outputs.{output}.{stem}share"])

    def empty(self) -> Self:
        twin = super().empty()
        twin.layers = [
            Layer(each.shape, self.parts_by_position, self.device) for each in self.layers
        ]
        return twin

    def copy(self) -> Self:
        twin = self.empty()
        twin.keep_outputs(self.outputs)
        for layer, other in zip(self.layers, twin.layers, strict=True):
            for swapped, sums in layer.sums.items():
                for new, old in zip(other.sums_for(swapped).tensors, sums.tensors, strict=True):
                    new.copy_(old)
        return twin

    def merge(self, ranks: Ranks) -> None:
        own = [(layer.shape, swapped) for layer in self.layers for swapped in layer.sums]
        everyone = dict.fromkeys(each for theirs in ranks.gather(own) for each in theirs)

        def complete() -> list[Tensor]:
            known, tensors = {layer.shape: layer for layer in self.layers}, list[Tensor]()
            for shape, swapped in everyone:
                if shape not in known:
                    known[shape] = self._new_layer(shape)
                    known[shape].keep_outputs(self.outputs)
                tensors += known[shape].sums_for(swapped).tensors
            return tensors

        for tensor in ranks.together(complete):
            ranks.sum_in_place(tensor)

    def dense(self) -> Tensor:
        matrix = torch.zeros(self.size, self.size, dtype=torch.float64, device=self.device)
        numbers = torch.arange(self.size, device=self.device)
        for layer in self.layers:
            own = torch.cat([numbers[part.to(self.device).columns] for part in layer.parts])
            matrix[own[:, None], own] = layer.dense()
        return matrix

    def traces(self) -> Tensor:
        return self.by_tensor(self.layers, [layer.traces() for layer in self.layers])

    def by_tensor(self, layers: Sequence[Layer], values: Sequence[Sequence[Tensor]]) -> Tensor:
        """A number for each tensor of each layer -> (tensors,) on the CPU; zero for the others."""
        known = {
            position: value
            for layer, own in zip(layers, values, strict=True)
            for position, value in zip(layer.shape.positions, own, strict=True)
        }
        zero = torch.zeros((), dtype=torch.float64, device=self.device)
        return torch.stack([known.get(part.position, zero) for part in self.parts]).to(CPU)

    def describe(self) -> list[tuple[str, str]]:
        lines = [(layer.parts, layer.describe()) for layer in self.layers]
        lines += [([part], "the prior alone: no output depended on it") for part in self.unplaced()]
        return [
            (_names(parts), text) for parts, text in sorted(lines, key=lambda e: e[0][0].position)
        ]

    def covariance(self, scale: float, prior: PerWeight) -> KronCovariance:
        return KronCovariance(self, scale, prior)

    def saved(self) -> Saved:
        tensors: dict[str, Tensor] = {}
        numbers = {part.position: number for number, part in enumerate(self.parts)}
        header = []
        for index, layer in enumerate(self.layers):
            shape, form = layer.shape, layer.shape.form
            header.append(
                {
                    "tensors": [numbers[position] for position in shape.positions],
                    "form": form and {"inputs_first": form.inputs_first, "groups": form.groups},
                    "left": shape.left._asdict(),
                    "right": shape.right._asdict(),
                    "tied": True in layer.sums,
                }
            )
            for swapped, sums in layer.sums.items():
                stem = _stem(index, swapped)
                tensors |= {stem + "left": sums.left.saved(), stem + "right": sums.right.saved()}
                tensors[stem + "positions"] = sums.positions
        return Saved({"layers": header}, tensors)

    def restore(self, saved: Saved, model_device: torch.device) -> None:
        if _stem(len(saved.header["layers"]), False) + "left" in saved.tensors:
            raise KeyError("layers")
        for index, entry in enumerate(saved.header["layers"]):
            if entry["tied"] != (_stem(index, True) + "left" in saved.tensors):
                raise KeyError("tied")
            layer = self._new_layer(self._saved_shape(entry))
            for swapped in (False, True)[: 1 + entry["tied"]]:
                sums, stem = layer.sums_for(swapped), _stem(index, swapped)
                sums.left.restore(saved.tensors[stem + "left"])
                sums.right.restore(saved.tensors[stem + "right"])
                sums.positions.copy_(saved.shaped(stem + "positions"))

    def unplaced(self) -> list[TensorPart]:
        placed = {position for layer in self.layers for position in layer.shape.positions}
        return [part for part in self.parts if part.position not in placed]

    @cached_property
    def _largest_whole(self) -> int:
        return largest_whole_order(self.parts)

    def _all_sums(self) -> Iterator[tuple[str, Sums]]:
        """With the stem of their names in a file."""
        for index, layer in enumerate(self.layers):
            yield from ((_stem(index, swapped), sums) for swapped, sums in layer.sums.items())

    def _place_new_tensors(self, rows: Rows) -> None:
        waiting = {p.position: p for p in self.unplaced() if p.position not in rows.unreached}
        for position in list(waiting):
            if isinstance(products := rows.by_position[position], OuterProducts):
                bias = products.bias if products.bias in waiting else None
                shape = LayerShape.of_products(position, products, bias, self._largest_whole)
                for taken in self._new_layer(shape).shape.positions:
                    del waiting[taken]
        for _, parts in groupby(waiting.values(), key=lambda part: part.module):
            self._new_layer(LayerShape.of_others(list(parts), self._largest_whole))
        if new := [layer for layer in self.layers if layer.outputs != self.outputs]:
            every = [sums for _, sums in self._all_sums()]
            shares = self.outputs * sum(sums.of_cotangents.values.nbytes for sums in every)
            factors = sum(sums.left.values.nbytes + sums.right.values.nbytes for sums in every)
            if shares > max(SHARES_BYTES, 2 * factors):
                self.keep_outputs(0)
            for layer in new:
                layer.keep_outputs(self.outputs)

    def _new_layer(self, shape: LayerShape) -> Layer:
        if not {part.position for part in self.unplaced()}.issuperset(shape.positions):
            raise SubnetlapError(
                f"{self.parts_by_position[shape.positions[0]].name} is used in one way on some "
                'ranks and in another on others; fit without it, or with structure="diag".'
            )
        self.layers.append(layer := Layer(shape, self.parts_by_position, self.device))
        self.layers.sort(key=lambda each: each.shape.positions)
        return layer

    def _saved_shape(self, entry: dict[str, Any]) -> LayerShape:
        parts = [dict(enumerate(self.parts))[number] for number in entry["tensors"]]
        form = entry["form"] and MatrixForm(parts[0].shape, **entry["form"])
        left, right = FactorSize(**entry["left"]), FactorSize(**entry["right"])
        shape = LayerShape(tuple(part.position for part in parts), form, left, right)
        weights = sum(part.count for part in parts)
        fits = shape.groups * left.order * right.order == weights
        if form:
            fits &= len(parts) <= 2 and all(part.entries is None for part in parts)
            fits &= (left.order, right.order) == (form.outputs, form.inputs + len(parts) - 1)
        else:
            fits &= left.order == 1 and not entry["tied"]
        if not fits or len(set(shape.positions)) < len(parts):
            raise ValueError("a layer's shape")
        return shape


def _names(parts: Sequence[TensorPart]) -> str:
    first, module = parts[0], parts[0].module
    others = (
        p.name.removeprefix(f"{module}.") if p.module == module else p.name for p in parts[1:]
    )
    return ", ".join([first.name, *others])


def _stem(index: int, swapped: bool) -> str:
    return f"layers.{index}.{'tied.' if swapped else ''}"
