"""The layers' log-determinants under other priors and gains, with no new eigendecomposition."""

import torch
from torch import Tensor

from ..kron.covariance import KronCovariance
from ..kron.layer import Layer
from ..kron.merging import merge_rows
from ..kron.solve import LayerCovariance
from .base import LogDet, SearchSpace, log_det_ratio

_LARGE = 2**16  # weights above which eigenvalues within this ratio of each other count as equal
_RATIO = 1.05


def kron_log_det(covariance: KronCovariance, space: SearchSpace) -> LogDet:
    """The sum of the layers' terms, each of which takes the factors on its own tensors' priors."""
    # A layer that was multiplied out for its prior has its shares in the layer as it was fitted.
    fitted = {layer.shape.positions: layer for layer in covariance.curvature.layers}
    terms = []
    for layer, block in zip(covariance.layers, covariance.blocks, strict=True):
        if layer.layer.shape.positions not in fitted:
            continue
        groups = [space.groups[index] for index in block]
        mixed = len(set(groups)) > 1
        with_shares = fitted[layer.layer.shape.positions] if space.by_noise_group else None
        if layer.layer.shape.form is None and (mixed or with_shares):
            terms.append((groups, _of_block(layer, covariance.ridge, with_shares)))
        else:
            terms.append((groups, _in_eigenbases(layer, covariance.ridge, mixed, with_shares)))

    def log_det(log_factors: Tensor, log_gains: Tensor) -> Tensor:
        values = (term(log_factors[groups], log_gains) for groups, term in terms)
        return sum(values, 0 * log_factors.sum())

    return log_det


def _of_block(covariance: LayerCovariance, ridge: float, with_shares: Layer | None) -> LogDet:
    """For a block with no Kronecker form, which is factorised at each step."""
    layer = covariance.layer
    sums = layer.sums[False]
    factors = sums.shares if with_shares is layer else [sums.right]
    is_whole = layer.shape.right.kind == "whole"
    shares = [_symmetric(each.values) if is_whole else each.diagonal() for each in factors]
    matrices = torch.stack(shares, dim=-1)[0] / ridge  # with the gains on the last axis
    if with_shares is not None and with_shares is not layer:
        matrices = matrices * _fractions_of_trace(with_shares)
    deviations = covariance.right.scaled(matrices.new_ones(layer.size))
    priors = 1 / (covariance.relative_variances * deviations.square())

    def log_det(log_factors: Tensor, log_gains: Tensor) -> Tensor:
        pairs = zip(log_factors.exp(), layer.parts, strict=True)
        ridges = priors * torch.cat([factor.expand(part.count) for factor, part in pairs])
        matrix = matrices @ log_gains.exp()
        return log_det_ratio(matrix, ridges) if is_whole else (matrix / ridges).log1p().sum()

    return log_det


def _in_eigenbases(
    covariance: LayerCovariance, ridge: float, mixed: bool, with_shares: Layer | None
) -> LogDet:
    """Exact in the priors, as a bias's own (`mixed`) is a change of rank one.

    Gains would turn the left eigenvectors. With those held still this is an upper bound, by
    Hadamard's inequality, whose value and slope are right where the gains are 1.
    """
    left = covariance.left
    right = covariance.right
    bias = right.values.new_zeros(len(right.values), 1, right.order)
    bias[..., -1] = 1
    bias_squares = right.by_value(right.coordinates(bias).square())[:, 0]
    # Tables as `merge_rows` takes them: the count, count × eigenvalue, and what else is summed.
    values = left.values.unsqueeze(2)
    shares = values if with_shares is None else values * _left_fractions(covariance, with_shares)
    lefts = torch.cat([torch.ones_like(values), values, shares], dim=2) * left.counts[:, None]
    counts = right.counts.expand_as(right.values)
    rights = torch.stack([counts, right.values * counts, bias_squares], dim=2)
    if covariance.layer.size > _LARGE and len(lefts) == 1:
        lefts = merge_rows(lefts[0], _RATIO)[0][None]
        rights = merge_rows(rights[0], _RATIO)[0][None]
    left_shares = lefts[..., 2:] / lefts[..., :1]
    right_counts, right_sums, bias_squares = rights.unsqueeze(1).unbind(dim=3)
    right_values = right_sums / right_counts * (covariance.relative_variances / ridge)

    def log_det(log_factors: Tensor, log_gains: Tensor) -> Tensor:
        left_values = left_shares @ (log_gains - log_factors[0]).exp()
        ratios = left_values.unsqueeze(2) * right_values
        terms = (ratios.log1p() * right_counts).sum(dim=2)
        if mixed:
            shifted = 1 + ratios * (log_factors[0] - log_factors[1]).exp()
            terms = terms + (bias_squares * shifted / (1 + ratios)).sum(dim=2).log()
        return (terms * lefts[..., 0]).sum()

    return log_det


def _left_fractions(covariance: LayerCovariance, layer: Layer) -> Tensor:
    """The fraction of each left eigenvalue that is each share's, (groups, eigenvalues, shares)."""
    vectors = covariance.left.vectors
    if len(layer.sums) > 1 or layer.shape.left.kind != "whole" or vectors is None:
        return _fractions_of_trace(layer)
    shares = [_symmetric(share.values) for share in layer.sums[False].shares]
    along = [(vectors * (share @ vectors)).sum(dim=1).clamp(min=0) for share in shares]
    return _fractions(torch.stack(along, dim=2))


def _fractions_of_trace(layer: Layer) -> Tensor:
    """Each share's fraction of the whole, where no closer account of them is at hand."""
    traces = [[share.diagonal().sum() for share in sums.shares] for sums in layer.sums.values()]
    return _fractions(torch.stack([torch.stack(by_share) for by_share in traces]).sum(dim=0))


def _fractions(values: Tensor) -> Tensor:
    return values / values.sum(dim=-1, keepdim=True).clamp(min=1e-300)


def _symmetric(lower: Tensor) -> Tensor:
    return lower.tril() + lower.tril(-1).mT
