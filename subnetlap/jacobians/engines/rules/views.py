"""Weights that are transposed, sliced or reshaped before use, and so keep their layer's rule."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ....subnet import TensorPart
from ....support.torch_internals import base_of
from .linear import TRANSPOSED
from .reducer import LayerCall, Reducer, Rule

_SMALL = 2**14  # weights, below which a whole gradient costs less than finding the selected ones


def as_part(tensor: Tensor) -> TensorPart:
    """All the entries of a tensor that is no parameter, for a rule to give the gradient in."""
    return TensorPart(-1, "", tuple(tensor.shape), None, slice(None))


def through_view(
    weight: Tensor, rule: Rule, selected: Mapping[int, TensorPart]
) -> tuple[TensorPart | None, Rule]:
    """The selected tensor that a weight is, or is a view of, and the rule for that tensor.

    `selected` has the parts by their tensors' ids. The part is None if there is no quick rule.
    """
    if id(weight) in selected:
        return selected[id(weight)], rule
    base = base_of(weight)
    if base is None or id(base) not in selected or weight.dtype != base.dtype:
        return None, rule
    part = selected[id(base)]
    start = weight.storage_offset() - base.storage_offset()
    layout = (start, weight.shape, weight.stride())
    if layout == (0, base.shape, base.stride()):
        return part, rule
    if layout == (0, base.shape[::-1], base.stride()[::-1]) and rule in TRANSPOSED:
        return part, TRANSPOSED[rule]
    if part.entries is None or weight.numel() < _SMALL or not base.is_contiguous():
        return None, rule
    located = _entries_in(weight, part.entries - start)
    if located is None:
        return None, rule
    entries, columns = located
    return part, partial(_on_entries, rule, replace(as_part(weight), entries=entries), columns)


def _entries_in(view: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor] | None:
    """The view's ascending flat indices of those `offsets` in memory that it has, and which.

    None if it may have some twice.
    """
    steps = [view.shape[axis + 1 :].numel() for axis in range(view.ndim)]
    axes = [axis for axis in zip(view.stride(), view.shape, steps, strict=True) if axis[1] > 1]
    axes.sort(reverse=True)
    inside = offsets >= 0
    indices = torch.zeros_like(offsets)
    for number, (stride, size, step) in enumerate(axes):
        if stride <= sum(inner * (length - 1) for inner, length, _ in axes[number + 1 :]):
            return None
        places = offsets // stride
        offsets = offsets % stride
        inside &= places < size
        indices += places * step
    columns = (inside & (offsets == 0)).nonzero().flatten()
    entries, order = indices[columns].sort()
    return entries, columns[order]


def _on_entries(rule: Rule, viewed: TensorPart, columns: Tensor, call: LayerCall) -> Reducer:
    """Apply the rule to the view's entries, which are these `columns` of the tensor's block."""
    if not len(columns):  # it has none of them, but may still decline the call
        viewed = replace(viewed, entries=columns.new_zeros(1))
    inner = rule(replace(call, part=viewed))

    def rows(cotangent: Tensor) -> Tensor:
        values = inner.rows(cotangent)[:, : len(columns)]
        zeros = values.new_zeros(call.examples, call.part.count)
        return zeros.index_copy(1, columns.to(values.device), values)

    return Reducer(rows, inner.held, inner.scratch)
