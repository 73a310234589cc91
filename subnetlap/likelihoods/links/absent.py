"""A softmax over an input's tokens, in which those that are padding are no classes at all.

Their logit is `ABSENT`. Nothing here branches on values, and without any it changes no result.
"""

import torch
from torch import Tensor

from ...model.layout import ABSENT


def among_present(contrasts: Tensor, logits: Tensor) -> Tensor:
    """Turn scaled Helmert `contrasts` (C − 1, C) into those of the classes that are present.

    `logits` is (batch, positions, C), and the result (batch, positions, C − 1, C).
    """
    present = logits != ABSENT
    ranks = present.cumsum(dim=2) - 1
    gaps = ranks[..., -1:]  # one less than the classes
    is_kept = torch.arange(len(contrasts), device=logits.device) < gaps
    scales = is_kept * (len(contrasts) / gaps.clamp(min=1).to(contrasts.dtype)).sqrt()
    columns = contrasts.T[ranks.clamp(min=0)] * present.unsqueeze(3)
    return columns.mT * scales.unsqueeze(3)


def likeliest_and_variance(logits: Tensor) -> tuple[Tensor, Tensor]:
    """The largest logit's place among those present, (batch, positions), and their variance."""
    absent = logits == ABSENT
    count = (~absent).to(logits.dtype).sum(dim=2, keepdim=True)
    mean = logits.masked_fill(absent, 0).sum(dim=2, keepdim=True) / count.clamp(min=1)
    squares = (logits - mean).masked_fill(absent, 0).square().sum(dim=2, keepdim=True)
    likeliest = logits.max(dim=2, keepdim=True).indices  # quicker than argmax across strides
    skipped = absent & (torch.arange(logits.shape[2], device=logits.device) < likeliest)
    return likeliest[..., 0] - skipped.long().sum(dim=2), squares / (count - 1).clamp(min=1)
