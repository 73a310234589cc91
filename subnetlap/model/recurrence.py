"""Recurrent layers on a GPU: cuDNN's have no backward pass in eval mode, so they run without it.

cuDNN stays on for all else.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn

from ..support.devices import CPU
from ..support.torch_internals import PACK_SEQUENCE, script_is_recurrent
from .interceptor import Args, Handler, Kwargs, TorchFunction

T = TypeVar("T")

_RECURRENCES = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)


def keep_recurrent_layers_off_cudnn(modules: Sequence[nn.Module]) -> list[nn.Module]:
    """Change the eager layers, for a sandbox to undo, and return the scripts that hold one.

    TorchScript runs as one function, so all of such a script has to run without cuDNN.
    """
    for module in modules:
        if isinstance(module, nn.RNNBase):
            # Around the layer, as a checkpoint runs it again out of the sandbox's sight.
            vars(module)["forward"] = partial(_without_cudnn, module.forward)
            # With cuDNN on, this would move the weights into a buffer of its own.
            vars(module)["flatten_parameters"] = lambda: None
    return [m for m in modules if isinstance(m, torch.jit.ScriptModule) and script_is_recurrent(m)]


def call_without_cudnn(scripts: Sequence[nn.Module], call: Callable[[], Tensor]) -> Tensor:
    """Call the model with these scripts off cuDNN. Nothing else restores a script's attributes."""
    with ExitStack() as stack:
        for script in scripts:
            stack.callback(vars(script).update, forward=script.forward)
            vars(script)["forward"] = partial(_without_cudnn, script.forward)
        return call()


def route_recurrences(
    handler: Handler | None, func: TorchFunction, args: Args, kwargs: Kwargs
) -> object:
    """Pass a torch function on to `handler`, with cuDNN off if it is a recurrence."""
    if func is PACK_SEQUENCE and isinstance(args[1], Tensor):  # the lengths moved with the batch
        args = (args[0], args[1].to(CPU), *args[2:])
    call = partial(handler, func, args, kwargs) if handler else partial(func, *args, **kwargs)
    return _without_cudnn(call) if func in _RECURRENCES else call()


def _without_cudnn(function: Callable[..., T], /, *args: object, **kwargs: object) -> T:
    before = torch.backends.cudnn.enabled
    try:
        torch.backends.cudnn.enabled = False
        return function(*args, **kwargs)
    finally:
        torch.backends.cudnn.enabled = before
