"""A chunk: the examples that went through the model at once, with their outputs and rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from torch import Tensor

from ..support.forecast import paced
from .directions import Directions
from .rows import Rows

# From a chunk's outputs and its place in the group, to its directions.
DirectionChooser = Callable[[Tensor, slice], Directions]


@dataclass(eq=False)
class Chunk:
    """Some consecutive examples of a group, with their outputs and their rows."""

    place: slice  # in the group
    outputs: Tensor
    directions: Directions
    first: Rows  # for as many of the directions as fit in memory
    compute: Callable[[Directions], Rows] | None = field(default=None, repr=False)  # the others

    def pieces(self) -> Iterator[Rows]:
        """The rows for consecutive ranges of directions; nearly always just one."""
        yield self.first
        step = self.first.directions
        for start in paced(range(step, len(self.directions), step)):
            assert self.compute is not None
            yield self.compute(self.directions.narrow(start, start + step))
