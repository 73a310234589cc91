"""The `forward` engine: one Jacobian-vector product per weight, whatever the number of outputs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...data.batches import Batch
from ...model.interceptor import Args, Kwargs, TorchFunction
from ...model.isolation import quietly
from ...model.sandbox import Sandbox
from ...subnet import TensorPart
from ...support.forecast import paced
from ..directions import Directions
from ..rows import Dense
from .functional import run_with, selected_values, traceable
from .plain_norms import PLAIN_NORMS

# From a torch function and its arguments, to the function that is to run in its place.
Substitute = Callable[[TorchFunction, Args, Kwargs], TorchFunction]


def forward_rows(
    sandbox: Sandbox, batch: Batch, parts: Sequence[TensorPart], directions: Directions, width: int
) -> dict[int, Dense]:
    """The parts' blocks, by position, from `width` weights at a time."""
    blocks = {}
    for part in parts:
        entries = torch.arange(part.count, device=sandbox.constants[part.position].device)
        rows = []
        for together in paced(entries.split(width)):
            one_hot = together[:, None] == entries
            rows.append(directions.project(forward_mode(sandbox, batch, [part], [one_hot])[1]))
        blocks[part.position] = Dense(torch.cat(rows, dim=2))
    return blocks


def forward_mode(
    sandbox: Sandbox,
    batch: Batch,
    parts: Sequence[TensorPart],
    tangents: Sequence[Tensor],
    substitute: Substitute | None = None,
) -> tuple[Tensor, Tensor]:
    """The outputs (batch, ...) and J·t (n, batch, ...), for one (n, count) tangent per part."""
    values = tuple(value.clone() for value in selected_values(sandbox, parts))
    keeps_graph = any(tensor.requires_grad for tensor in batch.tensors)
    handler = partial(_as_in_reverse_mode, substitute, keeps_graph)

    def model(*entries: Tensor) -> Tensor:
        return run_with(sandbox, batch, parts, entries, handler)

    def along(*tangent: Tensor) -> tuple[Tensor, ...]:
        return tuple(torch.func.jvp(model, values, tangent)[:2])

    tangents = [t.to(v.dtype).to(v.device) for t, v in zip(tangents, values, strict=True)]
    with quietly(), sdpa_kernel(SDPBackend.MATH):
        outputs, products = torch.vmap(along, randomness="same")(*tangents)
    return outputs[0], products


def _as_in_reverse_mode(
    substitute: Substitute | None,
    keeps_graph: bool,
    func: TorchFunction,
    args: Args,
    kwargs: Kwargs,
) -> Any:
    """Forward mode ignores two things that stop a gradient: no_grad, and a padding row."""
    if substitute is not None:
        func = substitute(func, args, kwargs)
    if keeps_graph:
        func = PLAIN_NORMS.get(func, func)
    result = traceable(func, args, kwargs)
    if func is F.embedding and kwargs.get("padding_idx") is not None:
        padding = args[0] == kwargs["padding_idx"] % len(args[1])
        result = torch.where(padding.unsqueeze(-1), result.detach(), result)
    return result.detach() if isinstance(result, Tensor) and not torch.is_grad_enabled() else result
