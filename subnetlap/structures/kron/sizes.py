"""Which form each factor takes. It follows from the layers' shapes alone."""

from collections.abc import Sequence
from typing import NamedTuple

from ...subnet import TensorPart

# Orders up to which a factor is kept whole: a power of two, and a bias. The first is taken with
# which all the factors together stay within `_ALL_BYTES`.
_WHOLE_ORDERS = (2049, 1025, 513, 257)
_ALL_BYTES = 2**30
_RANKS = (96, 512)  # bounds for a sketch; for outputs, four times the layer's inputs
_SKETCH_ELEMENTS = 2**23


class FactorSize(NamedTuple):
    """A factor's form and shape. `kind` is its name in `FACTORS` and in a file."""

    kind: str
    order: int
    columns: int

    @property
    def bytes(self) -> int:
        """The memory of one group's sums."""
        return 8 * self.order * self.columns


def side_sizes(
    outputs: int, inputs: int, largest_whole: int = _WHOLE_ORDERS[0]
) -> tuple[FactorSize, FactorSize]:
    """The sizes of a layer's left and right factors.

    The inputs' factor tells new inputs from old ones, so it always gets the highest rank.
    """
    rank = min(max(_RANKS[0], 4 * inputs), _RANKS[1])
    return _side_size(outputs, rank, largest_whole), _side_size(inputs, _RANKS[1], largest_whole)


def _side_size(order: int, rank: int, largest_whole: int) -> FactorSize:
    if order <= largest_whole:
        return FactorSize("whole", order, order)
    rank = min(rank, largest_whole // 2, _SKETCH_ELEMENTS // order)
    return FactorSize("sketched", order, max(rank, 8) + 1)


def block_size(weights: int, largest_whole: int = _WHOLE_ORDERS[0]) -> FactorSize:
    """The size of the one factor of weights with no Kronecker form."""
    if weights <= largest_whole // 2:
        return FactorSize("whole", weights, weights)
    return FactorSize("diagonal", weights, 1)


def largest_whole_order(parts: Sequence[TensorPart]) -> int:
    """The highest order up to which factors can be kept whole for these tensors."""

    def bytes_of(part: TensorPart, limit: int) -> int:
        if part.entries is not None or len(part.shape) < 2:
            return block_size(part.count, limit).bytes
        sides = side_sizes(part.shape[0], part.size // part.shape[0], limit)
        return sum(side.bytes for side in sides)

    fitting = (n for n in _WHOLE_ORDERS if sum(bytes_of(part, n) for part in parts) <= _ALL_BYTES)
    return next(fitting, _WHOLE_ORDERS[-1])
