"""A bounded sample of labelled examples, which no split of the data into batches changes."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import numpy as np

from ...data.batches import Batch
from ...data.subsample import AnnotatedBatch
from ...decisions.held_back import held_back
from ...jacobians.differentiator import Session
from ...posterior.linearisation import Linearisation, linearise
from ...posterior.state import FitState
from ...support import budget
from ...support.devices import CPU
from ...support.reservoir import BoundedSample, Rows

_MOST_EXAMPLES = 3000  # that are kept to go through the model several times
# An example's random key in the sample, its place in the data, and how many of its targets count.
NOTE = np.dtype([("key", np.float64), ("number", np.int32), ("targets", np.int32)])


class Part(Rows, Protocol):
    """A few examples in any form: their inputs, or what was measured of them."""

    @property
    def notes(self) -> np.ndarray:
        """A `NOTE` for each example."""


PartT = TypeVar("PartT", bound=Part)


def notes_on(group: Linearisation, first_number: int) -> np.ndarray:
    """Make the notes of consecutive examples. `Examples.of` fills in their keys."""
    notes = np.zeros(len(group.batch), NOTE)
    notes["number"] = first_number + np.arange(len(notes))
    counted = group.likelihood.labels.counted(group.y, group.layout)
    notes["targets"] = counted.sum(dim=1).to(CPU).numpy()
    return notes


@dataclass(frozen=True, eq=False)
class Examples(Generic[PartT]):
    """The examples with the lowest random keys, in the data's order. No part is empty."""

    parts: list[PartT]

    @classmethod
    def of(cls, sample: BoundedSample[PartT]) -> "Examples[PartT]":
        """Take the examples that a sample has kept."""
        pieces = sample.pieces()
        for piece in pieces:
            piece.rows.notes["key"] = piece.keys
        return cls([piece.rows for piece in pieces])

    @staticmethod
    def read(
        state: FitState, session: Session, groups: Iterable[Batch]
    ) -> "Examples[AnnotatedBatch]":
        """Keep the inputs and targets of a sample of those examples that have any target."""
        most_bytes = budget.SAMPLE.of(session.memory_limit)
        sample = BoundedSample[AnnotatedBatch](_MOST_EXAMPLES, most_bytes)
        for batch in groups:
            notes = notes_on(linearise(session, state.spec, batch), sample.seen)
            rows = AnnotatedBatch(batch, notes)
            sample.offer(rows, batch.example_bytes, eligible=notes["targets"] > 0)
        return Examples.of(sample)

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    @property
    def labelled(self) -> int:
        """How many of the examples have a target that counts."""
        return int(np.count_nonzero(self._notes["targets"]))

    @property
    def batches(self: "Examples[AnnotatedBatch]") -> list[Batch]:
        """The examples that `read` kept, to go through the model."""
        return [part.batch for part in self.parts]

    def split(self) -> tuple["Examples[PartT]", "Examples[PartT]"]:
        """Give the labelled examples to tune on, and those that only the guarantees may see."""
        masks = [np.empty(0, bool)]
        for part in self.parts:
            first, last = part.notes["number"][[0, -1]].tolist()
            masks.append(held_back(first, last + 1 - first).numpy()[part.notes["number"] - first])
        is_held_back = np.concatenate(masks)
        return self._where(~is_held_back & (self._notes["targets"] > 0)), self._where(is_held_back)

    def with_targets(self, count: int, fewest_examples: int) -> "Examples[PartT]":
        """Take as few examples as hold `count` targets, but at least `fewest_examples`."""
        ordered = np.sort(self._notes, order="key")
        needed = max(fewest_examples, 1 + int(np.searchsorted(ordered["targets"].cumsum(), count)))
        if needed >= len(ordered):
            return self
        return self._where(self._notes["key"] < ordered["key"][needed])

    @property
    def _notes(self) -> np.ndarray:
        return np.concatenate([np.empty(0, NOTE), *(part.notes for part in self.parts)])

    def _where(self, chosen: np.ndarray) -> "Examples[PartT]":
        masks = np.split(chosen, np.cumsum([len(part) for part in self.parts], dtype=int))
        pairs = zip(self.parts, masks[:-1], strict=True)
        return Examples([part[np.flatnonzero(mask).tolist()] for part, mask in pairs if mask.any()])
