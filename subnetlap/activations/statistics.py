"""What a fit keeps of its data's activations: moments of the summaries, and some embeddings."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ..support.devices import CPU, send, to_float64
from ..support.saved import Saved
from .reference import Reference
from .watched import WatchedLayers
from .watcher import Activations

MOST_EMBEDDINGS = 2048
_KEY = "activations"  # in a file's header, and before its tensors' names


@dataclass(frozen=True, eq=False)
class ActivationStatistics:
    """Sums and a bounded sample, so that those of two data sets can be added."""

    watched: WatchedLayers
    moments: Tensor  # (layers, width + 1, width + 1): Σ w s sᵀ, for summaries s that end in a 1
    embeddings: Tensor  # (k, embedding width) in float32: those with the lowest keys
    keys: np.ndarray  # (k,), ascending
    _references: dict[torch.device, Reference] = field(default_factory=dict, init=False)

    @classmethod
    def of(
        cls, watched: WatchedLayers, rows: Activations, weights: np.ndarray, keys: np.ndarray
    ) -> Self:
        """Those of n rows, each of which has a weight in the sums and a key in the sample."""
        summaries = pad(to_float64(rows.summaries), (0, 1), value=1.0).transpose(0, 1)
        weighted = summaries * send(torch.from_numpy(weights), summaries.device).unsqueeze(1)
        return cls(watched, weighted.mT @ summaries, rows.embeddings.float(), keys)._thinned()

    def __add__(self, other: Self) -> Self:
        return replace(
            self,
            moments=self.moments + other.moments,
            embeddings=torch.cat([self.embeddings, other.embeddings]),
            keys=np.concatenate([self.keys, other.keys]),
        )._thinned()

    def on_host(self) -> Self:
        """The same on the CPU, where a posterior keeps it."""
        return replace(self, moments=self.moments.to(CPU), embeddings=self.embeddings.to(CPU))

    def reference(self, device: torch.device) -> Reference:
        """What measures distances from this data, for a model on `device`. It is made once."""
        if device not in self._references:
            self._references[device] = self.new_reference(device)
        return self._references[device]

    def new_reference(self, device: torch.device) -> Reference:
        """One that a module may own, and write to."""
        return Reference(self.watched, self.moments, self.embeddings).to(device)

    def saved(self) -> Saved:
        """Its part of a file.

        The header's `activations` has the `WatchedLayers`, and the tensors are `activations.FIELD`.
        """
        tensors = {
            f"{_KEY}.moments": self.moments,
            f"{_KEY}.embeddings": self.embeddings,
            f"{_KEY}.keys": torch.from_numpy(self.keys),
        }
        return Saved({_KEY: self.watched.saved()}, tensors)

    @classmethod
    def restore(cls, saved: Saved, weight_count: int) -> Self | None:
        """Those in a file, if it has any. A KeyError says that its entries do not fit."""
        if _KEY not in saved.header:
            return None
        watched = WatchedLayers.restore(saved.header[_KEY], weight_count)
        saved = saved.under(f"{_KEY}.")
        count = len(saved.tensors["keys"])
        order = watched.summary_width + 1
        moments = saved.shaped("moments", len(watched.layers), order, order)
        embeddings = saved.shaped("embeddings", count, watched.embedding_width)
        keys = saved.shaped("keys", count)
        dtypes = moments.dtype, embeddings.dtype, keys.dtype
        if not count or dtypes != (torch.float64, torch.float32, torch.float64):
            raise KeyError(_KEY)
        is_finite = all(tensor.isfinite().all() for tensor in (moments, embeddings, keys))
        if not is_finite or (moments[:, -1, -1] <= 0).any():
            raise KeyError(_KEY)
        return cls(watched, moments, embeddings, keys.numpy())

    def _thinned(self) -> Self:
        kept = self.keys.argsort(kind="stable")[:MOST_EMBEDDINGS]
        index = send(torch.from_numpy(kept), self.embeddings.device)
        return replace(self, embeddings=self.embeddings[index], keys=self.keys[kept])
