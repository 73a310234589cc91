"""A large dense posterior, in tables that hold only what a prediction reads.

A request's time goes into reading the table, and `DenseForm`'s has S² entries.
"""

from typing import Literal

import torch
from torch import Tensor

from ...support.devices import CPU
from ...support.memory import require_memory
from ..full import FullCovariance
from .base import ClosedForm, LastLayer, OutputCovariances
from .exact import DiagonalForm, times_each

# "first": the covariance under the first prior, and the second has no data. "variances": nothing
# off the diagonal. "gaps": the first prior's variances, and `OutputCovariances.centred_total`.
Reads = Literal["first", "variances", "gaps"]

_FEWEST_WEIGHTS = 1500  # below them the table is read too soon to matter


def slim_form(
    covariance: FullCovariance, layer: LastLayer, priors: Tensor, dtype: torch.dtype, reads: Reads
) -> ClosedForm | None:
    """None where `DenseForm` is as quick, or a factorisation fails."""
    size, units, width = covariance.curvature.size, layer.form.outputs, layer.form.inputs
    if size < _FEWEST_WEIGHTS or not 3 < units <= width or size < units * width:
        return None
    what, cure = f"A dense covariance over {size:,} weights", 'Use structure="kron".'
    require_memory(32 * size**2, covariance.device, what, cure)
    try:
        if reads == "first":
            return TriangularHead(layer, covariance, priors, dtype)
        return MarginalHead(layer, covariance, priors, dtype, reads == "gaps")
    except torch.linalg.LinAlgError:
        return None


class TriangularHead(ClosedForm):
    """The first prior's covariance has a triangular root, which is half the size."""

    blocks: Tensor  # of the root, on and above its diagonal: one for each pair of units
    slots: Tensor  # (C × C,): where each is among those; past their end for one of zeros
    gains: Tensor

    def __init__(
        self, layer: LastLayer, covariance: FullCovariance, priors: Tensor, dtype: torch.dtype
    ) -> None:
        super().__init__()
        (ridges, scales), size = priors, covariance.curvature.size
        places, order = layer.all_places(size).sort()
        places, order = places.to(covariance.device), order.to(covariance.device)
        units, width = layer.form.outputs, layer.form.inputs + 1
        spread = covariance.deviations.square().expand(size)
        matrix = covariance.curvature.dense()[order[:, None], order]
        matrix.diagonal().add_(ridges[0] / spread[order])
        matrix = torch.linalg.cholesky(matrix, upper=True)
        eye = torch.eye(size, dtype=matrix.dtype, device=matrix.device)
        matrix = torch.linalg.solve_triangular(matrix, eye, upper=True).to(dtype)
        root = matrix.new_zeros(units * width, units * width)
        root[places[:, None], places] = matrix
        rows, columns = torch.triu_indices(units, units, device=CPU).to(root.device)
        slots = rows.new_full((units, units), len(rows))
        slots[rows, columns] = torch.arange(len(rows), device=root.device)
        blocks = root.view(units, width, units, width)[rows, :, columns]
        self.keep(blocks=blocks, slots=slots.flatten())
        is_first = torch.tensor([1.0, 0.0], device=CPU).to(scales)
        self.prior = DiagonalForm(layer, spread * ((1 - is_first) / ridges / scales)[:, None])
        self.keep(gains=(is_first / scales)[:, None, None].expand(-1, 1, units * width))
        self.row_elements = 4 * units * len(root)

    def forward(self, features: Tensor) -> OutputCovariances:
        products = times_each(features, self.blocks)
        products = torch.cat([products, torch.zeros_like(products[:1])])[self.slots]
        basis = products.transpose(0, 1).flatten(1).unflatten(1, (-1, self.gains.shape[2]))
        return OutputCovariances(self.prior(features).diagonal, basis.double(), self.gains)


class MarginalHead(ClosedForm):
    """Each number that is read is a quadratic form of the features, with a small root."""

    roots: Tensor

    def __init__(
        self,
        layer: LastLayer,
        covariance: FullCovariance,
        priors: Tensor,
        dtype: torch.dtype,
        with_gaps: bool,
    ) -> None:
        super().__init__()
        (values, vectors), (ridges, scales) = covariance.spectrum, priors[:, :, None]
        gains = 1 / (values + ridges) / scales
        basis = layer.matrix_of((vectors * covariance.deviations.reshape(-1, 1)).T).movedim(0, 2)
        units = [(each, own) for own in (gains[:1] if with_gaps else gains) for each in basis]
        forms = [(each * own) @ each.T for each, own in units]
        if with_gaps:
            basis -= basis.mean(dim=0)
            forms += [sum((each * own) @ each.T for each in basis) for own in gains]
        sizes, axes = torch.linalg.eigh(torch.stack(forms))
        self.keep(roots=(axes * sizes.clamp(min=0).sqrt()[:, None]).to(dtype))
        self.units, self.needs_plain_logits = len(basis), with_gaps
        self.row_elements = 2 * sizes.numel()

    def forward(self, features: Tensor) -> OutputCovariances:
        forms = times_each(features, self.roots).double().square().sum(dim=2)
        if not self.needs_plain_logits:
            return OutputCovariances(forms.unflatten(0, (-1, self.units)).mT)
        return OutputCovariances(forms[: self.units].T[None], centred_total=forms[self.units :])
