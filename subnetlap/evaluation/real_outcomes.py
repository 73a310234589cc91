"""Gaussian predictions lined up with their real targets, for metrics and plots."""

from typing import Any

from torch import Tensor

from ..errors import SubnetlapError
from ..likelihoods.axes import alike, misfit_error
from ..prediction.result import Prediction
from ..support.numbers import as_values


def gaussian_mean(prediction: Any) -> Tensor:
    if not isinstance(prediction, Prediction) or not hasattr(prediction, "total_variance"):
        raise SubnetlapError('This needs a prediction from "regression" or "heteroscedastic".')
    return prediction.target_mean


def real_targets(prediction: Any, targets: Any) -> Tensor:
    """Shaped like the Gaussian prediction's `target_mean`."""
    shape, values = gaussian_mean(prediction).shape, as_values("targets", targets)
    if not alike(values.shape, shape):
        raise misfit_error(values, shape)
    return values.reshape(shape)
