"""Following a layer's results to the model's outputs, to know that it really is the last layer.

Few models return those results untouched. They squeeze them, pick a token, rescale them, or take a
log-softmax. Such steps are followed; after any other, the layer is not known to be last.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...jacobians.engines.provenance import CONVERSIONS, FACTORIES
from ...support.devices import to_float64
from .products import Product

_KEEP_ORDER = {
    *("view", "view_as", "reshape", "reshape_as", "squeeze", "unsqueeze", "flatten", "unflatten"),
    *("contiguous", "clone", "to", "type_as", "float", "double", "half", "cpu"),
}
_REARRANGE = {
    *("__getitem__", "getitem", "select", "narrow", "index_select", "gather", "take_along_dim"),
    *("permute", "transpose", "movedim", "swapaxes", "t", "flip", "split", "chunk", "unbind"),
}
_ARITHMETIC = {
    **dict.fromkeys(("add", "__add__", "__radd__", "__iadd__", "add_"), "add"),
    **dict.fromkeys(("sub", "__sub__", "__isub__", "sub_"), "sub"),
    **dict.fromkeys(("rsub", "__rsub__"), "rsub"),
    **dict.fromkeys(("mul", "__mul__", "__rmul__", "__imul__", "mul_"), "mul"),
    **dict.fromkeys(("div", "__truediv__", "__itruediv__", "div_", "true_divide"), "div"),
}
_SLOPES: dict[str, Callable[[Tensor], Tensor]] = {  # from the function's result
    "tanh": lambda y: 1 - y.square(),
    "sigmoid": lambda y: y * (1 - y),
    "exp": lambda y: y,
    "relu": lambda y: (y > 0).to(y.dtype),
}
_SLOPES |= {f"{name}_": slope for name, slope in _SLOPES.items()}
_IN_PLACE = ("__setitem__", "setitem", "__iadd__", "__isub__", "__imul__", "__itruediv__")


class Trace(NamedTuple):
    """A tensor whose entries each depend on one of the layer's results. All have one shape."""

    tensor: Tensor
    places: Tensor | None = None  # row × units + unit of that result; None for 0, 1, 2, ...
    slopes: Tensor | None = None  # the derivative in it, in float64; None for 1
    normalised: int | None = None  # the axis of a log-softmax that came after all of that

    @property
    def is_untouched(self) -> bool:
        """But for its shape, and anything added."""
        return self.places is None and self.slopes is None and self.normalised is None

    def all_places(self) -> Tensor:
        if self.places is not None:
            return self.places
        return torch.arange(self.tensor.numel(), device=self.tensor.device).view(self.tensor.shape)


class Tail:
    """Sees each torch function of one forward pass. `selected` are tensors of the layer."""

    def __init__(self, selected: Sequence[Tensor]) -> None:
        self.selected = selected
        self.product: Product | None = None
        self.rows: Tensor | None = None  # a copy of `Product.rows`
        self.is_curved = False  # whether the steps so far include one that is not affine
        self.fault = ""
        self._traces: list[Trace] = []
        self._derived: list[Tensor] = []  # all that depends on the layer, traced or not
        self._stopped_by = ""

    def see(
        self,
        name: str,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        result: Any,
        product: Product | None,
    ) -> None:
        if isinstance(result, (bool, int, torch.Size)):
            return
        given = _tensors((*args, *kwargs.values()) if kwargs else args)
        if name in CONVERSIONS or name in FACTORIES:  # `x.to(weight)` reads no weight
            given = given[:1] if name in CONVERSIONS else given[1:]
        if not (own := _among(given, self.selected)) and not self._derived:
            return
        in_place = name in _IN_PLACE or (name[-1:] == "_" and name[-2:] != "__")
        in_place = in_place or "out" in kwargs or kwargs.get("inplace") is True
        if not ((results := _tensors((result,))) or in_place):
            return
        if own and not self._starts(name, own, given, result, product):
            self.fault = f"its weights are also used by {name}"
        elif not own and self._derived and (derived := _among(given, self._derived)):
            traces = self._followed(name, args, kwargs, result, derived)
            if not traces:
                self._stopped_by = self._stopped_by or name
            if in_place:  # which changes all views of it too
                self._traces = []
                results = [*results, *given[:1]]
            self._traces += traces
            self._derived += results

    def trace_of(self, outputs: Tensor) -> Trace | None:
        """None, with a `fault`, if the layer does not give these outputs."""
        trace = self._trace(outputs)
        if self.product is None:
            self.fault = self.fault or "it is not called as a Linear or a convolution"
        elif trace is None:
            self.fault = self.fault or f"{self._stopped_by or 'another layer'} comes after it"
        return None if self.fault else trace

    def _starts(
        self, name: str, own: list[Tensor], given: list[Tensor], result: Any, new: Product | None
    ) -> bool:
        """With the layer's one product, or with a bias that is added to that at once."""
        old = self.product
        if old is None and new is not None and new.gives_result and "groups" not in new.options:
            units = result.shape[1 if new.is_convolution else -1]
            bias_fits = new.bias is None or new.bias.shape == (units,)
            if not bias_fits or any(each is new.inputs for each in own):
                return False
            places = None
            if new.is_convolution:
                places = Trace(result.movedim(1, -1)).all_places().movedim(-1, 1)
            self.product, self.rows = new, new.rows().clone()
            self._traces, self._derived = [Trace(result, places)], [result]
            return True
        if old is None or old.bias is not None or old.is_convolution or len(given) != 2:
            return False
        untouched = len(self._derived) == 1 and bool(_among(given, self._derived))
        if _ARITHMETIC.get(name) != "add" or not untouched or own[0].shape != result.shape[-1:]:
            return False
        self.product = old._replace(bias=own[0])
        self._traces, self._derived = [Trace(result)], [*self._derived, result]
        return True

    def _trace(self, tensor: Any) -> Trace | None:
        for trace in self._traces[::-1]:
            if trace.tensor is tensor:
                return trace
        return None

    def _followed(
        self,
        name: str,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        result: Any,
        derived: list[Tensor],
    ) -> list[Trace]:
        trace = self._trace(derived[0])
        if trace is None or len(derived) > 1 or not args or result is None:
            return []
        if isinstance(result, Tensor) and not result.is_floating_point():
            return []
        first, kind = args[0] is trace.tensor, _ARITHMETIC.get(name)
        idle_dropout = name == "dropout" and kwargs.get("training") is False
        if first and (name in _KEEP_ORDER or idle_dropout):
            return _reshaped(trace, result)
        if trace.normalised is not None:
            return []
        if first and name in _REARRANGE:
            return _rearranged(trace, name, args[1:], kwargs, result)
        self.is_curved = self.is_curved or name in ("log_softmax", "softplus") or name in _SLOPES
        if first and name == "log_softmax":
            axis = args[1] if len(args) > 1 else kwargs.get("dim")
            axis = 1 if axis is None and result.ndim == 2 else axis
            return (
                []
                if axis is None
                else [trace._replace(tensor=result, normalised=axis % result.ndim)]
            )
        if not isinstance(result, Tensor) or result.shape != trace.tensor.shape:
            return []
        if kind is not None and len(args) == 2 and not kwargs and (first or kind != "div"):
            return [_sloped(trace, result, _slope(kind, first, args[1] if first else args[0]))]
        if name in ("neg", "__neg__", "neg_"):
            return [_sloped(trace, result, -1.0)]
        if first and name in _SLOPES:
            return [_sloped(trace, result, _SLOPES[name](to_float64(result)))]
        if first and name == "softplus" and tuple(args[1:]) in ((), (1, 20)) and not kwargs:
            return [_sloped(trace, result, to_float64(trace.tensor.sigmoid()))]
        if first and name == "masked_fill" and len(args) == 3:
            return [_sloped(trace, result, to_float64(~args[1]))]
        return []


def _reshaped(trace: Trace, result: Tensor) -> list[Trace]:
    if trace.normalised is not None and result.shape != trace.tensor.shape:
        return []
    places = None if trace.places is None else trace.places.reshape(result.shape).to(result.device)
    slopes = None if trace.slopes is None else trace.slopes.reshape(result.shape)
    return [Trace(result, places, slopes, trace.normalised)]


def _rearranged(
    trace: Trace, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any
) -> list[Trace]:
    def alike(values: Tensor) -> list[Tensor]:
        if "getitem" in name:
            return [values[args[0]]]
        return _tensors((getattr(values, name)(*args, **kwargs),))

    results = _tensors((result,))
    places = alike(trace.all_places())
    slopes = [None] * len(results) if trace.slopes is None else alike(trace.slopes)
    return [Trace(*each) for each in zip(results, places, slopes, strict=True)]


def _slope(kind: str, is_first: bool, other: Any) -> Tensor | float | None:
    """Of arithmetic with `other`; None for 1."""
    if kind not in ("mul", "div"):
        return -1.0 if kind == ("rsub" if is_first else "sub") else None
    factor: Tensor | float = to_float64(other) if isinstance(other, Tensor) else other
    return factor if kind == "mul" else 1 / factor


def _sloped(trace: Trace, result: Tensor, factor: Tensor | float | None) -> Trace:
    if factor is None:
        return trace._replace(tensor=result)
    slopes = to_float64(torch.ones_like(result)) if trace.slopes is None else trace.slopes
    return Trace(result, trace.places, slopes * factor)


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (tuple, list)):
            found += [item for item in value if isinstance(item, Tensor)]
    return found


def _among(tensors: Sequence[Tensor], known: Sequence[Tensor]) -> list[Tensor]:
    found = []
    for each in tensors:
        for other in known:
            if each is other:
                found.append(each)
                break
    return found
