"""Plain Laplace's probabilities for the k likeliest classes, with all the others as one more.

The others' log-sum-exp is convex, so its linearisation alone leaves them too small a share.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..data.batches import Batch
from ..jacobians.differentiator import Session
from ..likelihoods.base import FoldedLikelihood
from ..likelihoods.links.base import Fields
from ..likelihoods.links.quadrature import Quadrature, logit_root
from ..likelihoods.links.softmax import entropy_of
from ..model.layout import OutputLayout
from ..posterior.state import FitState
from ..support.devices import to_float64
from .drawn.draws import Draws
from .drawn.estimate import draws_within, weight_count
from .drawn.passes import Passes, Piece, Tally, slices

_SPARE_PASSES = 64  # backward passes for one example that cost less than the draws would
_DRAWS, _DRAW_WORK = (32, 1000), 2**19
_LARGE_MODEL, _ITS_DRAWS = 2**23, (8, 1000)  # weights; each draw costs about four forward passes


def takes_all_classes(layout: OutputLayout, k: int) -> bool:
    return layout.positions * (layout.width - k - 1) <= _SPARE_PASSES


def from_all_classes(
    likelihood: FoldedLikelihood, f: Tensor, covariance: Tensor, classes: Tensor, link: Quadrature
) -> Fields:
    """Folded fields from the whole covariance, (batch, positions, C, C)."""
    layout = OutputLayout(tuple(f.shape[1:]), 2)
    probs = to_float64(likelihood.link.predict(f, covariance, layout, link)["probs"])
    points = link.points(f.shape[2], f.device).double()
    flat, tops = f.flatten(0, 1), classes.flatten(0, 1)
    roots, pieces = logit_root(covariance.flatten(0, 1), link.may_wait), []
    for rows in slices(len(flat), points.numel(), f.device):
        draws = (flat[rows, None] + (roots[rows] @ points).mT).transpose(0, 1)
        pieces.append(_information(_merged(draws, tops[rows]).log_softmax(dim=2)))
    return _fields(probs.gather(2, classes), torch.cat(pieces).view(f.shape[:2]))


@dataclass(frozen=True, eq=False)
class Correction:
    """Factors on the linearised result, from draws through the true softmax and through that one.

    Their noise is mostly shared, and cancels. A probability's factor is never above 1.
    """

    factors: Tensor  # (examples, positions, k + 1): on the probabilities, then the information

    @classmethod
    def of(
        cls, session: Session, state: FitState, group: Batch, k: int, link: Quadrature
    ) -> "Correction":
        layout = state.spec.for_outputs(session.output_shape(group))[1]
        bounds = _ITS_DRAWS if weight_count(session) > _LARGE_MODEL else _DRAWS
        count = min(link.samples or draws_within(session, layout, _DRAW_WORK, bounds), bounds[1])
        passes = Passes(session, state, [Draws(count, None, link.seed)])
        tallies = passes.tallies([group], lambda piece, f: _BothSoftmaxes(piece, f, k))
        return cls(torch.cat([each.factors() for each in tallies]))

    def applied(self, linearised: Fields, place: slice) -> Fields:
        """To the folded fields of the examples at `place`, over k + 1 classes."""
        factors = self.factors[place]
        probs = linearised["probs"][..., :-1] * factors[..., :-1]
        return _fields(probs, linearised["mutual_information"] * factors[..., -1])


class _BothSoftmaxes(Tally):
    def __init__(self, piece: Piece, f: Tensor, k: int) -> None:
        super().__init__(piece, f, f.topk(k, dim=2).indices)
        self._f, self._draws = f.flatten(0, 1), 0
        # For the true softmax and the linearised one: log Σ probabilities, and Σ entropy.
        logits = to_float64(self.logits).flatten(0, 1)
        self._sums = logits.new_full((2, len(logits), k + 1), -torch.inf)
        self._entropies = logits.new_zeros(2, len(logits))

    def needs_all_classes(self, draws: Draws) -> bool:
        return True

    @property
    def held_bytes(self) -> int:
        return self._f.nbytes + self._sums.nbytes

    def add(self, draws: Draws, changes: Tensor) -> None:
        changes, tops = changes.flatten(1, 2), self.classes.flatten(0, 1)
        self._draws += 2 * len(changes)
        for rows in slices(len(self._f), len(changes) * self._f.shape[1], self._f.device):
            f, change = to_float64(self._f[rows]), to_float64(changes[:, rows])
            top = tops[rows].to(f.device)
            shares = f.scatter(1, top, -torch.inf).softmax(dim=1)
            along = change.gather(2, top.expand(len(change), -1, -1))
            along = torch.cat([along, (change * shares).sum(dim=2, keepdim=True)], dim=2)
            true = _merged(torch.cat([f + change, f - change]), top)
            both = torch.stack([true, _merged(f[None], top) + torch.cat([along, -along])])
            log_probs = both.log_softmax(dim=3)
            self._sums[:, rows] = self._sums[:, rows].logaddexp(log_probs.logsumexp(dim=1))
            self._entropies[:, rows] += entropy_of(log_probs).sum(dim=1)

    def factors(self) -> Tensor:
        log_probs = self._sums.log_softmax(dim=2)
        true, linear = (entropy_of(log_probs) - self._entropies / self._draws).clamp(min=1e-14)
        factors = [(log_probs[0] - log_probs[1])[:, :-1].exp(), (true / linear).unsqueeze(1)]
        return torch.cat(factors, dim=1).nan_to_num(1.0).unflatten(0, self.classes.shape[:2])


def _merged(logits: Tensor, classes: Tensor) -> Tensor:
    """(draws, n, C) -> (draws, n, k + 1), for `classes` (n, k)."""
    index = classes.expand(len(logits), -1, -1)
    rest = logits.scatter(2, index, -torch.inf).logsumexp(dim=2, keepdim=True)
    return torch.cat([logits.gather(2, index), rest], dim=2)


def _information(log_probs: Tensor) -> Tensor:
    """(draws, n, classes) -> (n,)."""
    mean = log_probs.clamp(min=-1e30).logsumexp(dim=0).log_softmax(dim=1)
    return (entropy_of(mean) - entropy_of(log_probs).mean(dim=0)).clamp(min=0)


def _fields(probs: Tensor, information: Tensor) -> Fields:
    rest = 1 - probs.sum(dim=2, keepdim=True)
    entropy = entropy_of(torch.cat([probs, rest], dim=2).clamp(min=1e-300).log())
    return {"probs": probs, "entropy": entropy, "mutual_information": information}
