"""The torch function mode through which a sandbox sees all that a forward pass does."""

import contextlib
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

from torch.overrides import TorchFunctionMode

from ..support.torch_internals import function_modes, set_function_modes

# A torch function, and the arguments of one call of it, as a function mode is handed them.
TorchFunction = Callable[..., Any]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Handler = Callable[[TorchFunction, Args, Kwargs], Any]

T = TypeVar("T")


class _Interceptor(TorchFunctionMode):
    """Hands every torch function to a handler.

    Being active also keeps transformers off their fused path, which gives other outputs.
    """

    def __init__(self, handler: Handler) -> None:
        super().__init__()
        self.handler: Handler | None = handler

    def __torch_function__(
        self, func: TorchFunction, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        if self.handler is None:
            return func(*args, **(kwargs or {}))
        return self.handler(func, args, kwargs or {})


def intercepting(handler: Handler, function: Callable[[], T]) -> T:
    """Call `function`, with `handler` called in place of every torch function.

    Torch takes a mode off its stack and puts it back around each function, and an interrupt can
    fall anywhere in that. So the stack is set to what it was, rather than popped.
    """
    before = function_modes()
    mode = _Interceptor(handler)
    try:
        set_function_modes([*before, mode])
        return function()
    except BaseException as error:
        _finish_abandoned_contexts(error)
        raise
    finally:
        mode.handler = None
        try:
            set_function_modes(before)
        except KeyboardInterrupt:
            set_function_modes(before)
            raise


def _finish_abandoned_contexts(error: BaseException) -> None:
    """Close contexts that were interrupted halfway, which would put our mode back later."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_globals is vars(contextlib):
            generator = getattr(frame.f_locals.get("self"), "gen", None)
            if generator is not None and not generator.gi_running:
                generator.close()
