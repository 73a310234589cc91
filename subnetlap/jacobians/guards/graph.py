"""What the autograd graph of one forward pass says about the model."""

from dataclasses import dataclass

from torch import Tensor

from ...cpu import wide_linear
from ...errors import UnsupportedModelError
from ...support import torch_internals as internals
from ..engines import taps

OUR_NODES = (taps.NODE, wide_linear.NODE)
_HARMLESS_NODES = (internals.MASKED_FILL_NODE, *OUR_NODES)
_PASSING_NODES = (*internals.PASSING_NODES, taps.NODE)

REENTRANT = (
    "The model uses reentrant checkpointing, which hides weights from autograd; "
    "pass use_reentrant=False to torch.utils.checkpoint."
)


@dataclass(frozen=True)
class Graph:
    """A summary of the autograd graph behind a pass's outputs."""

    leaves: frozenset[int]  # ids of the tensors that gradients reach
    signature: int  # equal for graphs of the same operations
    may_move_examples: bool  # by their values, so that one batch says little about the next
    last_operation: str  # the name of the last node that computes anything


def leaves_behind(tensor: Tensor) -> list[int]:
    """The ids of the leaves that a tensor's gradient reaches."""
    if tensor.is_leaf:
        return [id(tensor)] if tensor.requires_grad else []
    nodes = internals.nodes_behind(tensor)
    return [id(internals.leaf_of(node)) for name, node in nodes if name == internals.LEAF_NODE]


def may_batch_behind(tensor: Tensor) -> bool:
    """Whether several cotangents may go through a tensor's graph at once."""
    nodes = internals.nodes_behind(tensor)
    return not any(name.startswith(internals.MISBATCHED_NODES) for name, _ in nodes)


def read_graph(outputs: Tensor) -> Graph:
    """Summarise the graph. Refuses one on which even plain autograd gives no true derivative."""
    leaves = set()
    names = []
    moves = False
    for name, node in internals.nodes_behind(outputs):
        names.append(name)
        if name == internals.LEAF_NODE:
            leaves.add(id(internals.leaf_of(node)))
            continue
        if name == internals.REENTRANT_CHECKPOINT_NODE:
            raise UnsupportedModelError(REENTRANT)
        function = internals.custom_function_of(node)
        reason = getattr(function, "surrogate_reason", None)  # which a user's function may declare
        if reason:
            raise UnsupportedModelError(reason)
        if internals.lacks_derivative(node):
            raise UnsupportedModelError(
                "An operation after the selected weights has no derivative, as quantised layers "
                "have none; use the float model, or select only weights after it."
            )
        if not moves and not name.startswith(_HARMLESS_NODES):
            moves = function is not None or name.startswith(internals.INDEXING_NODES)
            moves |= name.startswith(internals.CUTTING_NODES) and internals.may_cut_first_axis(node)
    last = next((name for name in names if not name.startswith(_PASSING_NODES)), "")
    return Graph(frozenset(leaves), hash(tuple(names)), moves, last)
