"""Making sure that a loaded posterior reads the same output of the model as its fit did."""

from torch import nn

from ..errors import CheckpointError, warn
from ..model.calling import ModelCall
from ..model.output_probe import OutputProbe
from ..model.output_reader import OutputReader
from ..model.sandbox import sandboxed
from ..posterior.state import FitState
from .container import Json


def read_output(
    saved: Json, passed: OutputReader, state: FitState, model: nn.Module
) -> OutputReader:
    """Return the reader of the fit's output: the one `passed` to `load`, or else the file's.

    One that is passed is judged by what it gives for the output probe's example. Where the file has
    no probe, a function is judged by its code.
    """
    stored = OutputReader.restored(saved)  # None if the fit's output was a function
    output = stored if passed.source is None else passed
    if output is None:
        raise CheckpointError(
            "The posterior was fitted with a function as output=, and a file holds no code; pass "
            "the same one as load(..., output=)."
        )
    output = state.likelihood.labels.configure(ModelCall(model, output=output)).output
    looks_alike = output.saved() == saved
    if stored is not None and looks_alike:
        return output
    probe = state.output_probe
    if probe is None and stored is None:
        parts = saved.get("parts", [saved])
        if not looks_alike or any(part.get("digest") == "" for part in parts):
            warn(
                "The function passed as output= may not be the fit's: its code does not show that "
                "it is, and the model takes no made-up example to compare them on. If it gives "
                "another tensor, every prediction will be wrong."
            )
    elif probe is None or not _agrees(probe, ModelCall(model, output=output)):
        cure = "Pass the fit's own" if stored is None else "The file holds its own, so pass none"
        raise CheckpointError(
            f"output= does not give the tensor that the posterior was fitted on. {cure}; and if "
            "it is the same, look for a changed layer, activation or adapter in the model."
        )
    return output


def _agrees(probe: OutputProbe, call: ModelCall) -> bool:
    with sandboxed(call) as sandbox:
        return probe.matches(sandbox)
