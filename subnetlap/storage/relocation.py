"""A posterior on another device, for a model that the user has put there."""

from dataclasses import replace

import torch

from ..errors import SubnetlapError
from ..jacobians.differentiator import Differentiator
from ..posterior.state import FitState
from ..prediction.calibration import Calibration
from ..structures.base import Structure
from ..support.devices import check_device, float64_device


def relocated(
    state: FitState,
    calibration: Calibration | None,
    differentiator: Differentiator,
    target: torch.device | str | int,
) -> tuple[FitState, Calibration | None]:
    """By way of what a file would hold, so that every structure moves as it loads."""
    device, inventory = check_device(target), differentiator.inventory.of(differentiator.model)
    found = inventory.parameters[0].device
    if found.type != device.type or (
        found.index is not None and device.index not in (None, found.index)
    ):
        raise SubnetlapError(
            f"The model is on {found}, and a posterior never changes its model. Move that first: "
            f'model.to("{device}"), and then laplace = laplace.to("{device}").'
        )
    state = replace(state, curvature=_on(state.curvature, found))
    return state, calibration and calibration.restore(calibration.saved(), state)


def _on(curvature: Structure, device: torch.device) -> Structure:
    moved = type(curvature)(curvature.parts, float64_device(device))
    moved.restore(curvature.saved(), device)
    if curvature.outputs:
        moved.restore_outputs(curvature.saved_outputs(), curvature.outputs, device)
    return moved
