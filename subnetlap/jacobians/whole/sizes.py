"""How many examples of a whole batch to take at once. That goes by their receptive fields."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ...subnet import TensorPart
from ...support import budget
from ..planning.sizes import RowRequest
from .recording import WholeRecording

_MOST_PADDING = 2.5  # times the real rows of a chunk, unless it has fewer elements than this:
_SMALL_CHUNK = 2**19


class Sizes:
    """Cuts a whole batch at three levels, each within the same share of the memory limit.

    Some examples have their directions chosen at once. Of those, some are pulled back at once. And
    of those, a chunk has its rows made at once.
    """

    def __init__(
        self,
        recording: WholeRecording,
        parts: Sequence[TensorPart],
        request: RowRequest,
        memory_limit: int,
        itemsize: int,
    ) -> None:
        self._row_counts = recording.row_counts
        self._request = request
        self._itemsize = itemsize
        self._room = budget.WHOLE_BATCH_PIECE.of(memory_limit)
        self.chosen_together = max(1, self._room // max(1, request.example_bytes))
        sizes = np.array([call.row_sizes for call in recording.calls], dtype=np.int64)
        self._inputs, self._outputs = sizes.reshape(-1, 2).T
        ruled = {part.position: part for call in recording.calls for part, _ in call.rules}
        as_products = request.keeps_outer_products and recording.by_layer
        multiplied = [p for p in ruled.values() if not (as_products and p.entries is None)]
        self._dense = sum(part.count for part in parts if part.position not in ruled)
        self._rows = self._dense + 3 * sum(part.count for part in multiplied)
        self._scratch = max((part.size for part in multiplied), default=0)

    def pulled_back_together(self, fields: Iterable[np.ndarray]) -> Iterator[list[np.ndarray]]:
        """Group consecutive fields. An example whose directions need several pieces is alone."""
        group: list[np.ndarray] = []
        held = 0
        for field in fields:
            kept = int(self._row_counts(field) @ self._outputs) + self._dense
            size = self._request.directions * self._itemsize * kept + 48 * len(field)
            if self.directions(field) < self._request.directions:
                size = self._room + 1
            if group and held + size > self._room:
                yield group
                group = []
                held = 0
            group.append(field)
            held += size
        if group:
            yield group

    def directions(self, field: np.ndarray) -> int:
        """How many directions of one example fit in a piece."""
        fixed, per_direction = self._bytes(self._row_counts(field))
        return self._request.piece(max(self._room - fixed, self._room // 4) // per_direction)

    def chunks(self, fields: Sequence[np.ndarray]) -> Iterator[slice]:
        """Cut examples into chunks. Within one, all are padded to the most rows that any has."""
        directions = self._request.directions
        widths = self._inputs + directions * self._outputs
        most = np.zeros_like(widths)
        start = real = 0
        for example, counts in enumerate(map(self._row_counts, fields)):
            count = example + 1 - start
            most = np.maximum(most, counts)
            real += counts @ widths
            fixed, per_direction = self._bytes(most)
            too_large = count * (fixed + per_direction * directions) > self._room
            wasteful = count * (most @ widths) > max(_SMALL_CHUNK, _MOST_PADDING * real)
            if count > 1 and (wasteful or too_large):
                yield slice(start, example)
                start = example
                most = counts
                real = counts @ widths
        yield slice(start, len(fields))

    def _bytes(self, counts: np.ndarray) -> tuple[int, int]:
        """For one example with so many rows of each call: once, and for each direction."""
        counts = np.maximum(counts, 1)
        fixed = 3 * int(counts @ (self._inputs + self._outputs)) + 4 * self._scratch
        row = 2 * int(counts @ self._outputs) + self._rows
        return self._itemsize * fixed, max(1, self._itemsize * row + self._request.row_bytes)
