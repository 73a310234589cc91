"""Each structure's posterior over a last layer, as plain tensor code.

A last layer's Jacobian is its own input, so its outputs' covariance needs no backward pass.
"""

from collections.abc import Sequence
from typing import Any

import torch

from ...support.devices import CPU, send
from ...support.memory import require_memory
from ..base import Posterior
from ..factorise import Spectrum, eigen
from ..full import FullPosterior
from ..gram import GramPosterior
from ..kron.covariance import KronPosterior
from ..kron.inputs import SHORTEST as SHORTEST
from ..kron.inputs import has_inputs
from ..kron.inputs import log_sizes as log_sizes
from .base import Covariances as Covariances
from .base import Head as Head
from .base import LastLayer as LastLayer
from .exact import DenseHead, DiagonalHead, GramHead
from .kron import KronHead, ScoredHead
from .kron import LayerInputs as LayerInputs
from .slim import Reads as Reads
from .slim import slim_head

_FEW_WEIGHTS = 2048  # for which stored rows are multiplied out, so that nothing has to cancel


def head_of(
    posterior: Posterior[Any],
    layer: LastLayer,
    priors: Sequence[tuple[float, float]],
    dtype: torch.dtype,
    reads: Reads | None = None,
) -> Head:
    """For each (ridge, scale) of `priors`. `dtype` is that of the model's Jacobians.

    The layer must be all of the posterior, or one of those from `layers_with_inputs`.
    With `reads`, the head may give no more than that.
    """
    table = send(torch.tensor(priors, dtype=torch.float64, device=CPU).T, posterior.device)
    values, size = posterior.curvature.independent_values(), posterior.curvature.size
    if isinstance(posterior, KronPosterior):
        positions = tuple(part.position for part in layer.parts)
        for each in filter(has_inputs, posterior.layers):
            if each.layer.shape.positions == positions and each.layer.shape.form == layer.form:
                return KronHead(each, table)
            if len(posterior.layers) == 2 and each.layer.shape.positions == positions[:1]:
                whole = DenseHead(layer, _spectrum(posterior), posterior.deviations, table, dtype)
                return ScoredHead(whole, KronHead(each, table))
        values = _diagonal(posterior)
    if values is not None:
        ridges, scales = table[:, :, None]
        return DiagonalHead(layer, 1 / (values + ridges / posterior.deviations.square()) / scales)
    if isinstance(posterior, FullPosterior):
        head = None if reads is None else slim_head(posterior, layer, table, dtype, reads)
        if head is not None:
            return head
    if isinstance(posterior, GramPosterior):
        smaller = 8 * posterior.curvature.kept_rows**2 < dtype.itemsize * size**2
        if size > _FEW_WEIGHTS and smaller:
            return GramHead(layer, posterior, table)
    return DenseHead(layer, _spectrum(posterior), posterior.deviations, table, dtype)


def layers_with_inputs(posterior: Posterior[Any]) -> list[LayerInputs]:
    """In the model's order."""
    layers = posterior.layers if isinstance(posterior, KronPosterior) else []
    own = (LayerInputs(each) for each in layers if has_inputs(each))
    return sorted(own, key=lambda each: each.positions)


def _diagonal(posterior: KronPosterior) -> torch.Tensor | None:
    """G's, if it has no other entries, as for a large part of one layer."""
    values = torch.zeros(posterior.curvature.size, dtype=torch.float64, device=posterior.device)
    for layer in posterior.curvature.layers:
        if layer.shape.form is not None or layer.shape.right.kind != "diagonal":
            return None
        left, right = (factor.diagonal() for factor in layer.factors())
        for part, own in zip(layer.parts, layer.unfolded((left * right)[None]), strict=True):
            values[part.to(posterior.device).columns] = own
    return values


def _spectrum(posterior: Posterior[Any]) -> Spectrum:
    if isinstance(posterior, FullPosterior):
        return posterior.spectrum  # which tuning or calibration may have made already
    size, deviations = posterior.curvature.size, posterior.deviations
    what, cure = f"A dense precision over {size:,} weights", "Select the layer whole."
    require_memory(32 * size**2, posterior.device, what, cure)
    return eigen(posterior.curvature.dense().mul_(deviations).mul_(deviations.reshape(-1, 1)))
