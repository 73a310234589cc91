"""A Shiryaev-Roberts sum over conformal p-values (Vovk, 2021), in constant memory.

Each request is ranked among the calibration examples and all earlier requests, with ties broken at
random. If nothing has shifted, those p-values are independent and uniform, however few the examples
were. Each *bet* is a density on them, so the sum less the number of requests is a martingale, and
on average it takes at least A requests to reach A.
"""

from dataclasses import dataclass, field
from typing import Self

import numpy as np
from scipy.special import logsumexp, ndtri

# Novelties that share a bin count as ties. Any fixed bins keep the test exact.
_EDGES = np.sinh(np.linspace(-3, 6, 1023))

# Most bets are on a mean that has moved by so many deviations. Blurred inputs may seem less novel.
_MOVES = np.array([0.25, 0.5, 1.0, 1.6, 2.5, -0.25, -0.5, -1.0, -2.0])
# The others are on a share of requests that are among the most novel few.
_STRANGE_SHARES = np.array([0.03, 0.2])
_MOST_NOVEL = 0.01
_WEIGHTS = np.array([2, 4, 3, 3, 2, 0.5, 1.5, 1, 1, 1, 1]) / 20


@dataclass(eq=False)
class Detector:
    """The state of one test. Its arrays, but for `counts`, have an entry for each bet."""

    counts: np.ndarray  # of the examples and requests so far, in each bin
    log_sums: np.ndarray = field(default_factory=lambda: np.full(len(_WEIGHTS), -np.inf))
    # The most that a bet has won since any one request, and how many requests ago that was.
    log_gains: np.ndarray = field(default_factory=lambda: np.zeros(len(_WEIGHTS)))
    runs: np.ndarray = field(default_factory=lambda: np.zeros(len(_WEIGHTS), np.int64))

    @classmethod
    def of(cls, usual: np.ndarray) -> Self:
        """Begin with the calibration examples' novelties, (n,)."""
        return cls(np.bincount(_bins(usual), minlength=len(_EDGES) + 1))

    def update(self, novelties: np.ndarray, uniforms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Take a few requests, each with a random number for its ties. NaN is the most novel.

        Returns, after each, the log of the sum, and how many requests the likeliest change spans.
        """
        log_bets = _log_bets(self._p_values(_bins(novelties), uniforms))
        totals = np.vstack([np.zeros(len(_WEIGHTS)), log_bets.cumsum(axis=0)])

        # The sum's recursion R = (1 + R) · bet, for all the requests at once.
        starts = np.logaddexp.accumulate(np.vstack([self.log_sums, -totals[:-1]]))[1:]
        log_sums = totals[1:] + starts
        self.log_sums = log_sums[-1]

        runs = self._runs(totals)
        weighted = log_sums + np.log(_WEIGHTS)
        return logsumexp(weighted, axis=1), runs[np.arange(len(runs)), weighted.argmax(axis=1)]

    def _p_values(self, bins: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
        is_earlier = np.tri(len(bins), k=-1, dtype=bool)
        known = self.counts.sum()
        above = known - self.counts.cumsum()[bins] + (is_earlier & (bins > bins[:, None])).sum(1)
        tied = self.counts[bins] + (is_earlier & (bins == bins[:, None])).sum(1) + 1
        self.counts = self.counts + np.bincount(bins, minlength=len(self.counts))
        return (above + uniforms * tied) / (known + 1 + np.arange(len(bins)))

    def _runs(self, totals: np.ndarray) -> np.ndarray:
        """The requests since each bet's running total was at its lowest, as in a CUSUM."""
        candidates = np.vstack([-self.log_gains, totals[1:]])
        lowest = np.minimum.accumulate(candidates)
        numbers = np.arange(len(totals))[:, None]
        last_low = np.maximum.accumulate(np.where(candidates <= lowest, numbers, 0))
        runs = numbers - np.where(last_low > 0, last_low, -self.runs)
        self.log_gains = totals[-1] - lowest[-1]
        self.runs = runs[-1]
        return runs[1:]


def _bins(novelties: np.ndarray) -> np.ndarray:
    return np.searchsorted(_EDGES, novelties)  # which sorts NaN last


def _log_bets(p_values: np.ndarray) -> np.ndarray:
    """(requests, bets)."""
    p_values = p_values.clip(1e-15, 1 - 1e-15)[:, None]
    moved = -ndtri(p_values) * _MOVES - _MOVES**2 / 2
    strange = 1 - _STRANGE_SHARES + _STRANGE_SHARES * (p_values < _MOST_NOVEL) / _MOST_NOVEL
    return np.hstack([moved, np.log(strange)])
