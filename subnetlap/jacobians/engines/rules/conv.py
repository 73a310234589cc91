"""Rules for convolutions of any dimension, plain and transposed.

Entry (o, c, *k) of the gradient pairs channel o of a "narrow" tensor with channel c of a "wide"
one, shifted by k. The wide one is the input, or for a transposed convolution the cotangent.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from types import EllipsisType

import torch
from torch import Tensor

from ....support.devices import at_least_float32, widen
from ...outer import LayerUse, MatrixForm
from .elementwise import channelwise
from .geometry import Geometry
from .reducer import LayerCall, NoRule, Reducer, Rule, sum_positions, take

# How to read the wide tensor, how to read the narrow one, and how to pair the two into rows.
_Read = Callable[[Tensor], Tensor]
_Steps = tuple[_Read, _Read, Callable[[Tensor, Tensor], Tensor]]


def conv_bias(call: LayerCall) -> Reducer:
    """The rule for a convolution's bias."""
    _require_batch_axis(call)
    return channelwise(call)


def _require_batch_axis(call: LayerCall) -> None:
    if call.output.ndim != call.arguments["weight"].ndim:
        raise NoRule("its convolution is called without a batch axis")
    call.require_examples(call.output, 1)


def _weight(call: LayerCall, transposed: bool) -> Reducer:
    _require_batch_axis(call)
    inputs = call.arguments["input"]
    geometry = Geometry.of(call.arguments, call.part.shape[2:])
    if call.wants_layer:
        return _convolution_layer(call, geometry, transposed)
    shapes = (inputs.shape[2:], call.output.shape[2:])
    size, grid = shapes[::-1] if transposed else shapes  # of the wide tensor, and of the narrow one
    positions = len(inputs) // call.examples * math.prod(grid)
    activations = (inputs.numel() + call.output.numel()) // call.examples
    gather = call.gathering_is_cheaper(positions, activations)
    if gather:
        wide, narrow, pair = _gather_first(call, geometry, size, grid)
    else:
        wide, narrow, pair = _multiply_first(call, geometry, grid)
    if transposed or not gather:  # reading it may give a view
        inputs = inputs.clone()
    kept = narrow(inputs) if transposed else wide(inputs)

    def rows(cotangent: Tensor) -> Tensor:
        return pair(wide(cotangent), kept) if transposed else pair(kept, narrow(cotangent))

    if gather:
        return Reducer(rows, held=kept.numel(), scratch=2 * kept.numel() + call.output.numel())
    unfolded = call.output.numel() * math.prod(geometry.kernel) if transposed else 0
    scratch = call.examples * call.part.size + unfolded
    return Reducer(rows, held=kept.numel(), scratch=scratch, work=positions * call.part.size)


conv_weight: Rule = partial(_weight, transposed=False)
transposed_conv_weight: Rule = partial(_weight, transposed=True)


def _gather_first(
    call: LayerCall, geometry: Geometry, size: Sequence[int], grid: Sequence[int]
) -> _Steps:
    """Read only what the selected entries multiply."""
    units, channels, *offsets = call.coordinates()
    unit_count, channels_per_group = call.part.shape[:2]
    channels = channels + units // (unit_count // geometry.groups) * channels_per_group

    # Which pixel each selected entry reads at each position, counting from 1 so that padding is 0.
    pixels = torch.arange(1, math.prod(size) + 1, device=units.device).view(1, 1, *size)
    entries: tuple[EllipsisType | Tensor, ...] = (..., *offsets)
    table = geometry.windows(pixels, grid)[0, 0][entries].flatten(0, -2)
    # Keep to the output's memory order, so that no cotangent needs a transpose.
    if not call.channels_last:
        table = table.T
        channels = channels[:, None]
    outside = table == 0
    table = (table - 1).clamp(min=0)

    def wide(tensor: Tensor) -> Tensor:
        if tensor.stride(1) == 1:
            index = table * tensor.shape[1] + channels
            tensor = tensor.movedim(1, -1)
        else:
            index = table + channels * math.prod(size)
        patches = take(tensor.flatten(1), index.flatten()).unflatten(1, index.shape)
        patches = widen(patches.masked_fill_(outside, 0))
        return patches if call.channels_last else patches.mT

    def narrow(tensor: Tensor) -> Tensor:
        if tensor.stride(1) == 1:
            return widen(take(tensor.movedim(1, -1).flatten(1, -2), units))
        return widen(tensor.flatten(2).index_select(1, units).mT)

    def pair(patches: Tensor, values: Tensor) -> Tensor:
        return sum_positions(sum_positions(patches * values).unflatten(0, (call.examples, -1)))

    return wide, narrow, pair


def _multiply_first(call: LayerCall, geometry: Geometry, grid: Sequence[int]) -> _Steps:
    """Form each example's whole gradient, and pick the selected entries from it."""

    def by_group(tensor: Tensor) -> Tensor:
        """(N, channels, *grid, ...) -> (examples, groups, positions, the rest of a group)."""
        tensor = tensor.movedim(1, 1 + len(grid)).unflatten(1 + len(grid), (geometry.groups, -1))
        positions = len(tensor) // call.examples * math.prod(grid)
        return widen(tensor.reshape(call.examples, positions, geometry.groups, -1).transpose(1, 2))

    def wide(tensor: Tensor) -> Tensor:
        view = geometry.windows(tensor, grid)
        if call.channels_last or len(view) != call.examples:
            return by_group(view)
        # With the positions innermost, the copy moves whole lines of the input.
        view = view.movedim(tuple(range(2, 2 + len(grid))), tuple(range(-len(grid), 0)))
        return widen(view.reshape(len(view), geometry.groups, -1, math.prod(grid)).mT)

    def pair(patches: Tensor, values: Tensor) -> Tensor:
        if patches.shape[2] == 1:
            return call.part.pick((values.mT * patches).flatten(1))
        return call.part.pick(torch.matmul(values.mT, patches.to(values.dtype)).flatten(1))

    return wide, by_group, pair


def _convolution_layer(call: LayerCall, geometry: Geometry, transposed: bool) -> Reducer:
    """A whole kernel's rows as outer products.

    A transposed convolution is seen as a plain one on spread inputs, so that its bias can join.
    """
    form = MatrixForm(call.part.shape, transposed, geometry.groups)
    grid = call.output.shape[2:]
    kept = call.arguments["input"].clone().unflatten(0, (call.examples, -1))
    images = kept.shape[1]  # of one example, as a model may have folded several into the batch
    windows = geometry.transposed_windows if transposed else geometry.windows

    def read(examples: slice, bias: float | None) -> Tensor:
        return _patches(windows(kept[examples].flatten(0, 1), grid), form, images, bias)

    def by_position(delta: Tensor) -> Tensor:
        split = widen(delta).reshape(len(delta), len(kept), images, form.groups, form.outputs, -1)
        return split.permute(0, 1, 3, 2, 5, 4).flatten(3, 4)

    use = LayerUse(form, images * math.prod(grid), read, by_position, unit_axis=1)
    return Reducer.of_layer(use, kept.numel())


def _patches(view: Tensor, form: MatrixForm, images: int, bias: float | None) -> Tensor:
    """(N, channels, *grid, *kernel) -> (examples, groups, T, inputs), in one copy.

    The copy keeps the input's innermost axis innermost, so that it moves whole lines.
    """
    # To (groups, N, *grid, *kernel, a group's channels).
    source = view.unflatten(1, (form.groups, -1)).movedim(2, -1).transpose(0, 1)
    leading = source.shape[: len(form.shape)]  # up to the end of the grid
    width = form.inputs + (bias is not None)
    dtype = at_least_float32(view.dtype)
    if view.stride(1) == 1 and source.shape[-1] >= 8:
        patches = view.new_empty(*leading, width, dtype=dtype)
    else:
        patches = view.new_empty(form.groups, width, *leading[1:], dtype=dtype).movedim(1, -1)
    patches[..., : form.inputs].unflatten(-1, source.shape[len(leading) :]).copy_(source)
    if bias is not None:
        patches[..., -1] = bias
    return patches.reshape(form.groups, len(view) // images, -1, width).transpose(0, 1)
