"""Which of torch's operations a call ran, to tell a fast path from the route that replaces it.

A fast path gives the same values as that route, so only the work that it saves shows that it ran.
"""

import math
import weakref
from dataclasses import dataclass
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_PRODUCTS = {"mm", "bmm", "addmm", "addmm_", "baddbmm", "baddbmm_"}


@dataclass(frozen=True)
class Operation:
    name: str
    inputs: list  # empty tensors with the arguments' shapes, strides and dtypes
    allocated: int  # elements in the largest new tensor

    @property
    def multiplications(self):
        if self.name not in _PRODUCTS:
            return 0
        left, right = self.inputs[-2:]
        return math.prod(left.shape) * right.shape[-1]


class Operations(TorchDispatchMode):
    """Records the operations inside its block, those of backward passes too."""

    def __init__(self):
        super().__init__()
        self.ran = []
        self.peak = 0  # the most elements that new tensors held at one time
        self._held = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        given = _tensors([*args, *(kwargs or {}).values()])
        aliased = any(each.alias_info for each in func._schema.returns)
        aliased |= func is torch.ops.aten._unsafe_view.default  # whose schema does not say so
        made = [] if aliased else _tensors(result if isinstance(result, tuple | list) else [result])
        inputs = [
            torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta") for t in given
        ]
        largest = max((tensor.numel() for tensor in made), default=0)
        self.ran.append(Operation(func.overloadpacket.__name__, inputs, largest))
        for tensor in made:
            self._hold(tensor.numel())
            weakref.finalize(tensor.untyped_storage(), self._hold, -tensor.numel())
        return result

    def _hold(self, elements):
        self._held += elements
        self.peak = max(self.peak, self._held)

    def named(self, *names):
        return [each for each in self.ran if each.name in names]

    @property
    def multiplications(self):
        """In all matrix products together."""
        return sum(each.multiplications for each in self.ran)

    @property
    def largest(self):
        """The elements of the largest tensor that was made."""
        return max(each.allocated for each in self.ran)


def recorded(function, *args, **kwargs):
    """The call's result, and its operations."""
    with Operations() as operations:
        return function(*args, **kwargs), operations


def unwatched():
    """A block whose fits keep no activations, so that all their operations are the curvature's."""
    return patch("subnetlap.fitting.watching.choose_layers", return_value=None)


def _tensors(values):
    return [v for v in values if isinstance(v, torch.Tensor) and v.layout == torch.strided]
