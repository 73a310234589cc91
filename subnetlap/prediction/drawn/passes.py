"""Sending examples through the model along draws of the weights, in bounded memory."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import TypeVar

import torch
from torch import Tensor

from ...data.batches import Batch, first_bad_row
from ...errors import SubnetlapError
from ...jacobians.differentiator import Session
from ...likelihoods.base import FoldedLikelihood
from ...model.layout import OutputLayout
from ...posterior.state import FitState
from ...support.devices import is_out_of_memory, widen
from .draws import Block, Draws, Supply
from .tangents import (
    before_fixed_head,
    by_forward_mode,
    by_narrowed_head,
    by_two_backward_passes,
    plain_pass,
)

_PASS_SHARE, _SPAN_SHARE = 0.3, 0.2  # of the memory limit
_SHARING_DRAWS = 4  # that should fit in one pass, as they share its forward half


@dataclass(frozen=True, eq=False)
class Piece:
    """A few examples on the model's device."""

    batch: Batch
    likelihood: FoldedLikelihood
    layout: OutputLayout
    y: Tensor | None  # as `likelihood._targets` gives them, on the host


class Tally(ABC):
    """What is kept of a piece while its draws arrive. It is made from the piece's logits."""

    def __init__(self, piece: Piece, f: Tensor, classes: Tensor) -> None:
        self.piece, self.classes = piece, classes  # (examples, positions, k)
        self.logits = widen(f.gather(2, classes))

    @cached_property
    def share_of_classes(self) -> float:
        """That any position has among its `classes`."""
        return len(self.classes.unique()) / self.piece.layout.width

    def needs_all_classes(self, draws: Draws) -> bool:
        return False

    @abstractmethod
    def add(self, draws: Draws, changes: Tensor) -> None:
        """Of the logits, (n, examples, positions, k or all classes), in order.

        Those of all classes last only until the next call.
        """

    @property
    @abstractmethod
    def held_bytes(self) -> int:
        """Once all have been added."""


T = TypeVar("T", bound=Tally)


def look_ahead(
    state: FitState, session: Session, groups: Iterable[Batch]
) -> tuple[bool, Iterator[Batch]]:
    """Whether these outputs are too many for exact variances, and all the groups."""
    groups = iter(groups)
    if not state.likelihood.link.is_softmax or (first := next(groups, None)) is None:
        return False, groups
    spec, layout = state.spec.for_outputs(session.output_shape(first), first.targets)
    return spec.likelihood.link.needs_draws(layout), chain([first], groups)


class Passes:
    def __init__(self, session: Session, state: FitState, wanted: list[Draws]) -> None:
        self.session, self.state = session, state
        self.supply = Supply(state, wanted, session.dtype, session.chunk_limit)
        self._room = int(_PASS_SHARE * session.chunk_limit)
        self._spares_head = {False: True, True: True}  # by whether all classes are wanted

    def tallies(self, groups: Iterable[Batch], new: Callable[[Piece, Tensor], T]) -> Iterator[T]:
        """In order. Draws that are not kept are made again for each span of pieces that fits."""
        span: list[T] = []
        room = 0 if self.supply.keeps_all else _SPAN_SHARE * self.session.chunk_limit
        for group in groups:
            for piece, f in self._pieces(group):
                span.append(new(piece, f))
                del f
                if sum(each.held_bytes for each in span) >= room:
                    yield from self._completed(span)
        yield from self._completed(span)

    def _completed(self, span: list[T]) -> Iterator[T]:
        for draws in dict.fromkeys(self.supply.wanted) if span else ():
            for block in self.supply.blocks(draws):
                for tally in span:
                    self._add(tally, draws, block)
                del block, tally
        while span:
            yield span.pop(0)

    def _pieces(self, group: Batch) -> Iterator[tuple[Piece, Tensor]]:
        session, start = self.session, 0
        spec, layout = self.state.spec.for_outputs(session.output_shape(group), group.targets)
        y = None if group.targets is None else spec.likelihood.labels.fold(group, layout)
        if y is not None and y.is_floating_point():
            raise SubnetlapError(
                f"With {layout.width:,} classes at each position, the targets must be class "
                "numbers, and not rows of probabilities; pass their argmax."
            )
        while start < len(group):
            step = self._room // (_SHARING_DRAWS * self._draw_bytes(group, 1.0))
            place = slice(start, start + (1 if session.profile(group).branches else max(1, step)))
            batch = group[place].to(session.sandbox.device)
            if (f := self._outputs(batch, layout)) is None:
                continue
            if y is not None and (row := first_bad_row(f.isfinite())) is not None:
                raise SubnetlapError(
                    f"The model's output for {batch.where(row)} (counting from 0) holds NaN or "
                    "infinity; drop that example, or mend the model."
                )
            yield Piece(batch, spec.likelihood, layout, None if y is None else y[place]), f
            start += len(batch)
            del f

    def _outputs(self, batch: Batch, layout: OutputLayout) -> Tensor | None:
        """Folded; None if the model must now see one example at a time."""
        session = self.session
        outputs, are_the_heads = plain_pass(session, batch)
        self._spares_head[True] &= are_the_heads
        if not session.examples_stand_alone(batch, outputs, session.profile(batch)):
            return None
        return layout.fold(session.moved(batch, outputs))

    def _draw_bytes(self, batch: Batch, share_of_logits: float) -> int:
        """For one example. No graph is kept, only a few activations with their tangents."""
        profile = self.session.profile(batch)
        largest = max(3 * share_of_logits, 0.5) * profile.largest_bytes
        return int(largest) + profile.activation_bytes // 16

    def _add(self, tally: Tally, draws: Draws, block: Block) -> None:
        batch, whole, start = tally.piece.batch, tally.needs_all_classes(draws), 0
        # A draw for a part of a tensor is put into a copy of all of it.
        copies = 2 * sum(p.size for p in self.session.parts if p.entries is not None)
        while start < len(block.offsets):
            spares_head = self._may_spare_head(tally.piece, whole)
            share = 1.0 if not spares_head else 0.0 if whole else tally.share_of_classes
            each = len(batch) * self._draw_bytes(batch, share)
            width = max(1, self._room // (each + copies * self.session.dtype.itemsize))
            offsets = block.offsets[start : start + width]
            road = self._sparing_head if spares_head else self._plainly
            try:
                found = road(tally, offsets, whole)
            except RuntimeError as error:
                if not is_out_of_memory(error) or len(offsets) == 1:
                    raise
                self._room //= 2
                continue
            if found is None:
                self._spares_head[whole] = False
                continue
            for changes in found:
                tally.add(draws, widen(changes).contiguous().mul_(block.factor.to(changes.device)))
                del changes
            start += width
            del found

    def _may_spare_head(self, piece: Piece, all_classes: bool) -> bool:
        suits = self._spares_head[all_classes] and len(piece.layout.shape) == piece.layout.axis == 2
        return suits and self.session.supports_forward_mode(piece.batch)

    def _sparing_head(
        self, tally: Tally, offsets: Tensor, all_classes: bool
    ) -> Iterable[Tensor] | None:
        arguments = self.session, tally.piece.batch, offsets, tally.logits, tally.classes
        if not all_classes:
            return None if (few := by_narrowed_head(*arguments)) is None else [few]
        if (found := before_fixed_head(*arguments)) is None:
            return None
        # One buffer serves all draws, as fresh memory of this size costs as much as the product.
        inputs, weight = found[0].to(found[1].dtype), found[1].detach()
        pieces = slices(len(inputs), inputs.shape[1:3].numel() * len(weight), weight.device)
        buffer = weight.new_empty(*inputs[pieces[0]].shape[:3], len(weight))
        return (torch.matmul(x := inputs[some], weight.T, out=buffer[: len(x)]) for some in pieces)

    def _plainly(self, tally: Tally, offsets: Tensor, all_classes: bool) -> Iterable[Tensor]:
        session, batch, layout = self.session, tally.piece.batch, tally.piece.layout
        if session.supports_forward_mode(batch):
            changes = by_forward_mode(session, batch, offsets)[1]
        else:
            changes = by_two_backward_passes(session, batch, offsets)
        changes = layout.fold(changes.flatten(0, 1)).unflatten(0, (len(offsets), -1))
        return [changes if all_classes else of_classes(changes, tally.classes)]


def of_classes(changes: Tensor, classes: Tensor) -> Tensor:
    """(n, examples, positions, all classes) -> (n, *classes.shape)."""
    return changes.gather(3, classes.expand(len(changes), -1, -1, -1))


def slices(rows: int, width: int, device: torch.device) -> list[slice]:
    """Of so many rows, few enough at once for several copies to stay in a CPU's cache."""
    step = max(1, (2**18 if device.type == "cpu" else 2**22) // width)
    return [slice(start, start + step) for start in range(0, rows, step)]
