"""One layer's precision, or its inverse, times a vector."""

from collections.abc import Sequence

from torch import Tensor

from .solve import LayerCovariance


def times_power(
    covariance: LayerCovariance, vectors: Sequence[Tensor], ridge: float, inverse: bool
) -> Sequence[Tensor]:
    """(n, count) for each tensor -> the same, times G + ridge / W or its inverse."""
    layer, left, right = covariance.layer, covariance.left, covariance.right
    scales = 1.0 if right.scales is None else right.scales if inverse else 1 / right.scales
    rotated = left.coordinates(right.coordinates(layer.matrices(vectors) * scales).mT)
    values = left.by_coordinate(left.values), right.by_coordinate(right.values)
    precisions = (values[1].unsqueeze(2) * values[0].unsqueeze(1)).add_(
        ridge / covariance.relative_variances
    )
    rotated = rotated / precisions if inverse else rotated * precisions
    return layer.unfolded(right.vector(left.vector(rotated).mT) * scales)
