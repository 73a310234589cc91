"""Quicker convolutions and BatchNorm, for passes long enough to repay rearranging the weights.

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

_CONVOLUTION = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
_NORM = ("input", "running_mean", "running_var", "weight", "bias", "training", "momentum", "eps")


class Shortcuts:
    """A `Handler` that takes the quicker way for float32 images and constant weights."""

    def __init__(self, sandbox: Sandbox, room: int) -> None:
        self._room = room  # bytes left for rearranged weights
        self._constants = {id(t): t for t in (*sandbox.constants, *sandbox.buffers.values())}
        self._rearranged: dict[Hashable, Tensor] = {}
        self._kernel_bytes = sum(w.nbytes for w in sandbox.constants if _suits(w) and _is_wide(w))

    def repaid_by(self, work: int) -> bool:
        """Whether they are worth setting up, for passes through `work` bytes of activations."""
        set_up = 0 if self._rearranged else self._kernel_bytes // 2 + _TRIAL_BYTES
        return self._kernel_bytes > 0 and work > set_up

    def __call__(self, func: TorchFunction, args: Args, kwargs: Kwargs) -> Any:
        if func is not F.conv2d and func is not F.batch_norm:
            return with_wide_linear(func, args, kwargs)
        parameters = _CONVOLUTION if func is F.conv2d else _NORM
        named = dict(zip(parameters, args, strict=False)) | kwargs
        x = named.pop("input")
        weights = [value for value in named.values() if isinstance(value, Tensor)]
        result = None
        if _suits(x) and all(id(w) in self._constants and w.dtype == x.dtype for w in weights):
            result = self._convolve(x, **named) if func is F.conv2d else _normalise(x, named)
        return func(*args, **kwargs) if result is None else result

    def _convolve(
        self, x: Tensor, weight: Tensor, bias: Tensor | None = None, **options: Any
    ) -> Tensor | None:
        if not _is_wide(weight) or isinstance(options.get("padding"), str):
            return None
        if options.get("groups", 1) == 1 and x.shape[2:].numel() <= weight.shape[2:].numel():
            product = self._as_product(x, weight, options)
            if product is not None:
                return (product if bias is None else product + bias).permute(0, 3, 1, 2)
        layout = torch.channels_last
        if id(weight) not in self._rearranged:
            if not self._takes_room(weight.nbytes):
                return None
            empty = torch.empty_like(weight, memory_format=layout)
            self._rearranged[id(weight)] = empty.copy_(weight)
        kernel = self._rearranged[id(weight)]
        return F.conv2d(x.contiguous(memory_format=layout), kernel, bias, **options)

    def _as_product(self, x: Tensor, weight: Tensor, options: Kwargs) -> Tensor | None:
        """On a map no larger than the kernel, a matrix skips the weights that meet padding."""
        key = (id(weight), x.shape[1:], str(options))
        if key not in self._rearranged:
            pixels = _pixels_read(x.shape[2:], weight, options)
            if not self._takes_room(x[0].nbytes * pixels.shape[:2].numel() * len(weight)):
                return None
            self._rearranged[key] = _as_matrix(weight, pixels, x.shape[2:].numel())
        matrix = self._rearranged[key]
        product = x.permute(0, 2, 3, 1).flatten(1) @ matrix.flatten(0, 2).T
        return product.view(len(x), *matrix.shape[:3])

    def _takes_room(self, size: int) -> bool:
        fits = size <= self._room
        if fits:
            self._room -= size
        return fits


def _normalise(x: Tensor, named: Kwargs) -> Tensor | None:
    """Eval-mode BatchNorm as one multiply-add, whose backward pass needs no saved input."""
    if named.get("training"):
        return None
    scale = (named["running_var"] + named.get("eps", 1e-5)).rsqrt()
    if named.get("weight") is not None:
        scale = scale * named["weight"]
    offset = -named["running_mean"] * scale
    if named.get("bias") is not None:
        offset = offset + named["bias"]
    return torch.addcmul(offset[:, None, None], x, scale[:, None, None])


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
