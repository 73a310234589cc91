"""How unusual a layer's input is, beside the input factor A of the training data."""

import torch
from torch import Tensor

from ...errors import SubnetlapError
from ...jacobians.rows import Rows
from ...support.devices import at_least_float32, to_float64
from .basis import Basis
from .solve import LayerCovariance

_RIDGE = 1e-4  # of A's mean eigenvalue
SHORTEST = 1e-6  # of a usual square length; it gives an input of zeros a score


def has_inputs(covariance: LayerCovariance) -> bool:
    """A table's tokens have no direction."""
    return covariance.layer.shape.form is not None and covariance.right.vectors is not None


def input_score(covariance: LayerCovariance, rows: Rows) -> Tensor:
    """(examples, 2): log of Σ aᵀ(A + ε)⁻¹a / Σ aᵀa and of the mean aᵀa, in units of A's own size.

    The sums run over the positions that are no padding.
    """
    layer, basis = covariance.layer, covariance.right
    if rows.unreached.issuperset(layer.shape.positions):
        return basis.values.new_full((rows.examples, 2), torch.nan)
    if (products := layer.products_in(rows)) is None:
        raise SubnetlapError(
            f"Novelty needs the inputs of {layer.parts[0].name}, which only the layer-wise engine "
            'gives. Leave engine= at "auto", and see Laplace.plan; or use structure="diag".'
        )
    assert layer.shape.form is not None
    weights = basis.by_coordinate(input_gains(basis).mT).mT
    pieces = []
    for examples in products.slices():
        sums = weights.new_zeros(len(range(rows.examples)[examples]), 3)
        for sides in products.sides(examples, layer.shape.form, layer.has_bias):
            if sides.swapped or not sides.right.is_floating_point():
                continue
            inputs = sides.right[0]
            is_flat = inputs.shape[2] == 1
            inputs = to_float64(inputs) if is_flat else inputs.to(at_least_float32(inputs.dtype))
            squares = basis.coordinates(basis.scaled(inputs)).square()
            counts = torch.full_like(sums[:, :1], inputs.shape[2])
            if isinstance(sides.counted, Tensor) and not is_flat:
                squares = squares * sides.counted[:, None, :, None]
                counts = to_float64(sides.counted.sum(dim=1, keepdim=True))
            own = torch.einsum("egc,gcw->ew", to_float64(squares.sum(dim=2)), weights)
            sums = sums + torch.cat([own, counts], dim=1)
        pieces.append(sums)
    sums = torch.cat(pieces)
    return log_sizes(sums[:, :2] / sums[:, 2:])


def input_gains(basis: Basis) -> Tensor:
    """(groups, values, 2): from an input's squares along each value, to the two square lengths."""
    unit = ((basis.values @ basis.counts).mean() / basis.order).clamp(min=1e-30)
    gains = 1 / (basis.values / unit + _RIDGE)
    return torch.stack([gains, torch.ones_like(gains)], dim=2) / (unit * basis.order * len(gains))


def log_sizes(lengths: Tensor) -> Tensor:
    """(..., 2): from the whitened and the plain square length, to `input_score`."""
    whitened, length = (lengths + SHORTEST).log().unbind(dim=-1)
    return torch.stack([whitened - length, length], dim=-1)
