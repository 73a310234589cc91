"""Groups of examples that are read from the user once, and then gone through for each head."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from ..support.devices import CPU
from .batches import Batch
from .streams import progress_bar

_SHARE_OF_MEMORY = 4
_LEAST_SPOOLED_BYTES = 4096


class Replay:
    """What does not fit in memory goes to a nameless temporary file. Get one from `replaying`."""

    def __init__(self, groups: Iterable[Batch], room: float, stack: ExitStack) -> None:
        self._source, self._room, self._stack = iter(groups), room, stack
        self._kept: list[tuple[Batch, dict[int, _Place]]] = []
        self._file: IO[bytes] | None = None
        self.examples: int | None = None  # once all have been read

    def __iter__(self) -> Iterator[Batch]:
        for group, places in self._kept:
            yield self._restored(group, places)
        for group in self._source:
            self._keep(group)
            yield group
        self.examples = sum(len(group) for group, _ in self._kept)

    def _keep(self, group: Batch) -> None:
        """A loader may refill its buffers, so a group that stays in memory is copied."""
        self._room -= group.example_bytes * len(group)
        places: dict[int, _Place] = {}

        def stand_in(tensor: Tensor) -> Tensor:
            spool = tensor.layout == torch.strided and tensor.nbytes >= _LEAST_SPOOLED_BYTES
            if self._room >= 0 or not spool or tensor.requires_grad:
                return tensor.clone()
            empty = tensor.new_zeros(()).expand(tensor.shape)
            places[id(empty)] = self._write(tensor)
            return empty

        self._kept.append((group.map(stand_in), places))

    def _write(self, tensor: Tensor) -> "_Place":
        if self._file is None:
            self._file = self._stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        start = self._file.seek(0, 2)
        self._file.write(tensor.to(CPU).contiguous().view(-1).view(torch.uint8).numpy().data)
        return _Place(start, tensor.nbytes)

    def _restored(self, group: Batch, places: dict[int, "_Place"]) -> Batch:
        def read(tensor: Tensor) -> Tensor:
            if (place := places.get(id(tensor))) is None:
                return tensor
            assert self._file is not None
            self._file.seek(place.start)
            values = torch.from_numpy(np.frombuffer(bytearray(self._file.read(place.size)), "u1"))
            return values.view(tensor.dtype).view(tensor.shape).to(tensor.device)

        return group.map(read) if places else group


@dataclass(frozen=True)
class _Place:
    start: int
    size: int


@contextmanager
def replaying(groups: Iterable[Batch], memory_limit: int) -> Iterator[Replay]:
    with ExitStack() as stack:
        yield Replay(groups, memory_limit / _SHARE_OF_MEMORY, stack)


@dataclass(frozen=True, eq=False)
class ReplayedStream:
    """Stands in for a `Stream`, with each group turned into those that a view reads."""

    replay: Replay
    turn: Callable[[Batch], Iterable[Batch]]
    progress: bool | None

    def labelled(self, task: str, *_: Any, **__: Any) -> Iterator[Batch]:
        examples = self.replay.examples  # None on the first pass, which has the stream's own bar
        with progress_bar(task, examples, self.progress if examples else False) as bar:
            for group in self.replay:
                yield from self.turn(group)
                bar.update(len(group))

    inputs = labelled
