"""The public functions that give a Jacobian, or the plan for one."""

import math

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

    Example:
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

    Example:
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
