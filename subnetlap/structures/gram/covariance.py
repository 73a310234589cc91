"""Woodbury's identity: level · Ω⁻¹ = W − W Rᵀ (K + ridge)⁻¹ R W, for the Gramian K = R W Rᵀ."""

import math
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from ...jacobians.products import Weights, grouped_product, kernel_of_all, self_product
from ...jacobians.rows import Rows
from ...support.devices import CPU
from ..base import Covariance
from ..factorise import (
    Spectrum,
    above_rounding,
    cholesky,
    eigen,
    kernel_between,
    require_decomposable,
    solve_whitened,
    sweep_ridges,
    whiten,
)
from .stored import StoredRows

# Woodbury subtracts from the prior's variance. Where less than this fraction is left, too many
# digits have cancelled, and the result is computed again as a sum of squares.
_CANCELLED = 1e-6
_RESIDUAL_ELEMENTS = 2**23


class GramCovariance(Covariance):
    """Solves with the Gramian of the stored rows, whose order is their number."""

    curvature: StoredRows
    scale_free = ("spectrum", "gramian")

    @cached_property
    def weights(self) -> Weights:
        """W, as the products of rows take it."""
        return self.relative_variances.on(self.device)

    @cached_property
    def gramian(self) -> Tensor:
        """K = R W Rᵀ."""
        return kernel_of_all(self.curvature.segments, self.weights)

    @cached_property
    def factor(self) -> Tensor:
        """The lower L with L Lᵀ = K + ridge · I."""
        return cholesky(self.gramian.clone, self.ridge)

    @cached_property
    def spectrum(self) -> Spectrum:
        """The eigendecomposition of K."""
        require_decomposable(self.curvature.kept_rows, self.device)
        return eigen(self.gramian)

    def _matmul(self, vectors: Tensor) -> Tensor:
        relative_variances = self.deviations.square()
        solved = torch.zeros_like(vectors)
        for _ in range(3):  # Woodbury cancels under a weak prior, so solve again for what is left
            left = vectors - self._precision_matmul(solved)
            coefficients = self._solve(self.curvature.rows_matmul(left * relative_variances))
            residual = left - self.curvature.combine(coefficients)
            solved = solved + residual * relative_variances / self.level
        return solved

    def _precision_matmul(self, vectors: Tensor) -> Tensor:
        of_data = self.curvature.combine(self.curvature.rows_matmul(vectors))
        return self.scale * of_data + self.level * vectors / self.deviations.square()

    def _root_matmul(self, vectors: Tensor) -> Tensor:
        # The symmetric root, I − Rᵀ g(K) R in whitened weights, with g written so as not to cancel.
        values, axes = self.spectrum
        root = (1 + values / self.ridge).sqrt()
        shrinkage = (values > 0) / (self.ridge * root * (1 + root))
        draws = vectors * self.deviations
        coefficients = ((self.curvature.rows_matmul(draws) @ axes) * shrinkage) @ axes.T
        removed = self.curvature.combine(coefficients) * self.deviations.square()
        return (draws - removed) / math.sqrt(self.level)

    def eigenvalues(self) -> tuple[Tensor, Tensor]:
        return self.spectrum.values, torch.ones_like(self.spectrum.values)

    def log_det_ratio(self) -> float:
        return 2 * float((self.factor.diagonal() / math.sqrt(self.ridge)).log().sum())

    def effective_parameters(self) -> Tensor:
        inverse = torch.cholesky_inverse(self.factor)
        traces = []
        for index, weight in enumerate(self.weights):
            segments = [rows.of_tensor(index) for rows in self.curvature.segments]
            traces.append((inverse * kernel_of_all(segments, [weight])).sum())
        return torch.stack(traces).to(CPU)

    @property
    def row_bytes(self) -> int:
        return 40 * self.curvature.kept_rows

    def between(self, rows: Sequence[Rows], other_rows: Sequence[Rows] | None = None) -> Tensor:
        segments = [*rows, *(other_rows or ())]
        count = sum(map(len, rows))
        whitened = torch.cat([self._whiten(segment) for segment in segments])
        prior = kernel_between(rows, other_rows, self.weights)
        if other_rows is None:
            right = slice(None)
            variances = prior.diagonal().view(-1, 1, 1)
        else:
            right = slice(count, None)
            variances = torch.cat([self_product(segment, 1, self.weights) for segment in segments])
        if not _has_cancelled(variances - grouped_product(whitened, 1), variances).any():
            return (prior - whitened[:count] @ whitened[right].T) / self.level
        pieces = whitened.split([len(segment) for segment in segments])
        root = torch.cat(list(map(self._root, segments, pieces)))
        return root[:count] @ root[right].T / self.level

    def diagonal_blocks(self, rows: Rows, size: int) -> Tensor:
        whitened = self._whiten(rows)
        prior = self_product(rows, size, self.weights)
        blocks = prior - grouped_product(whitened, size)
        suspects = _has_cancelled(blocks, prior).view(rows.examples, -1).any(dim=1).nonzero()[:, 0]
        if len(suspects):
            blocks = blocks.view(rows.examples, -1, size, size).clone()
            whitened = whitened.unflatten(0, (rows.examples, -1))
            rows = rows.materialised()
            step = max(1, _RESIDUAL_ELEMENTS // (rows.directions * self.curvature.size))
            for examples in suspects.split(step):
                selected = rows.select(examples.to(rows.device))
                root = self._root(selected, whitened[examples].flatten(0, 1))
                blocks[examples] = grouped_product(root, size).unflatten(0, (len(examples), -1))
        return blocks.view(-1, size, size) / self.level

    def sweep(self, rows: Rows, size: int, ridges: Tensor) -> Tensor:
        prior = self_product(rows, size, self.weights)
        values, axes = self.spectrum
        swept = prior - sweep_ridges(self._cross(rows) @ axes, values, size, ridges)
        return above_rounding(swept, prior) / ridges[:, None, None, None]

    def _cross(self, rows: Rows) -> Tensor:
        return kernel_between([rows], self.curvature.segments, self.weights)

    def _whiten(self, rows: Rows) -> Tensor:
        return whiten(self.factor, self._cross(rows))

    def _solve(self, vectors: Tensor) -> Tensor:
        return solve_whitened(self.factor, whiten(self.factor, vectors))

    def _root(self, rows: Rows, whitened: Tensor) -> Tensor:
        """The residual of a ridge regression of `rows` on R; errors in it enter only squared."""
        stored = self.curvature
        coefficients = solve_whitened(self.factor, whitened)
        residual = rows.matrix64().flatten(0, 1) - stored.combine(coefficients)
        # Where R has dependent rows, rounding in K divided by the ridge is left in the
        # coefficients. One step of refinement removes it, as the residual does not pass through K.
        slope = stored.rows_matmul(residual * self.deviations.square()) - self.ridge * coefficients
        step = self._solve(slope)
        residual = (residual - stored.combine(step)) * self.deviations
        return torch.cat([residual, math.sqrt(self.ridge) * (coefficients + step)], dim=1)


def _has_cancelled(blocks: Tensor, prior: Tensor) -> Tensor:
    return blocks.diagonal(dim1=1, dim2=2) < _CANCELLED * prior.diagonal(dim1=1, dim2=2)
