"""The precision and the covariance times a user's vectors, and the penalty that they give."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import SubnetlapError
from ..model.unwrapping import innermost
from ..posterior.state import FitState
from ..subnet import Subnet, assemble, bind, parameter_shapes, parts_of
from ..support import budget
from ..support.devices import at_least_float32, convert, send
from ..support.forecast import paced
from ..support.numbers import host_values
from ..types import Numbers

# A symmetric matrix, as its product with vectors (n, S) in float64.
Matmul = Callable[[Tensor], Tensor]

_COPIES = 8  # of a vector, that a structure's product may hold


def times(state: FitState, v: Numbers, memory_limit: int, *, inverse: bool) -> Tensor:
    """Ω or its `inverse` times a user's vectors (..., S), on their device and differentiable."""
    vectors = v if isinstance(v, Tensor) else host_values("v", v)
    size = len(state.subnet)
    if vectors.shape[-1:] != (size,) or vectors.is_complex():
        raise SubnetlapError(
            f"v must be real and shaped (..., {size}), with the subnet's weights on its last axis; "
            f"got {vectors.dtype} of shape {tuple(vectors.shape)}."
        )
    covariance = state.covariance
    matmul = covariance.matmul if inverse else covariance.precision_matmul
    at_once = max(1, budget.VECTORS.of(memory_limit) // (8 * _COPIES * size))
    dtype = at_least_float32(vectors.dtype) if vectors.is_floating_point() else torch.float64

    def in_blocks(stack: Tensor) -> Tensor:
        result = torch.empty(stack.shape, dtype=dtype, device=stack.device)
        for start in paced(range(0, len(stack), at_once)):
            block = convert(stack[start : start + at_once], covariance.device, torch.float64)
            result[start : start + at_once] = convert(matmul(block), stack.device, dtype)
        return result

    return _SymmetricProduct.apply(vectors.reshape(-1, size), in_blocks).reshape(vectors.shape)


def penalty(state: FitState, model: nn.Module) -> Tensor:
    """½ (θ − μ)ᵀ Ω (θ − μ) at the model's present weights θ, a scalar that is differentiable."""
    covariance = state.covariance
    weights = _selected_tensors(state.subnet, model)
    parts = parts_of(state.subnet)
    entries = [part.pick(weight.reshape(-1)) for part, weight in zip(parts, weights, strict=True)]
    theta = assemble(parts, [convert(each, covariance.device, torch.float64) for each in entries])
    offset = theta - send(state.mean, covariance.device)
    value = _HalfQuadraticForm.apply(offset, covariance.precision_matmul)
    return convert(value, weights[0].device, at_least_float32(weights[0].dtype))


def _selected_tensors(subnet: Subnet, model: nn.Module) -> Sequence[Tensor]:
    """The subnet's tensors in a model that may have gained others, such as a new task's head."""
    shapes = parameter_shapes(model)
    parts = parts_of(subnet)
    for module in model, innermost(model):
        by_name = dict(module.named_parameters())
        if all(part.name in by_name and by_name[part.name].shape == part.shape for part in parts):
            return [by_name[part.name] for part in parts]
    with suppress(SubnetlapError):  # under other names, all the parameters must be alike
        weights = list(model.parameters())
        return [weights[part.position] for part in parts_of(bind(subnet, model))]
    lacking = next(part for part in parts if (part.name, part.shape) not in shapes)
    raise SubnetlapError(
        f"The posterior covers {lacking.name}, but this model has no parameter of that name "
        f"and of shape {lacking.shape}. Pass the fitted model or a copy of it, and leave any layer "
        "that you replace out of the subnet."
    )


class _SymmetricProduct(torch.autograd.Function):
    """A symmetric matrix is its own derivative, so no graph is kept of how it was applied."""

    @staticmethod
    def forward(ctx: Any, vectors: Tensor, matmul: Matmul) -> Tensor:
        ctx.matmul = matmul
        with torch.inference_mode(False):  # as decompositions that are made now will be kept
            return matmul(vectors.detach())

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor, None]:
        return _SymmetricProduct.apply(slope, ctx.matmul), None


class _HalfQuadraticForm(torch.autograd.Function):
    """½ vᵀ A v for one vector, whose value and gradient share one product."""

    @staticmethod
    def forward(ctx: Any, vector: Tensor, matmul: Matmul) -> Tensor:
        product = _SymmetricProduct.apply(vector, matmul)
        ctx.matmul = matmul
        ctx.save_for_backward(vector, product)
        return vector @ product / 2

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor, None]:
        vector, product = ctx.saved_tensors
        if torch.is_grad_enabled():  # a second derivative is wanted
            product = _SymmetricProduct.apply(vector, ctx.matmul)
        return slope * product, None
