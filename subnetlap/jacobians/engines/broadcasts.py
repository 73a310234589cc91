"""Calls in which a weight, selected or derived, is broadcast over the batch.

Each is run with the broadcast written out and tapped, so that autograd itself gives a gradient for
every example. They return NotImplemented, and have changed nothing, for a call they do not cover.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ...model.writes import works_in_place
from .provenance import REPETITIONS, Call, Provenance

# From a weight and a multiple n of the examples, to n tapped copies of it, (n, *its shape).
Copier = Callable[[Tensor, int], Tensor]

_ARITHMETIC = ("add", "sub", "mul", "div", "truediv", "pow")
_ELEMENTWISE = frozenset(
    [prefix + name for name in _ARITHMETIC for prefix in ("", "r", "i")]
    + """subtract multiply divide true_divide addcmul addcdiv lerp where copy hypot logaddexp
    max min maximum minimum clamp clip clamp_min clamp_max""".split()  # noqa: SIM905
)
_PRODUCTS = frozenset({"matmul", "rmatmul", "baddbmm", "scaled_dot_product_attention"})


def is_elementwise(call: Call) -> bool:
    """Whether the call combines its arguments entry by entry."""
    return call.name.strip("_") in _ELEMENTWISE


def run_on_copies(call: Call, provenance: Provenance, copies: Copier) -> object:
    """Run a call with a tapped copy of its weights for each example."""
    if "out" in call.kwargs or not call.args:
        return NotImplemented
    if is_elementwise(call) or call.name.strip("_") in _PRODUCTS:
        return _broadcast(call, provenance, copies)
    if call.name == "__setitem__":
        return _assignment(call, provenance, copies)
    if call.name == "einsum":
        return _einsum(call, provenance, copies)
    if call.name in ("expand", "expand_as", "broadcast_to"):
        return _expansion(call, provenance, copies)
    if call.name in REPETITIONS:
        return _repetition(call, provenance, copies)
    return NotImplemented


def rewritten(call: Call, provenance: Provenance) -> Callable[[], Tensor] | None:
    """The same call through other functions that are covered, if it can be written so."""
    if call.kwargs or len(call.args) not in (2, 3):
        return None
    first, *middle, last = call.args
    if not isinstance(first, Tensor) or not isinstance(last, Tensor):
        return None
    if call.name == "prelu" and first.ndim > 1:
        slopes = (-1, *[1] * (first.ndim - 2))
        return lambda: torch.where(first > 0, first, first * last.view(slopes))
    if call.name in ("matmul", "__matmul__") and provenance.from_weights(last) and last.ndim == 1:
        return lambda: (first @ last[:, None]).squeeze(-1)
    looks_up = call.name == "__getitem__" or (call.name == "index_select" and middle == [0])
    is_table = provenance.from_weights(first) and first.ndim > 0
    if not (looks_up and is_table and last.ndim and last.dtype in (torch.int32, torch.int64)):
        return None

    def look_up() -> Tensor:
        table = first if first.ndim == 2 else first.reshape(len(first), -1)
        rows = F.embedding(torch.where(last < 0, last + len(first), last), table)
        return rows.view(*last.shape, *first.shape[1:])

    return look_up


def _broadcast(call: Call, provenance: Provenance, copies: Copier) -> object:
    """An elementwise function or a batched product, where the weights have no batch axis."""
    weights = [tensor for tensor in call.tensors if provenance.from_weights(tensor)]
    operands = [tensor for tensor in call.tensors if not provenance.from_weights(tensor)]
    if not operands or (works_in_place(call.func, call.kwargs) and call.tensors[0] is weights[0]):
        return NotImplemented
    batch = max(operands, key=lambda t: (provenance.from_examples(t), t.shape[:1].numel()))
    batch_axis = int(is_elementwise(call) and provenance.is_time_first(call))
    axes = max(tensor.ndim for tensor in call.tensors)
    axis = axes - batch.ndim + batch_axis  # of the result
    if not is_elementwise(call) and (axis >= axes - 2 or min(t.ndim for t in weights) < 2):
        return NotImplemented
    if not batch.ndim or batch.shape[batch_axis] % provenance.examples:
        return NotImplemented
    if any(_padded_shape(tensor, axes)[axis] != 1 for tensor in weights):
        return NotImplemented

    def copied(value: Tensor) -> Tensor:
        if not provenance.from_weights(value):
            return value
        tiled = _along(copies(value, batch.shape[batch_axis]), axes, axis)
        # With axes, a scalar would no longer yield to the others' precision and device.
        return tiled if value.ndim else tiled.to(batch.device).to(torch.result_type(batch, value))

    return call.func(*map(copied, call.args), **{k: copied(v) for k, v in call.kwargs.items()})


def _assignment(call: Call, provenance: Provenance, copies: Copier) -> object:
    """`activations[index] = weight`."""
    target, index, value = call.args
    if provenance.from_weights(target) or not provenance.from_weights(value):
        return NotImplemented
    shape = target.detach()[index].shape
    if not shape or value.ndim > len(shape) or shape[0] % provenance.examples:
        return NotImplemented
    if _padded_shape(value, len(shape))[0] != 1:
        return NotImplemented
    return call.func(target, index, _along(copies(value, shape[0]), len(shape), 0))


def _einsum(call: Call, provenance: Provenance, copies: Copier) -> object:
    """Not for a bare weight, whose layer is better served by a rule that gathers first."""
    equation = call.args[0]
    if not isinstance(equation, str) or "->" not in equation:
        return NotImplemented
    inputs, output = equation.replace(" ", "").split("->")
    letter = output[:1]  # of the batch axis
    pairs = list(zip(inputs.split(","), call.tensors, strict=True))
    lengths = [len(operand) for axes, operand in pairs if axes.startswith(letter)]
    if not letter.isalpha() or not lengths or max(lengths) % provenance.examples:
        return NotImplemented
    if any(provenance.from_weights(t) and (letter in axes or t.is_leaf) for axes, t in pairs):
        return NotImplemented
    for index, (axes, operand) in enumerate(pairs):
        if provenance.from_weights(operand):
            pairs[index] = (letter + axes, copies(operand, max(lengths)))
    subscripts, operands = zip(*pairs, strict=True)
    return torch.einsum(",".join(subscripts) + "->" + output, *operands)


def _expansion(call: Call, provenance: Provenance, copies: Copier) -> object:
    """`expand` and its like."""
    source = call.args[0]
    if not provenance.from_weights(source):
        return NotImplemented
    shape = call.func(source.detach(), *call.args[1:], **call.kwargs).shape
    before = _padded_shape(source, len(shape))
    counts = [length * (old == 1) for length, old in zip(shape, before, strict=True)]
    axis = _grown_axis(call, provenance, counts)
    if axis is None:
        return NotImplemented
    return _along(copies(source, shape[axis]), len(shape), axis).expand(shape)


def _repetition(call: Call, provenance: Provenance, copies: Copier) -> object:
    """`repeat` and its like, which all give whole copies of a tensor one after the other."""
    source = call.tensors[0]
    if any(tensor is not source for tensor in call.tensors):
        return NotImplemented
    with torch.no_grad():
        shape = call.func(*call.args, **call.kwargs).shape
    before = _padded_shape(source, len(shape))
    if call.name == "stack":
        new_axis = (*call.args[1:], call.kwargs.get("dim", 0))[0] % len(shape)
        before = [*source.shape[:new_axis], 1, *source.shape[new_axis:]]
    counts = [length // max(old, 1) for length, old in zip(shape, before, strict=True)]
    axis = _grown_axis(call, provenance, counts) if len(shape) >= source.ndim else None
    if axis is None or (call.name == "repeat_interleave" and before[axis] != 1):
        return NotImplemented
    counts[axis] //= provenance.examples
    by_example = copies(source, provenance.examples).reshape(-1, *before).repeat(1, *counts)
    return by_example.movedim(0, axis).flatten(axis, axis + 1).contiguous()


def _grown_axis(call: Call, provenance: Provenance, counts: Sequence[int]) -> int | None:
    """The axis that follows the batch, for a call that repeats a tensor `counts` times."""
    axes = [axis for axis, count in enumerate(counts) if count and not count % provenance.examples]
    sizes = call.args[1:]
    nested = len(sizes) == 1 and isinstance(sizes[0], tuple | list)
    sizes = tuple(sizes[0]) if nested else sizes
    if len(axes) > 1 and len(sizes) == len(counts) and all(isinstance(n, int) for n in sizes):
        for axis in axes:
            fewer = (*sizes[:axis], sizes[axis] // provenance.examples, *sizes[axis + 1 :])
            args = (call.args[0], fewer) if nested else (call.args[0], *fewer)
            if provenance.was_seen(Call(call.func, args, call.kwargs)):
                return axis
    return axes[0] if axes else None


def _padded_shape(tensor: Tensor, axes: int) -> list[int]:
    return [*[1] * (axes - tensor.ndim), *tensor.shape]


def _along(copies: Tensor, axes: int, axis: int) -> Tensor:
    """(n, *shape) -> that shape padded to `axes` axes, with n in place of the 1 at `axis`."""
    shape = [*[1] * (axes + 1 - copies.ndim), *copies.shape[1:]]
    del shape[axis]
    return copies.reshape(len(copies), *shape).movedim(0, axis)
