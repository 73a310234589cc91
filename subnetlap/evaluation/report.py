"""The result of `Laplace.evaluate`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..support.extras import import_extra
from ..support.tables import html_table
from .figure import Curves, draw
from .scorers import LEVEL
from .statistics import Estimate, Statistic

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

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
    noise) and `"plain"`, the network alone, for regression with the posterior's `noise_std`. An
    estimate is a named tuple `(value, standard_error)`. The metrics are:

    - `nll`: nats for each labelled position or real output, without class weights.
    - `accuracy`: of the likeliest class.
    - `calibration_error`: as in `metrics`, with 15 bins. For real targets, the mean gap between
      level and coverage, at 0.05 to 0.95. It is biased upwards on few examples.
    - `coverage`, `size`: of the fewest classes whose probabilities reach 0.9, or of the Gaussian
      interval at 0.9.
    - `conformal_coverage`, `conformal_size`: after `calibrate`, of `prediction_set(0.9)` or of
      `interval(0.9, conformal=True)`.
    - `conformal_worst_class`: those sets' lowest coverage of a class that five examples or more
      have. As the lowest of many, it is biased downwards.
    - `conformal_empty`: the share of those sets that are empty; not for `"bernoulli"`.
    - `error_auroc`: how well a low top probability picks out the errors, or the deviation their
      largest tenth.
    - `unfamiliar_auroc`: how well an example's mean novelty, or a rival's entropy, picks out
      `unfamiliar`. That mean is over the tokens that an `attention_mask` keeps; without one, pad
      both kinds of data alike.

    A likelihood of your own gets `nll` and `unfamiliar_auroc` alone, and no temperature.

    Every labelled position counts alike, except that in the `conformal_` metrics every example
    does. Standard errors take examples to be independent, but not their positions. They cover the
    draw of the test data alone. Beyond 262,144 positions, or a sixteenth of `memory_limit`, the
    report is of a uniform sample, and says so.

    Attributes:
        scores: `scores[metric][method]`.
        differences: `differences[metric][rival]`, Laplace's minus the rival's, with a paired error.
        temperature: what the rival divides the logits by, or multiplies the noise's deviation by.
            It is fitted on all the calibration data. Without any, it is cross-fitted on the test
            data in five folds, which favours the rival if that is shifted.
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

    def to_frame(self) -> "DataFrame":
        """The numbers as a DataFrame, with a row for each metric. Needs pandas.

        Each method has a column, as does each difference, such as `"laplace - plain"`. Beside each
        are its standard errors, as in `"laplace_error"`. What a method lacks is NaN.

        >>> x, y = torch.randn(50, 4), torch.randint(3, (50,))
        >>> report = sl.fit(nn.Linear(4, 3), (x, y), "classification").evaluate((x, y))
        >>> list(report.to_frame().columns[:4])
        ['laplace', 'laplace_error', 'temperature', 'temperature_error']
        """
        rows: dict[str, dict[str, float]] = {metric: {} for metric in self.scores}
        for prefix, table in ("", self.scores), ("laplace - ", self.differences):
            for metric, estimates in table.items():
                for method, (value, error) in estimates.items():
                    rows[metric] |= {prefix + method: value, f"{prefix}{method}_error": error}
        pandas = import_extra("pandas", "to_frame")
        frame = pandas.DataFrame(list(rows.values()), index=list(rows))
        return frame.rename_axis("metric")

    def __repr__(self) -> str:
        rows = self._rows()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join([label.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip()
            for label, *cells in rows
        ]
        return "\n".join([self._title(), *lines, self._verdict(), *self._notes])

    def _repr_html_(self) -> str:
        header, *rows = self._rows()
        return html_table(self._title(), rows, header, [self._verdict(), *self._notes])

    @property
    def _rival(self) -> str:
        """The method whose difference is shown."""
        return list(self._names)[1]

    def _title(self) -> str:
        return (
            f"{self.examples:,} examples, ± one standard error. "
            f"The difference is Laplace minus {self._names[self._rival]}."
        )

    def _rows(self) -> list[list[str]]:
        rows = [["", *self._names.values(), "difference"]]
        for metric, estimates in self.scores.items():
            difference = self.differences.get(metric, {}).get(self._rival)
            cells = [*map(estimates.get, self._names), difference]
            rows.append([_LABELS[metric], *map(_cell, cells)])
        return rows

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
