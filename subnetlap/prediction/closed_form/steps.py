"""The steps that may follow a last layer, and what each does to the results' derivatives.

Few models return their last layer's results untouched. They squeeze them, pick a token, rescale
them, or take a log-softmax. Steps that mix several positions are in `mixing.py`.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...model.interceptor import Args, Kwargs
from ...support.devices import to_float64

ADDITIONS = ("add", "__add__", "__radd__", "__iadd__", "add_")
_SUBTRACTIONS = ("sub", "__sub__", "__isub__", "sub_")
_REVERSED_SUBTRACTIONS = ("rsub", "__rsub__")
_MULTIPLICATIONS = ("mul", "__mul__", "__rmul__", "__imul__", "mul_")
_DIVISIONS = ("div", "__truediv__", "__itruediv__", "div_", "true_divide")
_KEEP_ORDER = {
    *("view", "view_as", "reshape", "reshape_as", "squeeze", "unsqueeze", "flatten", "unflatten"),
    *("ravel", "contiguous", "clone", "to", "type", "type_as", "cpu", "cuda"),
    *("float", "double", "half", "bfloat16"),
}
_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d")
_SWAPS = ("transpose", "swapaxes", "swapdims")
_MOVES = ("movedim", "moveaxis")
_REARRANGE = {
    *("__getitem__", "getitem", "select", "narrow", "index_select", "gather", "take_along_dim"),
    *("permute", "t", *_SWAPS, *_MOVES, "flip", "roll", "pixel_shuffle"),
    *("split", "tensor_split", "chunk", "unbind", "expand", "repeat", "repeat_interleave"),
}
_SLOPES: dict[str, Callable[[Tensor], Tensor]] = {  # from the function's result
    "tanh": lambda y: 1 - y.square(),
    "sigmoid": lambda y: y * (1 - y),
    "exp": lambda y: y,
    "relu": lambda y: (y > 0).to(y.dtype),
}
_SLOPES |= {f"{name}_": slope for name, slope in _SLOPES.items()}
_CLAMPS = ("clamp", "clip", "clamp_min", "clamp_max")
CURVED = {"log_softmax", "softplus", *_CLAMPS, *_SLOPES}  # the steps that are not affine


class Trace(NamedTuple):
    """A tensor whose entries each depend on one of the layer's results.

    `tensor`, `places` and `slopes` have one shape. A result's place is its row × units + its unit.
    """

    tensor: Tensor
    features: Tensor  # (rows, inputs + 1): what the weight and then the bias multiply
    units: int
    places: Tensor | None = None  # None if they count up, once any `unit_axis` is moved to the end
    unit_axis: int | None = None  # only without `places`, and never the last axis
    slopes: Tensor | None = None  # the derivative in the result, in float64; None for 1
    log_softmax_axis: int | None = None  # of one that came after all of that

    @classmethod
    def of_results(cls, results: Tensor, features: Tensor, axis: int) -> "Trace":
        """The trace of results that have the units on this axis, and the rows in their order."""
        units = results.shape[axis]
        is_in_order = units == 1 or axis % results.ndim == results.ndim - 1
        return cls(results, features, units, unit_axis=None if is_in_order else axis)

    def has_units_on(self, axis: int) -> bool:
        """Whether this axis holds all units in order, and the others all rows in theirs."""
        own_axis = self.tensor.ndim - 1 if self.unit_axis is None else self.unit_axis
        return self.places is None and axis == own_axis and self.tensor.shape[axis] == self.units

    def all_places(self) -> Tensor:
        """`places`, also where they simply count up."""
        if self.places is not None:
            return self.places
        numbers = torch.arange(self.tensor.numel(), device=self.tensor.device)
        if self.unit_axis is None:
            return numbers.view(self.tensor.shape)
        shape = self.tensor.movedim(self.unit_axis, -1).shape
        return numbers.view(shape).movedim(-1, self.unit_axis)

    def detached(self) -> "Trace":
        """The same values, with no autograd graph behind them."""
        slopes = None if self.slopes is None else self.slopes.detach()
        features = self.features.detach()
        return self._replace(tensor=self.tensor.detach(), features=features, slopes=slopes)


def follow(trace: Trace, name: str, args: Args, kwargs: Kwargs, result: object) -> list[Trace]:
    """The traces of a function's results, or none for an unknown step. An arg has `trace`."""
    comes_first = args[0] is trace.tensor
    if comes_first and name in _REARRANGE:
        return _rearranged(trace, name, args[1:], kwargs, result)
    if not isinstance(result, Tensor) or not result.is_floating_point():
        return []
    keeps_shape = result.shape == trace.tensor.shape
    is_normalised = trace.log_softmax_axis is not None  # then its classes must stay together
    if is_normalised and not keeps_shape:
        return []
    is_idle_dropout = name in _DROPOUTS and kwargs.get("training") is False
    if comes_first and (name in _KEEP_ORDER or is_idle_dropout):
        return [_reshaped(trace, result)] if result.numel() == trace.tensor.numel() else []
    if is_normalised or not keeps_shape:
        return []
    stepped = trace._replace(tensor=result)
    if comes_first and name == "log_softmax":
        axis = args[1] if len(args) > 1 else kwargs.get("dim")
        if axis is None and result.ndim != 2:
            return []
        return [stepped._replace(log_softmax_axis=1 if axis is None else axis % result.ndim)]
    slope = _slope(trace.tensor, name, args, kwargs, result)
    if slope is None:
        return []
    if not isinstance(slope, Tensor) and slope == 1:
        return [stepped]
    slopes = to_float64(torch.ones_like(result)) if trace.slopes is None else trace.slopes
    return [stepped._replace(slopes=slopes * slope)]


def tensors_in(values: Sequence[object]) -> list[Tensor]:
    """The tensors among the values, and in any tuple or list among them."""
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, (tuple, list)):
            tensors += [item for item in value if isinstance(item, Tensor)]
    return tensors


def _reshaped(trace: Trace, result: Tensor) -> Trace:
    if trace.unit_axis is not None and result.shape != trace.tensor.shape:
        trace = trace._replace(places=trace.all_places(), unit_axis=None)
    places = None if trace.places is None else trace.places.reshape(result.shape).to(result.device)
    slopes = None if trace.slopes is None else trace.slopes.reshape(result.shape)
    return trace._replace(tensor=result, places=places, slopes=slopes)


def _rearranged(trace: Trace, name: str, args: Args, kwargs: Kwargs, result: object) -> list[Trace]:
    """Move the places and the slopes just as the step moved the entries."""

    def alike(values: Tensor) -> list[Tensor]:
        if "getitem" in name:
            return [values[args[0]]]
        if name == "pixel_shuffle":
            return [F.pixel_shuffle(values, *args, **kwargs)]
        return tensors_in([getattr(values, name)(*args, **kwargs)])

    order = _axis_order(name, args, trace.tensor.ndim)
    if trace.log_softmax_axis is not None:
        if order is None:
            return []
        trace = trace._replace(log_softmax_axis=order.index(trace.log_softmax_axis))
    results = tensors_in([result])
    slopes = [None] * len(results) if trace.slopes is None else alike(trace.slopes)
    unit_axis = None if order is None else _moved_unit_axis(trace, order)
    if unit_axis is not None:
        moved = Trace.of_results(results[0], trace.features, unit_axis)
        return [moved._replace(slopes=slopes[0], log_softmax_axis=trace.log_softmax_axis)]
    pieces = zip(results, alike(trace.all_places()), slopes, strict=True)
    return [
        trace._replace(tensor=tensor, places=places, unit_axis=None, slopes=own_slopes)
        for tensor, places, own_slopes in pieces
    ]


def _axis_order(name: str, args: Args, axes: int) -> list[int] | None:
    """For a step that only reorders the axes, the old number of each new one."""
    numbers = args[0] if len(args) == 1 and isinstance(args[0], (tuple, list)) else args
    if not axes or not all(isinstance(number, int) for number in numbers):
        return None
    numbers = [number % axes for number in numbers]
    order = list(range(axes))
    if name == "permute" and len(numbers) == axes:
        return numbers
    if name in _SWAPS and len(numbers) == 2:
        order[numbers[0]] = numbers[1]
        order[numbers[1]] = numbers[0]
        return order
    if name in _MOVES and len(numbers) == 2:
        order.insert(numbers[1], order.pop(numbers[0]))
        return order
    return None


def _moved_unit_axis(trace: Trace, order: list[int]) -> int | None:
    """The units' new axis, if the rows keep their order. That spares the places of every pixel."""
    axis = len(order) - 1 if trace.unit_axis is None else trace.unit_axis
    others = [old for old in order if old != axis]
    return order.index(axis) if trace.has_units_on(axis) and others == sorted(others) else None


def _slope(
    traced: Tensor, name: str, args: Args, kwargs: Kwargs, result: Tensor
) -> Tensor | float | None:
    """The derivative of an elementwise step in its `traced` argument; None for an unknown step."""
    comes_first = args[0] is traced
    if name == "where" and len(args) == 3:
        condition = args[0] if args[0].dtype == torch.bool else args[1]  # as in z.where(mask, 0)
        return to_float64(~condition if args[2] is traced else condition)
    if len(args) == 2 and not kwargs:
        other = args[1] if comes_first else args[0]
        if name in ADDITIONS:
            return 1.0
        if name in _SUBTRACTIONS or name in _REVERSED_SUBTRACTIONS:
            return 1.0 if comes_first == (name in _SUBTRACTIONS) else -1.0
        if name in _MULTIPLICATIONS or (comes_first and name in _DIVISIONS):
            factor = to_float64(other) if isinstance(other, Tensor) else other
            return factor if name in _MULTIPLICATIONS else 1 / factor
    if not comes_first:
        return None
    if name in ("neg", "__neg__", "neg_"):
        return -1.0
    if name in _SLOPES:
        return _SLOPES[name](to_float64(result))
    if name == "softplus" and tuple(args[1:]) in ((), (1, 20)) and not kwargs:
        return to_float64(args[0].sigmoid())
    if name in _CLAMPS:
        return to_float64(result == traced)
    if name == "masked_fill" and len(args) == 3:
        return to_float64(~args[1])
    return None
