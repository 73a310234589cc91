"""The errors and the warning that the package raises, and checks of plain arguments."""

import math
import numbers
import warnings
from collections.abc import Collection, Sequence
from inspect import currentframe
from pathlib import Path
from typing import Any

_PACKAGE = str(Path(__file__).parent)


class SubnetlapError(ValueError):
    """Bad input. The message names the cause and the cure."""


class UnsupportedModelError(SubnetlapError):
    """The model, or the engine forced on it, would give wrong Jacobians."""


class StalePosteriorError(SubnetlapError):
    """The model's weights or buffers are not those that the posterior was fitted on."""


class CheckpointError(SubnetlapError):
    """A saved posterior is damaged, too new, or belongs to another model."""


class TooLargeError(SubnetlapError, MemoryError):
    """A result does not fit in the memory there is."""


class SubnetlapWarning(UserWarning):
    """The result is right, but probably not what was wanted, or will take over a minute."""


def warn(message: str) -> None:
    """Warn at the first line outside the package, which is the one a user can change."""
    frame = currentframe()
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
        level += 1
    warnings.warn(message, SubnetlapWarning, stacklevel=level)


def in_brief(names: Sequence[str]) -> str:
    """List the first few names for a message, and count the rest."""
    listed = ", ".join(names[:3])
    return f"{listed} and {len(names) - 3} more" if len(names) > 3 else listed


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Refuse an argument that is not one of the named choices."""
    if not isinstance(value, str) or value not in choices:
        raise SubnetlapError(f"{name}={value!r} is unknown; choose from {list(choices)}.")


def check_count(name: str, value: Any, minimum: int = 1) -> int:
    """Return an argument as an int, or refuse it unless it is a whole number from `minimum` up."""
    whole = isinstance(value, numbers.Real) and math.isfinite(value) and value == int(float(value))
    if not (whole or isinstance(value, int)) or isinstance(value, bool) or value < minimum:
        raise SubnetlapError(f"{name} must be a whole number, at least {minimum}; got {value!r}.")
    return int(value)


def check_positive(name: str, value: Any) -> float:
    """Return an argument as a float, or refuse it unless it is positive and finite."""
    try:
        number = float(value)
    except (TypeError, ValueError, RuntimeError):
        number = math.nan
    if not 0 < number < math.inf:
        raise SubnetlapError(f"{name} must be one positive, finite number; got {value!r}.")
    return number
