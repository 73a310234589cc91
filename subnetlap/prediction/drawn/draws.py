"""Fixed draws of the weights. A posterior keeps its own while they fit, as making them is slow."""

import math
from collections.abc import Iterator
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ...jacobians.differentiator import Session
from ...model.layout import OutputLayout
from ...structures.base import Covariance
from ...support import budget
from ...support.randomness import generator, normal
from ..offsets import WORK_BYTES

PRIOR_ALONE = math.inf  # as a ridge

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
    """Names a set of draws. A seed gives the same noise at every ridge, which steadies ratios."""

    number: int
    ridge: float | None = None  # the posterior's own
    seed: int = 0


class DrawBlock(NamedTuple):
    """Some draws: `offsets` (n, S) times `factor` (). Half precision holds the offsets' effect."""

    offsets: Tensor
    factor: Tensor


_Kept = dict[tuple[Draws, torch.dtype], list[DrawBlock]]
_KEPT: WeakKeyDictionary[Covariance, _Kept] = WeakKeyDictionary()


class DrawSupply:
    """Makes the `wanted` sets of draws, and keeps as many as fit, from the first."""

    def __init__(self, covariance: Covariance, wanted: list[Draws], session: Session) -> None:
        self._covariance = covariance
        self._dtype = session.dtype
        self._memory_limit = session.chunk_limit
        self._draw_bytes = covariance.curvature.size * session.dtype.itemsize
        self.wanted = list(dict.fromkeys(wanted))
        earlier = _KEPT.get(covariance, {})
        self._kept: _Kept = {}  # a set that is to be kept is empty until it has been made
        room = budget.KEPT_DRAWS.of(self._memory_limit)
        for draws in self.wanted:
            if draws.number * self._draw_bytes <= room:
                room -= draws.number * self._draw_bytes
                self._kept[draws, self._dtype] = earlier.get((draws, self._dtype), [])
        _KEPT[covariance] = self._kept
        self.keeps_all = len(self._kept) == len(self.wanted)

    def blocks(self, draws: Draws) -> Iterator[DrawBlock]:
        """One of the wanted sets, in blocks that fit in memory."""
        kept = self._kept.get((draws, self._dtype))
        if kept is None:
            length = budget.DRAW_BLOCK.of(self._memory_limit) // self._draw_bytes
            return self._made(draws, max(1, length))
        if not kept:
            kept[:] = self._made(draws, draws.number)
        return iter(kept)

    def _made(self, draws: Draws, length: int) -> Iterator[DrawBlock]:
        covariance = self._covariance
        if draws.ridge is not None and draws.ridge != PRIOR_ALONE:
            covariance = covariance.rescaled(covariance.scale, draws.ridge / covariance.ridge)
        size = covariance.curvature.size
        at_once = max(1, budget.MAKING_DRAWS.of(self._memory_limit) // (WORK_BYTES * size))
        rng = generator(draws.seed)
        for start in range(0, draws.number, length):
            count = min(length, draws.number - start)
            offsets = torch.empty(count, size, dtype=self._dtype, device=covariance.device)
            for rows in offsets.split(at_once):
                noise = normal(rng, tuple(rows.shape), covariance.device)
                if draws.ridge == PRIOR_ALONE:
                    rows.copy_(noise.mul_(covariance.deviations / math.sqrt(covariance.level)))
                else:
                    noise = noise.to(self._dtype) if covariance.root_takes_float32 else noise
                    rows.copy_(covariance.root_matmul(noise))
                del noise
            factor = (offsets[0].abs().mean() / _TYPICAL_WEIGHT).clamp(min=1e-30)
            yield DrawBlock(offsets.div_(factor), factor)
            del offsets, rows
