"""The scores that decisions rank by. They take tensors folded to (batch, positions, width).

A width of 1 means yes or no, with the label 0 for yes. All of this runs in exported modules.
"""

import torch
from torch import Tensor

from ..support.devices import at_least_float32

MARGIN = "_margin"  # the field (batch, positions) that `top_k` adds, as it may drop the runner-up


def class_scores(probs: Tensor) -> Tensor:
    """Score probabilities by minus their log-odds, which tell apart those near 1."""
    if probs.shape[2] == 1:  # the other class's probability is not given
        return -_log(probs)
    top = probs.argmax(dim=2, keepdim=True)
    rest = probs.scatter(2, top, 0).sum(dim=2, keepdim=True)
    return _log((1 - probs).scatter(2, top, rest)) - _log(probs)


def top_k_scores(probs: Tensor) -> Tensor:
    """Give the `class_scores` of the likeliest few classes, from their probabilities in order."""
    rest = probs[..., 1:].sum(dim=2, keepdim=True) + left_out(probs)
    return _log(torch.cat([rest, 1 - probs[..., 1:]], dim=2)) - _log(probs)


def left_out(probs: Tensor) -> Tensor:
    """Give the probability of all classes but these, less what rounding may have put there."""
    return (1 - probs.sum(dim=2, keepdim=True) - torch.finfo(probs.dtype).eps).clamp(min=0)


def top_log_odds(probs: Tensor) -> tuple[Tensor, Tensor]:
    """Give the likeliest class's log-odds and its label, (batch, positions)."""
    if probs.shape[2] == 1:
        probs = torch.cat([1 - probs, probs], dim=2)
        top, guess = probs.max(dim=2)
        return _log(top) - _log(probs.amin(dim=2)), 1 - guess
    top, guess = probs.max(dim=2)
    return _log(top) - _log(probs.scatter(2, guess.unsqueeze(2), 0).sum(dim=2)), guess


def top_margin(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Give the largest logit's lead over the next, and its label, (batch, positions)."""
    dtype = at_least_float32(logits.dtype)
    if logits.shape[2] == 1:
        return logits[..., 0].to(dtype).abs(), (logits[..., 0] <= 0).long()
    first, second = logits.topk(2, dim=2).values.to(dtype).unbind(dim=2)
    return first - second, logits.argmax(dim=2)


def _log(probs: Tensor) -> Tensor:
    return probs.clamp(min=torch.finfo(probs.dtype).tiny).log()
