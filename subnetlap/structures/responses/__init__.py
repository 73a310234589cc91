"""How a covariance responds to other priors and gains, for a search by gradient.

Any structure gets a dense response and a log-determinant that is factorised anew at each step.
The structures that have something quicker are listed here, so none has to know about tuning.
"""

from functools import partial

import torch
from torch import Tensor

from ...support.devices import CPU
from ..base import BlockCovariance, Covariance
from ..diag import DiagCovariance
from ..gram import GramCovariance
from ..kron.covariance import KronCovariance
from ..noise_groups import by_noise_group
from .base import DenseResponse, LogDet, Response, SearchSpace, zero_with_slope
from .gram import GramResponse
from .kron import kron_log_det
from .table import TableResponse

__all__ = ["Response", "SearchSpace", "log_det_near", "response_of"]

_KERNELS_BYTES = 2**28  # up to which the log-determinant keeps a kernel for each prior group
_DENSE_WEIGHTS = 1024  # up to which a dense response stands in for a table that would be inexact


def response_of(covariance: Covariance, space: SearchSpace, width: int, room: int) -> Response:
    """The response for `width` outputs at a position, whose record should take `room` bytes."""
    if isinstance(covariance, GramCovariance):
        return GramResponse(covariance, space)
    if not isinstance(covariance, BlockCovariance):
        return DenseResponse(covariance, space)
    table = TableResponse(covariance, space, compact=False)
    too_large = width > 2 and table.record_bytes(width) > room
    if (too_large or not table.is_exact) and covariance.curvature.size <= _DENSE_WEIGHTS:
        return DenseResponse(covariance, space)
    return TableResponse(covariance, space, compact=True) if too_large else table


def log_det_near(covariance: Covariance, space: SearchSpace) -> LogDet:
    """`log_det_ratio` as a function that is differentiable once, on the covariance's device.

    With a gain for each noise group it may be an upper bound, which is exact at zero.
    """
    if isinstance(covariance, KronCovariance):
        return kron_log_det(covariance, space)
    kernels_bytes = 8 * space.count * covariance.curvature.kept_rows**2
    if isinstance(covariance, GramCovariance) and kernels_bytes <= _KERNELS_BYTES:
        return GramResponse(covariance, space).log_det_ratio
    return partial(_factorised_anew, covariance, space)


def _factorised_anew(
    covariance: Covariance, space: SearchSpace, log_factors: Tensor, log_gains: Tensor
) -> Tensor:
    curvature = covariance.curvature
    log_factors = log_factors[list(space.groups)].to(CPU)
    log_gains = log_gains.to(CPU)
    if space.by_noise_group:
        curvature = by_noise_group(curvature).reweighted(log_gains.detach().exp())
    else:
        log_factors = log_factors - log_gains
    prior = covariance.prior.scaled(log_factors.detach().exp())
    moved = curvature.covariance(covariance.scale, prior)
    value = moved.log_det_ratio() - moved.effective_parameters() @ zero_with_slope(log_factors)
    if space.by_noise_group:
        value = value + _slopes_in_gains(moved).to(CPU) @ zero_with_slope(log_gains)
    return value.to(covariance.device)


def _slopes_in_gains(covariance: Covariance) -> Tensor:
    """The trace of Ω⁻¹ · scale · share, for each noise group."""
    if isinstance(covariance, GramCovariance):
        leverages = 1 - covariance.ridge * torch.cholesky_inverse(covariance.factor).diagonal()
        sums = leverages.new_zeros(covariance.curvature.noise_groups)
        return sums.index_add_(0, covariance.curvature.row_groups(), leverages)
    if isinstance(covariance, DiagCovariance):
        traces = [share.values @ covariance.variances for share in covariance.curvature.shares]
    else:
        inverse = covariance.dense()
        shares = by_noise_group(covariance.curvature).dense_shares()
        traces = [(inverse * share).sum() for share in shares]
    return covariance.scale * torch.stack(traces)
