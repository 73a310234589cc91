"""A forward pass whose `Tail` is checked against autograd, at the cost of one more last layer.

Only the layer's own weights require gradients, so the backward pass ends there. Tensors go by their
positions in `model.parameters()`.
"""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ...activations.watcher import Watcher
from ...data.batches import Batch
from ...jacobians.guards.graph import leaves_behind
from ...jacobians.outer import MatrixForm
from ...model.sandbox import Sandbox
from ...support.devices import CPU, convert_like, widen
from ...support.randomness import signs
from ...support.torch_internals import custom_function_of, nodes_behind
from .reading import Reading
from .steps import Trace
from .summary import tolerance
from .tail import LastLayerPass, NotLastLayer, Tail

_SEED = 3
_PERIOD = 10_007  # of the random signs; a prime, so that it lines up with no axis


class CheckedPass(NamedTuple):
    """What a pass showed of a last layer, with no autograd graph behind it."""

    shown: LastLayerPass
    form: MatrixForm
    weight: int | None  # the positions of these two, if they were among the selected
    bias: int | None
    is_affine: bool  # whether the outputs are, in the layer's weights
    watcher: Watcher | None


def checked_pass(
    sandbox: Sandbox,
    batch: Batch,
    selected: Collection[int],
    others: Collection[int] = (),
    watch: Callable[[Batch], Watcher] | None = None,
) -> CheckedPass:
    """Run a batch; or raise NotLastLayer, unless the `selected` tensors are a last layer's.

    The outputs must not depend on the `others`, such as another head's. `watch` makes a watcher
    for the pass.
    """
    leaves = {at: sandbox.constants[at].detach().requires_grad_() for at in (*selected, *others)}
    with sandbox.weights(leaves):
        reading = Reading([leaves[at] for at in selected], watch(batch) if watch else None)
        tail = reading.tail
        outputs = sandbox.run(batch.map(Tensor.detach), reading.handle)
        shown = tail.finish(outputs)
        if any(custom_function_of(node) for _, node in nodes_behind(outputs)):
            raise NotLastLayer("a step after it has a derivative of its own")
        reached = leaves_behind(outputs)
        if any(id(leaves[at]) in reached for at in others):
            raise NotLastLayer("the subnet spans several layers")
        if not outputs.requires_grad:
            raise NotLastLayer("it is called without gradients")
        if tail.has_steps:
            _require_autograds_gradient(tail, shown.trace, [leaves[at] for at in selected])
    assert tail.product is not None
    return CheckedPass(
        shown=LastLayerPass(shown.rows.detach(), shown.trace.detached()),
        form=tail.product.form,
        weight=_position_of(tail.product.weight, leaves),
        bias=_position_of(tail.product.bias, leaves),
        is_affine=not tail.is_curved,
        watcher=reading.watcher,
    )


def reaching(sandbox: Sandbox, batch: Batch, positions: Collection[int]) -> list[int]:
    """Those of these float tensors that the batch's outputs have a derivative in."""
    leaves = {at: sandbox.constants[at].detach().requires_grad_() for at in positions}
    with sandbox.weights(leaves):
        reached = set(leaves_behind(sandbox.run(batch)))
    return [position for position, leaf in leaves.items() if id(leaf) in reached]


def _position_of(tensor: Tensor | None, leaves: Mapping[int, Tensor]) -> int | None:
    return next((position for position, leaf in leaves.items() if leaf is tensor), None)


def _require_autograds_gradient(tail: Tail, trace: Trace, leaves: list[Tensor]) -> None:
    """Compare the gradients of one random sum of all outputs, in which any wrong entry shows."""
    assert tail.product is not None
    outputs = trace.tensor
    count = outputs.numel()
    period = convert_like(signs(_SEED, 0, (min(count, _PERIOD),), CPU), outputs)
    cotangent = period.repeat(count // _PERIOD + 1)[:count].view(outputs.shape)
    gradients = torch.autograd.grad(outputs, leaves, cotangent, materialize_grads=True)

    matrix = _traced_gradient(trace.detached(), cotangent)
    of_weight = tail.product.form.to_flat(matrix[None, :, :-1])
    errors = []
    for leaf, gradient in zip(leaves, gradients, strict=True):
        traced = of_weight if leaf is tail.product.weight else matrix[:, -1]
        errors.append(convert_like(gradient.flatten(), traced) - traced)
    if not bool(torch.cat(errors).norm() <= tolerance(tail.rounding) * matrix.norm()):
        raise NotLastLayer("a backward pass gives another derivative than its steps show")


def _traced_gradient(trace: Trace, cotangent: Tensor) -> Tensor:
    """The gradient (units, inputs + 1) of the outputs' sum with these weights, by the trace."""
    features = widen(trace.features)
    cotangent = convert_like(cotangent, features)
    if trace.log_softmax_axis is not None:
        shares = convert_like(trace.tensor, features).exp()
        cotangent = cotangent - shares * cotangent.sum(dim=trace.log_softmax_axis, keepdim=True)
    if trace.slopes is not None:
        cotangent = cotangent * convert_like(trace.slopes, features)
    if trace.places is not None:
        places = trace.places.flatten().to(features.device)
        zeros = features.new_zeros(len(features) * trace.units)
        cotangent = zeros.index_add(0, places, cotangent.flatten())
    elif trace.unit_axis is not None:
        cotangent = cotangent.movedim(trace.unit_axis, -1)
    return cotangent.reshape(-1, trace.units).T @ features
