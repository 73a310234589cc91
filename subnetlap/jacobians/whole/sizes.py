"""How many examples of a whole batch to take at once. That goes by how many rows each reaches."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ...subnet import TensorPart
from ..planning.sizes import RowRequest
from .recording import WholeRecording
from .span import row_counts

# Of the memory limit, for each of: the directions, a span's cotangents, and a chunk's rows.
_SHARE = 0.2
_MOST_PADDING = 2.5  # times the real rows of a chunk, unless it has fewer elements than this:
_SMALL_CHUNK = 2**19


class Sizes:
    def __init__(
        self,
        recording: WholeRecording,
        parts: Sequence[TensorPart],
        request: RowRequest,
        memory_limit: int,
        itemsize: int,
    ) -> None:
        self._recording, self._request, self._itemsize = recording, request, itemsize
        self._room = int(_SHARE * memory_limit)
        sizes = np.array([call.row_sizes for call in recording.calls], dtype=np.int64)
        self._inputs, self._outputs = sizes.reshape(-1, 2).T
        ruled = {part.position: part for call in recording.calls for part, _ in call.rules}
        in_sides = request.keeps_sides and recording.by_layer
        multiplied = [p for p in ruled.values() if not (in_sides and p.entries is None)]
        self._dense = sum(part.count for part in parts if part.position not in ruled)
        self._rows = self._dense + 3 * sum(part.count for part in multiplied)
        self._scratch = max((part.size for part in multiplied), default=0)

    @property
    def directed_examples(self) -> int:
        """How many may have their directions chosen at once."""
        return max(1, self._room // max(1, self._request.example_bytes))

    def spans(self, reached: Iterable[np.ndarray]) -> Iterator[list[np.ndarray]]:
        """An example whose directions need several pieces is a span by itself."""
        span: list[np.ndarray] = []
        held = 0
        for reach in reached:
            kept = int(row_counts(self._recording, reach) @ self._outputs) + self._dense
            size = self._request.directions * self._itemsize * kept + 48 * len(reach)
            size = self._room + 1 if self.directions(reach) < self._request.directions else size
            if span and held + size > self._room:
                yield span
                span, held = [], 0
            span.append(reach)
            held += size
        if span:
            yield span

    def directions(self, reach: np.ndarray) -> int:
        """How many of one example's fit in a piece."""
        request, (fixed, each) = self._request, self._bytes(row_counts(self._recording, reach))
        affordable = max(self._room - fixed, self._room // 4) // each
        return min(request.directions, max(1, affordable // request.multiple) * request.multiple)

    def chunks(self, reached: Sequence[np.ndarray]) -> Iterator[slice]:
        """Within a chunk, all examples are padded to the most rows that any has."""
        widths, start = self._inputs + self._request.directions * self._outputs, 0
        most, real = np.zeros_like(widths), 0
        for example, reach in enumerate(reached):
            counts, count = row_counts(self._recording, reach), example + 1 - start
            most, real = np.maximum(most, counts), real + counts @ widths
            fixed, each = self._bytes(most)
            wasteful = count * (most @ widths) > max(_SMALL_CHUNK, _MOST_PADDING * real)
            if count > 1 and (
                wasteful or count * (fixed + each * self._request.directions) > self._room
            ):
                yield slice(start, example)
                start, most, real = example, counts, counts @ widths
        yield slice(start, len(reached))

    def _bytes(self, counts: np.ndarray) -> tuple[int, int]:
        """For one example with so many rows of each call: once, and for each direction."""
        counts, request = np.maximum(counts, 1), self._request
        fixed = 3 * int(counts @ (self._inputs + self._outputs)) + 4 * self._scratch
        each = 2 * int(counts @ self._outputs) + self._rows
        return self._itemsize * fixed, max(1, self._itemsize * each + request.row_bytes)
