"""Rules for tensors that add to an activation or multiply it: biases, gains, learned positions."""

import torch
from torch import Tensor

from ....subnet import TensorPart
from ....support.devices import widen
from .reducer import LayerCall, NoRule, Reducer, sum_positions, take


def trailing(call: LayerCall, multiplier: Tensor | None = None) -> Reducer:
    """The rule for a tensor that adds to the output's last axes, times any `multiplier`."""
    axes = len(call.part.shape)
    entries = call.part.entries
    if call.output.shape[call.output.ndim - axes :] != call.part.shape:
        raise NoRule("it is broadcast in a way that no rule covers")
    call.require_examples(call.output, axes)

    def selected(tensor: Tensor) -> Tensor:
        folded = call.per_example(tensor, axes)
        return folded if entries is None else take(folded, entries.to(folded.device))

    if multiplier is None:
        return Reducer(lambda delta: sum_positions(selected(delta)), scratch=call.output.numel())
    kept = selected(multiplier)
    size = kept.numel()
    return Reducer(lambda delta: sum_positions(selected(delta) * kept), held=size, scratch=2 * size)


def select_channels(call: LayerCall, tensor: Tensor) -> Tensor:
    """Keep the selected channels of (N, channels, ...), in at least float32."""
    entries = call.part.entries
    return widen(tensor if entries is None else tensor[:, entries.to(tensor.device)])


def channelwise(call: LayerCall, multiplier: Tensor | None = None) -> Reducer:
    """The rule for a vector along the output's axis 1, times a `multiplier` of its channels."""
    call.require_examples(call.output, 1)

    def rows(cotangent: Tensor) -> Tensor:
        terms = select_channels(call, cotangent)
        if multiplier is not None:
            terms = terms * multiplier
        if terms.ndim > 2:
            terms = terms.sum(dim=tuple(range(2, terms.ndim)))
        return sum_positions(terms.reshape(call.examples, -1, call.part.count))

    size = call.output.numel() // call.part.size * call.part.count
    return Reducer(rows, held=0 if multiplier is None else size, scratch=2 * size)


def addmm_bias(call: LayerCall) -> Reducer:
    """The rule for the tensor that `addmm` adds to its product."""
    if call.arguments.get("beta", 1) != 1:
        raise NoRule("it is scaled in its product")
    return trailing(call)


def summand(call: LayerCall) -> Reducer:
    """The rule for either operand of a sum."""
    if call.arguments.get("alpha", 1) != 1:
        raise NoRule("it is in a scaled sum")
    return _broadcast(call)


def times_left(call: LayerCall) -> Reducer:
    """The rule for the right operand of an elementwise product."""
    return _broadcast(call, call.arguments["left"])


def times_right(call: LayerCall) -> Reducer:
    """The rule for the left operand of an elementwise product."""
    return _broadcast(call, call.arguments["right"])


def _broadcast(call: LayerCall, multiplier: Tensor | float | None = None) -> Reducer:
    shape = (1,) * (call.output.ndim - len(call.part.shape)) + call.part.shape
    if not shape or shape[0] != 1:
        raise NoRule("it is combined with something that has no example axis")
    call.require_examples(call.output, 0)
    kept = multiplier.clone() if isinstance(multiplier, Tensor) else multiplier

    def rows(cotangent: Tensor) -> Tensor:
        terms = widen(cotangent) if kept is None else widen(cotangent) * kept
        terms = terms.unflatten(0, (call.examples, -1))
        broadcast = [axis for axis, size in enumerate(shape, 1) if size == 1]
        return call.part.pick(torch.sum(terms, dim=broadcast).reshape(call.examples, -1))

    held = kept.numel() if isinstance(kept, Tensor) else 0
    return Reducer(rows, held, scratch=call.output.numel())


def whole_gradient(part: TensorPart, examples: int) -> Reducer:
    """The reducer for cotangents that are each example's gradient in the selected tensor itself."""
    return Reducer(lambda gradients: widen(part.pick(gradients.reshape(examples, part.size))))


def copies_reducer(copies: Tensor, examples: int) -> Reducer:
    """The reducer for a tensor's `copies` (n, ...), of which each example has as many."""
    shape = (examples, len(copies) // examples, copies.shape[1:].numel())
    return Reducer(lambda d: sum_positions(widen(d).reshape(shape)), scratch=2 * copies.numel())
