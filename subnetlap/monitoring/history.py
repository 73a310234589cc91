"""A bounded record of a stream, and its figure."""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from ..support.extras import import_extra

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SPANS = 256
_MOST_SHOWN = 20.0  # of a novelty, so that one huge or undefined value hides no others


@dataclass(eq=False)
class History:
    """Cuts the requests into spans of one length, which doubles whenever they run out."""

    requests: int = 0
    span: int = 1
    novelty_sums: np.ndarray = field(default_factory=lambda: np.zeros(_SPANS))
    highest_log_sums: np.ndarray = field(default_factory=lambda: np.full(_SPANS, -np.inf))

    def add(self, novelties: np.ndarray, log_sums: np.ndarray) -> None:
        """Take the next requests' novelties, and the test's log sum after each."""
        numbers = self.requests + np.arange(len(novelties))
        self.requests += len(novelties)
        while self.requests > self.span * _SPANS:
            self.span *= 2
            self.novelty_sums = _halved(self.novelty_sums, np.add, 0.0)
            self.highest_log_sums = _halved(self.highest_log_sums, np.maximum, -np.inf)
        shown = np.nan_to_num(novelties, nan=_MOST_SHOWN).clip(-_MOST_SHOWN, _MOST_SHOWN)
        np.add.at(self.novelty_sums, numbers // self.span, shown)
        np.maximum.at(self.highest_log_sums, numbers // self.span, log_sums)

    def draw(self, threshold: float, marks: dict[str, int | None]) -> "Figure":
        """Plot the novelty and the sum, with a line at each of the requests in `marks`."""
        pyplot = import_extra("matplotlib.pyplot", "A monitor's plot")
        figure = pyplot.figure(figsize=(7, 4.5), layout="constrained")
        top, bottom = figure.subplots(2, 1, sharex=True)
        starts = np.arange(0, self.requests, self.span)
        sizes = np.minimum(self.span, self.requests - starts)
        middles = starts + (sizes - 1) / 2
        top.plot(middles, self.novelty_sums[: len(starts)] / sizes)
        top.set(ylabel="mean novelty")
        bottom.plot(middles, self.highest_log_sums[: len(starts)] / math.log(10))
        bottom.axhline(math.log10(threshold), color="0.4", linestyle=":", label="threshold")
        bottom.set(xlabel="request", ylabel="log10 of the evidence")
        for (label, number), colour in zip(marks.items(), ("C1", "C3"), strict=True):
            if number is not None:
                top.axvline(number, color=colour, linestyle="--")
                bottom.axvline(number, color=colour, linestyle="--", label=label)
        bottom.legend()
        return figure


def _halved(values: np.ndarray, combine: np.ufunc, blank: float) -> np.ndarray:
    return np.concatenate([combine(values[::2], values[1::2]), np.full(len(values) // 2, blank)])
