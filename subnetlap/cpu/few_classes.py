"""Reductions over a few classes at many positions, as a segmenter has.

Along a short last axis, torch's kernels take the rows one by one, and five times as long.
"""

import torch
from torch import Tensor

from .. import cpu

_MOST_CLASSES = 32
_FEWEST_VALUES = 2**13


def log_softmax(logits: Tensor) -> Tensor:
    """Along the last of two or more axes. The result may have its classes outermost in memory."""
    if not _applies(logits):
        return logits.log_softmax(dim=-1)
    axis = -2 if logits.shape[-2] > 1 and logits.stride(-2) == 1 else 0
    return logits.movedim(-1, axis).log_softmax(dim=axis).movedim(axis, -1)


def two_largest(logits: Tensor) -> tuple[Tensor, Tensor]:
    """The largest along the last axis and the next, (..., 1) each. One class gives both."""
    if not _applies(logits) or logits.shape[-1] == 1:
        top = logits.topk(min(2, logits.shape[-1]), dim=-1).values
        return top[..., :1], top[..., -1:]
    largest, *others = logits.split(1, dim=-1)
    second = torch.full_like(largest, -torch.inf)
    for other in others:
        second = second.maximum(largest.minimum(other))
        largest = largest.maximum(other)
    return largest, second


def _applies(logits: Tensor) -> bool:
    if torch.compiler.is_compiling() or not cpu.tuning_applies(logits.device):
        return False
    return logits.shape[-1] <= _MOST_CLASSES and logits.numel() >= _FEWEST_VALUES
