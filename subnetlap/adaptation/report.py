"""What `Laplace.adapt` found and did."""

import textwrap
from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Tensor

from ..model.layout import OutputLayout
from ..support.extras import import_extra
from ..support.saved import Saved
from ..support.tables import html_table
from .baseline import Baseline
from .estimate import Estimate, Inputs, standard_errors
from .shares import Shares, in_other_order

if TYPE_CHECKING:
    from pandas import DataFrame

ASSUMED = {"same": "as in calibration", "known": "known", "unknown": "unknown"}

_KEY = "shift_report"
_TENSORS = "class_shares", "class_shares_error", "calibration_shares"
_MOST_SHOWN = 12  # classes
_COLUMNS = "calibration", "now, ± a standard error"


@dataclass(frozen=True, eq=False, repr=False)
class ShiftReport:
    """How unlabelled inputs differ from the calibration data. Print it, or read its attributes.

    Standard errors cover the sampling of the inputs and of the calibration data, and not the
    estimates' own bias. Tensors are (classes,), in float64 on the CPU.

    Attributes:
        p_value: of the hypothesis that nothing has shifted, neither the inputs nor the shares.
            It joins a chi-squared test of the predicted classes with t-tests of the features that
            novelty reads. It is not for repeated looks; a monitor is.
        accuracy, accuracy_error: the plain network's on such inputs, estimated.
        class_shares, class_shares_error: those that were given, or else estimated.
        calibration_accuracy, calibration_shares: the same for the calibration data, by its labels.
        examples: how many inputs the estimates rest on.
        assumed: what was said of the class shares: "same", "known" or "unknown".
        action: what was corrected, in words.
    """

    p_value: float
    accuracy: float
    accuracy_error: float
    class_shares: Tensor
    class_shares_error: Tensor
    calibration_accuracy: float
    calibration_shares: Tensor
    examples: int
    assumed: str
    action: str

    def to_frame(self) -> "DataFrame":
        """The accuracy and each class's share, as a DataFrame's rows. Needs pandas.

        The columns are `calibration`, `now`, and `now_error`, the standard error of that.
        """
        labels, *columns = zip(*self._rows(range(len(self.class_shares))), strict=True)
        values = dict(zip(("calibration", "now", "now_error"), columns, strict=True))
        return import_extra("pandas", "to_frame").DataFrame(values, index=list(labels))

    def __repr__(self) -> str:
        rows = [f"{label:<20}{before:>12}  {now}" for label, before, now in self._shown_rows()]
        header = f"{'':<20}{_COLUMNS[0]:>12}  {_COLUMNS[1]}"
        action = textwrap.wrap(self.action, width=96)
        return "\n  ".join([self._title(), self._test(), header, *rows, *self._others(), *action])

    def _repr_html_(self) -> str:
        notes = [*self._others(), self._test(), self.action]
        return html_table(self._title(), self._shown_rows(), ["", *_COLUMNS], notes)

    def _title(self) -> str:
        return f"Shift in {self.examples:,} inputs, whose class shares are {ASSUMED[self.assumed]}"

    def _test(self) -> str:
        p_value = f"{self.p_value:.2g}" if self.p_value > 1e-9 else "below 1e-09"
        return f"p-value of no shift: {p_value}"

    def _rows(self, classes: Iterable[int]) -> list[tuple[str, float, float, float]]:
        """A label, the value in calibration, that now, and its error."""
        rows = [("accuracy", self.calibration_accuracy, self.accuracy, self.accuracy_error)]
        shares = torch.stack([self.calibration_shares, self.class_shares, self.class_shares_error])
        for at in classes:
            before, now, error = shares[:, at].tolist()
            rows.append((f"share of class {at}", before, now, error))
        return rows

    def _shown_rows(self) -> list[tuple[str, str, str]]:
        """The accuracy, and the classes whose shares have moved most, as text."""
        moves = (self.class_shares - self.calibration_shares).abs()
        classes = sorted(moves.argsort(descending=True)[:_MOST_SHOWN].tolist())
        return [
            (label, f"{before:.3f}", f"{now:.3f} ± {error:.3f}" if error else f"{now:.3f}")
            for label, before, now, error in self._rows([] if self.assumed == "same" else classes)
        ]

    def _others(self) -> list[str]:
        """A line for the classes that are not shown, if any."""
        others = len(self.class_shares) - _MOST_SHOWN
        if others <= 0 or self.assumed == "same":
            return []
        return [f"and {others:,} more classes, which moved less"]

    def saved(self) -> Saved:
        """Its part of a file."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        tensors = {f"{_KEY}.{name}": values.pop(name) for name in _TENSORS}
        return Saved({_KEY: values}, tensors)

    @classmethod
    def restore(cls, saved: Saved, classes: int) -> Self:
        """Read what `saved` gave. A KeyError says that it is damaged."""
        tensors = {name: saved.shaped(f"{_KEY}.{name}", classes).clone() for name in _TENSORS}
        if not all(t.dtype == torch.float64 and t.isfinite().all() for t in tensors.values()):
            raise KeyError(_KEY)
        names = [field.name for field in fields(cls) if field.name not in _TENSORS]
        values: dict[str, Any] = {name: saved.header[_KEY][name] for name in names}
        values.update(tensors)
        return cls(**values)


def report_on(
    inputs: Inputs,
    baseline: Baseline,
    given: Shares,
    found: Estimate,
    layout: OutputLayout,
    factor: float,
) -> ShiftReport:
    """Report what was `found` in the inputs, after which the logits' scale took this `factor`."""

    def by_label(values: np.ndarray) -> Tensor:
        return torch.from_numpy(in_other_order(values, layout).copy())

    accuracy_error, shares_error = standard_errors(inputs, baseline, given)
    if given is None:
        assumed = "unknown"
        action = _for_unknown_shares(found.likeness)
    else:
        assumed = "known" if isinstance(given, np.ndarray) else "same"
        action = _for_given_shares(found, factor)
    return ShiftReport(
        p_value=baseline.p_value(inputs.guesses, inputs.traits),
        accuracy=found.accuracy,
        accuracy_error=accuracy_error,
        class_shares=by_label(found.shares),
        class_shares_error=by_label(shares_error),
        calibration_accuracy=baseline.accuracy(),
        calibration_shares=by_label(baseline.class_shares()),
        examples=len(inputs.probs),
        assumed=assumed,
        action=action,
    )


def _for_given_shares(found: Estimate, factor: float) -> str:
    scale = f"Scaled the logits by {factor:.2f}, to be as sure as that accuracy allows."
    if factor == 1:
        scale = "Kept the logits' scale, which is no surer than that accuracy."
    if found.imbalance:
        return f"{scale} Gave each class a bias, as the predictions had left the class shares."
    if found.offsets.any():
        return f"{scale} Gave each class the bias that its new share calls for."
    return f"{scale} The predictions have the class shares already, and need no bias."


def _for_unknown_shares(likeness: float) -> str:
    if likeness == 1:
        return (
            "The inputs of each class look as usual. Gave each class the bias that its estimated "
            "share calls for."
        )
    if likeness > 0:
        return (
            "The inputs of each class may have changed a little. Gave each class "
            f"{likeness:.0%} of the bias that its estimated share calls for."
        )
    return (
        "Corrected nothing: the inputs themselves have changed, which cannot be told from a change "
        "of the class shares. The shares are only those of the predictions, and the accuracy is "
        'rough, as a rule too high. If you know the shares, pass them as class_shares, or "same".'
    )
