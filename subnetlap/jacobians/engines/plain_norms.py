"""Normalisations in elementary operations, for forward mode that is differentiated again.

The forward-mode formulas of torch's layer and instance norms take the mean and the deviation as
constants. Their tangents are right, but a gradient of those is wrong, and nothing says so. The
other two are right on a CPU in torch 2.14, but their fused kernels keep such statistics too.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ...model.interceptor import TorchFunction
from ...support.devices import widen


def _layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    standard = _standardised(input.flatten(-len(normalized_shape)), eps)
    return _affine(standard.reshape(input.shape), weight, bias)


def _rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    wide = widen(input)
    eps = torch.finfo(wide.dtype).eps if eps is None else eps
    squares = wide.square().mean(dim=tuple(range(-len(normalized_shape), 0)), keepdim=True)
    return _affine((wide * (squares + eps).rsqrt()).to(input.dtype), weight, bias=None)


def _group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Tensor:
    standard = _standardised(input.reshape(len(input), num_groups, -1), eps)
    channels_last = standard.reshape(input.shape).movedim(1, -1)
    return _affine(channels_last, weight, bias).movedim(-1, 1).contiguous()


def _instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if use_input_stats:
        return _group_norm(input, input.shape[1], weight, bias, eps)
    return F.instance_norm(input, running_mean, running_var, weight, bias, False, momentum, eps)


def _standardised(values: Tensor, eps: float) -> Tensor:
    """With a mean of 0 and a variance of 1 along the last axis."""
    centred = widen(values) - widen(values).mean(dim=-1, keepdim=True)
    variance = centred.square().mean(dim=-1, keepdim=True)
    return (centred * (variance + eps).rsqrt()).to(values.dtype)


def _affine(values: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    scaled = values if weight is None else values * weight
    return (scaled if bias is None else scaled + bias).to(values.dtype)


# Each takes the arguments of the function that it stands for.
PLAIN_NORMS: dict[TorchFunction, TorchFunction] = {
    F.layer_norm: _layer_norm,
    torch.layer_norm: _layer_norm,
    F.rms_norm: _rms_norm,
    torch.rms_norm: _rms_norm,
    F.group_norm: _group_norm,
    torch.group_norm: _group_norm,
    F.instance_norm: _instance_norm,
}
