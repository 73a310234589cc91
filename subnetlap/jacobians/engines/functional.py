"""The `functional` engine: reverse mode in the selected entries alone, mapped over the examples."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...data.batches import Batch
from ...model.interceptor import Args, Handler, Kwargs, TorchFunction
from ...model.isolation import quietly
from ...model.sandbox import Sandbox
from ...subnet import TensorPart
from ...support.devices import widen
from ..directions import Directions
from ..rows import Dense

DIRECTIONS_AT_ONCE = 4  # each holds a whole gradient of every touched tensor, for every example


def selected_values(sandbox: Sandbox, parts: Sequence[TensorPart]) -> list[Tensor]:
    """The selected weights, as one (count,) tensor per part."""
    return [part.pick(sandbox.constants[part.position].detach().reshape(-1)) for part in parts]


def run_with(
    sandbox: Sandbox,
    batch: Batch,
    parts: Sequence[TensorPart],
    values: Sequence[Tensor],
    handler: Handler | None = None,
) -> Tensor:
    """The outputs with `values`, one (count,) tensor per part, in place of the selected entries."""
    replacements = {
        part.position: part.put(sandbox.constants[part.position].detach(), entries)
        for part, entries in zip(parts, values, strict=True)
    }
    with sandbox.weights(replacements):
        return sandbox.run(batch, handler)


def traceable(func: TorchFunction, args: Args, kwargs: Kwargs) -> Any:
    """A handler that stops a model from setting `.data`, which would crash under torch.func."""
    if getattr(func, "__name__", "") == "__set__":
        raise RuntimeError("the model assigns to its weights, as module.to() in forward does")
    return func(*args, **kwargs)


def functional_rows(
    sandbox: Sandbox,
    batch: Batch,
    parts: Sequence[TensorPart],
    directions: Directions,
    outputs: Tensor,
) -> dict[int, Dense]:
    """The parts' blocks, by position, for a batch that gave these `outputs`."""
    if batch.lists and len(batch) > 1:
        raise RuntimeError("vmap cannot give each example its own item of a list")
    values = selected_values(sandbox, parts)
    template = batch[:1]

    def one_example(tensors: list[Tensor], cotangents: Tensor) -> tuple[Tensor, ...]:
        example = template.with_tensors([tensor.unsqueeze(0) for tensor in tensors])

        def model(*entries: Tensor) -> Tensor:
            return run_with(sandbox, example, parts, entries, traceable).reshape(outputs.shape[1:])

        backward = torch.func.vjp(model, *values)[1]
        if len(cotangents) == 1:  # a vmap of length 1 inside another confuses some of torch's rules
            return tuple(gradient.unsqueeze(0) for gradient in backward(cotangents[0]))
        return torch.vmap(backward, chunk_size=DIRECTIONS_AT_ONCE)(cotangents)

    each_example = torch.vmap(one_example, in_dims=(0, 1))
    with quietly(), sdpa_kernel(SDPBackend.MATH):
        rows = each_example(batch.tensors, directions.cotangents(outputs))
    if [block.shape for block in rows] != [(len(batch), len(directions), p.count) for p in parts]:
        raise RuntimeError("vmap returned rows of another shape")
    return {part.position: Dense(widen(block)) for part, block in zip(parts, rows, strict=True)}
