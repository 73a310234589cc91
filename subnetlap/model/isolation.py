"""Leaving a user's model, and the flags of the process, exactly as they were."""

import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from ..support.lock import holding
from ..support.modes import own_modes
from ..support.torch_internals import (
    UNHELPFUL_WARNINGS,
    compiler_is_loaded,
    float32_precision,
    set_float32_precision,
)
from .inventory import Inventory, LatestInventory
from .snapshot import Snapshot

_BACKENDS = {"cpu": "mkldnn", "xpu": "mkldnn", "cuda": "cuda"}  # by device type
_REDUCED = ("tf32", "bf16")


@contextmanager
def exact_autograd(weights: Iterable[Tensor]) -> Iterator[None]:
    """Run eagerly, with gradients and at full precision, whatever the caller has set."""
    device_types = {device.type for device in {weight.device for weight in weights}}
    with own_modes(), holding(partial(_exact_flags, device_types)):
        yield


@contextmanager
def _exact_flags(device_types: Collection[str]) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(torch.jit.optimized_execution(False))
        if compiler_is_loaded():
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(full_float32(device_types))
        yield


@contextmanager
def full_float32(device_types: Collection[str]) -> Iterator[None]:
    """Allow no TF32 or bfloat16 inside float32 operations on these kinds of device.

    Reading a flag that is not set gives its parent's value, and writing that back would pin it. So
    the parent is set first, and a flag that then differs is known to be set.
    """
    with ExitStack() as stack:
        for backend in {_BACKENDS[kind] for kind in device_types if kind in _BACKENDS}:
            if not _reduced_operations(backend):
                continue
            stack.callback(set_float32_precision, backend, "all", _precision_set_on(backend))
            set_float32_precision(backend, "all", "ieee")
            for operation, precision in _reduced_operations(backend).items():
                stack.callback(set_float32_precision, backend, operation, precision)
                set_float32_precision(backend, operation, "ieee")
        yield


@contextmanager
def older_cudnn_flag_off() -> Iterator[None]:
    """Turn `cudnn.allow_tf32` off, as `cudnn.flags` fails unless it agrees with the newer flags.

    Setting it pins those, so it is a last resort, for a model whose own calls pin them anyway.
    """
    try:
        torch.backends.cudnn.allow_tf32 = False
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = True


def _reduced_operations(backend: str) -> dict[str, str]:
    flags = {name: float32_precision(backend, name) for name in ("matmul", "conv", "rnn")}
    return {name: precision for name, precision in flags.items() if precision in _REDUCED}


def _precision_set_on(backend: str) -> str:
    """The backend's flag itself, without what it inherits from the generic one."""
    inherited = float32_precision("generic", "all")
    try:
        set_float32_precision("generic", "all", "none")
        return float32_precision(backend, "all")
    finally:
        set_float32_precision("generic", "all", inherited)


class Loan:
    """A model that we may change. It is the user's again whenever the lock is given up."""

    def __init__(self, model: nn.Module, latest: LatestInventory) -> None:
        self.inventory: Inventory  # as the user last had it
        self._model = model
        self._latest = latest
        self._as_we_left_it: Snapshot | None = None

    @contextmanager
    def taken(self) -> Iterator[None]:
        """Put our changes to the model in force, and give the user's state back afterwards."""
        self.inventory = self._latest.of(self._model)
        try:
            if self._as_we_left_it is not None:
                self._as_we_left_it.restore()
            yield
        finally:
            try:
                self._as_we_left_it = Snapshot(self.inventory.snapshot.holdings)
            finally:
                self.inventory.snapshot.restore()


@contextmanager
def modules_restored(model: nn.Module, latest: LatestInventory | None = None) -> Iterator[Loan]:
    """Hold the lock, then give every module its attributes, tensors, hooks and mode back."""
    loan = Loan(model, latest or LatestInventory())
    with holding(loan.taken):
        yield loan


@contextmanager
def preserved(model: nn.Module) -> Iterator[None]:
    """Undo what foreign code does to the model's modes, attributes, hooks and gradients."""
    with modules_restored(model), ExitStack() as stack:
        for weight in model.parameters():
            stack.callback(setattr, weight, "grad", weight.grad)
            weight.grad = None
        yield


@contextmanager
def quietly() -> Iterator[None]:
    """Silence torch's notes on vmap's speed, which a user can do nothing about."""
    with warnings.catch_warnings():
        for message in UNHELPFUL_WARNINGS:
            warnings.filterwarnings("ignore", message=message)
        yield
