"""Outputs of any shape, seen as positions that are independent under the likelihood."""

import math
from dataclasses import dataclass

from torch import Tensor

TOGETHER = 0  # in place of an axis: all of an example's outputs form one position


@dataclass(frozen=True)
class OutputLayout:
    """Converts between (batch, *shape) and (batch, positions, width)."""

    shape: tuple[int, ...]  # of one example's output
    axis: int | None  # the class axis, the batch being axis 0; None: each output stands alone

    @property
    def width(self) -> int:
        """How many outputs one position has, such as the number of classes."""
        if self.axis is None:
            return 1
        return math.prod(self.shape) if self.axis == TOGETHER else self.shape[self.axis - 1]

    @property
    def position_shape(self) -> tuple[int, ...]:
        """The shape of one example's output without its class axis."""
        if self.axis is None:
            return self.shape
        if self.axis == TOGETHER:
            return ()
        return self.shape[: self.axis - 1] + self.shape[self.axis :]

    @property
    def positions(self) -> int:
        """How many positions one example has, such as its tokens or pixels."""
        return math.prod(self.position_shape)

    def fold(self, outputs: Tensor) -> Tensor:
        """Reshape outputs (batch, *shape) to (batch, positions, width)."""
        if self.axis:
            outputs = outputs.movedim(self.axis, -1)
        return outputs.reshape(outputs.shape[0], self.positions, -1)

    def unfold(self, values: Tensor) -> Tensor:
        """Reshape (batch, positions, width) to (batch, *shape). The width may be another."""
        if not self.axis:
            return values.reshape(values.shape[0], *self.shape)
        return values.reshape(values.shape[0], *self.position_shape, -1).movedim(-1, self.axis)
