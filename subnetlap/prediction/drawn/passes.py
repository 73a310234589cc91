"""Sending examples through the model along draws of the weights, in bounded memory."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import TypeVar

from torch import Tensor

from ...data.batches import Batch
from ...errors import SubnetlapError
from ...jacobians.differentiator import Session
from ...posterior.linearisation import Linearisation, linearise, require_finite
from ...posterior.state import FitState
from ...support import budget
from ...support.devices import is_out_of_memory, widen
from ...support.forecast import paced, pacing
from .draws import DrawBlock, Draws, DrawSupply
from .last_layer import changes_of_all, changes_of_few, plain_pass

_SHARING_DRAWS = 4  # that should fit in one pass, as they share its forward half


class Tally(ABC):
    """What is kept of a few examples while their draws arrive.

    `group` has the examples on the model's device, and `classes` (examples, positions, k) names
    those of the logits `f` that are always followed.
    """

    held_bytes: int  # the memory that it takes once all draws have been added

    def __init__(self, group: Linearisation, f: Tensor, classes: Tensor) -> None:
        self.group = group
        self.classes = classes
        self.logits = widen(f.gather(2, classes))

    @cached_property
    def share_of_classes(self) -> float:
        """The share of the vocabulary that any position has among its `classes`."""
        return len(self.classes.unique()) / self.group.layout.width

    def needs_all_classes(self, draws: Draws) -> bool:
        """Whether `add` takes the changes of all logits along these draws."""
        return False

    @abstractmethod
    def add(self, draws: Draws, changes: Tensor) -> None:
        """Take the next draws' changes of the logits, (n, examples, positions, k or all classes).

        Those of all classes last only until the next call.
        """


T = TypeVar("T", bound=Tally)


class Passes:
    """Runs the model along each of the `wanted` sets of draws."""

    def __init__(self, session: Session, state: FitState, wanted: list[Draws]) -> None:
        self._session = session
        self._state = state
        self._supply = DrawSupply(state.covariance, wanted, session)
        self._room = budget.DRAWN_PASS.of(session.chunk_limit)
        # The ways of sparing the last layer that the model has not yet been seen to object to.
        self._shortcuts = {changes_of_all, changes_of_few}

    def tallies(
        self, groups: Iterable[Batch], new: Callable[[Linearisation, Tensor], T]
    ) -> Iterator[T]:
        """Complete tallies in the examples' order. `new` makes one from examples and their logits.

        Draws that are not kept are made again for each span of tallies that fits in memory.
        """
        span: list[T] = []
        room = 0 if self._supply.keeps_all else budget.DRAWN_SUMS.of(self._session.chunk_limit)
        for examples, f in self.logits(groups):
            span.append(new(examples, f))
            del f
            if sum(tally.held_bytes for tally in span) >= room:
                yield from self._completed(span)
        if span:
            yield from self._completed(span)

    def logits(self, groups: Iterable[Batch]) -> Iterator[tuple[Linearisation, Tensor]]:
        """A few examples at a time, on the model's device, with their folded logits."""
        for batch in groups:
            yield from self._with_logits(linearise(self._session, self._state.spec, batch))

    def _completed(self, span: list[T]) -> Iterator[T]:
        for draws in self._supply.wanted:
            for block in self._supply.blocks(draws):
                for tally in paced(span):
                    self._add(tally, draws, block)
                del block, tally
        while span:
            yield span.pop(0)

    def _with_logits(self, group: Linearisation) -> Iterator[tuple[Linearisation, Tensor]]:
        session = self._session
        if group.targets is not None and group.targets.is_floating_point():
            raise SubnetlapError(
                f"With {group.layout.width:,} classes at each position, the targets must be class "
                "numbers, and not rows of probabilities; pass their argmax."
            )
        start = 0
        with pacing(len(group.batch)) as loop:
            while start < len(group.batch):
                example_bytes = _SHARING_DRAWS * self._draw_bytes(group.batch, 1.0)
                step = max(1, self._room // example_bytes)
                step = 1 if session.profile(group.batch).branches else step
                examples = group[start : start + step]
                loop.at(start, len(examples.batch))
                batch = examples.batch.to(session.device)
                outputs, are_one_layers = plain_pass(session, batch)
                if not are_one_layers:
                    self._shortcuts.discard(changes_of_all)
                if not session.examples_stand_alone(batch, outputs, session.profile(batch)):
                    continue  # now one at a time
                outputs = session.moved(batch, outputs)
                if group.targets is not None:
                    require_finite(outputs, batch)
                yield replace(examples, batch=batch), group.layout.fold(outputs)
                start += step
                del outputs

    def _draw_bytes(self, batch: Batch, share_of_logits: float) -> int:
        """For one example. No graph is kept, only a few activations with their tangents."""
        profile = self._session.profile(batch)
        largest = max(3 * share_of_logits, 0.5) * profile.largest_bytes
        return int(largest) + profile.activation_bytes // 16

    def _add(self, tally: Tally, draws: Draws, block: DrawBlock) -> None:
        """Give the tally its changes along a block of draws, with as many in a pass as fit."""
        session = self._session
        batch = tally.group.batch
        all_classes = tally.needs_all_classes(draws)
        shortcut = changes_of_all if all_classes else changes_of_few
        start = 0
        while start < len(block.offsets):
            takes_shortcut = shortcut in self._shortcuts and self._suits_shortcuts(tally.group)
            offsets = block.offsets[start : start + self._width(tally, all_classes, takes_shortcut)]
            try:
                if takes_shortcut:
                    results = shortcut(session, batch, offsets, tally.logits, tally.classes)
                else:
                    results = [self._changes(tally, offsets, all_classes)]
            except RuntimeError as error:
                if not is_out_of_memory(error) or len(offsets) == 1:
                    raise
                self._room //= 2
                continue
            if results is None:
                self._shortcuts.remove(shortcut)
                continue
            for changes in results:
                tally.add(draws, widen(changes).contiguous().mul_(block.factor.to(changes.device)))
                del changes
            start += len(offsets)
            del results

    def _suits_shortcuts(self, group: Linearisation) -> bool:
        classes_come_last = len(group.layout.shape) == group.layout.axis == 2
        return classes_come_last and self._session.supports_forward_mode(group.batch)

    def _width(self, tally: Tally, all_classes: bool, takes_shortcut: bool) -> int:
        """How many draws fit in one pass."""
        share_of_logits = 1.0
        if takes_shortcut:
            share_of_logits = 0.0 if all_classes else tally.share_of_classes
        batch = tally.group.batch
        needed = len(batch) * self._draw_bytes(batch, share_of_logits)
        # A draw for a part of a tensor is put into a copy of all of it.
        copied = sum(part.size for part in self._session.parts if part.entries is not None)
        return max(1, self._room // (needed + 2 * copied * self._session.dtype.itemsize))

    def _changes(self, tally: Tally, offsets: Tensor, all_classes: bool) -> Tensor:
        batch = tally.group.batch
        route = self._session.jvp_route(batch, len(offsets), allow_rows=False)
        changes = self._session.jvp(batch, offsets, route)
        changes = tally.group.layout.fold(changes.flatten(0, 1)).unflatten(0, (len(offsets), -1))
        return changes if all_classes else of_classes(changes, tally.classes)


def of_classes(changes: Tensor, classes: Tensor) -> Tensor:
    """Pick `classes` from changes (n, examples, positions, all classes), for each of the n."""
    return changes.gather(3, classes.expand(len(changes), -1, -1, -1))
