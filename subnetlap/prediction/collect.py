"""Joining the chunks' results into one prediction."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..errors import SubnetlapError
from ..likelihoods.links.base import Fields

_ALWAYS_KEPT_ELEMENTS = 1024  # of one example's covariance
_KEPT_BYTES = 2**28
# For a class that a batch lacks, such as an answer's position beyond a shorter text.
_ABSENT_CLASS = {"mean": -torch.inf, "variance": 0.0, "covariance": 0.0, "probs": 0.0}


class Collector:
    def __init__(self, dtype: torch.dtype, device: torch.device, covariance: bool | None) -> None:
        self.dtype, self.device, self.choice = dtype, device, covariance
        self.pieces: dict[str, list[Tensor]] = {}
        self._covariance_bytes = 0

    def wants_covariance(self, examples: int, elements: int) -> bool:
        """Whether to keep `elements` of covariance for each of `examples` more."""
        self._covariance_bytes += examples * elements * self.dtype.itemsize
        large = elements > _ALWAYS_KEPT_ELEMENTS and self._covariance_bytes > _KEPT_BYTES
        if self.choice is None and large:
            self.choice = False
            self.pieces.pop("covariance", None)
        return self.choice is not False

    def add(self, fields: Fields) -> None:
        one_softmax = [fields[n].ndim for n in ("probs", "entropy") if n in fields] == [2, 1]
        for name, value in fields.items():
            if value.is_floating_point() and name != "mean":
                value = value.to(self.dtype)
            pieces = self.pieces.setdefault(name, [])
            ragged = one_softmax and name in _ABSENT_CLASS
            if pieces and pieces[0].shape[1:] != value.shape[1:] and not ragged:
                raise SubnetlapError(
                    f"The batches give outputs of different shapes, {tuple(pieces[0].shape[1:])} "
                    f"and {tuple(value.shape[1:])}; pad them alike, or predict one at a time."
                )
            pieces.append(value.to(self.device))

    def joined(self) -> Fields:
        return {name: torch.cat(_alike(name, self.pieces.pop(name))) for name in list(self.pieces)}


def _alike(name: str, pieces: list[Tensor]) -> list[Tensor]:
    if len({piece.shape[1:] for piece in pieces}) == 1:
        return pieces
    width, value = max(piece.shape[-1] for piece in pieces), _ABSENT_CLASS[name]
    return [pad(p, (0, width - p.shape[-1]) * (p.ndim - 1), value=value) for p in pieces]
