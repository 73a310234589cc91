"""Convolutions on tiny maps as matrix products, for passes long enough to repay the matrices.

These shortcuts change the activations' memory order, which a model's `.view` may not survive. So
the planner tries them on two examples first.
"""

from collections.abc import Hashable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import cpu
from ..model.interceptor import Args, Kwargs, TorchFunction
from ..model.sandbox import Sandbox
from .wide_linear import with_wide_linear

# Narrower convolutions are quicker as they are: by their outputs, or if the inputs are as wide.
_LEAST_OUTPUTS = 32
_LEAST_INPUTS_AND_OUTPUTS = 16
_TRIAL_BYTES = 2**23

_PARAMETERS = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")


class Shortcuts:
    """A `Handler` that takes the quicker way for float32 images and constant weights."""

    def __init__(self, sandbox: Sandbox, room: int) -> None:
        self._room = room  # bytes left for the convolutions' matrices
        self._constants = {id(t): t for t in (*sandbox.constants, *sandbox.buffers.values())}
        self._matrices: dict[Hashable, Tensor] = {}
        self._kernel_bytes = sum(w.nbytes for w in sandbox.constants if _suits(w) and _is_wide(w))

    def repaid_by(self, work: int) -> bool:
        """Whether they are worth setting up, for passes through `work` bytes of activations."""
        set_up = 0 if self._matrices else self._kernel_bytes // 2 + _TRIAL_BYTES
        return self._kernel_bytes > 0 and work > set_up

    def __call__(self, func: TorchFunction, args: Args, kwargs: Kwargs) -> Any:
        if func is not F.conv2d:
            return with_wide_linear(func, args, kwargs)
        named = dict(zip(_PARAMETERS, args, strict=False)) | kwargs
        x = named.pop("input")
        weights = [value for value in named.values() if isinstance(value, Tensor)]
        result = None
        if _suits(x) and all(id(w) in self._constants and w.dtype == x.dtype for w in weights):
            result = self._convolve(x, **named)
        return func(*args, **kwargs) if result is None else result

    def _convolve(
        self, x: Tensor, weight: Tensor, bias: Tensor | None = None, **options: Any
    ) -> Tensor | None:
        """On a map no larger than the kernel, a matrix skips the weights that meet padding."""
        is_plain = options.get("groups", 1) == 1 and not isinstance(options.get("padding"), str)
        if not (is_plain and _is_wide(weight)) or x.shape[2:].numel() > weight.shape[2:].numel():
            return None
        key = (id(weight), x.shape[1:], str(options))
        if key not in self._matrices:
            pixels = _pixels_read(x.shape[2:], weight, options)
            size = x[0].nbytes * pixels.shape[:2].numel() * len(weight)
            if size > self._room:
                return None
            self._room -= size
            self._matrices[key] = _as_matrix(weight, pixels, x.shape[2:].numel())
        matrix = self._matrices[key]
        product = x.permute(0, 2, 3, 1).flatten(1) @ matrix.flatten(0, 2).T
        product = product.view(len(x), *matrix.shape[:3])
        return (product if bias is None else product + bias).permute(0, 3, 1, 2)


def _suits(tensor: Tensor) -> bool:
    return tensor.ndim == 4 and tensor.dtype == torch.float32 and cpu.tuning_applies(tensor.device)


def _is_wide(weight: Tensor) -> bool:
    return len(weight) >= _LEAST_OUTPUTS or min(weight.shape[:2]) >= _LEAST_INPUTS_AND_OUTPUTS


def _pixels_read(size: torch.Size, weight: Tensor, options: Kwargs) -> Tensor:
    """(*output size, kernel entries): the pixel that each entry reads, from 1, or 0 for padding."""
    kernel = weight.shape[2:]
    numbers = torch.arange(1, size.numel() + 1, dtype=torch.float64, device=weight.device)
    one_hot = torch.eye(kernel.numel(), dtype=torch.float64, device=weight.device)
    pixels = F.conv2d(numbers.view(1, *size), one_hot.view(-1, 1, *kernel), **options)
    return pixels.movedim(0, 2).round().long()


def _as_matrix(weight: Tensor, pixels: Tensor, pixel_count: int) -> Tensor:
    """(*output size, outputs, pixels × inputs)."""
    entries = weight.flatten(2)
    matrix = weight.new_zeros(*pixels.shape[:2], len(weight), pixel_count, weight.shape[1])
    for row, column, entry in pixels.nonzero().tolist():
        matrix[row, column, :, int(pixels[row, column, entry]) - 1] = entries[..., entry]
    return matrix.flatten(3)
