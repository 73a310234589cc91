"""Saving a posterior to a file or to bytes, and opening it again for its model."""

from collections.abc import Callable
from functools import partial

from torch import nn

from ..errors import CheckpointError, TooLargeError
from ..likelihoods.registry import LikelihoodLike, resolve
from ..model.output_reader import OutputReader
from ..posterior.state import FitState
from ..prediction.views import AnyCalibration
from ..subnet import parameter_shapes
from ..support.devices import is_out_of_memory, refuse_offloaded
from ..support.saved import Saved
from ..types import FilePath
from .container import Contents, damaged, read_bytes, read_file, write_bytes, write_file
from .header import first_fault
from .parts import read_parts, write_parts

# What a part raises when its entries do not fit each other, or the model.
_INCONSISTENT = (LookupError, ArithmeticError, TypeError, ValueError, AttributeError, RuntimeError)


def write(path: FilePath, state: FitState, calibration: AnyCalibration | None) -> None:
    """Save a posterior as one file. If that fails, any old file stays as it is."""
    write_file(path, *write_parts(state, calibration))


def to_bytes(state: FitState, calibration: AnyCalibration | None) -> bytes:
    """Return what `write` would put in a file, without touching the disk."""
    return write_bytes(*write_parts(state, calibration))


def read(
    path: FilePath, model: nn.Module, likelihood: LikelihoodLike | None, output: OutputReader
) -> tuple[FitState, AnyCalibration | None]:
    """Open a file on the device of `model`, which must be the model that was fitted.

    `likelihood` and `output` are needed only where the fit's were the user's code.
    """
    return _open(partial(read_file, path), str(path), model, likelihood, output)


def from_bytes(
    data: bytes, model: nn.Module, likelihood: LikelihoodLike | None, output: OutputReader
) -> tuple[FitState, AnyCalibration | None]:
    """Open the bytes of a file, with all the checks of `read`."""
    source = "The stored posterior"
    return _open(partial(read_bytes, data, source), source, model, likelihood, output)


def _open(
    contents: Callable[[], Contents],
    source: str,
    model: nn.Module,
    likelihood: LikelihoodLike | None,
    output: OutputReader,
) -> tuple[FitState, AnyCalibration | None]:
    """Check the arguments before anything is read. `source` names the file in errors."""
    parameter_shapes(model)
    refuse_offloaded(model)
    resolved = None if likelihood is None else resolve(likelihood)
    header, tensors = contents()
    try:
        fault = first_fault(header, tensors)
        if fault:
            raise damaged(source, fault)
        return read_parts(Saved(header, tensors), source, model, resolved, output)
    except _INCONSISTENT as error:
        if isinstance(error, CheckpointError | TooLargeError) or is_out_of_memory(error):
            raise
        raise damaged(source, f"its header disagrees with its tensors ({error!r})") from error
