"""Making sure that a loaded posterior reads the same output of the model as its fit did."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ..errors import CheckpointError, warn
from ..model.calling import ModelCall
from ..model.comparison import gap
from ..model.output_probe import OutputProbe
from ..model.output_reader import OutputReader
from ..model.sandbox import sandboxed
from ..support.devices import CPU


def output_for(saved: Mapping[str, Any] | None, given: OutputReader) -> OutputReader:
    """The file's own, unless another is given."""
    if given.source is not None:
        return given
    if (own := OutputReader.restored(saved)) is None:
        raise CheckpointError(
            "The posterior was fitted with a function as output=, and a file holds no code; pass "
            "the same one as load(..., output=)."
        )
    return own


def require_same_output(
    saved: Mapping[str, Any] | None,
    output: OutputReader,
    model: nn.Module,
    output_probe: OutputProbe | None,
) -> None:
    """A function is judged by what it gives for the witness, or without one, by its code."""
    own, looks_alike = OutputReader.restored(saved), output.saved() == saved
    if own is not None and looks_alike:
        return
    if output_probe is None and own is None:
        parts = [] if saved is None else saved.get("parts", [saved])
        if not looks_alike or any(part.get("digest") == "" for part in parts):
            warn(
                "The function passed as output= may not be the fit's: its code does not show that "
                "it is, and the model takes no made-up example to compare them on. If it gives "
                "another tensor, every prediction will be wrong."
            )
    elif output_probe is None or not _agrees(output_probe, ModelCall(model, output=output)):
        cure = "Pass the fit's own" if own is None else "The file holds its own, so pass none"
        raise CheckpointError(
            f"output= does not give the tensor that the posterior was fitted on. {cure}; and if "
            "it is the same, look for a changed layer, activation or adapter in the model."
        )


def _agrees(output_probe: OutputProbe, call: ModelCall) -> bool:
    with sandboxed(call) as sandbox:
        found = OutputProbe.of(sandbox, output_probe.arguments, 0.0)
    if found is None or found.shape != output_probe.shape:
        return False
    both = (torch.tensor(w.outputs, dtype=torch.float64, device=CPU) for w in (output_probe, found))
    return gap(*both) <= output_probe.tolerance
