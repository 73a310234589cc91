"""A posterior on another device, for a model that the user has put there."""

from dataclasses import replace

import torch

from ..errors import SubnetlapError
from ..jacobians.differentiator import Differentiator
from ..posterior.state import FitState
from ..prediction.views import AnyCalibration
from ..structures.base import Structure
from ..structures.noise_groups import by_noise_group
from ..support.devices import check_device, float64_device


def relocated(
    state: FitState,
    calibration: AnyCalibration | None,
    differentiator: Differentiator,
    target: torch.device | str | int,
) -> tuple[FitState, AnyCalibration | None]:
    """Copy a posterior to the `target` device, where the differentiator's model must be.

    It goes by way of what a file would hold, so a structure that can be loaded can be moved.
    """
    device = check_device(target)
    model_device = differentiator.findings.inventory.of(differentiator.model).parameters[0].device
    indices = {device.index, model_device.index} - {None}
    if device.type != model_device.type or len(indices) > 1:
        raise SubnetlapError(
            f"The model is on {model_device}, and a posterior never changes its model. Move that "
            f'first: model.to("{device}"), and then laplace = laplace.to("{device}").'
        )
    state = replace(state, curvature=_on(state.curvature, model_device))
    return state, calibration and calibration.restore(calibration.saved(), state)


def _on(curvature: Structure, device: torch.device) -> Structure:
    moved = type(curvature)(curvature.parts, float64_device(device))
    moved.restore(curvature.saved(), device)
    if curvature.noise_groups:
        shares = by_noise_group(curvature).saved_shares()
        by_noise_group(moved).restore_shares(shares, curvature.noise_groups, device)
    return moved
