"""Draws of the weights around their fitted values, a block at a time."""

from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from ..posterior.state import FitState
from ..support.memory import require_memory
from ..support.randomness import Seed, generator, normal, resolve_seed

_BLOCK_SHARE = 5  # one in this many bytes of the memory limit holds draws
_WORK_SHARE, _WORK_BYTES = 5, 64  # the same for making them, and what that takes for each weight
_MOST_ELEMENTS = 2**23  # made at once


class Offsets:
    """`count` draws of θ minus its fitted value. They depend on the seed, and on no limit."""

    def __init__(
        self, state: FitState, count: int, seed: Seed, dtype: torch.dtype, memory_limit: int
    ) -> None:
        self.covariance, self.size, self.count = state.covariance, len(state.subnet), count
        self.seed, self.dtype = resolve_seed(seed), dtype
        affordable = memory_limit // (_BLOCK_SHARE * self.size * dtype.itemsize)
        self.block = max(1, min(count, affordable))
        elements = min(_MOST_ELEMENTS, memory_limit // (_WORK_SHARE * _WORK_BYTES))
        self._at_once = max(1, elements // self.size)

    def __iter__(self) -> Iterator[Tensor]:
        """Blocks (n, S), the same each time. A block lasts only until the next is asked for."""
        return iter([self.whole]) if self.block == self.count else self._blocks(self.block)

    @cached_property
    def whole(self) -> Tensor:
        """(count, S)."""
        what = f"{self.count:,} samples of {self.size:,} weights"
        needed = self.count * self.size * self.dtype.itemsize
        require_memory(needed, self.covariance.device, what, "Draw fewer at once.")
        return next(self._blocks(self.count))

    def _blocks(self, length: int) -> Iterator[Tensor]:
        rng, device = generator(self.seed), self.covariance.device
        buffer = torch.empty(length, self.size, dtype=self.dtype, device=device)
        for start in range(0, self.count, length):
            block = buffer[: self.count - start]
            for some in block.split(self._at_once):
                some.copy_(self.covariance.root_matmul(normal(rng, tuple(some.shape), device)))
            yield block
