"""Choosing the prior, the scale and the onset of novelty, on measured examples."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize, minimize_scalar
from torch import Tensor

from ..errors import SubnetlapError
from ..likelihoods.base import FoldedLikelihood
from ..likelihoods.links.adjustment import Adjustment
from ..likelihoods.links.quadrature import Quadrature
from ..posterior.state import FitState

_REACH = 1.7  # of the scale's logarithm, around the best one for no variance
_HIGHEST_ONSET = 8.0
_SAME_NLL = 1e-3
_HOPELESS = 0.2  # nats past the tolerance, from where no wider prior is tried
# The share of each label that is replaced by the temperature-scaled network's probabilities. What
# a wider predictive costs is a small difference, which a few hundred labels alone measure poorly.
_STEADYING = 0.7
_OWN_EXAMPLES = 2  # labelled by the network itself, so that flawless data gives a finite scale


@dataclass(frozen=True, eq=False)
class Positions:
    """Positions with a target, each as an example of its own."""

    likelihood: FoldedLikelihood
    f: Tensor  # (n, 1, width)
    y: Tensor
    spreads: Tensor  # (n, 1, ridges, g, g)
    novelty: Tensor  # (n, 1, 1)

    def unweighted(self) -> "Positions":
        likelihood, y = self.likelihood.unweighted(self.y)
        return replace(self, likelihood=likelihood, y=y)

    def steadied(self, scale: float, share: float) -> "Positions":
        return replace(self, y=self.likelihood.link.smoothed_labels(self.f, self.y, scale, share))


class Choice(NamedTuple):
    ridge: int  # its place among the candidates, which run from narrow to wide
    adjustment: Adjustment


@dataclass(eq=False)
class Search:
    state: FitState
    link: Quadrature
    clean: Sequence[Positions]

    def __post_init__(self) -> None:
        self.allowance = self.state.likelihood.link.allowance
        self.ridges = self.clean[0].spreads.shape[2]
        self.log_scales = 0.0, 0.0
        if self.allowance.lowest_onset is None:
            return
        count = sum(len(each.f) for each in self.clean)
        self.clean = [each.steadied(1.0, _OWN_EXAMPLES / (count + 2)) for each in self.clean]
        self.log_scales = (-25.0, 25.0) if self.state.likelihood.noise.is_free else (-7.0, 7.0)
        plain = self._best_scale(0, self._clean_nll)[1].adjustment.scale
        self.clean = [each.steadied(plain, _STEADYING) for each in self.clean]
        lowest = math.log(plain) - _REACH
        if self.state.likelihood.noise.is_free:
            # A few residuals can all be put down to a wide prior, which leaves no noise for inputs
            # that the data pins down. The training residuals show that there is some.
            totals = self.state.totals
            trained = math.sqrt(totals.squares / totals.outputs)
            lowest = math.log(min(plain, max(trained, 1e-3 * plain)))
        self.log_scales = lowest, math.log(plain) + _REACH

    def widest(self, given: float | None) -> Choice:
        """The widest prior within its share of the tolerance, then the earliest onset."""
        tolerance = self.allowance.tolerance if given is None else given
        found: list[tuple[float, Choice]] = []
        for ridge in range(self.ridges):
            found.append(self._best_scale(ridge, self._clean_nll))
            if found[-1][0] > min(nll for nll, _ in found) + tolerance + _HOPELESS:
                break
        self.best = min(nll for nll, _ in found)
        if not math.isfinite(self.best):
            raise SubnetlapError(
                "The NLL on the data is not finite for any prior; check the targets."
            )
        if given is None and self.allowance.most_share is not None:
            tolerance = min(tolerance, self.allowance.most_share * self.best)
        place = [nll for nll, _ in found].index(self.best)
        most = self.best + self.allowance.prior_share * tolerance + 1e-9
        while place + 1 < len(found) and found[place + 1][0] <= most:
            place += 1
        return self._earliest_onset(found[place][1], self.best + tolerance)

    def for_shift(
        self, start: Choice, shifted: Sequence[Positions], tolerance: float | None
    ) -> Choice:
        """The lowest NLL on both kinds of data alike, within any tolerance on the clean kind."""
        most = max(
            self.best + (math.inf if tolerance is None else tolerance), self._clean_nll(start)
        )

        def loss(choice: Choice) -> float:
            clean = self._clean_nll(choice)
            return clean + self._nll(shifted, choice) + 1e3 * max(0.0, clean - most)

        if self.allowance.lowest_onset is None:
            choices = (Choice(ridge, start.adjustment) for ridge in range(self.ridges))
            return self._widened(min(choices, key=loss), loss)
        scanned = (
            self._best_scale(ridge, loss, start.adjustment) for ridge in range(0, self.ridges, 3)
        )
        ranked = [choice for _, choice in sorted(scanned, key=lambda each: each[0])]
        refined = (self._refined(each, loss) for each in [start, *ranked[:2]])
        return self._widened(min(refined, key=loss), loss)

    def _widened(self, best: Choice, loss: Callable[[Choice], float]) -> Choice:
        """Among priors that do equally well, the narrowest would leave no variance at all."""
        most = loss(best) + _SAME_NLL
        while best.ridge + 1 < self.ridges and loss(best._replace(ridge=best.ridge + 1)) <= most:
            best = best._replace(ridge=best.ridge + 1)
        return best

    def noise(self, choice: Choice) -> float:
        return choice.adjustment.scale if self.state.likelihood.noise.is_free else self.state.noise

    def _nll(self, data: Sequence[Positions], choice: Choice) -> float:
        noise = self.noise(choice)
        total = sum(
            each.likelihood.at_noise_factor(noise).link.calibrated_log_prob(
                each.f,
                each.spreads[:, :, choice.ridge] / self.state.scale_at(noise),
                each.novelty,
                choice.adjustment,
                each.y,
                self.link,
            )
            for each in data
        )
        nll = -float(total) / sum(len(each.f) for each in data)
        return nll if math.isfinite(nll) else math.inf

    def _clean_nll(self, choice: Choice) -> float:
        return self._nll(self.clean, choice)

    def _best_scale(
        self, ridge: int, loss: Callable[[Choice], float], others: Adjustment | None = None
    ) -> tuple[float, Choice]:
        def choice(log_scale: float) -> Choice:
            return Choice(ridge, replace(others or Adjustment(1.0), scale=math.exp(log_scale)))

        best = self.log_scales[0]
        if best < self.log_scales[1]:
            best = minimize_scalar(
                lambda x: _compress_loss(loss(choice(x))),
                bounds=self.log_scales,
                method="bounded",
                options={"xatol": 1e-4},
            ).x
        return loss(choice(best)), choice(best)

    def _earliest_onset(self, start: Choice, most: float) -> Choice:
        if self.allowance.lowest_onset is None:
            return start

        def choice(onset: float) -> Choice:
            return Choice(start.ridge, replace(start.adjustment, onset=onset, strength=1.0))

        low, high = self.allowance.lowest_onset, _HIGHEST_ONSET
        for _ in range(16):
            middle = (low + high) / 2
            low, high = (middle, high) if self._clean_nll(choice(middle)) > most else (low, middle)
        return choice(high)

    def _refined(self, start: Choice, loss: Callable[[Choice], float]) -> Choice:
        def choice(point: np.ndarray) -> Choice:
            log_scale, onset, log_strength = point.tolist()
            return Choice(
                start.ridge, Adjustment(math.exp(log_scale), onset, math.exp(log_strength))
            )

        def height(point: np.ndarray) -> float:
            return _compress_loss(loss(choice(point)))

        first = np.array([math.log(start.adjustment.scale), start.adjustment.onset, 0.0])
        bounds = [self.log_scales, (-2.0, _HIGHEST_ONSET), (-6.0, 3.0)]
        first = first.clip(*np.array(bounds).T)
        simplex = np.vstack([first, first + np.diag([0.2, -1.0, 1.0])])
        options = {"initial_simplex": simplex, "xatol": 1e-2, "fatol": 1e-5}
        how: Any = {"method": "Nelder-Mead", "bounds": bounds, "options": options}
        return choice(minimize(height, first, **how).x)


def _compress_loss(nll: float) -> float:
    """In the same order, without walls so steep that a parabola through them misleads."""
    return math.asinh(min(nll, 1e300))
