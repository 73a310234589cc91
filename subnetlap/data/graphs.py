"""Inputs that cannot be cut: PyG's graphs, packed sequences, and other objects that hold tensors.

Whoever passes a graph has imported torch_geometric, so we never do.
"""

import sys
from collections.abc import Callable, Sequence
from copy import copy
from enum import Enum
from inspect import Parameter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from ..errors import SubnetlapError
from ..support.torch_internals import tree_flatten


class Split(Enum):
    """Which of a graph's labels count, by the name of its mask. Other data has no split."""

    TRAINING = "train_mask"
    VALIDATION = "val_mask"
    TEST = "test_mask"


MASKS = tuple(split.value for split in Split)
_NO_INPUTS = ("y", "batch_size")  # the second means one thing on a graph and another in a model


def is_graph(value: object) -> bool:
    module = sys.modules.get("torch_geometric.data.data")
    return module is not None and isinstance(value, module.BaseData)


def is_uncuttable(value: object) -> bool:
    return isinstance(value, PackedSequence) or is_graph(value)


def is_single_graph(value: object) -> bool:
    return is_graph(value) and not isinstance(value, sys.modules["torch_geometric.data"].Batch)


def graph_batch(graphs: Sequence[Any]) -> Any:
    return sys.modules["torch_geometric.data"].Batch.from_data_list(list(graphs))


def holds_tensors(value: object) -> bool:
    """Whether it is an object of the user's own class, with tensors for attributes."""
    if isinstance(value, Tensor | nn.Module | type):
        return False
    return any(isinstance(each, Tensor) for each in getattr(value, "__dict__", {}).values())


def with_tensors_mapped(value: Any, function: Callable[[Tensor], Tensor]) -> Any:
    """A copy of a graph, a packed sequence or an object that holds tensors; else the value."""

    def apply(each: Any) -> Any:
        return function(each) if isinstance(each, Tensor) else each

    if isinstance(value, PackedSequence):  # whose batch sizes must stay on the host
        return PackedSequence(function(value.data), value.batch_sizes, *map(apply, value[2:]))
    if is_graph(value):
        return copy(value).apply(apply)
    if holds_tensors(value):
        value = copy(value)
        vars(value).update({name: apply(each) for name, each in vars(value).items()})
    return value


def attribute(graph: Any, name: str) -> Any:
    """None where the graph has none."""
    try:
        value = getattr(graph, name)
    except (AttributeError, KeyError):
        return None
    return None if callable(value) else value


def as_arguments(
    graph: Any, parameters: Sequence[Parameter]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """The graph's attributes for a forward that names them; None if that takes the graph itself."""
    found = {p.name: attribute(graph, p.name) for p in parameters if p.name not in _NO_INPUTS}
    found = {name: value for name, value in found.items() if value is not None}
    required = [p.name for p in parameters if p.default is p.empty]
    if len(required) < 2 and (len(found) < 2 or parameters[0].name not in found):
        return None
    if "batch" in required and "batch" not in found and (nodes := attribute(graph, "num_nodes")):
        like = next((each for each in found.values() if isinstance(each, Tensor)), None)
        found["batch"] = torch.zeros(nodes, dtype=torch.long, device=getattr(like, "device", "cpu"))
    if missing := [name for name in required if name not in found]:
        raise SubnetlapError(
            f"The model's forward takes {missing[0]!r}, but the graph has only {graph.keys()}. Say "
            "how to call it, as in adapter=lambda graph: ((graph.x, graph.edge_index), graph.y)."
        )
    args = []
    for parameter in parameters:
        if parameter.name not in found or parameter.kind == parameter.KEYWORD_ONLY:
            break
        args.append(found.pop(parameter.name))
    return tuple(args), found


def seed_rows(graph: Any) -> int | None:
    """In a sampled neighbourhood, only so many nodes at the front have all their neighbours."""
    for store in graph.node_stores:
        if "input_id" in store and "batch_size" in store:
            return store["batch_size"]
    return None


def labels_in(graph: Any) -> Any:
    """Its `y`, or None."""
    return attribute(_labelled_part(graph), "y")


def has_split(graph: Any) -> bool:
    masks = (attribute(_labelled_part(graph), name) for name in MASKS)
    return seed_rows(graph) is None and any(mask is not None for mask in masks)


def labels_of(graph: Any, mask_name: str, number: int) -> tuple[Any, Tensor | None]:
    """Its `y`, and which rows of that count if it has a split of its own."""
    if (labels := labels_in(graph)) is None:
        raise SubnetlapError(
            f"The graph of batch {number} has no labels in .y, or has some for several types of "
            "node; pass (graph, targets), or adapter=lambda graph: (graph, ...)."
        )
    shapes = {each.shape[:1] for each in tree_flatten(labels)[0] if hasattr(each, "shape")}
    return labels, mask_of(graph, mask_name, shapes, number)


def mask_of(graph: Any, name: str, shapes: set[tuple[int, ...]], number: int) -> Tensor | None:
    """None for a graph that has no split. The mask must have each of `shapes`."""
    if not has_split(graph):
        return None
    mask = attribute(_labelled_part(graph), name)
    is_mask = isinstance(mask, Tensor) and mask.dtype == torch.bool and mask.ndim == 1
    if not is_mask or shapes - {mask.shape}:
        raise SubnetlapError(
            f"The graph of batch {number} has masks that split its labels, and this call reads "
            f"{name}, which must hold one boolean for each label. Set that, or pass "
            "(graph, labels) with −100 for each class label that is not to count."
        )
    return mask


def _labelled_part(graph: Any) -> Any:
    """The graph; or of one with several types of node, the only type that has labels or masks."""
    if attribute(graph, "y") is None:
        for names in ("y",), MASKS:
            if found := [s for s in graph.node_stores if any(name in s for name in names)]:
                return found[0] if len(found) == 1 else graph
    return graph
