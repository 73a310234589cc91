"""Fixed draws of the weights. A posterior keeps its own while they fit, as making them is slow."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ...jacobians.differentiator import Session
from ...model.layout import OutputLayout
from ...posterior.state import FitState
from ...structures.base import Covariance
from ...support.randomness import generator, normal

PRIOR_ALONE = math.inf  # as a ridge

_KEPT_SHARE, _BLOCK_SHARE, _WORK_SHARE = 2, 5, 5  # one in this many bytes of the memory limit
_WORK_BYTES = 64  # for each weight of a draw that is being made
_FEWEST_DRAWS = 16
_MOST_DRAWS = 100
_DRAW_WORK = 2**21
_WEIGHTS_PER_CLASS = 256  # a class's softmax takes as long as so many weights
_TYPICAL_WEIGHT = 2**-7


def draws_within(session: Session, layout: OutputLayout, work: int) -> int:
    """How many draws take so much `work` at a position, counted in classes of a softmax."""
    return work // (layout.width + weight_count(session) // _WEIGHTS_PER_CLASS)


def plain_draws(session: Session, layout: OutputLayout) -> int:
    """How many draws plain Laplace's probabilities take by default."""
    return min(max(_FEWEST_DRAWS, draws_within(session, layout, _DRAW_WORK)), _MOST_DRAWS)


def weight_count(session: Session) -> int:
    """How many weights the whole model has."""
    return sum(weight.numel() for weight in session.sandbox.constants)


class Draws(NamedTuple):
    """The same seed gives the same noise at every ridge, which steadies their ratios."""

    number: int
    ridge: float | None = None  # the posterior's own
    seed: int = 0


class Block(NamedTuple):
    """Some draws: `offsets` (n, S) times `factor` (). Half precision holds the offsets' effect."""

    offsets: Tensor
    factor: Tensor


_KEPT: "WeakKeyDictionary[Covariance[Any], dict[Any, list[Block]]]" = WeakKeyDictionary()


@dataclass(eq=False)
class Supply:
    """Makes the `wanted` draws, and keeps as many as fit, from the first."""

    state: FitState
    wanted: list[Draws]
    dtype: torch.dtype
    memory_limit: int

    def __post_init__(self) -> None:
        self._each = len(self.state.subnet) * self.dtype.itemsize
        room, self._keeps = self.memory_limit // _KEPT_SHARE, set()
        for draws in self.wanted:
            if draws.number * self._each <= room:
                room -= draws.number * self._each
                self._keeps.add((draws, self.dtype))
        before = _KEPT.get(self.state.covariance, {})
        self._kept = {key: blocks for key, blocks in before.items() if key in self._keeps}
        _KEPT[self.state.covariance] = self._kept

    @property
    def keeps_all(self) -> bool:
        return len(self._keeps) == len(set(self.wanted))

    def blocks(self, draws: Draws) -> Iterator[Block]:
        key = draws, self.dtype
        if key not in self._keeps:
            return self._made(draws, max(1, self.memory_limit // _BLOCK_SHARE // self._each))
        if key not in self._kept:
            self._kept[key] = list(self._made(draws, draws.number))
        return iter(self._kept[key])

    def _made(self, draws: Draws, length: int) -> Iterator[Block]:
        covariance, size, rng = self.state.covariance, len(self.state.subnet), generator(draws.seed)
        if draws.ridge not in (None, PRIOR_ALONE):
            covariance = covariance.rescaled(covariance.scale, draws.ridge / covariance.ridge)
        at_once = max(1, self.memory_limit // (_WORK_SHARE * _WORK_BYTES * size))
        for start in range(0, draws.number, length):
            count = min(length, draws.number - start)
            offsets = torch.empty(count, size, dtype=self.dtype, device=covariance.device)
            for some in offsets.split(at_once):
                noise = normal(rng, tuple(some.shape), covariance.device)
                if draws.ridge == PRIOR_ALONE:
                    some.copy_(noise.mul_(covariance.deviations / math.sqrt(covariance.level)))
                else:
                    noise = noise.to(self.dtype) if covariance.root_takes_float32 else noise
                    some.copy_(covariance.root_matmul(noise))
                del noise
            factor = (offsets[0].abs().mean() / _TYPICAL_WEIGHT).clamp(min=1e-30)
            yield Block(offsets.div_(factor), factor)
            del offsets, some
