"""Stored rows under other priors and gains, from one kernel for each prior group."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ...jacobians.products import Weights, grouped_product, kernel_of_all, self_product
from ...jacobians.rows import Rows
from ...support.memory import require_memory
from ..factorise import above_rounding, cholesky, kernel_between, solve_whitened, whiten
from ..gram import GramCovariance
from .base import STEP_MULTIPLICATIONS, Response, SearchSpace, log_det_ratio, zero_with_slope


class GramResponse(Response):
    """A record holds each prior group's kernel of a position's rows with themselves and with R."""

    def __init__(self, covariance: GramCovariance, space: SearchSpace) -> None:
        self.covariance = covariance
        self.space = space
        stored = covariance.curvature
        count = stored.kept_rows
        what = f"Tuning {space.count} priors separately over {count:,} stored rows"
        cure = "Give prior_precision as a mapping with fewer patterns, or tune on the evidence."
        require_memory(8 * (space.count + 6) * count**2, stored.device, what, cure)
        shape = (space.count, count, count)
        self.kernels = torch.empty(shape, dtype=torch.float64, device=stored.device)
        for group, (segments, weights) in enumerate(self._by_prior_group(stored.segments)):
            self.kernels[group] = kernel_of_all(segments, weights)
        self.row_groups = stored.row_groups() if space.by_noise_group else slice(None)
        self.most_rows = STEP_MULTIPLICATIONS // (2 * count**2)

    def record_bytes(self, width: int) -> int:
        return 8 * self.space.count * width * (self.kernels.shape[1] + width)

    def record(self, rows: Rows, width: int) -> Tensor:
        records = []
        for segments, weights in self._by_prior_group([rows, *self.covariance.curvature.segments]):
            new_rows = segments[0].materialised()
            cross = kernel_between([new_rows], segments[1:], weights).unflatten(0, (-1, width))
            records.append(torch.cat([self_product(new_rows, width, weights), cross], dim=2))
        return torch.stack(records, dim=1)

    def log_det_ratio(self, log_factors: Tensor, log_gains: Tensor) -> Tensor:
        """The `LogDet` of these rows."""
        return log_det_ratio(*self._system(log_factors, log_gains))

    def solve(self, log_factors: Tensor, log_gains: Tensor) -> list[Tensor]:
        gramian, ridges = self._system(log_factors, log_gains)
        factor = cholesky(gramian.detach().clone, ridges.detach())
        return [(-log_factors).exp(), factor, gramian + ridges.diag()]

    def covariances(self, solved: Sequence[Tensor], records: Tensor, groups: Tensor) -> Tensor:
        variance_factors, factor, matrix = solved
        width = records.shape[3]
        summed = (variance_factors @ records.flatten(0, 1).flatten(2)).unflatten(1, (width, -1))
        prior, cross = summed.tensor_split([width], dim=2)
        whitened = whiten(factor, cross.detach().flatten(0, 1))
        solutions = solve_whitened(factor, whitened).unflatten(0, (-1, width))
        # These terms carry the slopes past the factorisation.
        slope = (zero_with_slope(cross) - solutions @ zero_with_slope(matrix) / 2) @ solutions.mT
        blocks = above_rounding(prior - grouped_product(whitened, width) - slope - slope.mT, prior)
        return (blocks / self.covariance.level).unflatten(0, records.shape[:2])

    def _system(self, log_factors: Tensor, log_gains: Tensor) -> tuple[Tensor, Tensor]:
        """The Gramian R W Rᵀ, and each stored row's ridge."""
        gramian = ((-log_factors).exp() @ self.kernels.flatten(1)).view(self.kernels.shape[1:])
        ridges = self.covariance.ridge * (-log_gains).exp()
        return gramian, ridges[self.row_groups].expand(len(gramian))

    def _by_prior_group(self, segments: Sequence[Rows]) -> Iterator[tuple[list[Rows], Weights]]:
        for group in range(self.space.count):
            indices = [index for index, each in enumerate(self.space.groups) if each == group]
            weights = [self.covariance.weights[index] for index in indices]
            yield [rows.of_tensors(*indices) for rows in segments], weights
