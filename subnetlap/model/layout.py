"""Outputs of any shape, seen as positions that are independent under the likelihood."""

import math
from dataclasses import dataclass

from torch import Tensor

from ..data.batches import Batch
from ..support.devices import CPU, at_least_float32

TOGETHER = 0  # in place of an axis: all of an example's outputs form one position
ABSENT = -(2.0**100)  # the logit of a class that is padding. It is exact in float32, and no model's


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
        return outputs.reshape(outputs.shape[0], self.positions, self._width_of(outputs))

    def unfold(self, values: Tensor) -> Tensor:
        """Reshape (batch, positions, width) to (batch, *shape). The width may be another."""
        if not self.axis:
            return values.reshape(values.shape[0], *self.shape)
        shape = (*self.position_shape, self._width_of(values))
        return values.reshape(values.shape[0], *shape).movedim(-1, self.axis)

    def has_token_classes(self, batch: Batch) -> bool:
        """Whether the classes are the input's tokens, as where an answer starts in a text."""
        return self.axis in axes_over_tokens(batch)

    def absent(self, batch: Batch) -> Tensor | None:
        """(examples, *shape) booleans on the CPU, true at any classes that are padding."""
        real = batch.real if self.has_token_classes(batch) else None
        return None if real is None else self.by_class(~real.to(CPU))

    def by_class(self, values: Tensor) -> Tensor:
        """Repeat values (batch, width) at every position: (batch, *shape)."""
        return self.unfold(values.unsqueeze(1).expand(-1, self.positions, -1))

    def _width_of(self, values: Tensor) -> int:
        """`reshape` cannot infer it where there are no examples."""
        return math.prod(values.shape[1:]) // self.positions


def with_absent(outputs: Tensor, absent: Tensor | None) -> Tensor:
    """The outputs with `ABSENT` where `absent` is true, in a dtype that can hold that."""
    if absent is None:
        return outputs
    return outputs.to(at_least_float32(outputs.dtype)).masked_fill(
        absent.to(outputs.device), ABSENT
    )


def real_positions(batch: Batch, layout: OutputLayout) -> Tensor | None:
    """(examples, *layout.position_shape) booleans on the CPU, false at padding.

    None if the batch marks no padding, or if the outputs have nothing for each of its tokens.
    Outputs with one axis may be as many as the tokens by chance, so there the model must say so.
    """
    real = batch.real if batch.decoded is None else batch.decoded
    shape = layout.position_shape
    if real is None or not shape or (len(layout.shape) < 2 and 1 not in axes_over_tokens(batch)):
        return None
    tokens = real.shape[1]
    if tokens == layout.positions:
        return real.to(CPU).reshape(len(batch), *shape)
    if len(layout.shape) == 2 and tokens == shape[0]:  # each of a token's outputs is a position
        return real.to(CPU)[:, :, None].expand(-1, *shape)
    return None


def axes_over_tokens(batch: Batch) -> tuple[int, ...]:
    """The axes of its one output that the model has shown to follow the input's length."""
    return batch.token_axes[0] if len(batch.token_axes) == 1 else ()
