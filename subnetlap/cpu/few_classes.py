"""A softmax over a few classes at many positions, as a segmenter has.

Along a short last axis, torch's kernel takes the rows one by one, and five times as long.
"""

import torch
from torch import Tensor

from .. import cpu

_MOST_CLASSES = 32
_FEWEST_VALUES = 2**13


def log_softmax(logits: Tensor) -> Tensor:
    """Along the last of two or more axes. The result may have its classes outermost in memory."""
    if torch.compiler.is_compiling() or not cpu.tuning_applies(logits.device):
        return logits.log_softmax(dim=-1)
    if logits.shape[-1] > _MOST_CLASSES or logits.numel() < _FEWEST_VALUES:
        return logits.log_softmax(dim=-1)
    axis = -2 if logits.shape[-2] > 1 and logits.stride(-2) == 1 else 0
    return logits.movedim(-1, axis).log_softmax(dim=axis).movedim(axis, -1)
