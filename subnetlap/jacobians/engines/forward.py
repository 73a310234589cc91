"""The `forward` engine: one Jacobian-vector product per weight, whatever the number of outputs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...data.batches import Batch
from ...model.isolation import quietly
from ...model.sandbox import Handler, Sandbox
from ...subnet import TensorPart
from ..directions import Directions
from .functional import run_with, selected_values, traceable

# From a torch function and its arguments, to the function that is to run in its place.
Substitute = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Callable[..., Any]]


def forward_mode(
    sandbox: Sandbox,
    batch: Batch,
    parts: Sequence[TensorPart],
    tangents: Sequence[Tensor],
    substitute: Substitute | None = None,
) -> tuple[Tensor, Tensor]:
    """The outputs (batch, ...) and J·t (n, batch, ...), for one (n, count) tangent per part."""

    def handler(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        func = substitute(func, args, kwargs) if substitute else func
        return as_in_reverse_mode(func, args, kwargs)

    return outputs_and_products(sandbox, batch, parts, tangents, handler)


def jacobian_vector_products(
    sandbox: Sandbox, batch: Batch, parts: Sequence[TensorPart], tangents: Sequence[Tensor]
) -> Tensor:
    """J t, shaped (n, batch, ...), for n tangents given as one (n, count) tensor per part."""
    return outputs_and_products(sandbox, batch, parts, tangents, as_in_reverse_mode)[1]


def outputs_and_products(
    sandbox: Sandbox,
    batch: Batch,
    parts: Sequence[TensorPart],
    tangents: Sequence[Tensor],
    handler: Handler,
) -> tuple[Tensor, Tensor]:
    """The outputs (batch, ...) too. `handler` must run each function `as_in_reverse_mode`."""
    values = tuple(value.clone() for value in selected_values(sandbox, parts))

    def model(*entries: Tensor) -> Tensor:
        return run_with(sandbox, batch, parts, entries, handler)

    def along(*tangent: Tensor) -> tuple[Tensor, ...]:
        return tuple(torch.func.jvp(model, values, tangent)[:2])

    tangents = [
        t.to(value.dtype).to(value.device) for t, value in zip(tangents, values, strict=True)
    ]
    with quietly(), sdpa_kernel(SDPBackend.MATH):
        outputs, products = torch.vmap(along, randomness="same")(*tangents)
    return outputs[0], products


def forward_rows(
    sandbox: Sandbox, batch: Batch, part: TensorPart, directions: Directions, width: int
) -> Tensor:
    """(batch, K, count), from `width` weights at a time."""
    device = sandbox.constants[part.position].device
    entries = torch.arange(part.count, device=device)
    units = (block[:, None] == entries for block in entries.split(width))
    return torch.cat(
        [directions.project(jacobian_vector_products(sandbox, batch, [part], [t])) for t in units],
        dim=2,
    )


def as_in_reverse_mode(
    func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Forward mode ignores two things that stop a gradient: no_grad, and a padding row."""
    result = traceable(func, args, kwargs)
    if func is F.embedding and kwargs.get("padding_idx") is not None:
        padding = args[0] == kwargs["padding_idx"] % len(args[1])
        result = torch.where(padding.unsqueeze(-1), result.detach(), result)
    return result.detach() if isinstance(result, Tensor) and not torch.is_grad_enabled() else result
