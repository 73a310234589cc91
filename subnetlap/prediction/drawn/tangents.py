"""J·t for a few offsets t of the weights: the change of all logits, or of a few classes'."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...data.batches import Batch
from ...errors import UnsupportedModelError
from ...jacobians.differentiator import Session
from ...jacobians.engines.forward import as_in_reverse_mode, outputs_and_products
from ...jacobians.engines.functional import run_with, selected_values
from ...support.devices import CPU, convert_like, is_out_of_memory, widen
from ...support.randomness import signs

# In place of a Linear layer with as many outputs as there are classes: (inputs, weight, bias).
_Head = Callable[..., Tensor]


def plain_pass(session: Session, batch: Batch) -> tuple[Tensor, bool]:
    """The outputs, and whether they are all just what one Linear layer gave."""
    classes = session.output_shape(batch)[-1:]
    seen: list[Tensor] = []

    def route(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        if _is_head(func, args, kwargs, classes):
            seen[:] = [result.detach().clone()]  # the model may write to it
        return result

    outputs = session.sandbox.run(batch, route).detach()
    return outputs, bool(seen) and torch.equal(outputs, convert_like(seen[0], outputs))


def by_forward_mode(
    session: Session, batch: Batch, offsets: Tensor, head: _Head = F.linear
) -> tuple[Tensor, Tensor]:
    """The outputs (examples, ...) and their changes (n, examples, ...), for offsets (n, S)."""
    classes, tangents = session.output_shape(batch)[-1:], _tangents(session, offsets)

    def route(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_head = _is_head(func, args, kwargs, classes)
        return as_in_reverse_mode(head if is_head else func, args, kwargs)

    outputs, changes = outputs_and_products(session.sandbox, batch, session.parts, tangents, route)
    return outputs.detach(), changes.detach()


def by_narrowed_head(
    session: Session, batch: Batch, offsets: Tensor, f: Tensor, classes: Tensor
) -> Tensor | None:
    """(n, *classes.shape) without the other classes' logits, or None if the model objects.

    `f` holds the logits of `classes` (examples, positions, k). Getting them back shows that the
    narrowed layer was the head, and that what follows it treats each class alone.
    """
    rows, places = classes.unique(return_inverse=True)

    def narrowed(inputs: Tensor, *weights: Tensor | None) -> Tensor:
        few: Any = (a if a is None else a.index_select(0, rows.to(a.device)) for a in weights)
        return F.linear(inputs, *few)

    found = _attempt(session, batch, offsets, narrowed)
    if found is None or found[0].shape != (*classes.shape[:2], len(rows)):
        return None
    if not _agree(found[0].gather(2, places), f, session.profile(batch).rounding):
        return None
    return found[1].gather(3, places.expand(len(offsets), -1, -1, -1))


def before_fixed_head(
    session: Session, batch: Batch, offsets: Tensor, f: Tensor, classes: Tensor
) -> tuple[Tensor, Tensor] | None:
    """The changes (n, examples, positions, d) of the head's inputs, and its weight (classes, d).

    The pass holds no logits, so many draws can share it. It is for outputs that `plain_pass` found
    to be the head's own. None if the head has a selected weight, or if what follows it changes
    these stand-ins, which the logits `f` at `classes` show.
    """
    seen: list[tuple[Tensor | None, ...]] = []
    fixed = {id(None), *map(id, session.sandbox.constants)}

    def skipped(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if not fixed.issuperset(map(id, (weight, bias))):
            raise RuntimeError("the head has a tangent of its own")
        seen.append((weight, bias))
        return inputs

    found = _attempt(session, batch, offsets, skipped)
    if found is None or len(seen) != 1 or (weight := seen[0][0]) is None:
        return None
    if found[0].shape != (*classes.shape[:2], weight.shape[1]) or weight.device != f.device:
        return None
    logits = (widen(weight[classes]) @ widen(found[0]).unsqueeze(3)).squeeze(3)
    logits = logits if (bias := seen[0][1]) is None else logits + bias[classes]
    return (found[1], weight) if _agree(logits, f, session.profile(batch).rounding) else None


def _is_head(
    func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], classes: Sequence[int]
) -> bool:
    return func is F.linear and not kwargs and args[1].shape[:-1] == classes


def _attempt(
    session: Session, batch: Batch, offsets: Tensor, head: _Head
) -> tuple[Tensor, Tensor] | None:
    try:
        return by_forward_mode(session, batch, offsets, head)
    except Exception as error:  # a model may object in any way
        if is_out_of_memory(error):
            raise
        return None


def _agree(found: Tensor, f: Tensor, rounding: float) -> bool:
    size = f.nan_to_num(0, 0, 0).abs().amax(dim=2, keepdim=True)
    is_near = (found - f).abs() <= max(4 * rounding, rounding**0.5 / 10) * size
    return bool((is_near | (found == f) | f.isnan()).all())


def by_two_backward_passes(session: Session, batch: Batch, offsets: Tensor) -> Tensor:
    """(n, examples, ...) without forward mode: Jᵀu is linear in u, and its slope along t is J·t."""
    sandbox, parts, changes = session.sandbox, session.parts, []
    values = [value.clone().requires_grad_() for value in selected_values(sandbox, parts)]
    how: Any = {"retain_graph": True, "materialize_grads": True}
    try:
        with sdpa_kernel(SDPBackend.MATH):
            outputs = run_with(sandbox, batch, parts, values)
            u = convert_like(signs(0, 0, tuple(outputs.shape), CPU), outputs)
            pulled = torch.autograd.grad(
                outputs, values, u.requires_grad_(), create_graph=True, **how
            )
        for tangent in zip(*_tangents(session, offsets), strict=True):
            terms = [widen(a * b).to(u.device) for a, b in zip(pulled, tangent, strict=True)]
            total = torch.stack([each.sum() for each in terms]).sum()
            changes.append(torch.autograd.grad(total, u, **how)[0])
            # A backward pass that hides from autograd would drop its share without a word.
            gap, size = (widen(changes[-1]) * u).sum() - total, widen(changes[-1]).norm()
            if bool(gap.abs() > 10 * session.profile(batch).rounding ** 0.5 * size):
                raise RuntimeError("a part of its backward pass is not differentiable")
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        raise UnsupportedModelError(
            "Predicting over so large a vocabulary needs forward mode or a differentiable backward "
            f"pass, and this model has neither ({error}). Select weights that come after the "
            'operation at fault, or predict with link="sobol" and top_k.'
        ) from error
    return torch.stack(changes)


def _tangents(session: Session, offsets: Tensor) -> list[Tensor]:
    offsets, weights = offsets.to(session.sandbox.device), session.sandbox.constants
    return [convert_like(offsets[:, p.columns], weights[p.position]) for p in session.parts]
