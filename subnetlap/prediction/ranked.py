"""A vocabulary's logits in a few hundred numbers, which is all that a temperature needs of them.

A *ranked row* holds the target's logit, and then all the logits from the largest down. A *thinned*
one keeps fixed ranks: all of the first, and ever fewer of the later ones. Each entry then stands
for the classes around it, as in the trapezoidal rule.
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


def ranked(f: Tensor, labels: Tensor) -> Tensor:
    """Turn logits (n, classes) and labels (n, 1) into ranked rows (n, 1 + classes) on the CPU."""
    f = widen(f)
    # NumPy sorts values alone, some twenty times as fast.
    ordered = torch.from_numpy(np.sort(f.numpy(), axis=1)) if f.is_cpu else f.sort(dim=1).values
    return torch.cat([f.gather(1, labels.to(f.device)), ordered.flip(1)], dim=1).to(CPU)


def thinned(rows: Tensor) -> Tensor:
    """Keep the fixed ranks of ranked rows, in float64."""
    ranks = _kept_ranks(rows.shape[1] - 1)
    return rows[:, torch.from_numpy(np.concatenate([[0], 1 + ranks]))].double()


def ranks_of(values: Tensor, labels: Tensor) -> Tensor:
    """Count the classes that come before each label (n, 1), on the CPU. Ties go by number."""
    labels = labels.to(values.device)
    at_label = values.gather(1, labels)
    earlier = torch.arange(values.shape[1], device=values.device) < labels
    return ((values > at_label) | ((values == at_label) & earlier)).sum(1, keepdim=True).to(CPU)


def multiplicities(classes: int, rows: Tensor) -> Tensor:
    """Say how many classes each entry of a row stands for, thinned or not. The target's is 0."""
    ranks = np.arange(classes) if rows.shape[-1] == 1 + classes else _kept_ranks(classes)
    edges = np.concatenate([[-0.5, -0.5], (ranks[1:] + ranks[:-1]) / 2, [classes - 0.5]])
    return convert_like(torch.from_numpy(np.diff(edges)), rows)


def ranked_softmax(classes: int, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Give the log-probability of one class at each entry, and the mass of all it stands for."""
    counts = multiplicities(classes, rows)
    rows = rows - rows[:, 1:2]
    log_probs = rows - (_exp(rows) @ counts).log()[:, None]
    return log_probs, _exp(log_probs) * counts


@dataclass(frozen=True)
class RankedClasses(CategoricalLikelihood):
    """The likelihood that calibration's search scores thinned rows f with.

    Its targets y are shares of the entries, which begin as (1, 0, 0, ...).
    """

    classes: int = 0

    @property
    def link(self) -> Link:
        return _RankedLink(self.log_prob, classes=self.classes)

    def log_prob(self, f: Tensor, y: Tensor) -> Tensor:
        return (f * y).sum(dim=(1, 2))  # the link hands it log-probabilities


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


def _exp(logs: Tensor) -> Tensor:
    return logs.clamp(min=-690).exp()  # subnormal numbers are slow


@lru_cache(maxsize=4)
def _kept_ranks(classes: int) -> np.ndarray:
    steps = np.arange(np.log(classes) / np.log(_GROWTH))
    return np.unique(np.append(_GROWTH**steps, classes).astype(np.int64)) - 1
