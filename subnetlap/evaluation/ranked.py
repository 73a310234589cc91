"""A vocabulary's logits in a few hundred numbers, which is all that a temperature needs of them.

A *ranked row* holds the target's logit, and then all the logits from the largest down. A *thinned*
one keeps fixed ranks: all of the first, and ever fewer of the later ones. Each entry then stands
for the classes around it, as in the trapezoidal rule. A *binned* row, for calibration's search, is
coarser still: a few dozen bins of ranks, each with the logit at its middle.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from ..likelihoods.categorical import CategoricalLikelihood
from ..likelihoods.links.base import Fields, Link
from ..likelihoods.links.classes import SoftmaxLink
from ..model.layout import OutputLayout
from ..support.devices import CPU, convert_like, widen
from .scorers import LEVEL, ClassScorer, Columns, scale_without_slope

_GROWTH = 1.02  # from one kept rank to the next
_BIN_SHARE = 0.2  # of its first rank, that a bin is wide


@dataclass(frozen=True, eq=False, kw_only=True)
class VocabularyScorer(ClassScorer):
    """For a vocabulary, whose logits are too many to copy, so that `rows` leaves them in place.

    A target is a label. Once `prepared`, a row is ranked and its target is the label's rank, and
    a `compact` row is thinned.
    """

    classes: int

    def rows(self, link: Link, outputs: Tensor, layout: OutputLayout) -> Tensor:
        return outputs

    def targets(self, observed: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        labels = observed.to(CPU)
        return labels.unsqueeze(2), labels >= 0

    def best_scale(self, rows: Tensor, targets: Tensor) -> float:
        if not targets.any():  # no error speaks for less confidence, or shows how much more
            return 1.0

        def slope(scale: float, block: slice) -> Tensor:
            gaps = rows[block] - rows[block, :1]
            _, masses = self.softmax(scale * gaps)
            return masses * gaps

        return scale_without_slope(slope, rows)

    def predicted(self, fields: Fields, layout: OutputLayout) -> Tensor:
        return layout.fold(fields["probs"])

    def score(self, rows: Tensor, targets: Tensor) -> Columns:
        log_probs, masses = self.softmax(rows)
        counts = _multiplicities(self.classes, rows)
        reached = masses.cumsum(dim=1)
        last = (reached < LEVEL).sum(dim=1, keepdim=True).clamp(max=len(counts) - 1)
        spare = (reached.gather(1, last) - LEVEL) / log_probs.gather(1, last).exp()
        size = (counts.cumsum(dim=0)[last] - spare).ceil()[:, 0]
        return {
            "nll": -log_probs[:, 0],
            "coverage": (targets[:, 0] < size).double(),
            "size": size,
            "loss": (targets[:, 0] > 0).double(),
            "doubt": masses[:, 2:].sum(dim=1).clamp(min=1e-300).log(),
            "confidence": masses[:, 1],
        }

    def score_predicted(self, predicted: Tensor, targets: Tensor) -> Columns:
        return super().score_predicted(*self.prepared(predicted, targets))

    def prepared(self, rows: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        labels = targets.to(rows.device)
        at_label = rows.gather(1, labels)
        earlier = torch.arange(self.classes, device=rows.device) < labels  # which breaks ties
        ranks = ((rows > at_label) | ((rows == at_label) & earlier)).sum(dim=1, keepdim=True)
        return _ranked(rows, labels), ranks.to(CPU)

    def compact(self, rows: Tensor) -> Tensor:
        return rows[:, torch.from_numpy(np.concatenate([[0], 1 + _kept_ranks(self.classes)]))]

    def without_targets(self, rows: Tensor) -> Tensor:
        return self.compact(_ranked(rows, rows.new_zeros(len(rows), 1, dtype=torch.long)))

    def entropy(self, rows: Tensor) -> Tensor:
        log_probs, masses = self.softmax(rows)
        return -(masses * log_probs.clamp(min=-1e30)).sum(dim=1)

    def softmax(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Give one class's log-probability at each entry, and the mass of all it stands for."""
        counts = _multiplicities(self.classes, rows)
        rows = rows - rows[:, 1:2]
        log_probs = rows - (_exp(rows) @ counts).log()[:, None]
        return log_probs, _exp(log_probs) * counts

    def _coverage(self, inside: Tensor, targets: Tensor) -> Tensor:
        return inside.gather(1, targets)[:, 0]


@dataclass(frozen=True)
class RankedClasses(CategoricalLikelihood):
    """The likelihood that calibration's search scores `binned` rows f with.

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
        log_counts = self._sizes(logits).log()
        return logits - (logits + log_counts).logsumexp(dim=2, keepdim=True)

    def _count(self, among: Tensor) -> Tensor:
        return (among * self._sizes(among)).sum(dim=2, keepdim=True)

    def smoothed_labels(self, f: Tensor, y: Tensor, scale: float, share: float) -> Tensor:
        return y.lerp(self._log_softmax(scale * f).exp() * self._sizes(f), share)

    def _sizes(self, rows: Tensor) -> Tensor:
        """How many classes each entry of these rows stands for. The target's is 0."""
        sizes = np.diff(_bin_edges(self.classes), prepend=0.0)
        return torch.from_numpy(sizes).to(rows.device)


def binned(at_target: Tensor, logits: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """Give the outputs and the targets of `RankedClasses`, both (n, 1, entries) on the CPU.

    `at_target` is (n, 1). `logits` has those of all `classes`, or a thinned row's other entries.
    """
    ranks = np.arange(classes) if logits.shape[1] == classes else _kept_ranks(classes)
    edges = _bin_edges(classes)
    middles = (edges[:-1] + edges[1:] - 1) / 2
    nearest = np.searchsorted((ranks[:-1] + ranks[1:]) / 2, middles)
    ascending = np.sort(logits.to(CPU).numpy(), axis=1)
    rows = torch.cat([at_target.to(CPU), torch.from_numpy(ascending[:, -1 - nearest])], dim=1)
    f = (rows - rows[:, 1:2]).unsqueeze(1)  # so that the target's entry ranks the losses
    y = torch.zeros_like(f)
    y[..., 0] = 1
    return f, y


def _ranked(f: Tensor, labels: Tensor) -> Tensor:
    """Turn logits (n, classes) and labels (n, 1) into ranked rows, in float64 on the CPU."""
    f = widen(f)
    # NumPy sorts values alone, some twenty times as fast.
    ordered = torch.from_numpy(np.sort(f.numpy(), axis=1)) if f.is_cpu else f.sort(dim=1).values
    return torch.cat([f.gather(1, labels), ordered.flip(1)], dim=1).to(CPU).double()


def _multiplicities(classes: int, rows: Tensor) -> Tensor:
    """Say how many classes each entry of a row stands for, thinned or not. The target's is 0."""
    ranks = np.arange(classes) if rows.shape[-1] == 1 + classes else _kept_ranks(classes)
    edges = np.concatenate([[-0.5, -0.5], (ranks[1:] + ranks[:-1]) / 2, [classes - 0.5]])
    return convert_like(torch.from_numpy(np.diff(edges)), rows)


def _exp(logs: Tensor) -> Tensor:
    return logs.clamp(min=-690).exp()  # subnormal numbers are slow


@lru_cache(maxsize=4)
def _kept_ranks(classes: int) -> np.ndarray:
    steps = np.arange(np.log(classes) / np.log(_GROWTH))
    return np.unique(np.append(_GROWTH**steps, classes).astype(np.int64)) - 1


@lru_cache(maxsize=4)
def _bin_edges(classes: int) -> np.ndarray:
    """Each bin's first rank, and then `classes`. A bin's size is odd, so that it has a middle."""
    edges = [0]
    while edges[-1] < classes:
        size = 1 + 2 * int(_BIN_SHARE * edges[-1] / 2)
        edges.append(min(classes, edges[-1] + size))
    return np.array(edges)
