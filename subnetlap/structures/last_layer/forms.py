"""The closed form of each structure. A new structure has a right one without a line here."""

import math
from contextlib import suppress
from functools import singledispatch

import torch
from torch import Tensor

from ...errors import TooLargeError
from ...support.devices import CPU, send
from ...support.memory import require_memory
from ..base import Covariance
from ..factorise import Spectrum, eigen
from ..full import FullCovariance
from ..gram import GramCovariance
from ..kron.covariance import NO_DATA, KronCovariance
from .base import ClosedForm, FormSpec, LastLayer
from .dense import DenseForm, DiagonalForm, GramForm
from .kron import KronForm, WithLengths, layers_with_inputs
from .marginal import MarginalForm

_TOO_COSTLY = "The last layer's closed form costs more than it may."
_FEW_WEIGHTS = 512  # for which stored rows give a dense precision, so that nothing has to cancel


@singledispatch
def closed_form_of(covariance: Covariance, layer: LastLayer, spec: FormSpec) -> ClosedForm:
    """Make the tables for a layer, or raise TooLargeError if they cost more than `spec` allows.

    The form is that of the layer's marginal posterior, if the subnet has other tensors too.
    """
    values = covariance.curvature.independent_values()
    if values is not None:
        return _diagonal_form(covariance, layer, spec, values)
    return _dense_form(covariance, layer, spec)


def priors_of(covariance: Covariance, spec: FormSpec) -> Tensor:
    """The ridges and then the scales that `spec` asks for, (2, R) on the covariance's device."""
    plain = (covariance.ridge, covariance.scale), (NO_DATA, covariance.level / NO_DATA)
    table = torch.tensor(spec.priors or plain, dtype=torch.float64, device=CPU)
    return send(table.T.contiguous(), covariance.device)


@closed_form_of.register
def _of_full(covariance: FullCovariance, layer: LastLayer, spec: FormSpec) -> ClosedForm:
    if spec.priors is None:
        return _dense_form(covariance, layer, spec)
    _require_room(covariance.curvature.size**2, spec)
    return _spectral_form(covariance, layer, spec, covariance.spectrum)  # any sweep makes that


@closed_form_of.register
def _of_gram(covariance: GramCovariance, layer: LastLayer, spec: FormSpec) -> ClosedForm:
    size = covariance.curvature.size
    rows = covariance.curvature.kept_rows
    ridge = spec.priors[0][0] if spec.priors else covariance.ridge
    if float(covariance.curvature.traces().sum()) > spec.most_condition * ridge:
        raise TooLargeError("The prior is too weak for the last layer's closed form.")
    if size <= _FEW_WEIGHTS or rows > size:
        return _dense_form(covariance, layer, spec)
    _require_room(rows * size, spec)
    return GramForm(layer, covariance, priors_of(covariance, spec))


@closed_form_of.register
def _of_kron(covariance: KronCovariance, layer: LastLayer, spec: FormSpec) -> ClosedForm:
    priors = priors_of(covariance, spec)
    positions = tuple(part.position for part in layer.parts)
    blocks = layers_with_inputs(covariance)
    for block in blocks:
        if block.positions == positions and block.form == layer.form:
            # As on the exact route, only the model's last layer scores its own inputs.
            return KronForm(block, priors, has_lengths=block is blocks[-1])
        if len(covariance.layers) == 2 and block.positions == positions[:1]:
            return WithLengths(_factorised_form(covariance, layer, spec), KronForm(block, priors))
    values = _kron_diagonal(covariance)
    if values is not None:
        return _diagonal_form(covariance, layer, spec, values)
    return _factorised_form(covariance, layer, spec)


def _factorised_form(covariance: Covariance, layer: LastLayer, spec: FormSpec) -> ClosedForm:
    """The dense form, for a structure that has no need of its own to factorise all of G."""
    if covariance.curvature.size > spec.most_factorised:
        raise TooLargeError(_TOO_COSTLY)
    return _dense_form(covariance, layer, spec)


def _kron_diagonal(covariance: KronCovariance) -> Tensor | None:
    """G's diagonal if it has no other entries, as for a large part of one layer."""
    values = torch.zeros(covariance.curvature.size, dtype=torch.float64, device=covariance.device)
    for layer in covariance.curvature.layers:
        if layer.shape.form is not None or layer.shape.right.kind != "diagonal":
            return None
        left, right = layer.factors()
        by_part = layer.unfolded((left.diagonal() * right.diagonal())[None])
        for part, diagonal in zip(layer.parts, by_part, strict=True):
            values[part.to(covariance.device).columns] = diagonal
    return values


def _diagonal_form(
    covariance: Covariance, layer: LastLayer, spec: FormSpec, values: Tensor
) -> ClosedForm:
    ridges, scales = priors_of(covariance, spec)[:, :, None]
    _require_room(len(ridges) * math.prod(layer.shape), spec)
    return DiagonalForm(layer, 1 / (values + ridges / covariance.deviations.square()) / scales)


def _dense_form(covariance: Covariance, layer: LastLayer, spec: FormSpec) -> ClosedForm:
    size = covariance.curvature.size
    _require_room(size**2, spec)
    what = f"A dense precision over {size:,} weights"
    require_memory(32 * size**2, covariance.device, what, "Select the layer whole.")
    deviations = covariance.deviations.expand(size)
    if spec.priors is not None:
        matrix = covariance.curvature.dense().mul_(deviations).mul_(deviations[:, None])
        return _spectral_form(covariance, layer, spec, eigen(matrix))
    # One prior with data needs no eigenvectors, which take several times as long as a root.
    root = covariance.root_matmul(torch.eye(size, dtype=torch.float64, device=covariance.device)).T
    of_posterior, of_prior = torch.eye(2, dtype=torch.float64, device=covariance.device)[..., None]
    prior = DiagonalForm(layer, of_prior * deviations.square() / covariance.level)
    return DenseForm(layer, root, of_posterior[..., None].expand(2, 1, size), spec.dtype, prior)


def _spectral_form(
    covariance: Covariance, layer: LastLayer, spec: FormSpec, spectrum: Spectrum
) -> ClosedForm:
    """Coordinates along the curvature's eigenvectors serve every prior at once."""
    ridges, scales = priors_of(covariance, spec)[:, :, None, None]
    root = spectrum.vectors * covariance.deviations.reshape(-1, 1)
    gains = 1 / (spectrum.values + ridges) / scales
    if MarginalForm.pays(layer, len(root), spec.reads):
        what = f"A dense covariance over {len(root):,} weights"
        require_memory(24 * root.numel(), covariance.device, what, 'Use structure="kron".')
        with suppress(torch.linalg.LinAlgError):
            return MarginalForm(layer, root, gains, spec)
    return DenseForm(layer, root, gains, spec.dtype)


def _require_room(elements: float, spec: FormSpec) -> None:
    if 8 * elements > spec.most_bytes:
        raise TooLargeError(_TOO_COSTLY)
