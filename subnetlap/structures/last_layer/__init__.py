"""Each structure's posterior over a last layer, as plain tensor code.

A last layer's Jacobian is its own input, so its outputs' covariance needs no backward pass.
"""

from collections.abc import Sequence
from typing import Any

import torch

from ...support.devices import CPU, send
from ...support.memory import require_memory
from ..base import Covariance
from ..factorise import Spectrum, eigen
from ..full import FullCovariance
from ..gram import GramCovariance
from ..kron.covariance import KronCovariance
from ..kron.inputs import SHORTEST as SHORTEST
from ..kron.inputs import has_inputs
from ..kron.inputs import log_sizes as log_sizes
from .base import ClosedForm as ClosedForm
from .base import LastLayer as LastLayer
from .base import OutputCovariances as OutputCovariances
from .exact import DenseForm, DiagonalForm, GramForm
from .kron import KronForm, ScoredForm
from .kron import LayerInputs as LayerInputs
from .slim import Reads as Reads
from .slim import slim_form

_FEW_WEIGHTS = 2048  # for which stored rows are multiplied out, so that nothing has to cancel


def closed_form_of(
    covariance: Covariance[Any],
    layer: LastLayer,
    priors: Sequence[tuple[float, float]],
    dtype: torch.dtype,
    reads: Reads | None = None,
) -> ClosedForm:
    """For each (ridge, scale) of `priors`. `dtype` is that of the model's Jacobians.

    The layer must be all of the posterior, or one of those from `layers_with_inputs`.
    With `reads`, the head may give no more than that.
    """
    table = send(torch.tensor(priors, dtype=torch.float64, device=CPU).T, covariance.device)
    values, size = covariance.curvature.independent_values(), covariance.curvature.size
    if isinstance(covariance, KronCovariance):
        positions = tuple(part.position for part in layer.parts)
        for each in filter(has_inputs, covariance.layers):
            if each.layer.shape.positions == positions and each.layer.shape.form == layer.form:
                return KronForm(each, table)
            if len(covariance.layers) == 2 and each.layer.shape.positions == positions[:1]:
                whole = DenseForm(layer, _spectrum(covariance), covariance.deviations, table, dtype)
                return ScoredForm(whole, KronForm(each, table))
        values = _diagonal(covariance)
    if values is not None:
        ridges, scales = table[:, :, None]
        return DiagonalForm(layer, 1 / (values + ridges / covariance.deviations.square()) / scales)
    if isinstance(covariance, FullCovariance):
        head = None if reads is None else slim_form(covariance, layer, table, dtype, reads)
        if head is not None:
            return head
    if isinstance(covariance, GramCovariance):
        smaller = 8 * covariance.curvature.kept_rows**2 < dtype.itemsize * size**2
        if size > _FEW_WEIGHTS and smaller:
            return GramForm(layer, covariance, table)
    return DenseForm(layer, _spectrum(covariance), covariance.deviations, table, dtype)


def layers_with_inputs(covariance: Covariance[Any]) -> list[LayerInputs]:
    """In the model's order."""
    layers = covariance.layers if isinstance(covariance, KronCovariance) else []
    own = (LayerInputs(each) for each in layers if has_inputs(each))
    return sorted(own, key=lambda each: each.positions)


def _diagonal(covariance: KronCovariance) -> torch.Tensor | None:
    """G's, if it has no other entries, as for a large part of one layer."""
    values = torch.zeros(covariance.curvature.size, dtype=torch.float64, device=covariance.device)
    for layer in covariance.curvature.layers:
        if layer.shape.form is not None or layer.shape.right.kind != "diagonal":
            return None
        left, right = (factor.diagonal() for factor in layer.factors())
        for part, own in zip(layer.parts, layer.unfolded((left * right)[None]), strict=True):
            values[part.to(covariance.device).columns] = own
    return values


def _spectrum(covariance: Covariance[Any]) -> Spectrum:
    if isinstance(covariance, FullCovariance):
        return covariance.spectrum  # which tuning or calibration may have made already
    size, deviations = covariance.curvature.size, covariance.deviations
    what, cure = f"A dense precision over {size:,} weights", "Select the layer whole."
    require_memory(32 * size**2, covariance.device, what, cure)
    return eigen(covariance.curvature.dense().mul_(deviations).mul_(deviations.reshape(-1, 1)))
