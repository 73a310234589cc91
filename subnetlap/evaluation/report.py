"""The result of `Laplace.evaluate`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from .figure import Curves, draw
from .scorers import LEVEL
from .statistics import Estimate, Statistic

if TYPE_CHECKING:
    from matplotlib.figure import Figure

ByMethod = dict[str, dict[str, Statistic]]  # and then by metric
_Estimates = dict[str, dict[str, Estimate]]

_LABELS = {
    "nll": "NLL",
    "accuracy": "accuracy",
    "calibration_error": "calibration error",
    "coverage": f"coverage at {LEVEL:.0%}",
    "size": "  mean size",
    "conformal_coverage": "conformal coverage",
    "conformal_worst_class": "  of the worst class",
    "conformal_size": "  mean size",
    "conformal_empty": "  share of empty sets",
    "error_auroc": "error AUROC",
    "unfamiliar_auroc": "unfamiliar AUROC",
}


@dataclass(frozen=True, eq=False, repr=False)
class Report:
    """A posterior's scores beside its rivals'. Print it, or read or plot its numbers.

    The methods are `"laplace"`, `"temperature"` (for real targets, the plain network with a tuned
    noise) and `"plain"`. docs/decisions.md defines the metrics. An estimate is a named tuple
    `(value, standard_error)`.

    Attributes:
        scores: `scores[metric][method]`.
        differences: `differences[metric][rival]`, Laplace's minus the rival's, with a paired error.
        temperature: what the rival divides the logits by, or multiplies the noise's deviation by.
        examples: how many were read.
    """

    scores: Mapping[str, Mapping[str, Estimate]]
    differences: Mapping[str, Mapping[str, Estimate]]
    temperature: float | None
    examples: int
    _notes: Sequence[str]
    _names: Mapping[str, str]  # of the methods, as they are printed
    _curves: Curves

    def plot(self) -> "Figure":
        """Reliability, risk against coverage, and novelty, side by side. Needs matplotlib."""
        return draw(self._curves, self._names)

    def __repr__(self) -> str:
        names = self._names
        rival = list(names)[1]
        rows = [["", *names.values(), "difference"]]
        for metric, estimates in self.scores.items():
            cells = [*map(estimates.get, names), self.differences.get(metric, {}).get(rival)]
            rows.append([_LABELS[metric], *map(_cell, cells)])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join([label.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip()
            for label, *cells in rows
        ]
        title = (
            f"{self.examples:,} examples, ± one standard error. "
            f"The difference is Laplace minus {names[rival]}."
        )
        return "\n".join([title, *lines, self._verdict(), *self._notes])

    def _verdict(self) -> str:
        clauses = []
        for rival, (gap, error) in self.differences["nll"].items():
            relation = "level with"
            if abs(gap) > 2 * error:
                relation = "better than" if gap < 0 else "worse than"
            clauses.append(f"{relation} {self._names[rival]}")
        return f"NLL, at two standard errors: {', '.join(clauses)}."


def scores_and_differences(table: ByMethod) -> tuple[_Estimates, _Estimates]:
    """Turn each method's statistics into a report's `scores` and `differences`."""
    scores = {}
    differences = {}
    for metric in _LABELS:
        row = {method: table[method][metric] for method in table if metric in table[method]}
        if "laplace" not in row:
            continue
        scores[metric] = {method: value.estimate() for method, value in row.items()}
        ours = row.pop("laplace")
        if row:
            differences[metric] = {rival: (ours - value).estimate() for rival, value in row.items()}
    return scores, differences


def _cell(estimate: Estimate | None) -> str:
    if estimate is None:
        return ""
    if math.isnan(estimate.value):
        return "undefined"
    size = max(abs(estimate.value), estimate.standard_error)
    form = ".1e"
    if size == 0 or 5e-4 <= size < 1e3:
        form = ".3f"
    elif 1e3 <= size < 1e7:
        form = ",.0f"
    return f"{estimate.value:{form}} ± {estimate.standard_error:{form}}"
