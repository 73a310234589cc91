"""Groups of examples that are read from the user once, and then gone through for each head."""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from typing import IO

import numpy as np
import torch
from torch import Tensor

from ..support import budget
from ..support.devices import CPU
from ..support.forecast import pacing
from .batches import Batch
from .streams import progress_bar

_LEAST_SPOOLED_BYTES = 4096


class Replay(ExitStack):
    """Groups that can be gone through many times, inside a `with` block.

    Tensors beyond a share of `memory_limit` go to a nameless temporary file, which is deleted
    afterwards, and placeholders keep their shapes.
    """

    def __init__(self, groups: Iterable[Batch], memory_limit: int) -> None:
        super().__init__()
        self.examples: int | None = None  # once all have been read
        self._source = iter(groups)
        self._room = budget.REPLAY.of(memory_limit)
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
        return self.enter_context(tempfile.TemporaryFile())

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


@dataclass(frozen=True, eq=False)
class ReplayedStream:
    """The groups of a `Replay`, each turned into those that one head or side reads."""

    replay: Replay
    turn: Callable[[Batch], Iterable[Batch]]
    progress: bool | None

    def groups(self, caption: str) -> Iterator[Batch]:
        """Go through them once, under a progress bar with this caption."""
        examples = self.replay.examples
        progress = self.progress if examples else False  # the first pass has the stream's own bar
        done = 0
        with progress_bar(caption, examples, progress) as bar, pacing(examples or 0) as loop:
            for group in self.replay:
                loop.at(done, len(group))
                yield from self.turn(group)
                done += len(group)
                bar.update(len(group))
