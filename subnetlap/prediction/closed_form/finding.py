"""Finding out, on an example, whether some tensors are a last layer's."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ...data.batches import Batch
from ...model.sandbox import Sandbox
from ...posterior.state import FitState
from ...structures.last_layer import LastLayer, LayerInputs, Reads, closed_form_of
from ...subnet import TensorPart, parts_of
from .last_layer import LastLayerReader, classes_are_in_order
from .products import product_of
from .reading import Reading


class Found(NamedTuple):
    layer: LastLayer
    in_order: bool  # as `LastLayerReader` takes it
    is_affine: bool  # whether the outputs are, in the layer's weights
    is_plain: bool  # whether the classes at a position are the layer's results, untouched

    def reader(
        self,
        state: FitState,
        priors: Sequence[tuple[float, float]],
        dtype: torch.dtype,
        reads: Reads | None = None,
    ) -> LastLayerReader:
        head = closed_form_of(state.covariance, self.layer, priors, dtype, reads)
        return LastLayerReader(head, self.layer.form.outputs, self.in_order)


def last_layer_of(
    state: FitState, sandbox: Sandbox, example: Batch, parts: Sequence[TensorPart]
) -> Found | str:
    """The layer that has all of `parts` and gives the outputs, or else why there is none."""
    if len({part.module for part in parts}) > 2 or len(parts) > 2:
        return "the subnet spans several layers"
    selected = [sandbox.constants[part.position] for part in parts]
    tail = (reading := Reading(selected)).tail
    assert tail is not None
    outputs = sandbox.run(example, reading)
    trace, product = tail.trace_of(outputs), tail.product
    if trace is None or product is None:
        return f"{parts[0].name} is not in a last layer: {tail.fault}"
    weight, bias = (
        next((part for part, own in zip(parts, selected, strict=True) if own is tensor), None)
        for tensor in (product.weight, product.bias)
    )
    layer = LastLayer(product.form, weight, bias)
    if len(layer.parts) < len(parts):
        return "the subnet spans several layers"
    spec, layout = state.spec.for_outputs(tuple(outputs.shape[1:]))
    if trace.normalised is not None and not (
        spec.likelihood.link.is_softmax and trace.normalised == layout.axis
    ):
        return f"{parts[0].name} is not in a last layer: log_softmax comes after it"
    in_order = classes_are_in_order(trace, layout, layer.form.outputs)
    is_plain = in_order and trace.is_untouched and layout.axis == len(layout.shape)
    return Found(layer, in_order, not tail.is_curved, is_plain)


def last_among(
    state: FitState, sandbox: Sandbox, example: Batch, layers: Sequence[LayerInputs]
) -> Found | None:
    """The one of these whole layers that gives the outputs, if one does."""
    by_weight = {id(sandbox.constants[each.positions[0]]): each for each in layers}
    called: list[LayerInputs] = []

    def note(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        product = product_of(getattr(func, "__name__", ""), args, kwargs)
        if product is not None and id(product.weight) in by_weight:
            called.append(by_weight[id(product.weight)])
        return func(*args, **kwargs)

    sandbox.run(example, note)
    parts = {part.position: part for part in parts_of(state.subnet)}
    for layer in called[:-4:-1]:  # other heads may be called after it
        found = last_layer_of(state, sandbox, example, [parts[at] for at in layer.positions])
        if isinstance(found, Found) and found.layer.form == layer.form:
            return found
    return None
