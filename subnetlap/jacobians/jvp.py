"""Jacobian-vector products: what offsets of the selected weights add to the linearised outputs.

There are three routes, and `Session.jvp` picks one. Each takes offsets (n, S), and gives changes
(n, examples, *output shape).
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from enum import Enum, auto
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..data.batches import Batch
from ..errors import UnsupportedModelError
from ..model.sandbox import Sandbox
from ..subnet import TensorPart
from ..support import budget
from ..support.devices import CPU, convert_like, float64_device, is_out_of_memory, to_float64, widen
from ..support.randomness import signs
from .chunk import Chunk
from .engines.functional import run_with, selected_values
from .planning.sizes import RowRequest
from .products import times
from .rows import Rows


class Route(Enum):
    """A way to compute J·v."""

    FORWARD_MODE = auto()  # one pass, with a tangent for each offset
    ROWS = auto()  # a backward pass for each output, however many the offsets
    TWO_BACKWARD_PASSES = auto()  # for each offset, one backward pass through another


def split_offsets(sandbox: Sandbox, parts: Sequence[TensorPart], offsets: Tensor) -> list[Tensor]:
    """Cut offsets (n, S) into one (n, count) tensor for each part, of its weight's type."""
    is_double = offsets.dtype == torch.float64
    offsets = offsets.to(float64_device(sandbox.device) if is_double else sandbox.device)
    return [convert_like(offsets[:, p.columns], sandbox.constants[p.position]) for p in parts]


def by_rows(
    jacobian_chunks: Callable[[RowRequest], Iterable[Chunk]],
    parts: Sequence[TensorPart],
    offsets: Tensor,
    output_shape: Sequence[int],
    memory_limit: int,
) -> Tensor:
    """Multiply the Jacobian's rows by the offsets, chunk by chunk, in float64."""
    at_once = budget.DRAWS_IN_FLOAT64.of(memory_limit) // (8 * offsets.shape[1])
    blocks = offsets.split(max(1, at_once))
    # The rows of a whole Linear weight first give each of its units' response to each offset.
    units = [part.shape[0] for part in parts if part.count == part.size and len(part.shape) == 2]
    request = RowRequest(
        math.prod(output_shape),
        row_bytes=24 * len(offsets),
        example_bytes=16 * len(blocks[0]) * max(units, default=0),
    )
    changes = []
    for chunk in jacobian_chunks(request):
        changes.append(torch.cat([_times(rows, blocks) for rows in chunk.pieces()], dim=2))
        del chunk  # before the next one's rows are made
    return torch.cat(changes, dim=1).reshape(len(offsets), -1, *output_shape)


def _times(rows: Rows, blocks: Sequence[Tensor]) -> Tensor:
    """(n, examples, directions), from one tensor's rows and one block of offsets at a time."""
    total = torch.zeros((), dtype=torch.float64, device=float64_device(rows.device))
    for index, part in enumerate(rows.parts):
        alone = replace(part, columns=slice(0, part.count))
        single = replace(rows.of_tensors(index).materialised(), parts=[alone])
        columns = part.to(blocks[0].device).columns
        total = total + torch.cat([times(single, to_float64(b[:, columns])) for b in blocks])
    return total.unflatten(1, (rows.examples, -1))


def by_two_backward_passes(
    sandbox: Sandbox, batch: Batch, parts: Sequence[TensorPart], offsets: Tensor, rounding: float
) -> Tensor:
    """Differentiate a backward pass: Jᵀu is linear in u, and the slope of v·Jᵀu in u is J·v."""
    values = [value.clone().requires_grad_() for value in selected_values(sandbox, parts)]
    grad = partial(torch.autograd.grad, retain_graph=True, materialize_grads=True)
    changes = []
    try:
        with sdpa_kernel(SDPBackend.MATH):
            outputs = run_with(sandbox, batch, parts, values)
            u = convert_like(signs(0, 0, tuple(outputs.shape), CPU), outputs).requires_grad_()
            pulled = grad(outputs, values, u, create_graph=True)
        for tangent in zip(*split_offsets(sandbox, parts, offsets), strict=True):
            terms = [widen(a * b).to(u.device).sum() for a, b in zip(pulled, tangent, strict=True)]
            total = torch.stack(terms).sum()
            (change,) = grad(total, u)
            # A backward pass that hides from autograd would drop its share without a word.
            gap = (widen(change) * u).sum() - total
            if gap.abs() > 10 * rounding**0.5 * widen(change).norm():
                raise RuntimeError("a part of its backward pass is not differentiable")
            changes.append(change)
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        raise UnsupportedModelError(
            "Predicting over so large a vocabulary needs forward mode or a differentiable backward "
            f"pass, and this model has neither ({error}). Select weights that come after the "
            'operation at fault, or predict with link="sobol" and top_k.'
        ) from error
    return torch.stack(changes)
