"""What `Laplace.adapt` found and did."""

import textwrap
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ..model.layout import OutputLayout
from ..support.saved import Saved
from .baseline import Baseline
from .estimate import Estimate, Inputs, standard_errors
from .shares import Shares, in_other_order

ASSUMED = {"same": "as in calibration", "known": "known", "unknown": "unknown"}

_KEY = "shift_report"
_TENSORS = "class_shares", "class_shares_error", "calibration_shares"
_MOST_SHOWN = 12  # classes


@dataclass(frozen=True, eq=False, repr=False)
class ShiftReport:
    """How unlabelled inputs differ from the calibration data. Print it, or read its attributes.

    Standard errors cover the sampling of the inputs and of the calibration data, and not the
    estimates' own bias. Tensors are (classes,), in float64 on the CPU.

    Attributes:
        p_value: of the hypothesis that nothing has shifted, neither the inputs nor the shares.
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

    def __repr__(self) -> str:
        p_value = f"{self.p_value:.2g}" if self.p_value > 1e-9 else "below 1e-09"
        lines = [
            f"Shift in {self.examples:,} inputs, whose class shares are {ASSUMED[self.assumed]}",
            f"  p-value of no shift: {p_value}",
            f"  {'':<20}{'calibration':>12}  now, ± a standard error",
            _row("accuracy", self.calibration_accuracy, self.accuracy, self.accuracy_error),
        ]
        if self.assumed != "same":
            lines += self._share_rows()
        action = textwrap.fill(self.action, width=98, initial_indent="  ", subsequent_indent="  ")
        return "\n".join([*lines, action])

    def _share_rows(self) -> list[str]:
        """One for each of the classes whose shares have moved most."""
        columns = self.calibration_shares, self.class_shares, self.class_shares_error
        moves = (self.class_shares - self.calibration_shares).abs()
        shown = sorted(moves.argsort(descending=True)[:_MOST_SHOWN].tolist())
        rows = [_row(f"share of class {at}", *(float(c[at]) for c in columns)) for at in shown]
        if len(moves) > len(shown):
            rows.append(f"  and {len(moves) - len(shown):,} more classes, which moved less")
        return rows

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


def _row(name: str, before: float, now: float, error: float) -> str:
    row = f"  {name:<20}{before:>12.3f}  {now:.3f}"
    return f"{row} ± {error:.3f}" if error else row
