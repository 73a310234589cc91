"""A thread's torch modes, of which the user's data code and ours each have their own.

A generator that yields inside `torch.no_grad()` leaves that mode on for whoever reads it, and
expects to find it on when it is resumed.
"""

import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch.overrides import TorchFunctionMode

from .lock import released
from .torch_internals import function_modes, set_function_modes

_AUTOCAST_DEVICES = tuple(
    kind for kind in ("cpu", "cuda", "mps", "xpu") if torch.amp.is_autocast_available(kind)
)

T = TypeVar("T")


@dataclass(frozen=True)
class _Modes:
    """Torch's thread-local settings at one moment."""

    inference: bool
    grad: bool
    autocast: tuple[tuple[bool, torch.dtype], ...]
    functions: list[TorchFunctionMode]

    @classmethod
    def current(cls) -> "_Modes":
        """Read this thread's modes."""
        autocast = tuple(
            (torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind))
            for kind in _AUTOCAST_DEVICES
        )
        inference = torch.is_inference_mode_enabled()
        return cls(inference, torch.is_grad_enabled(), autocast, function_modes())

    def call(self, function: Callable[[], T]) -> T:
        """Call `function` in these modes, and go back to the present ones."""
        before = _Modes.current()
        try:
            with torch.inference_mode(self.inference):
                self.set_all_but_inference()
                return function()
        finally:
            before.set_all_but_inference()

    def set_all_but_inference(self) -> None:
        set_function_modes(self.functions)
        torch.set_grad_enabled(self.grad)
        for kind, (enabled, dtype) in zip(_AUTOCAST_DEVICES, self.autocast, strict=True):
            torch.set_autocast_enabled(kind, enabled)
            torch.set_autocast_dtype(kind, dtype)


class _ThreadState(threading.local):
    """Has, in each thread, the modes that the outermost `own_modes` found."""

    callers_modes: _Modes | None = None


_THREAD = _ThreadState()


@contextmanager
def own_modes() -> Iterator[None]:
    """Turn gradients on, and inference mode and autocast off, except for the user's data code."""
    before = _Modes.current()
    outermost = _THREAD.callers_modes is None
    autocast = tuple((False, dtype) for _, dtype in before.autocast)
    try:
        if outermost:
            _THREAD.callers_modes = before
        with torch.inference_mode(False):
            replace(before, grad=True, autocast=autocast).set_all_but_inference()
            yield
    finally:
        if outermost:
            _THREAD.callers_modes = None
        # A generator that holds this context may be closed when other function modes are on.
        replace(before, functions=function_modes()).set_all_but_inference()


def read_as_the_user(
    open_items: Callable[[], Iterator[Any]], adapt: Callable[[Any], Any] = lambda item: item
) -> Iterator[Any]:
    """Yield the adapted items, each made as by the user's loop: in their modes, with no lock."""
    first = modes = _THREAD.callers_modes or _Modes.current()

    def noting_modes(function: Callable[[], T]) -> T:
        nonlocal modes
        try:
            return function()
        finally:
            modes = _Modes.current()

    def users_turn(function: Callable[[], T]) -> T:
        with released():
            return modes.call(lambda: noting_modes(function))

    items = users_turn(open_items)
    adapted = map(adapt, items)
    end = object()
    try:
        while True:
            item = users_turn(lambda: next(adapted, end))
            if item is end:
                return
            yield item
    finally:
        if modes != first and isinstance(items, Generator):
            modes.call(items.close)  # or it would leave its modes whenever it is collected
