"""Whether the model still has the weights, and the device, that a posterior belongs to."""

from ..errors import StalePosteriorError, SubnetlapError
from ..jacobians.differentiator import Differentiator
from ..posterior.state import FitState
from ..support.devices import float64_device
from ..support.lock import locked


def require_fresh(state: FitState, differentiator: Differentiator) -> None:
    with locked():
        found = differentiator.inventory.of(differentiator.model)
        if changed := state.fingerprint.changed_since(found):
            raise StalePosteriorError(
                "The posterior is stale: the model's weights or buffers have changed since the "
                f"fit ({changed}). Restore them, or fit again."
            )
    if (device := float64_device(found.parameters[0].device)) != state.curvature.device:
        raise SubnetlapError(
            f"The model is now on {device}, but the posterior is on {state.curvature.device}; "
            f'use laplace = laplace.to("{found.parameters[0].device}"), or move the model back.'
        )
