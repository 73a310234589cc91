"""A last layer's covariances under a dense precision, stored rows, or independent weights."""

import torch
from torch import Tensor

from ...jacobians.rows import Factored
from ...subnet import TensorPart
from ...support.buffers import Constants
from ...support.devices import CPU
from ..factorise import Spectrum
from ..gram import GramCovariance
from .base import ClosedForm, LastLayer, OutputCovariances

_MOST_PADDING = 4  # times the selected entries, up to which each unit gets a table of its own
_SMALL_TABLE = 2**20  # elements, up to which a table stays in float64


def times_each(features: Tensor, tables: Tensor) -> Tensor:
    """(tables, n, m). Unlike one wide product, this shares a single row's work among threads."""
    return torch.bmm(features.to(tables.dtype).expand(tables.shape[0], -1, -1), tables)


class _Product(Constants):
    """J · M for a fixed M (count, m), where each column of J has one feature at one unit."""

    inputs: Tensor | None  # None if every unit has all the features
    table: Tensor
    owners: Tensor | None

    def __init__(self, layer: LastLayer, places: Tensor, matrix: Tensor) -> None:
        super().__init__()
        count, width = layer.form.outputs, layer.form.inputs + 1
        places, order = places.to(matrix.device).sort()
        units, inputs, owners = places // width, places % width, None
        sizes = units.to(CPU).bincount(minlength=count).to(matrix.device)
        longest = int(sizes.max())
        if count * longest <= _MOST_PADDING * len(places):
            ranks = torch.arange(len(units), device=units.device) - (sizes.cumsum(0) - sizes)[units]
            table = matrix.new_zeros(count, longest, matrix.shape[1])
            table[units, ranks] = matrix[order]
            inputs = inputs.new_zeros(count, longest).index_put_((units, ranks), inputs)
        else:
            table, numbers = matrix[order], torch.arange(count, device=units.device)
            owners = (numbers[:, None] == units).to(matrix.dtype)
        is_whole = len(places) == count * width
        self.keep(inputs=None if is_whole else inputs, table=table, owners=owners)

    def forward(self, features: Tensor) -> Tensor:
        """(n, C, m)."""
        table, inputs = self.table, self.inputs
        if inputs is None:
            return times_each(features, table).transpose(0, 1).double()
        picked = features.to(table.dtype)[:, inputs]
        if self.owners is not None:
            return ((picked.unsqueeze(1) * self.owners) @ table).double()
        return torch.bmm(picked.transpose(0, 1), table).transpose(0, 1).double()


class DiagonalForm(ClosedForm):
    variances: Tensor

    def __init__(self, layer: LastLayer, variances: Tensor) -> None:
        """`variances` is (R, S)."""
        super().__init__()
        self.keep(variances=layer.matrix_of(variances).mT)
        self.row_elements = len(variances) * layer.form.outputs

    def forward(self, features: Tensor) -> OutputCovariances:
        return OutputCovariances(features.square() @ self.variances)


class DenseForm(ClosedForm):
    """Coordinates along the curvature's eigenvectors serve every prior at once.

    Reading a large table bounds a request's time. In the model's own precision it is half the size,
    and errs no more than the rounding in the features does.
    """

    gains: Tensor

    def __init__(
        self,
        layer: LastLayer,
        spectrum: Spectrum,
        deviations: Tensor,
        priors: Tensor,
        dtype: torch.dtype,
    ) -> None:
        super().__init__()
        root = spectrum.vectors * deviations.reshape(-1, 1)
        places = layer.all_places(len(root))
        self.product = _Product(
            layer, places, root.to(dtype) if root.numel() > _SMALL_TABLE else root
        )
        ridges, scales = priors[:, :, None, None]
        self.keep(gains=1 / (spectrum.values + ridges) / scales)
        self.row_elements = 3 * layer.form.outputs * len(root)

    def forward(self, features: Tensor) -> OutputCovariances:
        return OutputCovariances(None, self.product.forward(features), self.gains)


class GramForm(ClosedForm):
    """Woodbury's identity. It subtracts from the prior's variance, so all of it is in float64."""

    gains: Tensor
    vectors: Tensor
    inputs: Tensor | None
    owners: Tensor
    cotangents: Tensor

    def __init__(self, layer: LastLayer, covariance: GramCovariance, priors: Tensor) -> None:
        super().__init__()
        device, (values, vectors) = covariance.device, covariance.spectrum
        ridges, scales = priors[:, :, None, None]
        spread = covariance.deviations.square().expand(covariance.curvature.size)
        self.prior = DiagonalForm(layer, spread / (ridges * scales)[:, 0])
        self.keep(gains=-1 / (values + ridges) / (ridges * scales), vectors=vectors, inputs=None)
        self.products = torch.nn.ModuleList()
        for part, weights in covariance.relative_variances:
            blocks = [rows.by_position[part.position] for rows in covariance.curvature.segments]
            factored = [block.double() for block in blocks if isinstance(block, Factored)]
            if part is layer.weight and len(factored) == len(blocks) and not weights.ndim:
                self._keep_factored(factored, float(weights))
                continue
            rows = torch.cat([block.dense().flatten(0, 1).to(device).double() for block in blocks])
            self.products.append(self._product(layer, part, rows * weights.to(device)))
        self.row_elements = 4 * layer.form.outputs * len(values)

    def forward(self, features: Tensor) -> OutputCovariances:
        terms = [product(features) for product in self.products]
        if self.inputs is not None:
            kernel = (features[:, :-1] @ self.inputs)[:, self.owners]
            terms.append(kernel.unsqueeze(1) * self.cotangents)
        cross = sum(terms[1:], terms[0])
        return OutputCovariances(self.prior(features).diagonal, cross @ self.vectors, self.gains)

    @staticmethod
    def _product(layer: LastLayer, part: TensorPart, rows: Tensor) -> _Product:
        return _Product(layer, layer.places(part), rows.T)

    def _keep_factored(self, blocks: list[Factored], weight: float) -> None:
        inputs = torch.cat([block.inputs for block in blocks])
        counts = [block.cotangents.shape[1] for block in blocks for _ in range(len(block.inputs))]
        owners = torch.repeat_interleave(torch.tensor(counts, device=CPU)).to(inputs.device)
        cotangents = torch.cat([block.cotangents.flatten(0, 1) for block in blocks])
        self.keep(inputs=weight * inputs.T, owners=owners, cotangents=cotangents.T)
