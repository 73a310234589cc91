"""Finding the layers in the rows, summing into them, merging the ranks' sums, and the file."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any, Self

import torch
from torch import Tensor

from ...errors import SubnetlapError
from ...jacobians.outer import MatrixForm, OuterProducts
from ...jacobians.rows import Rows
from ...support.ranks import Ranks
from ...support.saved import Saved
from ..noise_groups import SHARES_BYTES
from ..per_weight import PerWeight
from .covariance import KronCovariance
from .layer import Layer, LayerShape, Sums
from .layered import Layered
from .sizes import FactorSize, largest_whole_order


class Kron(Layered):
    """A block for each layer: Kronecker factors, or else an exact or a diagonal one.

    A tensor joins a layer when the outputs first depend on it, which shows how it is used. So the
    size is not known beforehand, and each factor checks for its own memory.
    """

    name = "kron"
    by_layer = True
    format_version = 2

    def add(self, rows: Rows) -> None:
        self.add_by_noise_group(rows, ())

    def add_by_noise_group(self, rows: Rows, groups: Sequence[int]) -> None:
        self._place_new_tensors(rows)
        self._give_new_layers_shares()
        for layer in self.layers:
            if layer.is_reached_by(rows):
                layer.add(rows, groups)

    def finish(self) -> None:
        for _, sums in self._all_sums():
            sums.finish()

    def keep_noise_groups(self, count: int) -> None:
        self.noise_groups = count
        for layer in self.layers:
            layer.keep_noise_groups(count)

    def reweighted(self, gains: Tensor) -> Self:
        twin = self.copy()
        for _, sums in twin._all_sums():
            for share, gain in zip(sums.shares, gains.tolist(), strict=True):
                share.values *= gain
        twin.finish()
        return twin

    def empty(self) -> Self:
        twin = super().empty()
        twin.layers = [self.empty_layer(layer.shape) for layer in self.layers]
        return twin

    def copy(self) -> Self:
        twin = self.empty()
        twin.keep_noise_groups(self.noise_groups)
        for layer, other in zip(self.layers, twin.layers, strict=True):
            for swapped, sums in layer.sums.items():
                for new, old in zip(other.sums_for(swapped).tensors, sums.tensors, strict=True):
                    new.copy_(old)
        return twin

    def merge(self, ranks: Ranks) -> None:
        seen_here = [(layer.shape, swapped) for layer in self.layers for swapped in layer.sums]
        seen_anywhere = dict.fromkeys(use for uses in ranks.gather(seen_here) for use in uses)

        def tensors_in_common_order() -> list[Tensor]:
            layers = {layer.shape: layer for layer in self.layers}
            tensors: list[Tensor] = []
            for shape, swapped in seen_anywhere:
                if shape not in layers:
                    layers[shape] = self._new_layer(shape)
                    layers[shape].keep_noise_groups(self.noise_groups)
                tensors += layers[shape].sums_for(swapped).tensors
            return tensors

        for tensor in ranks.together(tensors_in_common_order):
            ranks.sum_in_place(tensor)

    def covariance(self, scale: float, prior: PerWeight) -> KronCovariance:
        return KronCovariance(self, scale, prior)

    def rank_per_example(self) -> list[int]:
        return [layer.shape.left.order for layer in self.layers]

    # Finding the layers

    @cached_property
    def _largest_whole(self) -> int:
        return largest_whole_order(self.parts)

    def _place_new_tensors(self, rows: Rows) -> None:
        waiting = {p.position: p for p in self.unplaced() if p.position not in rows.unreached}
        for position in list(waiting):
            products = rows.by_position[position]
            if isinstance(products, OuterProducts):
                bias = products.bias if products.bias in waiting else None
                shape = LayerShape.of_products(position, products, bias, self._largest_whole)
                for taken in self._new_layer(shape).shape.positions:
                    del waiting[taken]
        for _, parts in groupby(waiting.values(), key=lambda part: part.module):
            self._new_layer(LayerShape.of_others(list(parts), self._largest_whole))

    def _give_new_layers_shares(self) -> None:
        """Or give up all shares, if they would then take too much."""
        new_layers = [layer for layer in self.layers if layer.noise_groups != self.noise_groups]
        if not new_layers:
            return
        every = [sums for _, sums in self._all_sums()]
        shares = self.noise_groups * sum(sums.of_cotangents.values.nbytes for sums in every)
        factors = sum(sums.left.values.nbytes + sums.right.values.nbytes for sums in every)
        if shares > max(SHARES_BYTES, 2 * factors):
            self.keep_noise_groups(0)
        for layer in new_layers:
            layer.keep_noise_groups(self.noise_groups)

    def _new_layer(self, shape: LayerShape) -> Layer:
        if not {part.position for part in self.unplaced()}.issuperset(shape.positions):
            raise SubnetlapError(
                f"{self.parts_by_position[shape.positions[0]].name} is used in one way on some "
                'ranks and in another on others; fit without it, or with structure="diag".'
            )
        layer = self.empty_layer(shape)
        self.layers = sorted([*self.layers, layer], key=lambda each: each.shape.positions)
        return layer

    # The file

    def saved(self) -> Saved:
        indices = {part.position: index for index, part in enumerate(self.parts)}
        header = []
        for layer in self.layers:
            form = layer.shape.form
            entry = {
                "tensors": [indices[position] for position in layer.shape.positions],
                "form": form and {"inputs_first": form.inputs_first, "groups": form.groups},
                "left": layer.shape.left._asdict(),
                "right": layer.shape.right._asdict(),
                "tied": True in layer.sums,
            }
            header.append(entry)
        tensors: dict[str, Tensor] = {}
        for stem, sums in self._all_sums():
            tensors[stem + "left"] = sums.left.saved()
            tensors[stem + "right"] = sums.right.saved()
            tensors[stem + "positions"] = sums.count
        return Saved({"layers": header}, tensors)

    def restore(self, saved: Saved, model_device: torch.device) -> None:
        if _stem(len(saved.header["layers"]), swapped=False) + "left" in saved.tensors:
            raise KeyError("layers")
        for index, entry in enumerate(saved.header["layers"]):
            if entry["tied"] != (_stem(index, swapped=True) + "left" in saved.tensors):
                raise KeyError("tied")
            layer = self._new_layer(self._saved_shape(entry))
            layer.sums_for(swapped=bool(entry["tied"]))
            for swapped, sums in layer.sums.items():
                stem = _stem(index, swapped)
                sums.left.restore(saved.tensors[stem + "left"])
                sums.right.restore(saved.tensors[stem + "right"])
                sums.count.copy_(saved.shaped(stem + "positions"))

    def saved_shares(self) -> Saved:
        tensors = {
            f"outputs.{group}.{stem}share": share.saved()
            for stem, sums in self._all_sums()
            for group, share in enumerate(sums.shares)
        }
        return Saved({}, tensors)

    def restore_shares(self, saved: Saved, count: int, model_device: torch.device) -> None:
        self.keep_noise_groups(count)
        for stem, sums in self._all_sums():
            for group, share in enumerate(sums.shares):
                share.restore(saved.tensors[f"outputs.{group}.{stem}share"])

    def _all_sums(self) -> Iterator[tuple[str, Sums]]:
        """With the stem of their names in a file."""
        for index, layer in enumerate(self.layers):
            for swapped, sums in layer.sums.items():
                yield _stem(index, swapped), sums

    def _saved_shape(self, entry: Mapping[str, Any]) -> LayerShape:
        by_index = dict(enumerate(self.parts))  # unlike a list, it refuses a negative index
        parts = [by_index[index] for index in entry["tensors"]]
        form = entry["form"] and MatrixForm(parts[0].shape, **entry["form"])
        left = FactorSize(**entry["left"])
        right = FactorSize(**entry["right"])
        shape = LayerShape(tuple(part.position for part in parts), form, left, right)
        fits = shape.groups * left.order * right.order == sum(part.count for part in parts)
        if form:
            fits &= len(parts) <= 2 and all(part.entries is None for part in parts)
            fits &= (left.order, right.order) == (form.outputs, form.inputs + len(parts) - 1)
        else:
            fits &= left.order == 1 and not entry["tied"]
        if not fits or len(set(shape.positions)) < len(parts):
            raise ValueError("a layer's shape")
        return shape


def _stem(index: int, swapped: bool) -> str:
    return f"layers.{index}.tied." if swapped else f"layers.{index}."
