"""Correcting `top_k`, which linearises the log-sum-exp of the classes that it leaves out.

That function is convex, so its linearisation leaves those classes too small a share. The same few
draws go through the true softmax and the linearised one, and the ratio corrects the exact result.
The draws' noise is mostly shared, and cancels.
"""

from functools import partial

import torch
from torch import Tensor

from ...likelihoods.links.quadrature import Quadrature
from ...likelihoods.links.softmax import entropy_of
from ...posterior.linearisation import Linearisation
from ...posterior.state import FitState
from ...support.devices import to_float64
from ...support.pieces import slices
from .draws import Draws, draws_within, weight_count
from .passes import Passes, Tally

_DRAW_WORK = 2**19
_FEWEST_DRAWS = 32
_MOST_DRAWS = 1000
_LARGE_MODEL = 2**23  # weights; each draw costs about four forward passes
_FEWEST_DRAWS_IF_LARGE = 8


def correction_factors(
    state: FitState, group: Linearisation, k: int, quadrature: Quadrature
) -> Tensor:
    """(examples, positions, k + 1): factors on the k probabilities, and then on the information."""
    session = group.session
    fewest = _FEWEST_DRAWS_IF_LARGE if weight_count(session) > _LARGE_MODEL else _FEWEST_DRAWS
    count = quadrature.samples or max(fewest, draws_within(session, group.layout, _DRAW_WORK))
    passes = Passes(session, state, [Draws(min(count, _MOST_DRAWS), seed=quadrature.seed)])
    tallies = passes.tallies([group.batch], partial(_BothSoftmaxes, k=k))
    return torch.cat([tally.factors() for tally in tallies])


def with_rest(logits: Tensor, classes: Tensor) -> Tensor:
    """The `classes` (..., k) of logits (..., C), and then the log-sum-exp of the others."""
    index = classes.expand(*logits.shape[:-1], -1)
    rest = logits.scatter(-1, index, -torch.inf).logsumexp(dim=-1, keepdim=True)
    return torch.cat([logits.gather(-1, index), rest], dim=-1)


class _BothSoftmaxes(Tally):
    """Sums over mirrored draws, of the true softmax and then of the linearised one."""

    def __init__(self, group: Linearisation, f: Tensor, k: int) -> None:
        super().__init__(group, f, f.topk(k, dim=2).indices)
        self._f = f.flatten(0, 1)
        self._draws = 0
        like = to_float64(self.logits)
        self._log_sums = like.new_full((2, len(self._f), k + 1), -torch.inf)
        self._entropies = like.new_zeros(2, len(self._f))
        self.held_bytes = self._f.nbytes + self._log_sums.nbytes

    def needs_all_classes(self, draws: Draws) -> bool:
        return True

    def add(self, draws: Draws, changes: Tensor) -> None:
        changes = changes.flatten(1, 2)
        self._draws += 2 * len(changes)
        for rows in slices(len(self._f), len(changes) * self._f.shape[1], self._f.device):
            f = to_float64(self._f[rows])
            change = to_float64(changes[:, rows])
            top = self.classes.flatten(0, 1)[rows].to(f.device)
            shares_of_rest = f.scatter(1, top, -torch.inf).softmax(dim=1)
            of_rest = (change * shares_of_rest).sum(dim=2, keepdim=True)
            along = torch.cat([change.gather(2, top.expand(len(change), -1, -1)), of_rest], dim=2)
            true = with_rest(torch.cat([f + change, f - change]), top)
            linearised = with_rest(f, top) + torch.cat([along, -along])
            log_probs = torch.stack([true, linearised]).log_softmax(dim=3)
            self._log_sums[:, rows] = self._log_sums[:, rows].logaddexp(log_probs.logsumexp(dim=1))
            self._entropies[:, rows] += entropy_of(log_probs).sum(dim=1)

    def factors(self) -> Tensor:
        """As `correction_factors`, for these examples. A probability's is never above 1."""
        log_probs = self._log_sums.log_softmax(dim=2)
        information = (entropy_of(log_probs) - self._entropies / self._draws).clamp(min=1e-14)
        on_probs = (log_probs[0] - log_probs[1])[:, :-1].exp()
        factors = torch.cat([on_probs, (information[0] / information[1]).unsqueeze(1)], dim=1)
        return factors.nan_to_num(1.0).unflatten(0, self.classes.shape[:2])
