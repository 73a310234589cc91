"""A position's logits in a few hundred numbers, which is all that a temperature needs of them.

A row holds the target's logit, and then the logits at fixed ranks: all of the first, and ever fewer
of the later ones. Each stands for the classes around it, as in the trapezoidal rule.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from ..likelihoods.categorical import CategoricalLikelihood
from ..likelihoods.links.base import Link
from ..likelihoods.links.classes import SoftmaxLink
from ..support.devices import CPU, convert_like, widen

_GROWTH = 1.02  # from one kept rank to the next


def ranked(f: Tensor, y: Tensor) -> Tensor:
    """Logits (n, classes) and labels (n,) -> rows (n, 1 + classes) with every rank, on the CPU."""
    f = widen(f)
    # NumPy sorts values alone, some twenty times as fast.
    ordered = torch.from_numpy(np.sort(f.numpy(), axis=1)) if f.is_cpu else f.sort(dim=1).values
    own = f.gather(1, y.clamp(min=0).to(f.device).unsqueeze(1))
    return torch.cat([own, ordered.flip(1)], dim=1).to(CPU)


def thinned(rows: Tensor) -> Tensor:
    """Rows with every rank -> float64 rows with the kept ones."""
    ranks = _kept_ranks(rows.shape[1] - 1)
    return rows[:, torch.from_numpy(np.concatenate([[0], 1 + ranks]))].double()


def multiplicities(classes: int, rows: Tensor) -> Tensor:
    """How many classes each entry of such rows stands for, thinned or not. The target's is 0."""
    ranks = np.arange(classes) if rows.shape[-1] == 1 + classes else _kept_ranks(classes)
    edges = np.concatenate([[-0.5, -0.5], (ranks[1:] + ranks[:-1]) / 2, [classes - 0.5]])
    return convert_like(torch.from_numpy(np.diff(edges)), rows)


@dataclass(frozen=True)
class RankedClasses(CategoricalLikelihood):
    """For calibration's search: f holds such rows, and y shares that begin as (1, 0, 0, ...)."""

    classes: int = 0

    @property
    def link(self) -> Link:
        return _RankedLink(self.log_prob, classes=self.classes)

    def log_prob(self, f: Tensor, y: Tensor) -> Tensor:
        """The search hands it log-probabilities."""
        return (f * y).sum(dim=(1, 2))


@dataclass(frozen=True, eq=False)
class _RankedLink(SoftmaxLink):
    """A softmax in which each logit stands for several classes."""

    classes: int = 0

    def _log_softmax(self, logits: Tensor) -> Tensor:
        log_counts = multiplicities(self.classes, logits).log()
        return logits - (logits + log_counts).logsumexp(dim=2, keepdim=True)

    def _count(self, among: Tensor) -> Tensor:
        counts = multiplicities(self.classes, among.double())
        return (among * counts).sum(dim=2, keepdim=True)

    def smoothed_labels(self, f: Tensor, y: Tensor, scale: float, share: float) -> Tensor:
        return y.lerp(self._log_softmax(scale * f).exp() * multiplicities(self.classes, f), share)


@lru_cache(maxsize=4)
def _kept_ranks(classes: int) -> np.ndarray:
    steps = np.arange(np.log(classes) / np.log(_GROWTH))
    return np.unique(np.append(_GROWTH**steps, classes).astype(np.int64)) - 1
