"""A guard that a whole batch's members, its graphs or sequences, do not depend on each other."""

from copy import copy

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ..data.batches import Batch
from ..data.graphs import attribute, is_graph
from ..data.values import UserValue
from ..errors import UnsupportedModelError
from .attempts import attempt
from .comparison import finite_on_host, rounding_bounds, sizes_of
from .sandbox import Sandbox

_NODE_FEATURES = ("x", "z", "pos")


def with_one_member_changed(batch: Batch, graph_numbers: Tensor | None) -> Batch | None:
    """The batch with other values in one member. None unless it is known to have several.

    `graph_numbers` says for each node which graph it is in, where the batch no longer does.
    """
    for index, leaf in enumerate(batch.leaves):
        if isinstance(leaf, Tensor) and graph_numbers is None:
            graph_numbers = _graph_numbers(batch, leaf)
        changed = _changed_input(leaf, graph_numbers)
        if changed is not None:
            return batch.with_leaves({index: changed})
    return None


def refuse_mixed_members(sandbox: Sandbox, batch: Batch, changed: Batch) -> None:
    """Refuse the model if every row of its output differs for the `changed` batch.

    Some row belongs to another member, and must stay as it was.
    """
    before = attempt(sandbox, batch)
    after = attempt(sandbox, changed).outputs
    if before.outputs is None or after is None or after.shape != before.outputs.shape:
        return
    old = finite_on_host(before.outputs)
    changes = (finite_on_host(after) - old).abs().reshape(len(old), -1).amax(dim=1)
    size = float(sizes_of(old).max())
    bound, _ = rounding_bounds(before.epsilon)
    if len(old) > 1 and bool((changes > 4 * bound * size).all()):
        raise UnsupportedModelError(
            "The model mixes examples: every row of its output changes with one of the batch's "
            "graphs or sequences. Look for BatchNorm without running statistics, a norm or a mean "
            "that is not given `batch`, or pad_packed_sequence without batch_first=True."
        )


def _graph_numbers(batch: Batch, nodes: Tensor) -> Tensor | None:
    """An input that counts up along the nodes to the output's last row, as `batch` does."""
    for leaf in batch.leaves:
        fits = isinstance(leaf, Tensor) and leaf is not nodes and leaf.shape == nodes.shape[:1]
        if fits and leaf.dtype == torch.long and leaf.ndim == 1 and len(leaf):
            counts_up = bool((leaf.diff() >= 0).all()) and int(leaf[-1]) + 1 == batch.output_rows
            if counts_up and not int(leaf[0]):
                return leaf
    return None


def _changed_input(value: UserValue, graph_numbers: Tensor | None) -> object:
    if isinstance(value, PackedSequence):
        sizes = value.batch_sizes
        longest = (sizes.cumsum(0) - sizes).to(value.data.device)
        return value._replace(data=_changed(value.data, longest)) if sizes[0] > 1 else None
    if is_graph(value):
        for name in _NODE_FEATURES:
            changed = _changed_input(attribute(value, name), attribute(value, "batch"))
            if changed is not None:
                graph = copy(value)
                setattr(graph, name, changed)
                return graph
        return None
    if not isinstance(value, Tensor) or graph_numbers is None or value is graph_numbers:
        return None
    if value.layout != torch.strided or value.shape[:1] != graph_numbers.shape:
        return None
    rows = (graph_numbers == graph_numbers[-1]).nonzero()[:, 0].to(value.device)
    return _changed(value, rows) if len(rows) < len(value) else None


def _changed(values: Tensor, rows: Tensor) -> Tensor:
    """Whole numbers may be indices, so they are replaced by others that occur."""
    other = 2 * values[rows] + 1 if values.is_floating_point() else values.roll(len(rows), 0)[rows]
    return values.index_copy(0, rows, other)
