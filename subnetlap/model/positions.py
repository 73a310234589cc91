"""Lining up a batch's padding with the positions of the model's outputs."""

from torch import Tensor

from ..data.batches import Batch
from ..support.devices import CPU
from .layout import OutputLayout


def real_positions(batch: Batch, layout: OutputLayout) -> Tensor | None:
    """(examples, *layout.position_shape) booleans on the CPU, false at padding.

    None if the batch marks no padding, or if the outputs have no vector for each of its tokens.
    Outputs with one axis never line up, as they may have as many classes as tokens by chance.
    """
    real = batch.real
    shape = layout.position_shape
    if real is None or len(layout.shape) < 2 or not shape:
        return None
    tokens = real.shape[1]
    if tokens == layout.positions:
        return real.to(CPU).reshape(len(batch), *shape)
    if len(layout.shape) == 2 and tokens == shape[0]:  # each of a token's outputs is a position
        return real.to(CPU)[:, :, None].expand(-1, *shape)
    return None
