"""Tuning novelty and the calibrated link on what was measured. Nothing here needs the model.

Three things steady it on little data. Most of each class label is replaced by the
temperature-scaled probabilities. The scale goes above 1 only as far as the errors show, as the
network labels some more examples itself. And the noise stays at or above the training or the
validation residuals', whichever is less.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..errors import SubnetlapError
from ..likelihoods.links.adjustment import Adjustment
from ..likelihoods.links.classes import ClassLink
from ..likelihoods.links.quadrature import Quadrature
from ..novelty.combined import Novelty
from ..posterior.state import FitState
from ..prediction.predictor import Predictor
from .positions import Observations, Positions, for_search

_REACH = 1.7  # of the scale's logarithm, around the best one for no variance
_HIGHEST_ONSET = 8.0
_SAME_NLL = 1e-3
_FAR_NARROWER = 10  # than the evidence's prior, so that too little variance is left to go by
_STRIDE = 4  # between the ridges that are tried first
# The precision of a scale's logarithm: to compare ridges, whose NLL is flat there, and to keep it.
_ROUGH = 2e-2
_FINE = 1e-4
_HOPELESS = 0.2  # nats past the tolerance, from where no wider prior is tried
# The share of each label that is replaced by the temperature-scaled network's probabilities. What
# a wider predictive costs is a small difference, which a few hundred labels alone measure poorly.
_SMOOTHING = 0.7
_PSEUDO_EXAMPLES = 2  # labelled by the network itself, so that flawless data gives a finite scale
# Few errors are weak evidence for a scale above 1. So it must outweigh more such examples: as many
# as have this entropy together, in nats, which is about what goes with two errors.
_PSEUDO_ENTROPY = 6.0


class Guidance(NamedTuple):
    """What the fit says of the prior and the widening, which clean data alone leaves open."""

    # From a ridge's place and a noise factor, to that prior's precision over the evidence's.
    narrowness: Callable[[int, float], float]
    widening: Adjustment  # whose scale is to be searched, and whose onset may be raised


class TunedLink(NamedTuple):
    """A calibrated link, with the novelty that it reads and the prior and noise that suit it."""

    novelty: Novelty
    adjustment: Adjustment
    ridge: int  # its place among those of the spreads
    noise: float  # the likelihood's noise factor


def tune_link(
    predictor: Predictor,
    clean: Observations,
    shifted: Observations | None,
    tolerance: float | None,
    *,
    unspent: float | None = None,
    guidance: Guidance | None = None,
) -> TunedLink:
    """Learn novelty from the clean data, and then search the ridge and the link.

    `tolerance` is the most of the clean data's NLL that may be spent on caution, or on the shifted
    data's NLL. If finding the prior has used some of it, only the `unspent` rest is for caution.
    Any `guidance` is followed, unless the data speaks against it.
    """
    novelty, held_out = Novelty.fit(clean.features, clean.examples, predictor.state)
    quadrature = Quadrature(predictor.session.dtype)
    search = Search(predictor.state, quadrature, clean.with_novelty(held_out))
    guided = None if guidance is None else search.guided(guidance)
    choice = guided or search.widest(tolerance if unspent is None else unspent)
    if shifted is not None:
        positions = shifted.with_novelty(novelty(shifted.features))
        choice = search.for_shift(choice, positions, tolerance)
    return TunedLink(novelty, choice.adjustment, choice.ridge, search.noise(choice))


class Choice(NamedTuple):
    """One point of the search."""

    ridge: int  # its place among the candidates, which run from narrow to wide
    adjustment: Adjustment


_Loss = Callable[[Choice], float]


class Search:
    """Searches the ridge and the link's `Adjustment` by the NLL of the `clean` positions.

    Without shifted data it takes about two hundred NLLs, of a bounded sample on the host.
    """

    def __init__(self, state: FitState, quadrature: Quadrature, clean: Sequence[Positions]) -> None:
        self.ridge_count = clean[0].spreads.shape[2]
        self._state = state
        self._quadrature = quadrature
        self._clean = for_search(clean)
        self._at_ridge: dict[int, tuple[Choice, float]] = {}  # those tried: the best, and its NLL
        self._allowance = state.likelihood.link.allowance
        self._best_nll = math.inf
        self._log_scales = (0.0, 0.0)  # the bounds on the scale
        if self._allowance.lowest_onset is not None:
            self._start_from_plain_network(count=sum(len(part.f) for part in clean))

    def widest(self, tolerance: float | None) -> Choice:
        """Choose the widest prior within its share of the tolerance, then the earliest onset."""
        allowed = self._allowance.tolerance if tolerance is None else tolerance
        best = self._best_ridge(allowed + _HOPELESS)
        self._best_nll = self._nll_at(best)
        if not math.isfinite(self._best_nll):
            raise SubnetlapError(
                "The NLL on the data is not finite for any prior; check the targets."
            )
        if tolerance is None and self._allowance.most_share is not None:
            allowed = min(allowed, self._allowance.most_share * self._best_nll)
        most = self._best_nll + self._allowance.prior_share * allowed + 1e-9
        widest = self._best_scale(self._widest_ridge(best, most), self._clean_nll, _FINE)
        if self._allowance.lowest_onset is None:
            return widest
        onset = self._allowance.lowest_onset
        boldest = replace(widest.adjustment, onset=onset, strength=self._allowance.strength)
        return self._earliest_onset(Choice(widest.ridge, boldest), self._best_nll + allowed)

    def guided(self, guidance: Guidance) -> Choice | None:
        """Choose the prior nearest to the evidence's, then the earliest onset.

        Each may cost the default tolerance. None if no prior within that is near the evidence's.
        """
        allowed = self._allowance.tolerance
        best = self._best_ridge(allowed + _HOPELESS)
        most = self._nll_at(best) + allowed
        if not math.isfinite(most):
            return None
        for ridge in range(self._widest_ridge(best, most), -1, -1):
            narrowness = guidance.narrowness(ridge, self._noise_at(ridge))
            if narrowness >= 1 or (0 < ridge <= best and self._nll_at(ridge - 1) > most):
                break
        if narrowness > _FAR_NARROWER:
            return None
        choice = self._best_scale(ridge, self._clean_nll, _FINE)
        boldest = replace(guidance.widening, scale=choice.adjustment.scale)
        return self._earliest_onset(Choice(ridge, boldest), self._clean_nll(choice) + allowed)

    def for_shift(
        self, start: Choice, shifted: Sequence[Positions], tolerance: float | None
    ) -> Choice:
        """After `widest`, minimise the NLL of both data sets, within any tolerance on the clean."""
        shifted = for_search(shifted)
        allowed = math.inf if tolerance is None else tolerance
        most = max(self._best_nll + allowed, self._clean_nll(start))

        def loss(choice: Choice) -> float:
            clean = self._clean_nll(choice)
            return clean + self._nll(shifted, choice) + 1e3 * max(0.0, clean - most)

        ridges = range(self.ridge_count)
        if self._allowance.lowest_onset is None:
            choices = [Choice(ridge, start.adjustment) for ridge in ridges]
        else:
            scanned = [self._best_scale(r, loss, _ROUGH, start.adjustment) for r in ridges[::3]]
            choices = [self._refined(c, loss) for c in [start, *sorted(scanned, key=loss)[:2]]]
        best = min(choices, key=loss)
        # Among priors that do equally well, the narrowest would leave no variance at all.
        level_with_best = loss(best) + _SAME_NLL
        for ridge in ridges[best.ridge + 1 :]:
            if loss(Choice(ridge, best.adjustment)) > level_with_best:
                break
            best = Choice(ridge, best.adjustment)
        return best

    def noise(self, choice: Choice) -> float:
        """Give the noise factor of a choice, which is its scale where the noise is free."""
        is_free = self._state.likelihood.noise.is_free
        return choice.adjustment.scale if is_free else self._state.noise

    def _start_from_plain_network(self, count: int) -> None:
        """Smooth the labels by the best scale for no variance, and bound the scale around that."""
        is_noise_free = self._state.likelihood.noise.is_free
        self._log_scales = (-25.0, 25.0) if is_noise_free else (-7.0, 7.0)
        plain = self._with_pseudo_examples(_PSEUDO_EXAMPLES, count)
        if plain > 1 and isinstance(self._state.likelihood.link, ClassLink):
            by_network = [part.smoothed(1.0, share=1.0) for part in self._clean]
            entropy = self._nll(by_network, Choice(0, Adjustment(1.0)))
            plain = self._with_pseudo_examples(_PSEUDO_ENTROPY / max(entropy, 1e-12), count)
        self._clean = [part.smoothed(plain, _SMOOTHING) for part in self._clean]
        lowest = math.log(plain) - _REACH
        totals = self._state.totals
        if is_noise_free or totals.squares:  # the latter for a regression head
            # A few residuals can all be put down to a wide prior, which leaves no noise for inputs
            # that the data pins down. The training residuals show that there is some.
            trained = math.sqrt(totals.squares / totals.outputs)
            lowest = math.log(min(plain, max(trained, 1e-3 * plain)))
        self._log_scales = (lowest, math.log(plain) + _REACH)

    def _with_pseudo_examples(self, added: float, count: int) -> float:
        """Add these to the `count` clean ones, and give the best scale for no variance."""
        self._clean = [part.smoothed(1.0, added / (count + added)) for part in self._clean]
        return self._best_scale(0, self._clean_nll, _FINE).adjustment.scale

    def _best_ridge(self, hopeless: float) -> int:
        """Scan some ridges until one is `hopeless` nats off the best, and then look closer."""
        last = self.ridge_count - 1
        best = 0
        for ridge in [*range(0, last, _STRIDE), last]:
            if self._nll_at(ridge) < self._nll_at(best):
                best = ridge
            if self._nll_at(ridge) > self._nll_at(best) + hopeless:
                break
        for step in _STRIDE // 2, 1:
            nearby = max(0, best - step), best, min(last, best + step)
            best = min(nearby, key=self._nll_at)
        return best

    def _widest_ridge(self, start: int, most_nll: float) -> int:
        """The last ridge from `start` on before the NLL passes `most_nll`."""
        scanned = [ridge for ridge in sorted(self._at_ridge) if ridge > start]
        too_wide = (ridge for ridge in scanned if self._nll_at(ridge) > most_nll)
        high = next(too_wide, self.ridge_count)
        low = max(ridge for ridge in [start, *scanned] if ridge < high)
        while high - low > 1:
            middle = (low + high) // 2
            if self._nll_at(middle) > most_nll:
                high = middle
            else:
                low = middle
        return low

    def _nll_at(self, ridge: int) -> float:
        _, nll = self._best_at(ridge)
        return nll

    def _noise_at(self, ridge: int) -> float:
        """The noise factor that suits a ridge. One that is not free takes no search."""
        if not self._state.likelihood.noise.is_free:
            return self._state.noise
        choice, _ = self._best_at(ridge)
        return self.noise(choice)

    def _best_at(self, ridge: int) -> tuple[Choice, float]:
        if ridge not in self._at_ridge:
            choice = self._best_scale(ridge, self._clean_nll, _ROUGH)
            self._at_ridge[ridge] = choice, self._clean_nll(choice)
        return self._at_ridge[ridge]

    def _nll(self, data: Sequence[Positions], choice: Choice) -> float:
        noise = self.noise(choice)
        total: Tensor | float = 0.0
        for part in data:
            link = part.likelihood.at_noise_factor(noise).link
            spread = part.spreads[:, :, choice.ridge] / self._state.scale_at(noise)
            novelty = torch.zeros_like(part.f[..., :1]) if part.novelty is None else part.novelty
            total = total + link.calibrated_log_prob(
                part.f, spread, novelty, choice.adjustment, part.y, self._quadrature
            )
        nll = -float(total) / sum(len(part.f) for part in data)
        return nll if math.isfinite(nll) else math.inf

    def _clean_nll(self, choice: Choice) -> float:
        return self._nll(self._clean, choice)

    def _best_scale(
        self, ridge: int, loss: _Loss, precision: float, start: Adjustment | None = None
    ) -> Choice:
        from scipy.optimize import minimize_scalar  # slow to import

        def at(log_scale: float) -> Choice:
            return Choice(ridge, replace(start or Adjustment(1.0), scale=math.exp(log_scale)))

        low, high = self._log_scales
        if low >= high:
            return at(low)
        result = minimize_scalar(
            lambda log_scale: _compress_loss(loss(at(log_scale))),
            bounds=(low, high),
            method="bounded",
            options={"xatol": precision},
        )
        return at(result.x)

    def _earliest_onset(self, start: Choice, most_nll: float) -> Choice:
        """Raise the onset of `start` no further than brings the NLL down to `most_nll`."""

        def at(onset: float) -> Choice:
            return Choice(start.ridge, replace(start.adjustment, onset=onset))

        low = start.adjustment.onset
        high = _HIGHEST_ONSET
        for _ in range(16):
            middle = (low + high) / 2
            if self._clean_nll(at(middle)) > most_nll:
                low = middle
            else:
                high = middle
        return at(high)

    def _refined(self, start: Choice, loss: _Loss) -> Choice:
        """Tune all the adjustment's numbers together, at one ridge."""
        from scipy.optimize import minimize  # slow to import

        def at(point: np.ndarray) -> Choice:
            log_scale, onset, log_strength = point.tolist()
            adjustment = Adjustment(math.exp(log_scale), onset, math.exp(log_strength))
            return Choice(start.ridge, adjustment)

        bounds = [self._log_scales, (-2.0, _HIGHEST_ONSET), (-6.0, 3.0)]
        first = np.array([math.log(start.adjustment.scale), start.adjustment.onset, 0.0])
        first = first.clip(*np.array(bounds).T)
        simplex = np.vstack([first, first + np.diag([0.2, -1.0, 1.0])])
        result = minimize(  # type: ignore[call-overload]  # the stubs lack initial_simplex
            lambda point: _compress_loss(loss(at(point))),
            first,
            method="Nelder-Mead",
            bounds=bounds,
            options={"initial_simplex": simplex, "xatol": 1e-2, "fatol": 1e-5},
        )
        return at(result.x)


def _compress_loss(nll: float) -> float:
    """asinh is monotone, and keeps the steps of Brent's parabolas stable."""
    return math.asinh(min(nll, 1e300))
