"""Finding out, on an example, whether some tensors are a last layer's."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import torch

from ...activations.products import Product, showing_products
from ...data.batches import Batch
from ...model.sandbox import Sandbox
from ...posterior.state import FitState
from ...structures.last_layer.base import ClosedForm, LastLayer
from ...structures.last_layer.kron import LayerInputs, layers_with_inputs
from ...subnet import TensorPart, parts_of
from .checking import checked_pass, reaching
from .last_layer import LastLayerReader, are_plain_logits, require_log_softmax_over_classes
from .tail import NotLastLayer

_MOST_LATER_LAYERS = 2  # of other heads, that may be called after the last layer


class FoundLayer(NamedTuple):
    """A last layer, and what an example showed of the steps after it."""

    layer: LastLayer
    in_order: bool  # as `LastLayerReader` takes it
    is_affine: bool  # whether the outputs are, in the layer's weights
    gives_plain_logits: bool

    def reader(self, form: ClosedForm) -> LastLayerReader:
        """The reader of this layer's closed form."""
        return LastLayerReader(form, self.layer, self.in_order)


def find_last_layer(
    state: FitState, sandbox: Sandbox, example: Batch, parts: Sequence[TensorPart]
) -> FoundLayer:
    """The layer that has all of `parts` and gives the outputs; or else NotLastLayer.

    For one head of several, parts that it does not depend on are left out.
    """
    by_position = {part.position: part for part in parts}
    selected = list(by_position)
    if state.output.head is not None:
        selected = reaching(sandbox, example, selected)
    if not selected:
        raise NotLastLayer("the outputs do not depend on the subnet")
    if len(selected) > 2 or (len(selected) < len(parts) and scores_layers_by_factors(state)):
        raise NotLastLayer("the subnet spans several layers")
    try:
        checked = checked_pass(sandbox, example, selected)
        trace = checked.shown.trace
        spec, layout = state.spec.for_outputs(tuple(trace.tensor.shape[1:]))
        require_log_softmax_over_classes(trace, layout, spec.likelihood.link)
        if layout.has_token_classes(example):
            raise NotLastLayer("its classes are the input's tokens")
    except NotLastLayer as error:
        name = by_position[selected[0]].name
        raise NotLastLayer(f"{name} is not in a last layer: {error}") from None
    weight = None if checked.weight is None else by_position[checked.weight]
    bias = None if checked.bias is None else by_position[checked.bias]
    in_order = layout.width == trace.units
    if in_order and not are_plain_logits(trace, layout):
        units = layout.fold(trace.all_places()) % trace.units
        in_order = bool((units == torch.arange(trace.units, device=units.device)).all())
    layer = LastLayer(checked.form, weight, bias)
    return FoundLayer(layer, in_order, checked.is_affine, are_plain_logits(trace, layout))


def scores_layers_by_factors(state: FitState) -> bool:
    """Whether novelty compares every layer's inputs with its Kronecker factor, as old fits do."""
    return state.activations is None and bool(layers_with_inputs(state.covariance))


def parts_at(state: FitState, positions: Sequence[int]) -> list[TensorPart]:
    """What the subnet has of the parameters at these positions."""
    by_position = {part.position: part for part in parts_of(state.subnet)}
    return [by_position[position] for position in positions]


def last_among(
    state: FitState, sandbox: Sandbox, example: Batch, layers: Sequence[LayerInputs]
) -> FoundLayer | None:
    """The one of these whole layers that gives the outputs, if one does."""
    by_weight = {id(sandbox.constants[layer.positions[0]]): layer for layer in layers}
    called: list[LayerInputs] = []

    def note(product: Product, _: object) -> None:
        if id(product.weight) in by_weight:
            called.append(by_weight[id(product.weight)])

    sandbox.run(example, showing_products(note))
    for layer in reversed(called[-1 - _MOST_LATER_LAYERS :]):
        with suppress(NotLastLayer):
            found = find_last_layer(state, sandbox, example, parts_at(state, layer.positions))
            if found.layer.form == layer.form:
                return found
    return None
