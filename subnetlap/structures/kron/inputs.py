"""How unusual a layer's input is, beside the input factor A of the training data."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...errors import SubnetlapError
from ...jacobians.outer import Operands
from ...jacobians.rows import Rows
from ...support.devices import at_least_float32, to_float64
from ..base import InputScores
from .basis import Basis
from .solve import LayerCovariance

_DAMPING = 1e-4  # of A's mean eigenvalue
SHORTEST = 1e-6  # of a usual square length; it gives an input of zeros a score


class KronInputScores(InputScores):
    """The scores of the layers whose inputs have a direction, which tokens do not."""

    def __init__(self, layers: Sequence[LayerCovariance]) -> None:
        with_form = [each for each in layers if each.layer.shape.form is not None]
        self.layers = [each for each in with_form if each.right.vectors is not None]

    def of_layers(self, rows: Rows) -> Tensor | None:
        scores = [_input_score(covariance, rows) for covariance in self.layers]
        return torch.stack(scores, dim=1) if scores else None

    def of_last_layer(self, rows: Rows, outputs: int) -> Tensor | None:
        products = self.layers[-1].layer.products_in(rows) if self.layers else None
        if products is None or not products.is_flat or products.form.outputs != outputs:
            return None
        return _input_score(self.layers[-1], rows)[:, 0]


def length_weights(basis: Basis) -> Tensor:
    """The weights (groups, values, 2) that turn an input's squares into its two square lengths."""
    unit = ((basis.values @ basis.counts).mean() / basis.order).clamp(min=1e-30)
    inverses = 1 / (basis.values / unit + _DAMPING)
    weights = torch.stack([inverses, torch.ones_like(inverses)], dim=2)
    return weights / (unit * basis.order * len(inverses))


def log_sizes(lengths: Tensor) -> Tensor:
    """Turn an input's whitened and plain square lengths (..., 2) into its two scores."""
    whitened, length = (lengths + SHORTEST).log().unbind(dim=-1)
    return torch.stack([whitened - length, length], dim=-1)


def _input_score(covariance: LayerCovariance, rows: Rows) -> Tensor:
    """(examples, 2): log of Σ aᵀ(A + ε)⁻¹a / Σ aᵀa and of the mean aᵀa, in units of A's own size.

    The sums run over the positions that are no padding.
    """
    layer = covariance.layer
    basis = covariance.right
    if not layer.is_reached_by(rows):
        return basis.values.new_full((rows.examples, 2), torch.nan)
    products = layer.products_in(rows)
    if products is None:
        raise SubnetlapError(
            f"Novelty needs the inputs of {layer.parts[0].name}, which only the layer-wise engine "
            'gives. Leave engine= at "auto", and see Laplace.plan; or use structure="diag".'
        )
    weights = basis.by_coordinate(length_weights(basis).mT).mT
    pieces = []
    for examples in products.slices():
        sums = weights.new_zeros(len(range(rows.examples)[examples]), 3)
        for sides in layer.sides(products, examples):
            if not sides.swapped and sides.right.is_floating_point():
                sums = sums + _lengths_and_count(sides, basis, weights)
        pieces.append(sums)
    sums = torch.cat(pieces)
    return log_sizes(sums[:, :2] / sums[:, 2:])


def _lengths_and_count(sides: Operands, basis: Basis, weights: Tensor) -> Tensor:
    """(examples, 3): the two square lengths summed over one use's positions, and their number."""
    inputs = sides.right[0]
    is_flat = inputs.shape[2] == 1
    inputs = to_float64(inputs) if is_flat else inputs.to(at_least_float32(inputs.dtype))
    squares = basis.coordinates(basis.scaled(inputs)).square()
    counts = weights.new_full((len(inputs), 1), inputs.shape[2])
    if isinstance(sides.counted, Tensor) and not is_flat:
        squares = squares * sides.counted[:, None, :, None]
        counts = to_float64(sides.counted.sum(dim=1, keepdim=True))
    lengths = torch.einsum("egc,gcw->ew", to_float64(squares.sum(dim=2)), weights)
    return torch.cat([lengths, counts], dim=1)
