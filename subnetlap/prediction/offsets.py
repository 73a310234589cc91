"""Draws of the weights around the posterior's mean, a block at a time."""

from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from ..structures.base import Covariance
from ..support import budget
from ..support.forecast import paced
from ..support.memory import require_memory
from ..support.randomness import Seed, generator, normal, resolve_seed

WORK_BYTES = 64  # for each weight of a draw that is being made
_MOST_ELEMENTS = 2**23  # made at once


class Offsets:
    """`count` draws of the weights minus their mean. They depend on the seed, and on no limit."""

    def __init__(
        self, covariance: Covariance, count: int, seed: Seed, dtype: torch.dtype, memory_limit: int
    ) -> None:
        self.count = count
        self._covariance = covariance
        self._size = covariance.curvature.size
        self._seed = resolve_seed(seed)
        self._dtype = dtype
        affordable = budget.DRAW_BLOCK.of(memory_limit) // (self._size * dtype.itemsize)
        self.block = max(1, min(count, affordable))
        elements = min(_MOST_ELEMENTS, budget.MAKING_DRAWS.of(memory_limit) // WORK_BYTES)
        self._at_once = max(1, elements // self._size)

    @property
    def are_kept(self) -> bool:
        """Whether all the draws fit in one block, which is then made only once."""
        return self.block == self.count

    def __iter__(self) -> Iterator[Tensor]:
        """Blocks (n, S), the same each time. A block lasts only until the next is asked for."""
        return iter([self.whole]) if self.are_kept else self._blocks(self.block)

    @cached_property
    def whole(self) -> Tensor:
        """All the draws, (count, S)."""
        what = f"{self.count:,} samples of {self._size:,} weights"
        needed = self.count * self._size * self._dtype.itemsize
        require_memory(needed, self._covariance.device, what, "Draw fewer at once.")
        return next(self._blocks(self.count))

    def _blocks(self, length: int) -> Iterator[Tensor]:
        rng = generator(self._seed)
        device = self._covariance.device
        buffer = torch.empty(length, self._size, dtype=self._dtype, device=device)
        for start in paced(range(0, self.count, length)):
            block = buffer[: self.count - start]
            for draws in paced(block.split(self._at_once)):
                draws.copy_(self._covariance.root_matmul(normal(rng, tuple(draws.shape), device)))
            yield block
