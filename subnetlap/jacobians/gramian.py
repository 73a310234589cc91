"""The subnet's tangent kernel."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from ..data.batches import Batch
from ..model.output_reader import OutputLike
from ..subnet import Subnet
from ..support.memory import DEFAULT_MEMORY_LIMIT, require_memory
from ..types import Engine, Indices, Inputs
from .differentiator import Differentiator
from .front import one_batch
from .planning.plan import Plan
from .planning.sizes import RowRequest
from .products import kernel
from .rows import Rows
from .session import Session


def gramian(
    model: nn.Module,
    subnet: Subnet | Indices,
    x: Inputs,
    x2: Inputs | None = None,
    *,
    engine: Engine | Plan = "auto",
    output: OutputLike | None = None,
    memory_limit: int = DEFAULT_MEMORY_LIMIT,
) -> Tensor:
    """J(x) J(x2)ᵀ, the empirical neural tangent kernel of the selected weights.

    It is summed tensor by tensor, and no Jacobian in all S weights is formed. Without `x2` it is
    that of `x` with itself. The other arguments are those of `jacobian`.

    Returns:
        A tensor shaped (*f.shape, *f2.shape), for the outputs f at `x` and f2 at `x2`, in the
        model's dtype or at least float32.

    Example:
        >>> model, x = nn.Linear(3, 1, bias=False), torch.randn(4, 3)
        >>> K = sl.gramian(model, sl.Subnet.whole(model), x)
        >>> K.shape
        torch.Size([4, 1, 4, 1])
        >>> torch.allclose(K.squeeze(), x @ x.T, atol=1e-5)
        True
    """
    differentiator = Differentiator.of(model, subnet, engine, memory_limit, output)
    first = differentiator.assign_roles(one_batch(x))
    second = first if x2 is None else differentiator.assign_roles(one_batch(x2))
    with differentiator.open() as session:
        shapes = [(len(batch), *session.output_shape(batch)) for batch in (first, second)]
        height, width = map(math.prod, shapes)
        needed = height * width * session.dtype.itemsize
        require_memory(needed, session.device, "The Gramian", "Pass fewer examples.")
        result = torch.empty(height, width, dtype=session.dtype, device=session.device)
        for examples, numbers, rows in _pieces(session, first, height):
            # For a symmetric result, earlier examples are enough, and the mirror gives the rest.
            partners = second if x2 is not None else first[: examples.stop]
            if x2 is None and rows.directions == height // len(first):
                partners = first[: examples.start]
                result[numbers[:, None], numbers] = kernel(rows, rows, dtype=session.dtype)
            for _, other_numbers, other in _pieces(session, partners, width):
                result[numbers[:, None], other_numbers] = kernel(rows, other, dtype=session.dtype)
        if x2 is None:
            result.tril_()
            result += result.tril(-1).T
    differentiator.warn_of_unused_tensors()
    return result.reshape(*shapes[0], *shapes[1])


def _pieces(session: Session, batch: Batch, partners: int) -> Iterator[tuple[slice, Tensor, Rows]]:
    """The Jacobian's rows, with their examples and their numbers among all the batch's rows."""
    if not len(batch):
        return
    count = math.prod(session.output_shape(batch))
    numbers = torch.arange(len(batch) * count, device=session.device).view(len(batch), count)
    request = RowRequest(count, row_bytes=3 * session.dtype.itemsize * partners)
    for chunk in session.jacobian_chunks(batch, request):
        start = 0
        for rows in chunk.pieces():
            yield chunk.place, numbers[chunk.place, start : start + rows.directions].flatten(), rows
            start += rows.directions
