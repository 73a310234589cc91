"""Reading the numbers that users pass: scalars, sequences, arrays and tensors."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from ..errors import SubnetlapError
from .devices import CPU


def host_values(name: str, value: object) -> Tensor:
    """A private float64 copy on the CPU of a number, sequence, array or tensor."""
    if isinstance(value, Tensor):
        value = value.detach().to(CPU).double().numpy()
    try:
        return torch.from_numpy(np.array(value, dtype=np.float64))
    except (TypeError, ValueError) as error:
        raise SubnetlapError(f"{name} must be a number or an array of numbers.") from error


def check_values(name: str, value: object) -> None:
    """Refuse a prior or a noise that is wrong for any subnet, so that no selector runs in vain.

    Values must be finite, and all but those of "prior_mean" positive.
    """
    items = list(value.values()) if isinstance(value, Mapping) else [value]
    for item in items or [[]]:
        values = host_values(name, item).reshape(-1)
        if not len(values):
            raise SubnetlapError(f"{name} is empty; give one number, or one for each value.")
        positive = name != "prior_mean"
        bad = values[~values.isfinite() | ((values <= 0) & positive)]
        if len(bad):
            need = "positive and finite" if positive else "finite"
            raise SubnetlapError(f"{name} must be {need}; got {float(bad[0])}.")


def as_values(name: str, value: object, *, allow_nan: bool = False) -> Tensor:
    """Read numbers as float64 on the CPU. A single number becomes one example."""
    try:
        if hasattr(value, "__array__") and not isinstance(value, Tensor):
            value = np.array(value, dtype=np.float64)  # torch would index a table by its labels
        dtype = None if isinstance(value, Tensor) else torch.float64
        values = torch.as_tensor(value, dtype=dtype, device=CPU).detach().double()
    except (TypeError, ValueError, RuntimeError):
        raise SubnetlapError(
            f"{name} must be a tensor or array of numbers, not {type(value).__name__}."
        ) from None
    if not values.numel():
        raise SubnetlapError(f"{name} is empty.")
    if not allow_nan and values.isnan().any():
        raise SubnetlapError(f"{name} contains NaN.")
    return torch.atleast_1d(values)
