"""A fit as several that share its posterior: one for each head, or for pairs and single inputs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from ..posterior.state import FitState, Totals
from ..support.saved import Saved
from .calibration import Calibration


def view_states(state: FitState) -> list[FitState]:
    """A state for each view. They share the covariance; the output probe stays with `state`."""
    states = []
    pairs = zip(state.likelihood.views(), state.output.views(), strict=True)
    for index, (view, output) in enumerate(pairs):
        is_side_of_pair = state.output.pairs and not output.pairs
        view_state = replace(
            state,
            spec=replace(state.spec, likelihood=view.likelihood, class_dim=view.class_dim),
            output=output,
            arity=state.arity // 2 if is_side_of_pair else state.arity,
            totals=_view_totals(state, index),
            output_probe=None,
            residual_squares=None,
        )
        vars(view_state)["covariance"] = state.covariance  # with its decompositions
        states.append(view_state)
    return states


def _view_totals(state: FitState, index: int) -> Totals:
    """The fit's totals, with a regression head's own residuals where those were kept."""
    if state.residual_squares is None:
        return state.totals
    squares, count = state.residual_squares[index].tolist()
    return replace(state.totals, squares=squares, outputs=round(count)) if count else state.totals


@dataclass(frozen=True, eq=False)
class ViewCalibrations:
    """A `Calibration` for each view of the fit `state`."""

    state: FitState
    each: Sequence[Calibration]

    @classmethod
    def of(cls, state: FitState, each: Sequence[Calibration]) -> Self:
        """Join calibrations that all hold at the prior of `state`."""
        pairs = zip(each, view_states(state), strict=True)
        return cls(state, [replace(calibration, state=view) for calibration, view in pairs])

    def describe(self) -> str:
        """A line for each head, for printing."""
        form = self.state.output.form
        if form is None:
            return self.each[0].describe()
        pairs = zip(form.keys, self.each, strict=True)
        return "\n  ".join(f"{key!r} {calibration.describe()}" for key, calibration in pairs)

    def saved(self) -> Saved:
        """Each view's header in a list, and its tensors under its number."""
        each = [calibration.saved() for calibration in self.each]
        tensors = {
            f"views.{index}.{name}": tensor
            for index, saved in enumerate(each)
            for name, tensor in saved.tensors.items()
        }
        return Saved({"views": [dict(saved.header) for saved in each]}, tensors)

    @classmethod
    def restore(cls, saved: Saved, state: FitState) -> Self:
        """The calibrations that gave `saved`, for the views of `state`."""
        pairs = enumerate(zip(saved.header["views"], view_states(state), strict=True))
        each = [
            Calibration.restore(Saved(header, saved.under(f"views.{index}.").tensors), view)
            for index, (header, view) in pairs
        ]
        return cls(state, each)


AnyCalibration = Calibration | ViewCalibrations
