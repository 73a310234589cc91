"""Reading cotangents as they pass through the backward pass.

A tap is an identity on a tensor, with slots: dummy leaves whose "gradient", or reading, is some
function of the tensor's cotangent. Asking autograd for the slots reduces each cotangent as it
arrives, builds no graph below the first tap, and is not fooled by a later in-place change.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...model.isolation import quietly
from ...support.devices import is_out_of_memory
from ...support.forecast import paced
from ..directions import Directions
from ..outer import joined

NODE = "_Tap"  # how the name of a tap's node in an autograd graph begins

Reader = Callable[[Tensor], Sequence[Tensor | None]]  # from a cotangent to each slot's reading
Readings = dict[int, Tensor]  # by the slot's number, for those that the backward pass reached


class _Tap(torch.autograd.Function):
    """The identity, whose backward pass also gives the slots their readings."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, read: Reader, *slots: Tensor) -> Tensor:
        ctx.read = read
        return tensor.detach()  # not a view, so the model may still change it in place

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        return cotangent if ctx.needs_input_grad[0] else None, None, *ctx.read(cotangent)


def new_slot(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A leaf for readings of this shape. It takes no memory."""
    return torch.empty((), dtype=dtype, device=device).expand(*shape).requires_grad_()


def tap(tensor: Tensor, read: Reader, slots: Sequence[Tensor]) -> Tensor:
    """The tensor, such that a backward pass gives the slots `read(its cotangent)`."""
    return _Tap.apply(tensor, read, *slots)


def try_vmap(backward: Callable[[Tensor], Readings], cotangents: Tensor) -> Readings | None:
    """Run a backward pass for all cotangents at once. None if some formula cannot be batched."""
    try:
        with quietly():
            return torch.vmap(backward)(cotangents)
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        return None


def read_slots(
    outputs: Tensor,
    slots: Sequence[Tensor],
    directions: Directions,
    width: int = 1,
    create_graph: bool = False,
    unit_axes: Mapping[int, int] = {},
) -> Readings:
    """The readings (K, *slot.shape) of the slots that are upstream of the outputs.

    `width` directions go through one batched backward pass. Where `unit_axes` has an axis for a
    slot, K lies just outside that axis in memory, so that a product can take directions and units
    as one axis.
    """
    if not slots or not outputs.requires_grad:
        return {}
    result: Readings = {}
    pieces: defaultdict[int, list[Tensor]] = defaultdict(list)
    done = 0
    for readings in _backward_passes(outputs, slots, directions, width, create_graph):
        for index, reading in readings.items():
            if index not in unit_axes or len(directions) == 1:
                pieces[index].append(reading)
                continue
            # These are large: filling them as they come frees each pass's own for the next.
            if not done:
                result[index] = _empty_beside(reading, unit_axes[index], len(directions))
            result[index][done : done + len(reading)] = reading
        done += max(map(len, readings.values()), default=0)
    return result | {index: joined(pieces.pop(index)) for index in list(pieces)}


def _backward_passes(
    outputs: Tensor, slots: Sequence[Tensor], directions: Directions, width: int, create_graph: bool
) -> Iterator[Readings]:
    """The readings (n, *slot.shape) for consecutive directions."""

    def backward(cotangent: Tensor) -> Readings:
        readings = torch.autograd.grad(
            outputs,
            slots,
            cotangent,
            retain_graph=True,
            create_graph=create_graph,
            allow_unused=True,
        )
        return {index: reading for index, reading in enumerate(readings) if reading is not None}

    batched = not create_graph
    for start in paced(range(0, len(directions), width)):
        cotangents = directions.narrow(start, start + width).cotangents(outputs)
        if batched and len(cotangents) > 1:
            readings = try_vmap(backward, cotangents)
            if readings is not None:
                yield readings
                continue
            batched = False
        for cotangent in cotangents:
            yield {index: reading[None] for index, reading in backward(cotangent).items()}


def _empty_beside(like: Tensor, axis: int, count: int) -> Tensor:
    """Room for `count` readings in place of `like`'s (n, ...), in its memory order."""
    units = axis % (like.ndim - 1) + 1
    rest = [other for other in range(1, like.ndim) if other != units]
    innermost = units == like.ndim - 1 or like.stride(units) == 1
    order = [*rest, 0, units] if innermost else [rest[0], 0, units, *rest[1:]]
    shape = (count, *like.shape[1:])
    return torch.empty_permuted(shape, order, dtype=like.dtype, device=like.device)
