"""Stored rows under other priors and gains, from one kernel for each group of tensors."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..jacobians.products import Weights, grouped_product, kernel, kernel_of_all, self_product
from ..jacobians.rows import Rows
from ..support.memory import require_memory
from .factorise import cholesky, log_det, solve_rows
from .response import STEP_MULTIPLICATIONS, Response, SearchSpace

if TYPE_CHECKING:
    from .gram import GramCovariance


class GramResponse(Response):
    """A record holds, for each group, a row's kernel with the stored rows and with its own kin."""

    def __init__(self, covariance: "GramCovariance", freedom: SearchSpace) -> None:
        self.covariance, self.freedom, gram = covariance, freedom, covariance.curvature
        count, device = gram.kept_rows, covariance.device
        what = f"Tuning {freedom.count} priors separately over {count:,} stored rows"
        cure = "Give prior_precision as a mapping with fewer patterns, or tune on the evidence."
        require_memory(8 * (freedom.count + 6) * count**2, device, what, cure)
        self.kernels = torch.empty(freedom.count, count, count, dtype=torch.float64, device=device)
        for group, (segments, weights) in enumerate(self._by_group(gram.segments)):
            self.kernels[group] = kernel_of_all(segments, weights)
        self.outputs = gram.row_outputs() if freedom.by_output else slice(None)
        self.most_rows = STEP_MULTIPLICATIONS // (2 * count**2)

    def record_bytes(self, width: int) -> int:
        return 8 * self.freedom.count * width * (self.kernels.shape[1] + width)

    def record(self, rows: Rows, width: int) -> Tensor:
        records = []
        for (own, *segments), weights in self._by_group(
            [rows, *self.covariance.curvature.segments]
        ):
            own = own.materialised()
            cross = torch.cat([kernel(own, each, weights) for each in segments], dim=1)
            prior = self_product(own, width, weights)
            records.append(torch.cat([prior, cross.unflatten(0, (-1, width))], dim=2))
        return torch.stack(records, dim=1)

    def log_det_ratio(self, log_factors: Tensor, log_gains: Tensor) -> Tensor:
        _, gramian, ridges = self._system(log_factors, log_gains)
        return log_det(gramian, ridges) - ridges.log().sum()

    def solve(self, log_factors: Tensor, log_gains: Tensor) -> list[Tensor]:
        spreads, gramian, ridges = self._system(log_factors, log_gains)
        return [spreads, cholesky(gramian.detach().clone, ridges.detach()), gramian + ridges.diag()]

    def covariances(self, solved: Sequence[Tensor], records: Tensor, outputs: Tensor) -> Tensor:
        (spreads, factor, matrix), width = solved, records.shape[3]
        summed = (spreads @ records.flatten(0, 1).flatten(2)).unflatten(1, (width, -1))
        prior, cross = summed[..., :width], summed[..., width:]
        whitened = solve_rows(factor, cross.detach().flatten(0, 1))
        alpha = torch.linalg.solve_triangular(factor, whitened, upper=False, left=False)
        alpha = alpha.unflatten(0, (-1, width))
        # These terms are zero, and carry the slopes past the factorisation.
        slope = (cross - cross.detach() - alpha @ (matrix - matrix.detach()) / 2) @ alpha.mT
        covariance = prior - grouped_product(whitened, width) - slope - slope.mT
        # What cancellation leaves is noise of this size, so claim no smaller variance.
        floor = 1e-13 * prior.diagonal(dim1=1, dim2=2) - covariance.diagonal(dim1=1, dim2=2)
        covariance = covariance + floor.clamp(min=0).diag_embed()
        return (covariance / self.covariance.level).unflatten(0, records.shape[:2])

    def _system(self, log_factors: Tensor, log_gains: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each group's factor on W, the kernel R W Rᵀ, and each stored row's ridge."""
        spreads, ridges = (-log_factors).exp(), self.covariance.ridge * (-log_gains).exp()
        gramian = (spreads @ self.kernels.flatten(1)).view(self.kernels.shape[1:])
        return spreads, gramian, ridges[self.outputs].expand(len(gramian))

    def _by_group(self, segments: Sequence[Rows]) -> Iterator[tuple[list[Rows], Weights]]:
        for group in range(self.freedom.count):
            own = [index for index, each in enumerate(self.freedom.groups) if each == group]
            yield (
                [_of_tensors(rows, own) for rows in segments],
                [self.covariance.weights[index] for index in own],
            )


def _of_tensors(rows: Rows, indices: Sequence[int]) -> Rows:
    parts, blocks = [rows.parts[i] for i in indices], [rows.blocks[i] for i in indices]
    return replace(rows, parts=parts, blocks=blocks)
