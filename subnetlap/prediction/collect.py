"""Joining the predictions for a few examples at a time into one."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..errors import SubnetlapError
from ..likelihoods.links.base import Fields
from ..support.memory import require_memory

# For a class that a batch lacks, such as an answer's position beyond a shorter text.
_ABSENT_CLASS = {"mean": -torch.inf, "variance": 0.0, "covariance": 0.0, "probs": 0.0}
_CHECK_EVERY = 2**28  # bytes of results


class Collector:
    """Keeps the fields of consecutive examples on one device, and joins them at the end.

    Shorter sequences are `filled` up to the longest.
    """

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype = dtype
        self._device = device
        self._pieces: dict[str, list[Tensor]] = {}

    def add(self, fields: Fields) -> None:
        """Keep the next examples' fields. Once some lack a covariance, none keeps one."""
        if "covariance" not in fields:
            self._pieces.pop("covariance", None)
        self._check(fields)
        for name, values in fields.items():
            if values.is_floating_point() and name != "mean":
                values = values.to(self._dtype)
            self._pieces.setdefault(name, []).append(values.to(self._device))

    def joined(self) -> Fields:
        """Each field for all the examples. The collector is then empty."""
        axes = [self._pieces[name][0].ndim for name in ("probs", "entropy") if name in self._pieces]
        is_one_softmax = axes == [2, 1]
        names = list(self._pieces)
        return {name: self._join(name, self._pieces.pop(name), is_one_softmax) for name in names}

    def _join(self, name: str, pieces: list[Tensor], is_one_softmax: bool) -> Tensor:
        if len({piece.shape[1:] for piece in pieces}) == 1:
            return torch.cat(pieces)
        if not is_one_softmax or name not in _ABSENT_CLASS:
            return filled(pieces)
        width = max(piece.shape[-1] for piece in pieces)
        fill = _ABSENT_CLASS[name]
        return torch.cat(
            [pad(p, (0, width - p.shape[-1]) * (p.ndim - 1), value=fill) for p in pieces]
        )

    def _check(self, fields: Fields) -> None:
        """Refuse to keep more, if that could fill the memory."""


class SequenceCollector(Collector):
    """For sequences over a vocabulary, which may well fill the memory."""

    _unchecked_bytes = 0

    def _check(self, fields: Fields) -> None:
        self._unchecked_bytes += sum(values.nbytes for values in fields.values())
        if self._unchecked_bytes > _CHECK_EVERY:
            self._unchecked_bytes = 0
            cure = "Pass top_k, or predict fewer sequences at once."
            require_memory(2 * _CHECK_EVERY, self._device, "More of this prediction", cure)

    def _join(self, name: str, pieces: list[Tensor], is_one_softmax: bool) -> Tensor:
        return filled(pieces)


def filled(pieces: list[Tensor]) -> Tensor:
    """Join along axis 0, and fill up shorter pieces on the right with NaN, false or −1.

    It empties the list as it goes, so that no value is held twice.
    """
    if len(pieces) == 1:
        return pieces.pop()
    if len({piece.ndim for piece in pieces}) > 1:
        raise SubnetlapError(
            "The batches give outputs with different numbers of axes; give their inputs the same "
            "axes, or predict one at a time."
        )
    shape = [max(sizes) for sizes in zip(*(piece.shape[1:] for piece in pieces), strict=True)]
    whole = pieces[0].new_empty(sum(map(len, pieces)), *shape)
    integer_fill = 0 if whole.dtype == torch.bool else -1
    start = 0
    while pieces:
        piece = pieces.pop(0)
        rows = whole[start : start + len(piece)]
        if rows.shape != piece.shape:
            rows.fill_(math.nan if whole.is_floating_point() else integer_fill)
        rows[tuple(map(slice, piece.shape))] = piece
        start += len(piece)
    return whole
