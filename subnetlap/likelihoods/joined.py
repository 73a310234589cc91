"""How several heads lie side by side in the one tensor of outputs that a fit sees."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from ..data.batches import Batch
from ..data.labelling import side_by_side, with_part
from ..errors import SubnetlapError, TooLargeError
from ..model.heads import HeadForm
from ..model.layout import OutputLayout
from ..support.devices import CPU
from .base import FoldedLikelihood


class JoinedHead(NamedTuple):
    """One head's likelihood, and the shapes of its outputs and targets."""

    likelihood: FoldedLikelihood
    layout: OutputLayout
    target_shape: tuple[int, ...]  # of one example's folded targets
    target_dtype: torch.dtype

    @property
    def size(self) -> int:
        """How many outputs the head has for an example."""
        return math.prod(self.layout.shape)

    @property
    def rank(self) -> int:
        """How many directions the head's exact GGN takes for an example."""
        return self.layout.positions * self.likelihood.rank(self.layout.width)


@dataclass(frozen=True)
class JoinedLayout(OutputLayout):
    """All heads' outputs as one position, with what it takes to part them again."""

    heads: tuple[JoinedHead, ...] = field(default=(), compare=False)
    last_operations: Mapping[int, str] = field(default_factory=dict, compare=False)

    def absent(self, batch: Batch) -> Tensor | None:
        if not any(batch.token_axes):
            return None
        by_head = [head.layout.absent(with_part(batch, at)) for at, head in enumerate(self.heads)]
        if all(absent is None for absent in by_head):
            return None
        joined = torch.zeros(len(batch), *self.shape, dtype=torch.bool, device=CPU)
        places = joined.split([head.size for head in self.heads], dim=1)
        for place, absent in zip(places, by_head, strict=True):
            if absent is not None:
                place.copy_(absent.flatten(1))
        return joined

    def split_outputs(self, f: Tensor) -> list[Tensor]:
        """Joined outputs (batch, 1, total) -> each head's folded ones."""
        pieces = side_by_side(f[:, 0], [head.layout.shape for head in self.heads])
        return [head.layout.fold(piece) for head, piece in zip(self.heads, pieces, strict=True)]

    def split(self, f: Tensor, y: Tensor) -> Iterator[tuple[JoinedHead, Tensor, Tensor]]:
        """Each head, with its folded outputs and targets."""
        targets = side_by_side(y[:, 0], [head.target_shape for head in self.heads])
        for head, head_f, head_y in zip(self.heads, self.split_outputs(f), targets, strict=True):
            yield head, head_f, head_y.to(head.target_dtype)


@contextmanager
def naming_head(form: HeadForm, index: int) -> Iterator[None]:
    """Put the name of head number `index` before any error about bad input."""
    try:
        yield
    except TooLargeError:
        raise
    except SubnetlapError as error:
        raise type(error)(f"In the head {form.keys[index]!r}: {error}") from None
