"""The steps that may follow a last layer, and what each does to the results' derivatives.

Few models return their last layer's results untouched. They squeeze them, pick a token, rescale
them, or take a log-softmax.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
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
    *("contiguous", "clone", "to", "type_as", "float", "double", "half", "cpu"),
}
_REARRANGE = {
    *("__getitem__", "getitem", "select", "narrow", "index_select", "gather", "take_along_dim"),
    *("permute", "transpose", "movedim", "swapaxes", "t", "flip", "split", "chunk", "unbind"),
}
_SLOPES: dict[str, Callable[[Tensor], Tensor]] = {  # from the function's result
    "tanh": lambda y: 1 - y.square(),
    "sigmoid": lambda y: y * (1 - y),
    "exp": lambda y: y,
    "relu": lambda y: (y > 0).to(y.dtype),
}
_SLOPES |= {f"{name}_": slope for name, slope in _SLOPES.items()}
CURVED = {"log_softmax", "softplus", *_SLOPES}  # the steps that are not affine


class Trace(NamedTuple):
    """A tensor whose entries each depend on one of the layer's results. All have one shape."""

    tensor: Tensor
    places: Tensor | None = None  # row × units + unit of that result; None for 0, 1, 2, ...
    slopes: Tensor | None = None  # the derivative in it, in float64; None for 1
    log_softmax_axis: int | None = None  # of one that came after all of that

    @property
    def is_untouched(self) -> bool:
        """Whether it is the layer's results, but for its shape and anything added."""
        return self.places is None and self.slopes is None and self.log_softmax_axis is None

    def all_places(self) -> Tensor:
        """`places`, also where they simply count up."""
        if self.places is not None:
            return self.places
        return torch.arange(self.tensor.numel(), device=self.tensor.device).view(self.tensor.shape)


def follow(trace: Trace, name: str, args: Args, kwargs: Kwargs, result: object) -> list[Trace]:
    """The traces of a function's results, or none for an unknown step. An arg has `trace`."""
    comes_first = args[0] is trace.tensor
    is_normalised = trace.log_softmax_axis is not None  # then only copies and casts may follow
    if comes_first and not is_normalised and name in _REARRANGE:
        return _rearranged(trace, name, args[1:], kwargs, result)
    if not isinstance(result, Tensor) or not result.is_floating_point():
        return []
    keeps_shape = result.shape == trace.tensor.shape
    if is_normalised and not keeps_shape:
        return []
    is_idle_dropout = name == "dropout" and kwargs.get("training") is False
    if comes_first and (name in _KEEP_ORDER or is_idle_dropout):
        return [_reshaped(trace, result)]
    if is_normalised or not keeps_shape:
        return []
    if comes_first and name == "log_softmax":
        axis = args[1] if len(args) > 1 else kwargs.get("dim")
        if axis is None and result.ndim != 2:
            return []
        axis = 1 if axis is None else axis % result.ndim
        return [Trace(result, trace.places, trace.slopes, axis)]
    slope = _slope(name, args, kwargs, result, comes_first)
    if slope is None:
        return []
    if not isinstance(slope, Tensor) and slope == 1:
        return [Trace(result, trace.places, trace.slopes)]
    slopes = to_float64(torch.ones_like(result)) if trace.slopes is None else trace.slopes
    return [Trace(result, trace.places, slopes * slope)]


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
    places = None if trace.places is None else trace.places.reshape(result.shape).to(result.device)
    slopes = None if trace.slopes is None else trace.slopes.reshape(result.shape)
    return Trace(result, places, slopes, trace.log_softmax_axis)


def _rearranged(trace: Trace, name: str, args: Args, kwargs: Kwargs, result: object) -> list[Trace]:
    """Move the places and the slopes just as the step moved the entries."""

    def alike(values: Tensor) -> list[Tensor]:
        if "getitem" in name:
            return [values[args[0]]]
        return tensors_in([getattr(values, name)(*args, **kwargs)])

    results = tensors_in([result])
    places = alike(trace.all_places())
    slopes = [None] * len(results) if trace.slopes is None else alike(trace.slopes)
    return [Trace(*parts) for parts in zip(results, places, slopes, strict=True)]


def _slope(
    name: str, args: Args, kwargs: Kwargs, result: Tensor, comes_first: bool
) -> Tensor | float | None:
    """The derivative of an elementwise step in its traced argument; None for an unknown step."""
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
    if name == "masked_fill" and len(args) == 3:
        return to_float64(~args[1])
    return None
