"""A fit as several that share its posterior: one for each head, or for pairs and single inputs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from ..posterior.state import FitState
from ..support.saved import Saved
from .calibration import Calibration


def view_states(state: FitState) -> list[FitState]:
    """The witness stays with `state`, whose output it describes."""
    states = []
    for view, output in zip(state.likelihood.views(), state.output.views(), strict=True):
        spec = replace(state.spec, likelihood=view.likelihood, class_dim=view.class_dim)
        arity = state.arity // 2 if state.output.pairs and not output.pairs else state.arity
        changes = {"spec": spec, "output": output, "arity": arity}
        states.append(replace(state, output_probe=None, residual_squares=None, **changes))  # type: ignore[arg-type]
        vars(states[-1])["covariance"] = state.covariance
    return states


@dataclass(frozen=True, eq=False)
class ViewCalibrations:
    """Stands in for a `Calibration`, with one for each view."""

    state: FitState
    each: Sequence[Calibration]

    @classmethod
    def of(cls, state: FitState, each: Sequence[Calibration]) -> Self:
        """For calibrations that were all made at the prior of `state`."""
        pairs = zip(each, view_states(state), strict=True)
        return cls(state, [replace(calibration, state=view) for calibration, view in pairs])

    def describe(self) -> str:
        if (form := self.state.output.form) is None:
            return self.each[0].describe()
        pairs = zip(form.keys, self.each, strict=True)
        return "\n  ".join(f"{key!r} {calibration.describe()}" for key, calibration in pairs)

    def saved(self) -> Saved:
        each = [calibration.saved() for calibration in self.each]
        tensors = {
            f"views.{index}.{name}": tensor
            for index, saved in enumerate(each)
            for name, tensor in saved.tensors.items()
        }
        return Saved({"views": [dict(saved.header) for saved in each]}, tensors)

    @classmethod
    def restore(cls, saved: Saved, state: FitState) -> Self:
        pairs = enumerate(zip(saved.header["views"], view_states(state), strict=True))
        each = [
            Calibration.restore(Saved(header, saved.under(f"views.{index}.").tensors), view)
            for index, (header, view) in pairs
        ]
        return cls(state, each)


AnyCalibration = Calibration | ViewCalibrations
