"""The outputs' covariance as a differentiable function of factors on the prior and the curvature.

A response takes a record of each example's rows once, so that a search needs no more of the model.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import mul
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..jacobians.products import grouped_product
from ..jacobians.rows import Rows
from ..subnet import assemble
from ..support.devices import CPU, send
from .factorise import cholesky

if TYPE_CHECKING:
    from .base import Covariance

STEP_MULTIPLICATIONS = 10**10  # in the solves for all records, at one step of a search
_RIDGE_STEP = math.log(10) / 3
_NODES = 6  # ridges that one interpolation reads; it is then right to a thousandth
_DENSE_WEIGHTS = 1024  # up to which a dense response stands in for a table that would be inexact


@dataclass(frozen=True)
class SearchSpace:
    """What a search may change: a factor on each group's prior, and gains on the curvature."""

    groups: Sequence[int]  # of each selected tensor, numbered from 0
    by_output: bool  # a gain for each output that the curvature keeps apart, or else one for all
    span: tuple[float, float]  # holds the logarithm of any factor over any gain

    @property
    def count(self) -> int:
        return max(self.groups) + 1


class Response(ABC):
    """Around a posterior, at which all the logarithms are zero."""

    is_exact = True  # if not, it is right only at the posterior itself
    most_rows = 2**62  # that one step of a search can afford

    @abstractmethod
    def record_bytes(self, width: int) -> int:
        """For one position of one example."""

    @abstractmethod
    def record(self, rows: Rows, width: int) -> Tensor:
        """(examples × positions, ...), for rows that hold `width` directions at each position."""

    @abstractmethod
    def solve(self, log_factors: Tensor, log_gains: Tensor) -> list[Tensor]:
        """What all records share, on the posterior's device, from (groups,) and (gains,)."""

    @abstractmethod
    def covariances(self, solved: Sequence[Tensor], records: Tensor, outputs: Tensor) -> Tensor:
        """(examples, positions, ...) -> (examples, positions, width, width) in float64.

        `outputs` (positions,) says which of the gains belongs to each position.
        """


class DenseResponse(Response):
    """Keeps the rows, and factorises the dense precision at each step. It serves any structure."""

    def __init__(self, covariance: "Covariance[Any]", freedom: SearchSpace) -> None:
        self.covariance, curvature = covariance, covariance.curvature
        self.shares = curvature.dense_shares() if freedom.by_output else []
        self.prior = covariance.prior.tensor().to(covariance.device) / covariance.scale
        pairs = zip(curvature.parts, freedom.groups, strict=True)
        groups = [torch.full((part.count,), group, device=CPU) for part, group in pairs]
        self.groups = assemble(curvature.parts, groups).to(covariance.device)
        self.most_rows = STEP_MULTIPLICATIONS // curvature.size**2

    def record_bytes(self, width: int) -> int:
        return 8 * width * len(self.groups)

    def record(self, rows: Rows, width: int) -> Tensor:
        return rows.matrix64().view(-1, width, len(self.groups))

    def solve(self, log_factors: Tensor, log_gains: Tensor) -> list[Tensor]:
        gains, ridges = log_gains.exp(), self.prior * log_factors.exp()[self.groups]
        if not self.shares:
            ridges = ridges / gains
            factor = cholesky(self.covariance.curvature.dense, ridges.detach())
            return [factor, ridges, self.covariance.scale * gains]
        terms = (gain * share for gain, share in zip(gains, self.shares, strict=True))
        matrix = sum(terms, gains.new_zeros(()))
        factor = cholesky(matrix.detach().clone, ridges.detach())
        return [factor, ridges, gains.new_full((), self.covariance.scale), matrix]

    def covariances(self, solved: Sequence[Tensor], records: Tensor, outputs: Tensor) -> Tensor:
        (factor, ridges, scale, *matrix), width = solved, records.shape[2]
        whitened = torch.linalg.solve_triangular(factor, records.flatten(0, 2).T, upper=False).T
        pulled = torch.linalg.solve_triangular(factor, whitened, upper=False, left=False)
        # These terms are zero, and carry the slope −R Ω⁻¹ dΩ Ω⁻¹ Rᵀ past the factorisation.
        change = pulled * (ridges - ridges.detach())
        if matrix:
            change = change + pulled @ (matrix[0] - matrix[0].detach())
        slope = change.unflatten(0, (-1, width)) @ pulled.unflatten(0, (-1, width)).mT
        return ((grouped_product(whitened, width) - slope) / scale).unflatten(0, records.shape[:2])


class TableResponse(Response):
    """For independent blocks, whose shares of the covariance add up: a table of each over ridges.

    Three things make it inexact. A block whose tensors are in several groups takes one factor, a
    mean of theirs. An output takes its own gain for that of the whole curvature. And a `compact`
    table holds only variances, which rescale the posterior's own covariance.
    """

    def __init__(self, covariance: "Covariance[Any]", freedom: SearchSpace, compact: bool) -> None:
        self.covariance, self.compact = covariance, compact
        mixed = _mixes_groups(covariance, freedom)
        self.is_exact = not (compact or mixed or freedom.by_output)
        weights = (
            covariance.effective_parameters().tolist() if mixed else [1.0] * len(freedom.groups)
        )
        mixtures = [_mixture(block, weights, freedom) for block in covariance.blocks]
        distinct = list(dict.fromkeys(mixtures))  # blocks that move together share a table
        self.tables = [distinct.index(mixture) for mixture in mixtures]
        self.mixtures = torch.tensor(distinct, dtype=torch.float64, device=covariance.device)
        low, high = (end / _RIDGE_STEP for end in freedom.span)
        self.first, last = math.floor(low) - _NODES // 2, math.ceil(high) + _NODES // 2
        steps = torch.arange(self.first, last + 1, dtype=torch.float64, device=covariance.device)
        self.factors = (_RIDGE_STEP * steps).exp()

    def record_bytes(self, width: int) -> int:
        cells = len(self.mixtures) * len(self.factors)
        return 4 * width * (cells + width if self.compact else cells * width)

    def record(self, rows: Rows, width: int) -> Tensor:
        operator, group = self.covariance, 1 if self.compact else width
        shape = (len(rows) // width, len(self.mixtures), len(self.factors), width * group)
        table = torch.zeros(shape, dtype=torch.float32, device=operator.device)
        # A share goes as 1 / ridge to a power from 0 to 1, so this levels it for interpolation.
        tilt = self.factors.sqrt()[:, None] / operator.scale
        shares = operator.sweep_by_block(rows, group, operator.ridge * self.factors)
        for index, share in zip(self.tables, shares, strict=True):
            table[:, index] += share.reshape(shape[2], shape[0], -1).transpose(0, 1) * tilt
        if not self.compact:
            return table.flatten(1, 2)
        covariance = operator.diagonal_blocks(rows, width)
        inverse = covariance.diagonal(dim1=1, dim2=2).clamp(min=1e-300).rsqrt()
        correlation = covariance * inverse[:, None] * inverse[..., None]
        return torch.cat([table.flatten(1, 2), correlation.float()], dim=1)

    def solve(self, log_factors: Tensor, log_gains: Tensor) -> list[Tensor]:
        """The weights of the table's cells for each gain, (gains, cells)."""
        logs = -(self.mixtures @ (-log_factors).exp()).log() - log_gains[:, None]
        weights = _lagrange(logs / _RIDGE_STEP - self.first, len(self.factors))
        return [(weights * (-logs / 2 - log_gains[:, None]).exp().unsqueeze(2)).flatten(1)]

    def covariances(self, solved: Sequence[Tensor], records: Tensor, outputs: Tensor) -> Tensor:
        weights = solved[0][outputs].float().unsqueeze(1)
        cells = weights.shape[2]
        summed = (weights @ records[:, :, :cells]).double()
        if not self.compact:
            return summed.view(*records.shape[:2], -1, math.isqrt(records.shape[3]))
        deviations = summed.clamp(min=1e-300).sqrt()
        return deviations * deviations.mT * records[:, :, cells:]


def block_response(
    covariance: "Covariance[Any]", freedom: SearchSpace, width: int, room: int
) -> Response:
    """For a posterior that has `blocks` and `sweep_by_block`."""
    table = TableResponse(covariance, freedom, compact=False)
    too_large = width > 2 and table.record_bytes(width) > room
    if (too_large or not table.is_exact) and covariance.curvature.size <= _DENSE_WEIGHTS:
        return DenseResponse(covariance, freedom)
    return TableResponse(covariance, freedom, compact=True) if too_large else table


def _mixes_groups(covariance: "Covariance[Any]", freedom: SearchSpace) -> bool:
    return any(len({freedom.groups[index] for index in block}) > 1 for block in covariance.blocks)


def _mixture(
    block: Sequence[int], weights: Sequence[float], freedom: SearchSpace
) -> tuple[float, ...]:
    """Each group's share of a block, by the `weights` of its tensors."""
    sums = [0.0] * freedom.count
    for index in block:
        sums[freedom.groups[index]] += max(weights[index], 1e-300)
    return tuple(each / sum(sums) for each in sums)


def _lagrange(places: Tensor, count: int) -> Tensor:
    """(...) -> (..., count): weights that interpolate values at 0, 1, ... from the nearest ones."""
    start = (places.detach().floor() - (_NODES // 2 - 1)).clamp(0, count - _NODES)
    nodes, offsets = range(_NODES), (places - start).unsqueeze(-1)
    weights = [reduce(mul, ((offsets - j) / (k - j) for j in nodes if j != k)) for k in nodes]
    index = start.long().unsqueeze(-1) + send(torch.arange(_NODES, device=CPU), places.device)
    return places.new_zeros(*places.shape, count).scatter(-1, index, torch.cat(weights, dim=-1))
