"""A wide Linear layer with constant weights, run through oneDNN.

Its backward pass leaves out the positions that have no cotangent. Those are a batch's padding, and
in a classifier's last block all but the token that is read.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import cpu
from ..model.interceptor import Args, Kwargs, TorchFunction
from ..support.torch_internals import in_forward_mode, in_function_transform
from .products import linear

NODE = "_WideLinear"  # how the name of its node in an autograd graph begins

_LEAST_WEIGHTS = 2**17  # for which a look at the cotangent is cheap beside the product
_MOST_NONZERO = 0.85  # share of the positions, above which gathering them costs what it saves


def with_wide_linear(func: TorchFunction, args: Args, kwargs: Kwargs) -> Any:
    """Run a torch function, by the quicker way if it is such a layer. This is a `Handler`."""
    if func is F.linear and not kwargs and _is_wide(*args):
        inputs, weight, bias = (*args, None)[:3]
        return _WideLinear.apply(inputs, weight, bias)
    return func(*args, **kwargs)


def _is_wide(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    if weight.numel() < _LEAST_WEIGHTS or weight.ndim != 2 or inputs.ndim < 2:
        return False
    if in_function_transform() or in_forward_mode() or torch.is_autocast_enabled("cpu"):
        return False
    if not all(_is_plain(t, inputs.dtype) for t in (inputs, weight, bias) if t is not None):
        return False
    if bias is not None and (bias.requires_grad or bias.shape != weight.shape[:1]):
        return False
    # For other inputs torch saves other tensors, which a checkpoint would miss.
    fits = inputs.is_contiguous() and inputs.numel() > 0 and inputs.shape[-1] == weight.shape[1]
    return fits and not weight.requires_grad


def _is_plain(tensor: Tensor, dtype: torch.dtype) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    is_real = tensor.dtype == dtype and dtype.is_floating_point
    is_stock = type(tensor) in (Tensor, torch.nn.Parameter)
    return is_stock and is_dense and is_real and cpu.tuning_applies(tensor.device)


class _WideLinear(torch.autograd.Function):
    """`F.linear`, with a gradient for the inputs alone."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight.t())  # as torch's own does, which a checkpoint relies on
        outputs = linear(inputs.flatten(0, -2), weight, bias).view(*inputs.shape[:-1], -1)
        return outputs.detach()  # no view, so it may be changed in place

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None, None]:
        (transposed,) = ctx.saved_tensors
        if in_function_transform() or torch.is_grad_enabled():  # a zero may have a derivative
            return F.linear(cotangent, transposed), None, None
        gradient = _linear_of_nonzero_rows(cotangent.flatten(0, -2), transposed)
        return gradient.view(*cotangent.shape[:-1], -1), None, None


def _linear_of_nonzero_rows(rows: Tensor, weight: Tensor) -> Tensor:
    most = _MOST_NONZERO * len(rows)
    # Nearly every nonzero row shows in its first entry, which settles a batch with no padding.
    if rows[:, 0].count_nonzero() <= most:
        nonzero = ((rows.amax(dim=1) != 0) | (rows.amin(dim=1) != 0)).nonzero().flatten()
        if len(nonzero) <= most:
            product = linear(rows.index_select(0, nonzero), weight)
            return rows.new_zeros(len(rows), len(weight)).index_copy_(0, nonzero, product)
    return linear(rows, weight)
