"""Groups of examples that are read from the user once, and then gone through for each head."""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import IO

import numpy as np
import torch
from torch import Tensor

from ..support import budget
from ..support.devices import CPU
from .batches import Batch
from .graphs import Split
from .streams import GroupSource, progress_bar

_LEAST_SPOOLED_BYTES = 4096


class Replay:
    """Groups that can be gone through many times. Get one from `replaying`.

    Tensors beyond `room` bytes go to a nameless temporary file, and placeholders keep their shapes.
    """

    def __init__(self, groups: Iterable[Batch], room: int, stack: ExitStack) -> None:
        self.examples: int | None = None  # once all have been read
        self._source = iter(groups)
        self._room = room
        self._stack = stack
        # Each group, with where its tensors start in the file, by the ids of their placeholders.
        self._kept: list[tuple[Batch, dict[int, int]]] = []

    def __iter__(self) -> Iterator[Batch]:
        for group, starts in self._kept:
            yield group.map(partial(self._restore, starts)) if starts else group
        for group in self._source:
            self._room -= group.example_bytes * len(group)
            starts = {}
            self._kept.append((group.map(partial(self._store, starts)), starts))
            yield group
        self.examples = sum(len(group) for group, _ in self._kept)

    @cached_property
    def _file(self) -> IO[bytes]:
        return self._stack.enter_context(tempfile.TemporaryFile())

    def _store(self, starts: dict[int, int], tensor: Tensor) -> Tensor:
        is_large = tensor.layout == torch.strided and tensor.nbytes >= _LEAST_SPOOLED_BYTES
        if self._room >= 0 or not is_large or tensor.requires_grad:
            return tensor.clone()  # a loader may refill its buffers
        placeholder = tensor.new_zeros(()).expand(tensor.shape)
        starts[id(placeholder)] = self._file.seek(0, os.SEEK_END)
        self._file.write(tensor.to(CPU).contiguous().view(-1).view(torch.uint8).numpy().data)
        return placeholder

    def _restore(self, starts: dict[int, int], tensor: Tensor) -> Tensor:
        if id(tensor) not in starts:
            return tensor
        self._file.seek(starts[id(tensor)])
        values = torch.from_numpy(np.frombuffer(bytearray(self._file.read(tensor.nbytes)), "u1"))
        return values.view(tensor.dtype).view(tensor.shape).to(tensor.device)


@contextmanager
def replaying(groups: Iterable[Batch], memory_limit: int) -> Iterator[Replay]:
    """A `Replay` of the groups, whose file is deleted afterwards."""
    with ExitStack() as stack:
        yield Replay(groups, budget.REPLAY.of(memory_limit), stack)


@dataclass(frozen=True, eq=False)
class ReplayedStream(GroupSource):
    """The groups of a `Replay`, each turned into those that one head or side reads.

    The options of its methods took effect when the groups were first read.
    """

    replay: Replay
    turn: Callable[[Batch], Iterable[Batch]]
    progress: bool | None

    def labelled(
        self, caption: str, allow_empty: bool = False, *, split: Split | None = None
    ) -> Iterator[Batch]:
        return self.inputs(caption)

    def inputs(
        self, caption: str, keep_graph: bool = False, allow_empty: bool = False
    ) -> Iterator[Batch]:
        examples = self.replay.examples
        progress = self.progress if examples else False  # the first pass has the stream's own bar
        with progress_bar(caption, examples, progress) as bar:
            for group in self.replay:
                yield from self.turn(group)
                bar.update(len(group))
