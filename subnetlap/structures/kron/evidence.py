"""A layer's log-determinant under other priors and gains, with no new eigendecomposition."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..factorise import log_det
from .factors import Factor
from .layer import Layer
from .solve import LayerCovariance

_LARGE = 2**16  # weights above which eigenvalues within this ratio of each other count as equal
_RATIO = 1.05

# From the logarithms of the factors on the layer's tensors' priors, and of the gains.
LayerLogDet = Callable[[Tensor, Tensor], Tensor]


def layer_log_det(
    covariance: LayerCovariance, ridge: float, mixed: bool, fitted: Layer | None
) -> LayerLogDet:
    """`mixed`: the tensors' factors may differ. `fitted` has the outputs' shares, if they may."""
    layer = covariance.layer
    if layer.shape.form is not None or not (mixed or fitted):
        return _in_eigenbases(covariance, ridge, mixed, fitted)
    matrices = _block_shares(layer, fitted) / ridge
    scales = covariance.right.scaled(matrices.new_ones(layer.size))
    priors = 1 / (covariance.relative_variances * scales.square())
    counts = [part.count for part in layer.parts]

    def of_block(log_factors: Tensor, log_gains: Tensor) -> Tensor:
        factors = [each.exp().expand(n) for each, n in zip(log_factors, counts, strict=True)]
        ridges, matrix = priors * torch.cat(factors), matrices @ log_gains.exp()
        if matrix.ndim == 1:
            return (matrix / ridges).log1p().sum()
        return log_det(matrix, ridges) - ridges.log().sum()

    return of_block


def _in_eigenbases(
    covariance: LayerCovariance, ridge: float, mixed: bool, fitted: Layer | None
) -> LayerLogDet:
    """Exact in the priors, as a bias's own is a change of rank one.

    Gains would turn the left eigenvectors. With those held still this is an upper bound, by
    Hadamard's inequality, whose value and slope are right where the gains are 1.
    """
    left, right = covariance.left, covariance.right
    bias = right.values.new_zeros(len(right.values), 1, right.order)
    bias[..., -1] = 1
    # Beside each eigenvalue: how often it occurs, and what is summed with it.
    lefts = torch.cat([left.values.unsqueeze(2), _left_shares(covariance, fitted)], dim=2)
    lefts = lefts * left.counts[:, None]
    lefts = torch.cat([left.counts.expand_as(left.values).unsqueeze(2), lefts], dim=2)
    masses = right.by_value(right.coordinates(bias).square())[:, 0]
    rights = torch.stack([right.counts.expand_as(masses), right.values * right.counts, masses], 2)
    if covariance.size > _LARGE and len(lefts) == 1:
        lefts, rights = _binned(lefts[0])[None], _binned(rights[0])[None]
    left_counts, left_shares = lefts[..., 0], lefts[..., 2:] / lefts[..., :1]
    right_counts, right_sums, masses = rights.unsqueeze(1).unbind(dim=3)
    right_values = right_sums / right_counts * (covariance.relative_variances / ridge)

    def of_factors(log_factors: Tensor, log_gains: Tensor) -> Tensor:
        left_values = left_shares @ (log_gains - log_factors[0]).exp()
        ratios = left_values.unsqueeze(2) * right_values
        terms = (ratios.log1p() * right_counts).sum(dim=2)
        if mixed:
            shifted = 1 + ratios * (log_factors[0] - log_factors[1]).exp()
            terms = terms + (masses * shifted / (1 + ratios)).sum(dim=2).log()
        return (terms * left_counts).sum()

    return of_factors


def _left_shares(covariance: LayerCovariance, fitted: Layer | None) -> Tensor:
    """(groups, left eigenvalues, gains): the part of each eigenvalue that each gain multiplies."""
    left = covariance.left
    if fitted is None:
        return left.values.unsqueeze(2)
    if len(fitted.sums) > 1 or fitted.shape.left.kind != "whole":
        return left.values.unsqueeze(2) * _trace_shares(fitted)
    assert left.vectors is not None
    shares = [
        (left.vectors * (_symmetric(share) @ left.vectors)).sum(dim=1).clamp(min=0)
        for share in fitted.sums[False].shares
    ]
    return left.values.unsqueeze(2) * _fractions(torch.stack(shares, dim=2))


def _block_shares(layer: Layer, fitted: Layer | None) -> Tensor:
    """Of a block with no Kronecker form: (size, size, gains), or (size, gains) if diagonal."""
    own = fitted is layer
    factors: Sequence[Factor] = layer.sums[False].shares if own else [layer.sums[False].right]
    whole = layer.shape.right.kind == "whole"
    values = torch.stack([(_symmetric(f) if whole else f.diagonal())[0] for f in factors], dim=-1)
    return values if own or fitted is None else values * _trace_shares(fitted)


def _trace_shares(layer: Layer) -> Tensor:
    """(outputs,), where no closer account of them is at hand."""
    traces = [[share.diagonal().sum() for share in sums.shares] for sums in layer.sums.values()]
    return _fractions(torch.stack([torch.stack(each) for each in traces]).sum(dim=0))


def _fractions(shares: Tensor) -> Tensor:
    return shares / shares.sum(dim=-1, keepdim=True).clamp(min=1e-300)


def _symmetric(factor: Factor) -> Tensor:
    return factor.values.tril() + factor.values.tril(-1).mT


def _binned(table: Tensor) -> Tensor:
    """Adds up the rows (count, count × eigenvalue, ...) of nearly the same eigenvalue."""
    levels = ((table[:, 1] / table[:, 0]).clamp(min=1e-300).log() / math.log(_RATIO)).floor()
    distinct, index = levels.unique(return_inverse=True)
    return table.new_zeros(len(distinct), table.shape[1]).index_add_(0, index, table)
