"""Telling padded positions from real ones, however a model masks them.

A position is padding if no target depends on it, which one backward pass shows. A ReLU that is off
or a pooling that took another position also stops a gradient, but makes no padding. So that pass
runs with such gates open.

`max`, `topk` and `where` are not opened, so only the positions that they take count. In a plain
stack of layers with flat outputs, every position of a labelled example counts.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import Node

from ...model.interceptor import TorchFunction
from ...support import torch_internals as internals
from ...support.devices import send
from ..directions import Directions
from ..guards.graph import OUR_NODES

_MASKED = -5e3  # below it, a pooling's input has had a mask of −1e4 or less added
_AVERAGE_POOLS: dict[int, tuple[TorchFunction, TorchFunction]] = {
    2: (F.adaptive_avg_pool2d, F.avg_pool2d),
    3: (F.adaptive_avg_pool3d, F.avg_pool3d),
}

# A node's hook gets the gradients below it (of its inputs) and above it (of its outputs).
_Gradients = tuple[Tensor | None, ...]


def may_mask(outputs: Tensor) -> bool:
    """Whether the graph may mask positions, as a plain stack of layers cannot."""
    stock = (*internals.UNMASKING_NODES, *internals.GATE_NODES, *internals.MAX_POOL_NODES)
    plain = (*stock, *OUR_NODES)
    return not all(name.startswith(plain) for name, _ in internals.nodes_behind(outputs))


def observed(directions: Directions) -> Tensor:
    """Whether any direction touches an output, (batch, positions, 1, width)."""
    return (directions.vectors != 0).any(dim=2, keepdim=True)


def through_observed(directions: Directions) -> Directions:
    """One direction, of random sizes so that nothing cancels, in all outputs that have a target."""
    touched = observed(directions)
    draws = np.random.default_rng(0).uniform(1, 2, touched.shape[1:])
    sizes = send(torch.from_numpy(draws).to(directions.vectors.dtype), touched.device)
    return Directions.spanning(touched * sizes, directions.layout)


@contextmanager
def gates_open(outputs: Tensor) -> Iterator[None]:
    """Within the block, ReLUs and max poolings behind the outputs let every gradient through."""
    with ExitStack() as stack:
        for name, node in internals.nodes_behind(outputs):
            if name.startswith(internals.GATE_NODES):
                stack.enter_context(node.register_hook(_let_through))
            elif name.startswith(internals.MAX_POOL_NODES):
                stack.enter_context(node.register_hook(partial(_as_average_pooling, name, node)))
        yield


def _let_through(below: _Gradients, above: _Gradients) -> _Gradients:
    same = below[0] is not None and above[0] is not None and below[0].shape == above[0].shape
    return (above[0], *below[1:]) if same else below


def _as_average_pooling(name: str, node: Node, below: _Gradients, above: _Gradients) -> _Gradients:
    """Hand a max pooling's cotangent to every unmasked input of its window."""
    if below[0] is None or above[0] is None:
        return below
    axes = 3 if "3D" in name else 2
    adaptive_pool, pool = _AVERAGE_POOLS[axes]
    with torch.enable_grad():
        source = torch.zeros_like(below[0], dtype=torch.float32, requires_grad=True)
        if name.startswith("Adaptive"):
            pooled = adaptive_pool(source, above[0].shape[-axes:])
        else:
            windows = internals.pooling_windows(node)
            if windows is None:
                return below
            pooled = pool(source, *windows)
        gradient = torch.autograd.grad(pooled, source, above[0].float())[0].to(below[0].dtype)
    return (gradient * (internals.pooled_input(node) > _MASKED),)
