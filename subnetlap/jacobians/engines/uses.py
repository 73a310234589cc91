"""From the uses of the selected tensors, and what their taps read, to each tensor's block."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ...subnet import TensorPart
from ...support.devices import at_least_float32, widen
from ..outer import OuterProducts, Term, leading_form
from ..rows import Block, Deferred, Dense, Factored
from .rules.reducer import Reducer
from .taps import new_slot


@dataclass(frozen=True, eq=False)
class Use:
    """One call of a torch function on a selected tensor, which a rule has taken."""

    part: TensorPart
    reducer: Reducer
    slot: Tensor
    keeps_cotangent: bool  # because it is smaller than the rows
    call: int  # the same for a weight and the bias that was passed with it

    @classmethod
    def of(
        cls, part: TensorPart, reducer: Reducer, output: Tensor, examples: int, call: int
    ) -> "Use":
        """A use with a slot for the cotangent of `output` or for the rows, whichever is smaller."""
        in_factors = reducer.factor is not None or reducer.layer is not None
        keep = in_factors or examples * part.count > 2 * output.numel()
        shape = output.shape if keep else (examples, part.count)
        dtype = output.dtype if keep else at_least_float32(output.dtype)
        return cls(part, reducer, new_slot(shape, dtype, output.device), keep, call)

    def reading(self, cotangent: Tensor) -> Tensor:
        """What the slot gets for one cotangent."""
        return cotangent if self.keeps_cotangent else self.reducer.rows(cotangent)

    def rows(self, readings: Tensor) -> Tensor:
        """The use's share of the rows (examples, K, count), from its slot's K readings."""
        if not self.keeps_cotangent:
            return readings.transpose(0, 1)
        rows = [self.reducer.rows(cotangent) for cotangent in readings]
        return rows[0].unsqueeze(1) if len(rows) == 1 else torch.stack(rows, dim=1)


UseReadings = dict[Use, Tensor]  # each (K, *slot.shape)
CountedPositions = Mapping[Use, Tensor | bool]  # as in `Term.counted`


def blocks_of(readings: UseReadings, counted: CountedPositions) -> dict[int, Block]:
    """The blocks, by position, of the tensors that have a reading."""
    by_tensor: defaultdict[int, UseReadings] = defaultdict(dict)
    bias_calls: defaultdict[int, set[int]] = defaultdict(set)  # of each whole vector
    for use, reading in readings.items():
        by_tensor[use.part.position][use] = reading
        if use.part.entries is None and len(use.part.shape) == 1:
            bias_calls[use.part.position].add(use.call)
    return {
        position: _outer_products(uses, bias_calls, counted) or _summed(uses)
        for position, uses in by_tensor.items()
    }


def _outer_products(
    readings: UseReadings, bias_calls: Mapping[int, set[int]], counted: CountedPositions
) -> OuterProducts | None:
    """One weight's block, if all its uses are layers of one form, or of a matrix's two."""
    layers = {use: use.reducer.layer for use in readings if use.reducer.layer is not None}
    if len(layers) < len(readings):
        return None
    form = leading_form(list(layers.values()))
    if len(form.shape) != 2 and any(layer.form != form for layer in layers.values()):
        return None
    # A bias joins if it is in this weight's calls alone.
    calls = {use.call for use, layer in layers.items() if layer.form == form}
    bias = next((position for position, used in bias_calls.items() if used <= calls), None)
    terms = []
    for use, layer in layers.items():
        has_bias = bias is not None and use.call in bias_calls[bias]
        cotangents = layer.by_position(readings[use])
        terms.append(Term(layer, cotangents, has_bias, counted.get(use, False)))
    return OuterProducts(terms, bias)


def _summed(readings: UseReadings) -> Block:
    """One tensor's block, as the sum over its uses."""
    first, *later = readings
    inputs = first.reducer.factor
    if not later and inputs is not None:
        cotangents = widen(readings[first]).reshape(len(readings[first]), len(inputs), -1)
        return Factored(inputs, cotangents.transpose(0, 1))

    def total() -> Tensor:
        return sum((use.rows(readings[use]) for use in later), first.rows(readings[first]))

    return Deferred(total) if any(use.keeps_cotangent for use in readings) else Dense(total())
