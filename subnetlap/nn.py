"""Layers whose outputs repeat over positions and groups, with true or local-learning derivatives.

Repeated tensors are shaped (batch, positions, groups, channels) and have stride 0 along axes 1 and
2. Forward mode may copy them, as torch stores a tangent with its primal's strides.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .errors import SubnetlapError, check_count
from .jacobians.engines.rules.registry import register_rule
from .support.torch_internals import in_forward_mode

__all__ = ["SpatialAvgGroupLinear", "repeated_dot"]

_Context = Any  # torch's annotations lack most of what an `autograd.Function` is handed


class SpatialAvgGroupLinear(nn.Module):
    """(batch, positions, groups, channels) -> (batch, positions, groups, out_features), repeated.

    It averages over positions and applies `weight` (out_features, groups × channels) and `bias`.
    With `local=True`, the output at (p, g) responds only to the input at (p, g), with the slope
    W_g / positions. That is no true derivative, so subnetlap refuses weights upstream of the
    layer. The derivatives in the layer's own weights are true either way.

    Warning:
        The output is an expanded view, so clone it before changing it in place.

    >>> layer = sl.nn.SpatialAvgGroupLinear(groups=2, channels=3, out_features=5)
    >>> y = layer(torch.randn(8, 4, 2, 3))
    >>> y.shape, y.stride()
    (torch.Size([8, 4, 2, 5]), (5, 0, 0, 1))
    """

    def __init__(
        self,
        groups: int,
        channels: int,
        out_features: int,
        bias: bool = True,
        *,
        local: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.groups = check_count("groups", groups)
        self.channels = check_count("channels", channels)
        self.out_features = check_count("out_features", out_features)
        self.local = local
        shape = (self.out_features, self.groups * self.channels)
        self.weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.bias = nn.Parameter(self.weight.new_empty(shape[0])) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the weight and the bias afresh, as `nn.Linear` does.

        >>> layer = sl.nn.SpatialAvgGroupLinear(2, 8, 5)
        >>> layer.reset_parameters()
        >>> bool(layer.weight.abs().max() <= 1 / 4)
        True
        """
        bound = 1 / math.sqrt(self.groups * self.channels)
        for weight in self.parameters():
            nn.init.uniform_(weight, -bound, bound)

    def forward(self, x: Tensor) -> Tensor:
        """The same vector at every position and group of an example.

        >>> layer, x = sl.nn.SpatialAvgGroupLinear(2, 3, 5), torch.randn(8, 4, 2, 3)
        >>> once = x.mean(dim=1).flatten(1) @ layer.weight.T + layer.bias
        >>> torch.allclose(layer(x)[:, 3, 1], once, atol=1e-5)
        True
        """
        if x.shape[2:] != (self.groups, self.channels):
            raise SubnetlapError(
                f"The input must have shape (batch, positions, {self.groups}, {self.channels}), "
                f"not {tuple(x.shape)}."
            )
        y = F.linear(_pooled(x.detach() if self.local else x), self.weight, self.bias)
        if not self.local:
            return y[:, None, None].expand(*x.shape[:3], -1)
        slopes = self.weight.detach().unflatten(1, x.shape[2:]) / x.shape[1]
        return _LocalRepeat.apply(y, _LocalInput.apply(x), slopes)

    def extra_repr(self) -> str:
        sizes = f"{self.groups}, {self.channels}, {self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, local={self.local}"


@register_rule(SpatialAvgGroupLinear)
def _rule(
    layer: nn.Module, name: str, inputs: tuple[Tensor, ...], cotangent: Tensor, indices: Tensor
) -> Tensor:
    delta = cotangent.sum(dim=(1, 2))
    if name == "bias":
        return delta[:, indices]
    pooled = _pooled(inputs[0])
    return delta[:, indices // pooled.shape[1]] * pooled[:, indices % pooled.shape[1]]


def repeated_dot(x: Tensor, matrix: Tensor, *, local: bool = False) -> Tensor:
    """`x @ matrix`, computed once for all repeats: (batch, positions, groups, D) × (D, K).

    An `x` that is not an expanded view is multiplied in full, so the result is always right. With
    `local=True` the matrix is a constant, and subnetlap refuses weights that it depends on.

    >>> x, matrix = torch.randn(8, 1, 1, 5).expand(8, 4, 2, 5), torch.randn(5, 3)
    >>> torch.allclose(sl.nn.repeated_dot(x, matrix), x @ matrix, atol=1e-5)
    True
    """
    if x.ndim != 4 or matrix.ndim != 2 or x.shape[3] != len(matrix):
        raise SubnetlapError(
            "repeated_dot takes shapes (batch, positions, groups, D) and (D, K), "
            f"not {tuple(x.shape)} and {tuple(matrix.shape)}."
        )
    return _RepeatedDot.apply(x, _Constant.apply(matrix) if local else matrix)


def _pooled(x: Tensor) -> Tensor:
    return x.mean(dim=1).flatten(1)


def _once(x: Tensor) -> Tensor:
    """A view with length 1 along each of the axes 1 and 2 that only repeats."""
    for axis in (1, 2):
        if x.stride(axis) == 0 and x.shape[axis] > 1:
            x = x.narrow(axis, 0, 1)
    return x


def _repeat(y: Tensor, like: Tensor) -> Tensor:
    repeated = y.expand(*like.shape[:3], -1)
    # In forward mode each repeat needs room for a tangent of its own.
    return repeated.contiguous() if in_forward_mode() else repeated


class _Function(torch.autograd.Function):
    """A function that torch.func can transform, and that by default saves nothing."""

    generate_vmap_rule = True

    @staticmethod
    def setup_context(ctx: _Context, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        pass


# The two marks below are nodes of their own, so that they enter a graph only when a weight
# upstream of them does, and the weights of the layer itself stay selectable.


class _LocalInput(_Function):
    """Passes on the input of a local layer, and marks it in the graph for the guards."""

    surrogate_reason = (
        "A selected weight (or an input to differentiate) lies upstream of a SpatialAvgGroupLinear "
        "with local=True, whose local-learning surrogate is not the true derivative; set the "
        "layer's local to False, or select only its own weights and later ones."
    )

    @staticmethod
    def forward(x: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: _Context, *cotangents: Tensor) -> Tensor:
        return cotangents[0]

    @staticmethod
    def jvp(ctx: _Context, *tangents: Tensor) -> Tensor:
        return tangents[0].view_as(tangents[0])


class _Constant(_Function):
    """Passes on a matrix with no derivative, and marks it in the graph for the guards."""

    surrogate_reason = (
        "A selected weight (or an input to differentiate) feeds the matrix of a repeated_dot with "
        "local=True, which treats that matrix as a constant, so this is not the true derivative; "
        "pass local=False, or leave that weight out."
    )

    @staticmethod
    def forward(matrix: Tensor) -> Tensor:
        return matrix.clone()

    @staticmethod
    def backward(ctx: _Context, *cotangents: Tensor) -> Tensor:
        return torch.zeros_like(cotangents[0])

    @staticmethod
    def jvp(ctx: _Context, *tangents: Tensor) -> Tensor:
        return torch.zeros_like(tangents[0])


class _LocalRepeat(_Function):
    """Repeats y (batch, out), and gives each (p, g) the `slopes` (out, groups, channels) in x."""

    @staticmethod
    def forward(y: Tensor, x: Tensor, slopes: Tensor) -> Tensor:
        return _repeat(y[:, None, None].clone(), x)

    @staticmethod
    def setup_context(ctx: _Context, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(inputs[2])
        ctx.save_for_forward(inputs[2])

    @staticmethod
    def backward(ctx: _Context, *cotangents: Tensor) -> tuple[Tensor, Tensor | None, None]:
        (cotangent,) = cotangents
        (slopes,) = ctx.saved_tensors
        local = None
        if ctx.needs_input_grad[1]:
            by_group = cotangent.transpose(1, 2) @ slopes.transpose(0, 1).to(cotangent)
            local = by_group.transpose(1, 2)
        return cotangent.sum(dim=(1, 2)), local, None

    @staticmethod
    def jvp(ctx: _Context, *tangents: Tensor) -> Tensor:
        dy, dx, _ = tangents
        (slopes,) = ctx.saved_tensors
        return dy[:, None, None] + (dx.transpose(1, 2) @ slopes.permute(1, 2, 0)).transpose(1, 2)


class _RepeatedDot(_Function):
    """Multiplies once, but keeps each repeat's derivative, which a local layer upstream needs."""

    @staticmethod
    def forward(x: Tensor, matrix: Tensor) -> Tensor:
        return _repeat(_once(x) @ matrix, x)

    @staticmethod
    def setup_context(ctx: _Context, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx: _Context, *cotangents: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (cotangent,) = cotangents
        x, matrix = ctx.saved_tensors
        in_x = in_matrix = None
        if ctx.needs_input_grad[0]:
            in_x = cotangent @ matrix.T.to(cotangent)
        if ctx.needs_input_grad[1]:
            # A backward pass that is differentiated in turn needs every repeat of x as well.
            rows = x if torch.is_grad_enabled() else _once(x)
            summed = cotangent.sum_to_size(*rows.shape[:3], cotangent.shape[3])
            summed = summed.reshape(-1, matrix.shape[1])  # `flatten` has no batching rule
            in_matrix = rows.reshape(-1, len(matrix)).T.to(summed) @ summed
        return in_x, in_matrix

    @staticmethod
    def jvp(ctx: _Context, *tangents: Tensor) -> Tensor:
        dx, dmatrix = tangents
        x, matrix = ctx.saved_tensors
        return dx @ matrix + x @ dmatrix
