"""Sparing a pass along draws the vocabulary's own Linear layer, whose logits would fill it.

Each way checks itself against logits `f` (examples, positions, k) that a plain pass gave for the
`classes` of that shape, and gives None where the model does anything else with the layer.
"""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from ...data.batches import Batch
from ...jacobians.differentiator import Session
from ...model.interceptor import Args, Kwargs, TorchFunction
from ...support.devices import convert_like, is_out_of_memory, widen
from ...support.pieces import slices


def plain_pass(session: Session, batch: Batch) -> tuple[Tensor, bool]:
    """The outputs, and whether they are all just what one Linear layer gave."""
    classes = session.output_shape(batch)[-1]
    seen: list[Tensor] = []

    def note_logits(func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
        result = func(*args, **kwargs)
        if _is_vocabulary_layer(func, args, kwargs, classes):
            seen[:] = [result.detach().clone()]  # the model may write to it
        return result

    outputs = session.sandbox.run(batch, note_logits).detach()
    return outputs, bool(seen) and torch.equal(outputs, convert_like(seen[0], outputs))


def changes_of_few(
    session: Session, batch: Batch, offsets: Tensor, f: Tensor, classes: Tensor
) -> list[Tensor] | None:
    """One block of changes (n, *classes.shape), from a layer narrowed to just those classes."""
    rows, places = classes.unique(return_inverse=True)

    def narrowed(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if bias is not None:
            bias = bias.index_select(0, rows.to(bias.device))
        return F.linear(inputs, weight.index_select(0, rows.to(weight.device)), bias)

    result = _with_stand_in(session, batch, offsets, narrowed)
    if result is None:
        return None
    logits, changes = result
    if logits.shape != (*classes.shape[:2], len(rows)):
        return None
    if not _agree(logits.gather(2, places), f, session.profile(batch).rounding):
        return None
    return [changes.gather(3, places.expand(len(offsets), -1, -1, -1))]


def changes_of_all(
    session: Session, batch: Batch, offsets: Tensor, f: Tensor, classes: Tensor
) -> Iterator[Tensor] | None:
    """Blocks of all logits' changes, from those of the inputs of a layer with no selected weight.

    The pass holds no logits, so many draws can share it. It is for outputs that `plain_pass` found
    to be the layer's own. A block lasts only until the next is asked for.
    """
    calls: list[tuple[Tensor, Tensor | None]] = []
    fixed = {id(None), *map(id, session.sandbox.constants)}

    def skipped(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if not fixed.issuperset([id(weight), id(bias)]):
            raise RuntimeError("the layer has a tangent of its own")
        calls.append((weight, bias))
        return inputs

    result = _with_stand_in(session, batch, offsets, skipped)
    if result is None or len(calls) != 1:
        return None
    inputs, changes = result
    weight, bias = calls[0]
    if inputs.shape != (*classes.shape[:2], weight.shape[1]) or weight.device != f.device:
        return None
    logits = (widen(weight[classes]) @ widen(inputs).unsqueeze(3)).squeeze(3)
    if bias is not None:
        logits = logits + bias[classes]
    if not _agree(logits, f, session.profile(batch).rounding):
        return None
    return _through_layer(changes.to(weight.dtype), weight.detach())


def _through_layer(changes: Tensor, weight: Tensor) -> Iterator[Tensor]:
    # One buffer serves all draws, as fresh memory of this size costs as much as the product.
    blocks = slices(len(changes), changes.shape[1:3].numel() * len(weight), weight.device)
    buffer = weight.new_empty(*changes[blocks[0]].shape[:3], len(weight))
    # It is taken at once, while the caller can still react to a lack of memory.
    return (torch.matmul(changes[at], weight.T, out=buffer[: len(changes[at])]) for at in blocks)


def _is_vocabulary_layer(func: TorchFunction, args: Args, kwargs: Kwargs, classes: int) -> bool:
    return func is F.linear and not kwargs and args[1].shape[:-1] == (classes,)


def _with_stand_in(
    session: Session, batch: Batch, offsets: Tensor, stand_in: Callable[..., Tensor]
) -> tuple[Tensor, Tensor] | None:
    """The outputs and their changes with the layer replaced, or None if the model objects."""
    classes = session.output_shape(batch)[-1]

    def substitute(func: TorchFunction, args: Args, kwargs: Kwargs) -> TorchFunction:
        return stand_in if _is_vocabulary_layer(func, args, kwargs, classes) else func

    try:
        outputs, changes = session.outputs_and_jvp(batch, offsets, substitute)
    except Exception as error:  # a model may object in any way
        if is_out_of_memory(error):
            raise
        return None
    return outputs.detach(), changes.detach()


def _agree(logits: Tensor, f: Tensor, rounding: float) -> bool:
    size = f.nan_to_num(0, 0, 0).abs().amax(dim=2, keepdim=True)
    is_near = (logits - f).abs() <= max(4 * rounding, rounding**0.5 / 10) * size
    return bool((is_near | (logits == f) | f.isnan()).all())
