"""Joining predictions for sequences of several lengths, and noting which positions count."""

import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from ...data.batches import Batch
from ...jacobians.differentiator import Session
from ...likelihoods.links.base import Fields
from ...likelihoods.next_token import is_followed
from ...posterior.state import FitState
from ...support.memory import require_memory
from ..collect import Collector

FOLLOWED = "_followed"  # the field (batch, positions) that tells the metrics to shift, and where
_CHECK_EVERY = 2**28  # bytes of results


def collecting(
    state: FitState, session: Session, groups: Iterator[Batch], covariance: bool | None
) -> tuple[Iterator[Batch], Collector]:
    """The groups to read, and the collector for their fields."""
    arguments = session.dtype, session.sandbox.device, covariance
    if not state.likelihood.labels.are_shifted:
        return groups, Collector(*arguments)
    collector = SequenceCollector(*arguments)
    return collector.watching(state, session, groups), collector


class SequenceCollector(Collector):
    """Shorter batches are filled up on the right, with NaN, or −1 for `classes`."""

    _bytes = 0

    def watching(
        self, state: FitState, session: Session, groups: Iterable[Batch]
    ) -> Iterator[Batch]:
        for group in groups:
            layout = state.spec.for_outputs(session.output_shape(group))[1]
            self.add({FOLLOWED: is_followed(group, layout.positions)})
            yield group

    def add(self, fields: Fields) -> None:
        for name, value in fields.items():
            if value.is_floating_point() and name != "mean":
                value = value.to(self.dtype)
            self.pieces.setdefault(name, []).append(value.to(self.device))
            self._bytes += value.nbytes
        if self._bytes > _CHECK_EVERY:
            self._bytes, cure = 0, "Pass top_k, or predict fewer sequences at once."
            require_memory(2 * _CHECK_EVERY, self.device, "More of this prediction", cure)

    def joined(self) -> Fields:
        return {name: filled(self.pieces.pop(name)) for name in list(self.pieces)}


def filled(pieces: list[Tensor]) -> Tensor:
    """Along axis 0. It empties the list as it goes, so that no value is held twice."""
    if len(pieces) == 1:
        return pieces.pop()
    shape = [max(sizes) for sizes in zip(*(each.shape[1:] for each in pieces), strict=True)]
    whole, start = pieces[0].new_empty(sum(map(len, pieces)), *shape), 0
    nothing = math.nan if whole.is_floating_point() else 0 if whole.dtype == torch.bool else -1
    while pieces:
        piece = pieces.pop(0)
        rows = whole[start : (start := start + len(piece))]
        if rows.shape != piece.shape:
            rows.fill_(nothing)
        rows[tuple(map(slice, piece.shape))] = piece
    return whole
