"""Inputs that cannot be cut: PyG's graphs, packed sequences, and other objects that hold tensors.

Whoever passes a graph has imported torch_geometric, so we never do.
"""

import sys
from collections.abc import Callable, Sequence
from copy import copy
from enum import Enum
from inspect import Parameter
from typing import TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from ..errors import SubnetlapError
from ..support.devices import CPU
from ..support.torch_internals import tree_flatten
from .values import Arguments, UserValue

Graph: TypeAlias = UserValue

_NO_INPUTS = ("y", "batch_size")  # the second means one thing on a graph and another in a model


class Split(Enum):
    """Which of a graph's labels count, by the name of its mask. Other data has no split."""

    TRAINING = "train_mask"
    VALIDATION = "val_mask"
    TEST = "test_mask"


def is_graph(value: object) -> bool:
    """Whether it is a PyG graph, or a batch of them."""
    module = sys.modules.get("torch_geometric.data.data")
    return module is not None and isinstance(value, module.BaseData)


def is_uncuttable(value: object) -> bool:
    """Whether it is a graph or a packed sequence, whose examples do not lie along an axis."""
    return isinstance(value, PackedSequence) or is_graph(value)


def is_single_graph(value: object) -> bool:
    """Whether it is a graph, and not a batch of them."""
    return is_graph(value) and not isinstance(value, sys.modules["torch_geometric.data"].Batch)


def graph_batch(graphs: list[Graph]) -> Graph:
    """PyG's batch of these graphs."""
    return sys.modules["torch_geometric.data"].Batch.from_data_list(graphs)


def holds_tensors(value: object) -> bool:
    """Whether it is an object of the user's own class, with tensors for attributes."""
    if isinstance(value, Tensor | nn.Module | type):
        return False
    return any(isinstance(item, Tensor) for item in getattr(value, "__dict__", {}).values())


def with_tensors_mapped(value: UserValue, function: Callable[[Tensor], Tensor]) -> object:
    """Apply `function` to the tensors in a copy of a graph, a packed sequence or another object.

    A value that holds none is returned as it is.
    """

    def apply(item: object) -> UserValue:
        return function(item) if isinstance(item, Tensor) else item

    if isinstance(value, PackedSequence):  # whose batch sizes must stay on the host
        return PackedSequence(function(value.data), value.batch_sizes, *map(apply, value[2:]))
    if is_graph(value):
        return copy(value).apply(apply)
    if holds_tensors(value):
        value = copy(value)
        attributes: UserValue = vars(value)
        attributes.update({name: apply(item) for name, item in attributes.items()})
    return value


def attribute(graph: Graph, name: str) -> UserValue:
    """The graph's data of this name, or None if it has none."""
    try:
        value = getattr(graph, name)
    except (AttributeError, KeyError):
        return None
    return None if callable(value) else value


def lone_graph(call: Arguments) -> Graph | None:
    """The call's only argument, if that is a graph."""
    args, kwargs = call
    return args[0] if len(args) == 1 and not kwargs and is_graph(args[0]) else None


def is_taken_apart(value: object, parameters: Sequence[Parameter]) -> bool:
    """Whether it is a graph, and a forward with these parameters begins with its attributes."""
    return is_graph(value) and len(_named_attributes(value, parameters[:2])) == 2


def as_arguments(graph: Graph, parameters: Sequence[Parameter]) -> Arguments:
    """The call of a forward with these parameters: with the attributes it names, or the graph."""
    named = _named_attributes(graph, parameters)
    required = [p.name for p in parameters if p.default is p.empty]
    if len(required) < 2 and (len(named) < 2 or parameters[0].name not in named):
        return (graph,), {}
    if "batch" in required and "batch" not in named and attribute(graph, "num_nodes"):
        device = next((x.device for x in named.values() if isinstance(x, Tensor)), CPU)
        named["batch"] = torch.zeros(graph.num_nodes, dtype=torch.long, device=device)
    for name in required:
        if name not in named:
            raise SubnetlapError(
                f"The model's forward takes {name!r}, but the graph has only {graph.keys()}. Say "
                "how to call it, as in adapter=lambda graph: ((graph.x, graph.edge_index), "
                "graph.y)."
            )
    args = []
    for parameter in parameters:
        if parameter.name not in named or parameter.kind == parameter.KEYWORD_ONLY:
            break
        args.append(named.pop(parameter.name))
    return tuple(args), named


def seed_rows(graph: Graph) -> int | None:
    """How many nodes at the front of a sampled neighbourhood have all their neighbours.

    None for any other graph.
    """
    for store in graph.node_stores:
        if "input_id" in store and "batch_size" in store:
            return store["batch_size"]
    return None


def labels_in(graph: Graph) -> UserValue:
    """The graph's `y`, or None."""
    return attribute(_labelled_part(graph), "y")


def has_split(graph: Graph) -> bool:
    """Whether the graph has masks that say which of its labels count."""
    masks = (attribute(_labelled_part(graph), split.value) for split in Split)
    return seed_rows(graph) is None and any(mask is not None for mask in masks)


def labels_of(graph: Graph, split: Split, number: int) -> tuple[object, list[int] | None]:
    """The graph's `y`, and which rows of that count if the graph has a split."""
    labels = labels_in(graph)
    if labels is None:
        raise SubnetlapError(
            f"The graph of batch {number} has no labels in .y, or has some for several types of "
            "node; pass (graph, targets), or adapter=lambda graph: (graph, ...)."
        )
    shapes = {leaf.shape[:1] for leaf in tree_flatten(labels)[0] if hasattr(leaf, "shape")}
    return labels, rows_in(graph, split, shapes, number)


def rows_in(
    graph: Graph, split: Split, shapes: set[tuple[int, ...]], number: int
) -> list[int] | None:
    """The rows under a split's mask, which must have each of `shapes`; None without a split."""
    if not has_split(graph):
        return None
    mask = attribute(_labelled_part(graph), split.value)
    is_mask = isinstance(mask, Tensor) and mask.dtype == torch.bool and mask.ndim == 1
    if not is_mask or shapes - {mask.shape}:
        raise SubnetlapError(
            f"The graph of batch {number} has masks that split its labels, and this call reads "
            f"{split.value}, which must hold one boolean for each label. Set that, or pass "
            "(graph, labels) with -100 for each class label that is not to count."
        )
    return mask.to(CPU).nonzero().flatten().tolist()


def _named_attributes(graph: Graph, parameters: Sequence[Parameter]) -> dict[str, UserValue]:
    """A model from `to_hetero` keeps the names `x` and `edge_index` for dicts of those by type."""
    named = {}
    for name in (parameter.name for parameter in parameters if parameter.name not in _NO_INPUTS):
        value = attribute(graph, name)
        if value is None:
            value = attribute(graph, f"{name}_dict") or None
        if value is not None:
            named[name] = value
    return named


def _labelled_part(graph: Graph) -> Graph:
    """The graph; or of one with several types of node, the only type that has labels or masks."""
    if attribute(graph, "y") is None:
        for names in ["y"], [split.value for split in Split]:
            stores = [store for store in graph.node_stores if any(name in store for name in names)]
            if stores:
                return stores[0] if len(stores) == 1 else graph
    return graph
