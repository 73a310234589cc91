"""Rules for the gains of the norm layers: each multiplies the normalised input."""

import torch.nn.functional as F

from ....support.devices import widen
from .elementwise import channelwise, select_channels, trailing
from .reducer import LayerCall, NoRule, Reducer


def layer_gain(call: LayerCall) -> Reducer:
    """The rule for the weight of `F.layer_norm`."""
    inputs = widen(call.arguments["input"])
    return trailing(call, F.layer_norm(inputs, call.part.shape, eps=_eps(call)))


def rms_gain(call: LayerCall) -> Reducer:
    """The rule for the weight of `F.rms_norm`."""
    inputs = call.arguments["input"]
    return trailing(call, F.rms_norm(inputs, call.part.shape, eps=call.arguments.get("eps")))


def group_gain(call: LayerCall) -> Reducer:
    """The rule for the weight of `F.group_norm`."""
    inputs = widen(call.arguments["input"])
    normalised = F.group_norm(inputs, call.arguments["num_groups"], eps=_eps(call))
    return channelwise(call, select_channels(call, normalised))


def instance_gain(call: LayerCall) -> Reducer:
    """The rule for the weight of `F.instance_norm`."""
    if not call.arguments.get("use_input_stats", True):
        return _with_running_statistics(call)
    inputs = select_channels(call, call.arguments["input"])
    return channelwise(call, F.instance_norm(inputs, eps=_eps(call)))


def batch_gain(call: LayerCall) -> Reducer:
    """The rule for the weight of `F.batch_norm`."""
    if call.arguments.get("training"):
        raise NoRule("its layer normalises by the batch's statistics")
    return _with_running_statistics(call)


def _eps(call: LayerCall) -> float:
    return call.arguments.get("eps", 1e-5)


def _with_running_statistics(call: LayerCall) -> Reducer:
    inputs = select_channels(call, call.arguments["input"])
    mean, variance = (
        widen(call.part.pick(call.arguments[name])).reshape(-1, *[1] * (inputs.ndim - 2))
        for name in ("running_mean", "running_var")
    )
    return channelwise(call, (inputs - mean) * (variance + _eps(call)).rsqrt())
