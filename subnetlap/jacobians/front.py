"""The public functions that give a Jacobian, its Gramian, or the plan for them."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from ..data.batches import Batch
from ..data.reading import make_batch
from ..data.streams import nonempty
from ..model.output_reader import OutputLike
from ..subnet import Subnet
from ..support.memory import DEFAULT_MEMORY_LIMIT, require_memory
from ..types import Engine, Indices, Inputs
from .differentiator import Differentiator
from .planning.plan import Plan
from .planning.sizes import RowRequest
from .products import kernel
from .rows import Rows
from .session import Session


def jacobian(
    model: nn.Module,
    subnet: Subnet | Indices,
    x: Inputs,
    engine: Engine | Plan = "auto",
    *,
    output: OutputLike | None = None,
    memory_limit: int = DEFAULT_MEMORY_LIMIT,
) -> tuple[Tensor, Tensor]:
    """Each example's Jacobian in the selected weights θ, with the model in eval mode.

    Args:
        model: any module whose output for one example depends on that example alone.
        subnet: a `Subnet` of S weights, or their flat indices, or a boolean mask.
        x: a tensor or array, a tuple of positional arguments, or a mapping of keywords.
        engine: "auto" chooses for each tensor. An engine's name forces it on all of them, and a
            `Plan` skips the trials that it has been through.
        output: a key, an index or a function that gives f from the model's result, as for `fit`.
        memory_limit: bytes of working memory, beside the result.

    Returns:
        (J, f): the outputs f, and ∂f/∂θ shaped (*f.shape, S), in f's dtype and detached.

    Raises:
        UnsupportedModelError: if the model, or a forced engine, would give a wrong Jacobian.
        TooLargeError: if J does not fit in memory. `gramian` and `fit` never form it.

    >>> model, x = nn.Linear(3, 2), torch.randn(4, 3)
    >>> J, f = sl.jacobian(model, [0, 1, 2], x)  # the first row of the weight
    >>> J.shape, f.shape
    (torch.Size([4, 2, 3]), torch.Size([4, 2]))
    >>> torch.equal(J[:, 0], x)
    True
    """
    differentiator = Differentiator.of(model, subnet, engine, memory_limit, output)
    batch = differentiator.assign_roles(one_batch(x))
    with differentiator.open() as session:
        result = jacobian_in(session, batch)
    differentiator.warn_of_unused_tensors()
    differentiator.warn_of_detached_weights()
    return result


def plan(
    model: nn.Module,
    subnet: Subnet | Indices,
    x: Inputs,
    engine: Engine = "auto",
    *,
    output: OutputLike | None = None,
    memory_limit: int = DEFAULT_MEMORY_LIMIT,
) -> Plan:
    """The engine that `jacobian` would use for each selected tensor, and why.

    It takes `jacobian`'s arguments, and runs the engines' trials on two examples of `x`. A later
    batch that takes another path through the model can still move a tensor to a slower engine.

    >>> model = nn.Sequential(nn.Linear(3, 2, bias=False), nn.RNNCell(2, 2, bias=False))
    >>> plan = sl.plan(model, sl.Subnet.whole(model), torch.randn(4, 3))
    >>> plan.engines["0.weight"]
    'layerwise'
    >>> plan.reasons["1.weight_ih"].split("; ")[0]
    'not layerwise: no rule covers a use of it'
    """
    differentiator = Differentiator.of(model, subnet, engine, memory_limit, output)
    batch = differentiator.assign_roles(one_batch(x))
    with differentiator.open() as session:
        directions = math.prod(session.output_shape(batch))
        if batch.is_whole:
            session.whole.record(batch, directions)
        else:
            session.planner.plan(batch, RowRequest(directions))
    return differentiator.plan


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
    differentiator.warn_of_detached_weights()
    return result.reshape(*shapes[0], *shapes[1])


def one_batch(x: Inputs) -> Batch:
    """A public call's inputs as a detached batch. Refuses one with no examples."""
    return nonempty(make_batch(x).map(Tensor.detach))


def jacobian_in(session: Session, batch: Batch) -> tuple[Tensor, Tensor]:
    """What `jacobian` returns, from a session that is open already."""
    like = session.profile(batch).outputs
    count = like.shape[1:].numel()
    shape = (len(batch), count, len(session.subnet))
    cure = "Pass fewer examples, or a smaller subnet."
    require_memory(math.prod(shape) * like.element_size(), like.device, "The Jacobian", cure)
    result = like.new_empty(shape)
    outputs = []
    for chunk in session.jacobian_chunks(batch, RowRequest(count)):
        outputs.append(chunk.outputs)
        start = 0
        for rows in chunk.pieces():
            with torch.set_grad_enabled(session.differentiable):
                rows.write(result[chunk.place, start : start + rows.directions])
            start += rows.directions
    return result.reshape(len(batch), *like.shape[1:], shape[2]), torch.cat(outputs)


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
