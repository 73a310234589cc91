"""The outputs' covariance as a differentiable function of factors on the prior and of gains.

A response takes a record of each example's rows once, so that a search needs no more of the model.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...jacobians.products import grouped_product
from ...jacobians.rows import Rows
from ...subnet import assemble
from ...support.devices import CPU
from ..base import Covariance
from ..factorise import cholesky, solve_whitened, whiten
from ..noise_groups import by_noise_group

STEP_MULTIPLICATIONS = 10**10  # in the solves for all records, at one step of a search

# From the logarithms of the factors on the prior groups and of the gains, to a scalar.
LogDet = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class SearchSpace:
    """What a search may change: a factor on each prior group, and gains on the curvature."""

    groups: Sequence[int]  # the prior group of each selected tensor, numbered from 0
    by_noise_group: bool  # a gain for each share of the curvature, or else one for all of it
    span: tuple[float, float] = (0.0, 0.0)  # of log(factor / gain), which a table must cover

    @property
    def count(self) -> int:
        """The number of prior groups."""
        return max(self.groups) + 1


class Response(ABC):
    """The outputs' covariances near a posterior, at which all the logarithms are zero."""

    is_exact = True  # if not, it is right only at the posterior itself
    most_rows = 2**62  # that one step of a search can afford

    @abstractmethod
    def record_bytes(self, width: int) -> int:
        """The size of the record for one position of one example."""

    @abstractmethod
    def record(self, rows: Rows, width: int) -> Tensor:
        """The records (examples × positions, ...) of rows with `width` directions at a position."""

    @abstractmethod
    def solve(self, log_factors: Tensor, log_gains: Tensor) -> list[Tensor]:
        """The work that all records have in common. Everything is on the covariance's device."""

    @abstractmethod
    def covariances(self, solved: Sequence[Tensor], records: Tensor, groups: Tensor) -> Tensor:
        """Turn records (examples, positions, ...) into (examples, positions, width, width).

        `groups` (positions,) says which of the gains belongs to each position.
        """


class DenseResponse(Response):
    """Keeps the rows, and factorises the dense precision at each step. It serves any structure."""

    def __init__(self, covariance: Covariance, space: SearchSpace) -> None:
        self.covariance = covariance
        curvature = covariance.curvature
        self.shares = list(by_noise_group(curvature).dense_shares()) if space.by_noise_group else []
        self.ridges = covariance.prior.tensor().to(covariance.device) / covariance.scale
        pairs = zip(curvature.parts, space.groups, strict=True)
        groups = [torch.full((part.count,), group, device=CPU) for part, group in pairs]
        self.prior_groups = assemble(curvature.parts, groups).to(covariance.device)
        self.most_rows = STEP_MULTIPLICATIONS // curvature.size**2

    def record_bytes(self, width: int) -> int:
        return 8 * width * len(self.prior_groups)

    def record(self, rows: Rows, width: int) -> Tensor:
        return rows.matrix64().view(-1, width, len(self.prior_groups))

    def solve(self, log_factors: Tensor, log_gains: Tensor) -> list[Tensor]:
        gains = log_gains.exp()
        ridges = self.ridges * log_factors.exp()[self.prior_groups]
        if not self.shares:
            ridges = ridges / gains
            factor = cholesky(self.covariance.curvature.dense, ridges.detach())
            return [factor, ridges, self.covariance.scale * gains]
        matrix = sum(map(torch.mul, gains, self.shares), gains.new_zeros(()))
        factor = cholesky(matrix.detach().clone, ridges.detach())
        return [factor, ridges, gains.new_full((), self.covariance.scale), matrix]

    def covariances(self, solved: Sequence[Tensor], records: Tensor, groups: Tensor) -> Tensor:
        factor, ridges, scale = solved[:3]
        width = records.shape[2]
        whitened = whiten(factor, records.flatten(0, 2))
        solutions = solve_whitened(factor, whitened).unflatten(0, (-1, width))
        # These terms carry the slope −R Ω⁻¹ dΩ Ω⁻¹ Rᵀ past the factorisation.
        change = solutions * zero_with_slope(ridges)
        if self.shares:
            change = change + solutions @ zero_with_slope(solved[3])
        blocks = grouped_product(whitened, width) - change @ solutions.mT
        return (blocks / scale).unflatten(0, records.shape[:2])


def zero_with_slope(values: Tensor) -> Tensor:
    """Zeros with the gradient of `values`, to attach a known slope to a result with no graph."""
    return values - values.detach()


def log_det_ratio(matrix: Tensor, ridges: Tensor) -> Tensor:
    """log det(matrix + diag(ridges)) − Σ log ridges, differentiable once in both."""
    factor = cholesky(matrix.detach().clone, ridges.detach())
    inverse = torch.cholesky_inverse(factor)
    slope = inverse.diagonal() @ zero_with_slope(ridges) + (inverse * zero_with_slope(matrix)).sum()
    return 2 * factor.diagonal().log().sum() + slope - ridges.log().sum()
