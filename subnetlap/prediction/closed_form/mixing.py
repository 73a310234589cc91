"""Steps after a last layer that mix its positions, as upsampling and pooling do.

Such a step is linear, and treats all units alike. So its results are those of the same layer on
other features, which are the layer's own after the same step.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ...model.interceptor import Args, Kwargs
from ...support.devices import convert_like, widen
from .steps import Trace

_BY_CHANNEL: dict[str, Callable[..., Tensor]] = {  # which keep axis 1, and mix along those after it
    "interpolate": F.interpolate,
    "avg_pool1d": F.avg_pool1d,
    "avg_pool2d": F.avg_pool2d,
    "avg_pool3d": F.avg_pool3d,
    "adaptive_avg_pool1d": F.adaptive_avg_pool1d,
    "adaptive_avg_pool2d": F.adaptive_avg_pool2d,
    "adaptive_avg_pool3d": F.adaptive_avg_pool3d,
}
_REDUCTIONS: dict[str, Callable[..., Tensor]] = {"mean": torch.mean, "sum": torch.sum}
MIXING = {**_BY_CHANNEL, **_REDUCTIONS}


def mixed(trace: Trace, name: str, args: Args, kwargs: Kwargs, result: object) -> list[Trace]:
    """The trace of the result of a step in `MIXING`, or none if it may mix the units too."""
    if args[0] is not trace.tensor or trace.log_softmax_axis is not None:
        return []
    if not isinstance(result, Tensor):
        return []
    axis = 1
    new_axis = 1
    if name in _REDUCTIONS:
        kept = _kept_axes(trace.tensor.ndim, args[1] if len(args) > 1 else kwargs.get("dim"))
        if not kept:
            return []
        axis = kept[-1] if trace.unit_axis is None else trace.unit_axis
        if axis not in kept:
            return []
        new_axis = axis if result.ndim == trace.tensor.ndim else kept.index(axis)
    if new_axis == 0 or not trace.tensor.shape[axis] == result.shape[new_axis] == trace.units:
        return []
    features = MIXING[name](_features_along(trace, axis), *args[1:], **kwargs)
    rows = features.movedim(new_axis, -1).reshape(-1, trace.features.shape[1])
    return [Trace.of_results(result, rows, new_axis)]


def _kept_axes(axes: int, reduced: int | list[int] | None) -> list[int]:
    """Those that a reduction leaves. Like None, an empty list stands for all."""
    listed = [reduced] if isinstance(reduced, int) else reduced
    if not listed:
        return []
    gone = [axis % axes for axis in listed]
    return [axis for axis in range(axes) if axis not in gone]


def _features_along(trace: Trace, axis: int) -> Tensor:
    """A tensor like the trace's, with each position's features in place of its units on `axis`.

    A traced program cannot raise. So they are NaN where that axis does not hold one row's units in
    their order, with one slope for all.
    """
    places = trace.all_places().movedim(axis, -1).to(trace.features.device)
    rows = places[..., 0] // trace.units
    units = torch.arange(trace.units, device=places.device)
    strays = places != rows.unsqueeze(-1) * trace.units + units
    features = widen(trace.features)[rows]
    if trace.slopes is not None:
        slopes = convert_like(trace.slopes.movedim(axis, -1), features)
        strays = strays | (slopes != slopes[..., :1])
        features = features * slopes[..., :1]
    return features.masked_fill(strays.any(dim=-1, keepdim=True), torch.nan).movedim(-1, axis)
