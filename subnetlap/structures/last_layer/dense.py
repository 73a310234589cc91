"""A last layer's covariances under independent weights, a dense precision, or stored rows."""

import math

import torch
from torch import Tensor, nn

from ...jacobians.rows import Factored
from ...support.buffers import Constants
from ...support.devices import CPU
from ..gram import GramCovariance
from .base import ClosedForm, LastLayer, OutputCovariances

_MOST_PADDING = 4  # times the selected entries, up to which each unit gets a table of its own
_WHOLE_ROWS = 2**22  # elements, up to which stored rows are multiplied out
_SMALL_TABLE = 2**20  # elements, up to which a table stays in float64


def times_each(features: Tensor, tables: Tensor) -> Tensor:
    """Multiply by each table, to (tables, n, m). One wide product would leave threads idle."""
    return torch.bmm(features.to(tables.dtype).expand(tables.shape[0], -1, -1), tables)


class _JacobianProduct(Constants):
    """J · M, (n, C, m), for a fixed M (count, m). Each column of J has one feature at one unit."""

    inputs: Tensor | None  # the feature of each row of the table; None if every unit has them all
    table: Tensor
    owners: Tensor | None  # (C, count): which rows are each unit's, if all share one table

    def __init__(self, layer: LastLayer, places: Tensor, matrix: Tensor) -> None:
        super().__init__()
        unit_count, width = layer.shape
        device = matrix.device
        places, order = places.sort()
        sizes = (places // width).bincount(minlength=unit_count)
        longest = int(sizes.max())
        places = places.to(device)
        units = places // width
        inputs = places % width
        table = matrix[order.to(device)]
        if len(places) == math.prod(layer.shape):
            self.keep(inputs=None, table=table.unflatten(0, layer.shape), owners=None)
        elif unit_count * longest <= _MOST_PADDING * len(places):
            starts = (sizes.cumsum(0) - sizes).to(device)
            slots = units, torch.arange(len(units), device=device) - starts[units]
            table = table.new_zeros(unit_count, longest, table.shape[1]).index_put_(slots, table)
            inputs = inputs.new_zeros(unit_count, longest).index_put_(slots, inputs)
            self.keep(inputs=inputs, table=table, owners=None)
        else:
            owners = torch.arange(unit_count, device=device)[:, None] == units
            self.keep(inputs=inputs, table=table, owners=owners.to(table.dtype))

    def forward(self, features: Tensor) -> Tensor:
        if self.inputs is None:
            return times_each(features, self.table).transpose(0, 1).double()
        picked = features.to(self.table.dtype)[:, self.inputs]
        if self.owners is not None:
            return ((picked.unsqueeze(1) * self.owners) @ self.table).double()
        return torch.bmm(picked.transpose(0, 1), self.table).transpose(0, 1).double()


class DiagonalForm(ClosedForm):
    """For independent weights with these `variances`, (R, S)."""

    variances: Tensor

    def __init__(self, layer: LastLayer, variances: Tensor) -> None:
        super().__init__()
        self.keep(variances=layer.matrix_of(variances).mT)
        self.row_elements = len(variances) * layer.form.outputs

    def forward(self, features: Tensor) -> OutputCovariances:
        return OutputCovariances(features.square() @ self.variances)


class DenseForm(ClosedForm):
    """For the covariances root · diag(gains) · rootᵀ, plus any `diagonal` ones.

    `root` is (S, S), and `gains` (R, 1, S). Reading a large table bounds a request's time. In the
    model's `dtype` it is half the size, and errs no more than the rounding in the features does.
    """

    gains: Tensor

    def __init__(
        self,
        layer: LastLayer,
        root: Tensor,
        gains: Tensor,
        dtype: torch.dtype,
        diagonal: DiagonalForm | None = None,
    ) -> None:
        super().__init__()
        if root.numel() > _SMALL_TABLE:
            root = root.to(dtype)
        self.product = _JacobianProduct(layer, layer.all_places(), layer.own(root.T).T)
        self.diagonal = diagonal
        self.keep(gains=gains)
        self.row_elements = 3 * layer.form.outputs * len(root)

    def forward(self, features: Tensor) -> OutputCovariances:
        diagonal = None if self.diagonal is None else self.diagonal(features).diagonal
        return OutputCovariances(diagonal, self.product(features), self.gains)


class GramForm(ClosedForm):
    """For stored rows, by Woodbury's identity. That subtracts, so all of it is in float64."""

    gains: Tensor
    vectors: Tensor
    # The weight's rows, if they are stored as each example's input and cotangents.
    inputs: Tensor | None
    owners: Tensor
    cotangents: Tensor

    def __init__(self, layer: LastLayer, covariance: GramCovariance, priors: Tensor) -> None:
        super().__init__()
        device = covariance.device
        values, vectors = covariance.spectrum
        ridges, scales = priors[:, :, None, None]
        relative_variances = covariance.deviations.square().expand(covariance.curvature.size)
        self.prior = DiagonalForm(layer, relative_variances / (ridges * scales)[:, 0])
        self.keep(gains=-1 / (values + ridges) / (ridges * scales), inputs=None)
        self.products = nn.ModuleList()
        own_parts = {part.position: part for part in layer.parts}
        for stored, weights in covariance.relative_variances:
            part = own_parts.get(stored.position)
            if part is None:  # another head's
                continue
            blocks = [rows.by_position[part.position] for rows in covariance.curvature.segments]
            factored = [block.double() for block in blocks if isinstance(block, Factored)]
            is_large = part is layer.weight and part.count * len(values) > _WHOLE_ROWS
            if is_large and len(factored) == len(blocks) and not weights.ndim:
                self._keep_factored(factored, float(weights))
                self.keep(vectors=vectors)
                continue
            rows = torch.cat([block.dense().flatten(0, 1).to(device).double() for block in blocks])
            rotated = (rows * weights.to(device)).T @ vectors
            self.products.append(_JacobianProduct(layer, layer.places(part), rotated))
        self.row_elements = 4 * layer.form.outputs * len(values)

    def forward(self, features: Tensor) -> OutputCovariances:
        terms = [product(features) for product in self.products]
        if self.inputs is not None:
            kernel = (features[:, :-1] @ self.inputs)[:, self.owners]
            terms.append((kernel.unsqueeze(1) * self.cotangents) @ self.vectors)
        basis = sum(terms[1:], terms[0])
        return OutputCovariances(self.prior(features).diagonal, basis, self.gains)

    def _keep_factored(self, blocks: list[Factored], weight: float) -> None:
        inputs = torch.cat([block.inputs for block in blocks])
        counts = [block.cotangents.shape[1] for block in blocks for _ in range(len(block.inputs))]
        owners = torch.repeat_interleave(torch.tensor(counts, device=CPU)).to(inputs.device)
        cotangents = torch.cat([block.cotangents.flatten(0, 1) for block in blocks])
        self.keep(inputs=weight * inputs.T, owners=owners, cotangents=cotangents.T)
