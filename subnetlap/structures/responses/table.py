"""The response of independent blocks: a table of each block's term over a lattice of ridges."""

import math
from collections.abc import Sequence
from functools import reduce
from operator import mul

import torch
from torch import Tensor

from ...jacobians.rows import Rows
from ...support.devices import CPU, send
from ..base import BlockCovariance
from .base import Response, SearchSpace

_RIDGE_STEP = math.log(10) / 3
_NODES = 6  # ridges that one interpolation reads; it is then right to a thousandth


class TableResponse(Response):
    """Interpolates each block's term at its ridge, and adds the terms up.

    Three things make it inexact. A block whose tensors are in several prior groups takes one
    factor, a mean of theirs. An output takes its own gain for that of the whole curvature. And a
    `compact` table holds only variances, which rescale the posterior's own covariance.
    """

    def __init__(self, covariance: BlockCovariance, space: SearchSpace, compact: bool) -> None:
        self.covariance = covariance
        self.compact = compact
        mixed = any(len({space.groups[i] for i in block}) > 1 for block in covariance.blocks)
        self.is_exact = not (compact or mixed or space.by_noise_group)
        weights = covariance.effective_parameters().tolist() if mixed else [1.0] * len(space.groups)
        mixtures = [_mixture(block, weights, space) for block in covariance.blocks]
        distinct = list(dict.fromkeys(mixtures))  # blocks that move together have one table
        self.tables = [distinct.index(mixture) for mixture in mixtures]
        self.mixtures = torch.tensor(distinct, dtype=torch.float64, device=covariance.device)
        self.first = math.floor(space.span[0] / _RIDGE_STEP) - _NODES // 2
        last = math.ceil(space.span[1] / _RIDGE_STEP) + _NODES // 2
        steps = torch.arange(self.first, last + 1, dtype=torch.float64, device=covariance.device)
        self.factors = (_RIDGE_STEP * steps).exp()

    def record_bytes(self, width: int) -> int:
        cells = len(self.mixtures) * len(self.factors)
        return 4 * width * (cells + width if self.compact else cells * width)

    def record(self, rows: Rows, width: int) -> Tensor:
        covariance = self.covariance
        size = 1 if self.compact else width
        shape = (len(rows) // width, len(self.mixtures), len(self.factors), width * size)
        table = torch.zeros(shape, dtype=torch.float32, device=covariance.device)
        # A term goes as 1 / ridge to a power from 0 to 1, so this flattens it for interpolation.
        tilt = self.factors.sqrt()[:, None] / covariance.scale
        terms = covariance.sweep_by_block(rows, size, covariance.ridge * self.factors)
        for index, term in zip(self.tables, terms, strict=True):
            table[:, index] += term.reshape(shape[2], shape[0], -1).transpose(0, 1) * tilt
        if not self.compact:
            return table.flatten(1, 2)
        blocks = covariance.diagonal_blocks(rows, width)
        inverse = blocks.diagonal(dim1=1, dim2=2).clamp(min=1e-300).rsqrt()
        correlation = blocks * inverse[:, None] * inverse[..., None]
        return torch.cat([table.flatten(1, 2), correlation.float()], dim=1)

    def solve(self, log_factors: Tensor, log_gains: Tensor) -> list[Tensor]:
        """The weights of the table's cells for each gain, (gains, cells)."""
        logs = -(self.mixtures @ (-log_factors).exp()).log() - log_gains[:, None]
        weights = _lagrange(logs / _RIDGE_STEP - self.first, len(self.factors))
        return [(weights * (-logs / 2 - log_gains[:, None]).exp().unsqueeze(2)).flatten(1)]

    def covariances(self, solved: Sequence[Tensor], records: Tensor, groups: Tensor) -> Tensor:
        weights = solved[0][groups].float().unsqueeze(1)
        cells = weights.shape[2]
        summed = (weights @ records[:, :, :cells]).double()
        if not self.compact:
            return summed.view(*records.shape[:2], -1, math.isqrt(records.shape[3]))
        deviations = summed.clamp(min=1e-300).sqrt()
        return deviations * deviations.mT * records[:, :, cells:]


def _mixture(block: list[int], weights: list[float], space: SearchSpace) -> tuple[float, ...]:
    """Each prior group's fraction of a block, by the `weights` of its tensors."""
    sums = [0.0] * space.count
    for index in block:
        sums[space.groups[index]] += max(weights[index], 1e-300)
    return tuple(weight / sum(sums) for weight in sums)


def _lagrange(places: Tensor, count: int) -> Tensor:
    """Weights (..., count) that interpolate values at 0, 1, ... from those nearest to `places`."""
    start = (places.detach().floor() - (_NODES // 2 - 1)).clamp(0, count - _NODES)
    offsets = (places - start).unsqueeze(-1)
    nodes = range(_NODES)
    weights = [reduce(mul, ((offsets - j) / (k - j) for j in nodes if j != k)) for k in nodes]
    index = start.long().unsqueeze(-1) + send(torch.arange(_NODES, device=CPU), places.device)
    return places.new_zeros(*places.shape, count).scatter(-1, index, torch.cat(weights, dim=-1))
