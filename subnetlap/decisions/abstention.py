"""The lowest sureness above which the error rate is shown to be at most a given risk.

Each threshold of a fixed grid is a hypothesis, as in Learn then Test (Angelopoulos et al., 2021).
They are tested from the strictest down, until one fails. The strictest let too few examples through
to pass, so a sequence of tests starts further down. Several starts share the allowed chance of
failure, and a sequence that reaches a later start takes over its share (Wiens, 2003).

With one position, the test is an exact binomial one, and starts where fixed counts of the examples
pass. With several, it is a bet on each example's share of errors, which holds however its positions
depend on each other. Its starts are chosen on a few pilot examples, which the test leaves out.
Under twice the fewest examples, one random position of each is tested as if it were alone.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import bdtr, logsumexp, rel_entr

# Each is 0.5% from the next, as logits have no natural scale. The offset keeps round numbers, which
# many examples may share, off the grid.
_THRESHOLDS = np.append(1e-6 * np.sinh(0.005 * (np.arange(6000, -6000, -1) + 0.382)), -np.inf)
# What part of the examples a start lets through, and its share. A late start has the evidence to
# outlast a few sure errors, and an early one serves where only a small part is safe.
_STARTS = {1 / 64: 0.05, 1 / 16: 0.15, 1 / 4: 0.3, 0.6: 0.4, 0.9: 0.1}
_PILOT_ONE_IN = 16
_MOST_PILOTS = 50
_HIGHEST_STAKE = 0.99  # at 1, one example that is wrong throughout would take all the wealth


class _Tests(NamedTuple):
    """The evidence at each of the thresholds, and where the sequences of tests lie among them."""

    p_values: np.ndarray  # (thresholds,)
    shares: np.ndarray  # (starts,)
    begun: np.ndarray  # (starts, thresholds): the start's tests must pass from here on
    reached: np.ndarray  # the same: from here on, it may give the answer, and hands on its share

    def lowest_passed(self, chance: float) -> float:
        """Find the lowest threshold that any sequence gets to; infinite if there is none."""
        passed = np.zeros(len(_THRESHOLDS), dtype=bool)
        for start, own in enumerate(self.shares):
            shares = own + self.shares[start + 1 :] @ self.reached[start + 1 :]
            failed = self.begun[start] & (self.p_values > chance * shares)
            passed |= self.reached[start] & ~np.logical_or.accumulate(failed)
        return float(_THRESHOLDS[passed].min(initial=np.inf))


@dataclass(frozen=True, eq=False)
class Record:
    """How sure the likeliest class was, and whether it was wrong, in independent examples.

    Both are (examples, positions), in random order on both axes. An example's `sureness` ends in
    NaN if it has fewer positions, though never none. All examples have the same weight.
    """

    sureness: np.ndarray
    wrong: np.ndarray

    def __len__(self) -> int:
        return len(self.sureness)

    def lowest_safe(self, risk: float, confidence: float) -> float:
        """Find the sureness above which the error rate is at most `risk`, or else infinity."""
        chance = 1 - confidence
        # With few examples, the bets' caution costs more than the other positions can show.
        if self.sureness.shape[1] > 1 and len(self) >= 2 * fewest_examples(risk, confidence):
            return self._betting_tests(risk, chance).lowest_passed(chance)
        first = Record(self.sureness[:, :1], self.wrong[:, :1])
        return first._binomial_tests(risk, chance).lowest_passed(chance)

    def shortfall(self, risk: float, confidence: float, one_in: int) -> str:
        """Say why no threshold is safe, and what would help. It has `one_in` so many labels."""
        trials = self._sum_above(self._weights)
        errors = self._sum_above(self._weights * self.wrong)
        # With an error more, as the best record among many is partly luck.
        rates = (errors + 1) / (trials + 2)
        evidence = trials * (rel_entr(rates, risk) + rel_entr(1 - rates, 1 - risk)) * (rates < risk)
        is_hopeful = evidence.max() > 0
        best = evidence.argmax() if is_hopeful else rates.argmin()
        seen = (
            f"The network did best on the surest {trials[best] / len(self):.0%} of {len(self):,} "
            f"examples, with {errors[best] / max(trials[best], 1):.1%} wrong"
        )
        if not is_hopeful:
            return f"{seen}, so there is no sign that more labels would help. Allow a higher risk."
        growth = max(2, -math.log((1 - confidence) / 2) / evidence[best])
        needed = _rounded(growth * one_in * len(self))
        return (
            f"{seen}, which may be chance. If it is not, about {needed:,} labelled examples would "
            "do; pass more to calibrate, or allow a higher risk."
        )

    def _binomial_tests(self, risk: float, chance: float) -> _Tests:
        """Exact tests, for one position in each example. They start at fixed counts.

        The examples so decide at which threshold a sequence starts, and yet its chance of failure
        is its share. Imagine errors dropped until each unsafe threshold has just the rate `risk`,
        which only makes passing easier. Which of those is the first to let `count` examples through
        is then independent of their errors, so its test is exact. And it lies between where
        `count` examples are let through and where as many right ones are.
        """
        trials = self._sum_above(self._weights).round().astype(int)
        errors = self._sum_above(self._weights * self.wrong).round().astype(int)
        counts, shares = _starts(len(self), risk, chance)
        begun = trials >= counts[:, None]
        reached = trials - errors >= counts[:, None]
        return _Tests(bdtr(errors, trials, risk), shares, begun, reached)

    def _betting_tests(self, risk: float, chance: float) -> _Tests:
        """Tests that read all positions. A few pilot examples say where they start, and no more."""
        count = min(math.ceil(len(self) / _PILOT_ONE_IN), _MOST_PILOTS)
        pilots = Record(self.sureness[:count], self.wrong[:count])
        tested = Record(self.sureness[count:], self.wrong[count:])
        parts = pilots._sum_above(pilots._weights) / count
        best = parts[pilots._sum_above(pilots._weights * (risk - pilots.wrong)).argmax()]
        # Start a little short of where the pilots gain most, but leave room for a few errors.
        least = fewest_examples(risk, 1 - chance / 2) / len(tested)
        start = max(0.85 * best, min(1.5 * least, (1 + least) / 2))
        # The other start accepts everything, and counts more the nearer the pilots come to that.
        last_share = 0.7 * best**3
        reached = np.isneginf(_THRESHOLDS) | (parts >= np.array([[start], [np.inf]]))
        p_values = np.exp(-tested._log_wealth(risk, chance).clip(min=0))
        return _Tests(p_values, np.array([1 - last_share, last_share]), reached, reached)

    def _log_wealth(self, risk: float, chance: float) -> np.ndarray:
        """(thresholds,): what bets on fewer errors than `risk` would have won, from a wealth of 1.

        An example pays its weight above the threshold times `risk`, less that of its errors. At an
        unsafe threshold no bet gains on average, however an example's positions depend on each
        other. So one over the wealth is a p-value, by Markov's inequality.
        """
        gains = self._weights * (risk - self.wrong) / (1 - risk)  # in all, at least −1
        order = np.argsort(-self.sureness, axis=1)
        running = np.take_along_axis(gains, order, axis=1).cumsum(axis=1)
        # The best stake if an example's positions are all right or all wrong. Else it is higher.
        lowest = math.sqrt(-2 * math.log(chance) * (1 - risk) / (risk * len(self)))
        log_wealths = []
        for stake in np.geomspace(min(lowest, _HIGHEST_STAKE), _HIGHEST_STAKE, 3):
            steps = np.empty_like(gains)  # what letting each position through adds
            np.put_along_axis(steps, order, np.diff(np.log1p(stake * running), prepend=0), axis=1)
            log_wealths.append(self._sum_above(steps))
        return np.asarray(logsumexp(log_wealths, axis=0, b=1 / len(log_wealths)))

    @cached_property
    def _weights(self) -> np.ndarray:
        present = ~np.isnan(self.sureness)
        return np.asarray(present / present.sum(axis=1, keepdims=True))

    @cached_property
    def _first_below(self) -> np.ndarray:
        """The number of the first threshold that lets each position through."""
        return np.searchsorted(-_THRESHOLDS, -self.sureness.ravel(), side="right")

    def _sum_above(self, values: np.ndarray) -> np.ndarray:
        """(thresholds,): the sum of the `values` of those positions that each lets through."""
        return np.bincount(self._first_below, values.ravel(), len(_THRESHOLDS) + 1).cumsum()[:-1]


def fewest_examples(risk: float, confidence: float) -> int:
    """Return the number of examples below which not even a record without errors would pass."""
    return math.ceil(math.log1p(-confidence) / math.log1p(-risk))


def _starts(examples: int, risk: float, chance: float) -> tuple[np.ndarray, np.ndarray]:
    """How many examples each start lets through, and its share. Those with too few become one."""
    counts = np.ceil(examples * np.array(list(_STARTS)))
    shares = np.array(list(_STARTS.values()))
    is_early = counts < 2 * fewest_examples(risk, 1 - chance)
    if not is_early.any():
        return counts, shares
    share = shares[is_early].sum()
    count = fewest_examples(risk, 1 - chance * share)
    return np.append(count, counts[~is_early]), np.append(share, shares[~is_early])


def _rounded(count: float) -> int:
    """Up, to two digits."""
    unit = 10 ** max(0, int(math.log10(count)) - 1)
    return int(unit * math.ceil(count / unit))
