"""The `loop` engine: plain autograd, example by example. It works wherever training does."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import cpu
from ...cpu.pages import mostly_zeros
from ...data.batches import Batch
from ...model.interceptor import Args, Handler, Kwargs, TorchFunction
from ...model.sandbox import Sandbox
from ...subnet import TensorPart
from ...support.devices import at_least_float32, widen
from ...support.forecast import paced
from ..directions import Directions
from ..guards.graph import read_graph
from ..rows import Block, Dense
from .taps import new_slot, read_slots, tap

_LARGE_TABLE = 2**20


def loop_rows(
    sandbox: Sandbox,
    batch: Batch,
    parts: Sequence[TensorPart],
    directions: Directions,
    create_graph: bool,
) -> dict[int, Block]:
    """The blocks, by position, of the parts that some example's output depends on."""
    replacements, slots = tapped_weights(sandbox, parts)
    rows: dict[int, Tensor] = {}
    with sandbox.weights(replacements):
        for example in paced(range(len(batch))):
            one = slice(example, example + 1)
            outputs = sandbox.run(batch[one])
            read_graph(outputs)  # refuses what even plain autograd gets wrong
            readings = read_slots(
                outputs, slots, directions.examples(one), create_graph=create_graph
            )
            for index, reading in readings.items():
                if index not in rows:
                    rows[index] = reading.new_zeros(len(batch), *reading.shape)
                rows[index][example] = reading
    return {parts[index].position: Dense(values) for index, values in rows.items()}


def tapped_weights(
    sandbox: Sandbox, parts: Sequence[TensorPart]
) -> tuple[dict[int, Tensor], list[Tensor]]:
    """Tap the weights, so that whole gradients are cut to the selected entries as they arrive.

    Returns the tapped weights by position, and a slot for each part.
    """
    replacements = {}
    slots = []
    for part in parts:
        weight = sandbox.constants[part.position]
        slots.append(new_slot((part.count,), at_least_float32(weight.dtype), weight.device))
        replacements[part.position] = tap(weight, partial(_selected, part), slots[-1:])
    return replacements, slots


def sparse_lookups(tables: Iterable[Tensor]) -> Handler | None:
    """A handler that gives large tables a gradient of only the rows looked up, to save memory."""
    large = {id(t) for t in tables if t.numel() >= _LARGE_TABLE and cpu.tuning_applies(t.device)}

    def handler(func: TorchFunction, args: Args, kwargs: Kwargs) -> Any:
        if func is F.embedding and id(args[1]) in large and not kwargs["scale_grad_by_freq"]:
            kwargs = kwargs | {"sparse": True}
        return func(*args, **kwargs)

    return handler if large else None


def _selected(part: TensorPart, gradient: Tensor) -> list[Tensor]:
    if gradient.is_sparse and gradient.sparse_dim() == 1 and part.entries is not None:
        gradient = gradient.coalesce()
        stored = gradient.indices()[0]
        if len(stored):
            rows, *columns = part.coordinates
            places = torch.searchsorted(stored, rows).clamp(max=len(stored) - 1)
            values = gradient.values()[(places, *columns)]
            return [widen(values.masked_fill(stored[places] != rows, 0))]
    if gradient.is_sparse and gradient.is_cpu and not gradient.requires_grad:
        gradient = mostly_zeros(gradient.shape, gradient.dtype, gradient.device).add_(gradient)
    if gradient.layout != torch.strided:
        gradient = gradient.to_dense()
    return [widen(part.pick(gradient.reshape(-1)))]
