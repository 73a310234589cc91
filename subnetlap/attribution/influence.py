"""Influence: gᵀ Ω⁻¹ g' between the gradients of two examples' negative log-likelihoods.

A gradient is a row like any other, so a layer's stays as its two sides wherever that is smaller.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack

import torch
from torch import Tensor

from ..data.batches import Batch
from ..data.replay import Replay, ReplayedStream
from ..jacobians.differentiator import Session
from ..jacobians.held import Held, held
from ..jacobians.outer import joined
from ..jacobians.rows import Rows
from ..posterior.linearisation import linearise
from ..posterior.state import FitState
from ..support import budget
from ..support.devices import convert
from ..support.memory import require_memory
from .own_noise import minding_own_noise

CAPTION = "Influence"


def on_itself(session: Session, state: FitState, groups: Iterable[Batch]) -> Tensor:
    """(examples,): each labelled example's influence on itself."""
    scores = []
    for rows in _gradients(session, state, minding_own_noise(state, groups), gathered=False):
        blocks = state.covariance.diagonal_blocks(rows, 1)
        scores.append(convert(blocks.flatten(), session.device, session.dtype))
        del rows
    return torch.cat(scores)


def pairwise(
    session: Session,
    state: FitState,
    groups: Iterable[Batch],
    queries: Iterable[Batch],
    progress: bool | None,
) -> Tensor:
    """(queries, examples). Both are read once; the examples are replayed if queries are many."""
    groups = minding_own_noise(state, groups)
    replayed = None
    strips = []
    with ExitStack() as stack:
        for some in _held_gradients(session, state, queries):
            if replayed is None and not some.is_last:
                replay = stack.enter_context(Replay(groups, session.memory_limit))
                replayed = ReplayedStream(replay, lambda group: [group], progress)
            examples = groups if replayed is None else replayed.groups(CAPTION)
            strips.append(_strip(session, state, some.segments, examples))
            del some
            _require_room_to_join(strips)
    return joined(strips)


def _strip(
    session: Session, state: FitState, queries: list[Rows], groups: Iterable[Batch]
) -> Tensor:
    """The scores of some queries against all the examples."""
    pieces = []
    for some in _held_gradients(session, state, groups):
        scores = state.covariance.between(queries, some.segments)
        pieces.append(convert(scores, session.device, session.dtype))
        del some, scores
        _require_room_to_join(pieces)
    return joined(pieces, dim=1)


def _require_room_to_join(pieces: list[Tensor]) -> None:
    needed = sum(piece.nbytes for piece in pieces)
    require_memory(needed, pieces[0].device, "A score for each pair", "Pass fewer queries at once.")


def _gradients(
    session: Session, state: FitState, groups: Iterable[Batch], *, gathered: bool
) -> Iterator[Rows]:
    """One row for each example, a chunk at a time."""
    for batch in groups:
        group = linearise(session, state.spec, batch)
        for chunk in group.gradient_chunks(1 / state.noise**2, state.covariance, gathered=gathered):
            yield chunk.first
            del chunk


def _held_gradients(session: Session, state: FitState, groups: Iterable[Batch]) -> Iterator[Held]:
    """The gradients, gathered until they fill their share of the memory limit."""
    room = budget.HELD_GRADIENTS.of(session.chunk_limit)
    rows = _gradients(session, state, groups, gathered=True)
    return held(rows, room, state.covariance.row_bytes, session.dtype.itemsize)
