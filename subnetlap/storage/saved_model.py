"""What a file knows of the model that was fitted, and the checks that another one is the same."""

from dataclasses import dataclass
from typing import Self

from torch import nn

from ..errors import CheckpointError, in_brief
from ..model.calling import ModelCall
from ..model.changes import needed_by_fit, real_change
from ..model.fingerprint import Fingerprint
from ..model.output_probe import OutputProbe
from ..posterior.state import FitState
from ..support.saved import Saved
from .renumbering import renamed, renumbered


def model_entries(state: FitState) -> dict[str, object]:
    """The header's entries on the model. A reader that ignores some only refuses more models."""
    fingerprint = state.fingerprint
    return {
        "fingerprint": {"architecture": fingerprint.architecture, "values": fingerprint.values},
        "tensor_digests": fingerprint.tensors,
        "parameter_shapes": fingerprint.shapes,
        "idle_tensors": sorted(fingerprint.idle),
        "witness": state.output_probe and state.output_probe.saved(),
    }


@dataclass(frozen=True, eq=False)
class SavedModel:
    """The model of the file `source`, beside the one that it is being opened for."""

    fitted: Fingerprint
    probe: OutputProbe | None
    present: Fingerprint
    source: str

    @classmethod
    def of(cls, saved: Saved, model: nn.Module, source: str) -> Self:
        """Read what `model_entries` gave, and every value of the `model`."""
        header = saved.header
        fitted = Fingerprint(
            **header["fingerprint"],
            tensors=header.get("tensor_digests", {}),
            shapes=header.get("parameter_shapes", {}),
            idle=frozenset(header.get("idle_tensors", ())),
        )
        probe = OutputProbe.restored(header["witness"]) if "witness" in header else None
        present = Fingerprint.of(model)
        return cls(renamed(fitted, present), probe, present, source)

    def for_present_model(self, saved: Saved) -> tuple[Saved, Fingerprint]:
        """The entries and the fingerprint for the present model, unless it is plainly another."""
        changed = self.fitted.changed_in(self.present)
        if changed and (self.probe is None or not self.fitted.tensors):
            raise self._error(changed)
        needed = needed_by_fit(self.fitted, self.present)
        if needed:
            raise self._error(in_brief(needed))
        if self.fitted.architecture == self.present.architecture:
            return saved, self.fitted
        result = renumbered(saved, self.fitted, self.present)
        if result is None:
            raise self._error(changed)
        return result

    def require_same_function(self, call: ModelCall) -> None:
        """Run the model if any tensors differ, and refuse it unless they make no difference."""
        changed = real_change(self.fitted, self.present, call, self.probe)
        if changed:
            raise self._error(changed)

    def _error(self, changed: str | None) -> CheckpointError:
        if self.fitted.architecture != self.present.architecture:
            return CheckpointError(
                f"{self.source} was fitted on another model: the architecture (the parameters' "
                f"names or shapes) differs ({changed}). Pass the model that it was fitted on."
            )
        return CheckpointError(
            f"{self.source} was fitted on other weights: the architecture is the same, but the "
            f"values or dtype of the weights or buffers differ ({changed}). Load the state dict "
            "that it was fitted on."
        )
