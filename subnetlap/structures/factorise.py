"""The structures' linear algebra. A matrix plus a diagonal is factorised with no jitter."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import TooLargeError
from ..jacobians.products import Weights, grouped_product, kernel, kernel_of_all
from ..jacobians.rows import Rows
from ..support.forecast import expect_operation, setting_up
from ..support.memory import require_memory

_EPS = torch.finfo(torch.float64).eps
_SMALLEST_PIVOT = 1e-10  # relative to its diagonal entry; below it, ten digits are lost
_EIGEN_WORK = 4  # products of two such matrices, that take as long as its eigenvectors

# The solvers count their workspace in 32 bits: LAPACK's is 2n² + 6n + 1, and NVIDIA confirms a
# limit of about 25,000 for cuSOLVER (NVIDIA/CUDALibrarySamples, report 246).
_LARGEST_ORDER_ON_HOST = 32_766
_LARGEST_ORDER_ON_GPU = 25_000
_WITHOUT_EIGENVECTORS = (
    'Fit a smaller subnet or with structure="kron", or set the prior with Laplace.replace.'
)


class Spectrum(NamedTuple):
    """The eigendecomposition of a symmetric matrix."""

    values: Tensor
    vectors: Tensor  # as columns


def cholesky(make: Callable[[], Tensor], ridge: Tensor | float) -> Tensor:
    """The lower L with L Lᵀ = M + diag(ridge), where `make` returns a new symmetric M each time."""
    matrix = make().T  # column-major, so that LAPACK works in place
    matrix.diagonal().add_(ridge)
    diagonal = matrix.diagonal().clone()
    status = matrix.new_empty((), dtype=torch.int32)
    order = len(matrix)
    expect_operation(f"the factors of a matrix of order {order:,}", order**3 / 6, matrix.device)
    with setting_up():
        torch.linalg.cholesky_ex(matrix, upper=True, out=(matrix, status))
    if bool((status == 0) & (matrix.diagonal().square() > _SMALLEST_PIVOT * diagonal).all()):
        return matrix.T  # row-major, with which solves are quicker
    del matrix
    return _from_root(make(), ridge)


def eigen(matrix: Tensor) -> Spectrum:
    """Decompose a positive semi-definite matrix. Eigenvalues that are only rounding become zero."""
    order = matrix.shape[-1]
    require_decomposable(order, matrix.device)
    what = f"eigenvectors of a matrix of order {order:,}"
    require_memory(3 * matrix.nbytes, matrix.device, f"The {what}", _WITHOUT_EIGENVECTORS)
    expect_operation(f"the {what}", _EIGEN_WORK * order * matrix.numel(), matrix.device)
    with setting_up():
        values, vectors = torch.linalg.eigh(matrix)
    rounding = 4 * _EPS * values.shape[-1] ** 0.5 * values[..., -1:]
    return Spectrum(values * (values > rounding), vectors)


def require_decomposable(order: int, device: torch.device) -> None:
    """Refuse a matrix that is too large for the device's eigensolver."""
    largest = _LARGEST_ORDER_ON_HOST if device.type == "cpu" else _LARGEST_ORDER_ON_GPU
    if order > largest:
        raise TooLargeError(
            f"The eigenvectors of a matrix of order {order:,} are needed, but the solver on "
            f"{device} fails above about {largest:,}, whatever the memory. {_WITHOUT_EIGENVECTORS}"
        )


def whiten(lower: Tensor, rows: Tensor) -> Tensor:
    """rows · L⁻ᵀ, for (n, order) rows and a Cholesky factor L."""
    return torch.linalg.solve_triangular(lower, rows.T, upper=False).T


def solve_whitened(lower: Tensor, whitened: Tensor) -> Tensor:
    """whitened · L⁻¹. After `whiten`, that completes a solve with L Lᵀ."""
    return torch.linalg.solve_triangular(lower, whitened, upper=False, left=False)


def kernel_between(
    rows: Sequence[Rows], other_rows: Sequence[Rows] | None, weights: Weights
) -> Tensor:
    """R diag(weights) R'ᵀ for two sets of rows in segments. Without `other_rows`, R' is R."""
    if other_rows is None:
        return kernel_of_all(rows, weights)
    strips = [torch.cat([kernel(a, b, weights) for b in other_rows], dim=1) for a in rows]
    return strips[0] if len(strips) == 1 else torch.cat(strips)


def sweep_ridges(coordinates: Tensor, values: Tensor, size: int, ridges: Tensor) -> Tensor:
    """The diagonal blocks of C diag(1 / (values + ridge)) Cᵀ: (ridges, n / size, size, size).

    The `coordinates` C (n, len(values)) are rows along the eigenvectors.
    """
    if size > len(ridges) or len(values) * len(ridges) > 2**24:
        return torch.stack([grouped_product(coordinates, size, 1 / (values + r)) for r in ridges])
    variances = 1 / (values[:, None] + ridges)
    step = max(1, 2**19 // (size**2 * len(values)))
    slabs = coordinates.unflatten(0, (-1, size)).split(step)
    swept = [(slab[:, :, None] * slab[:, None]) @ variances for slab in slabs]
    return torch.cat(swept).movedim(3, 0)


def above_rounding(covariances: Tensor, prior: Tensor) -> Tensor:
    """Raise variances that came from subtracting from the `prior`'s to the size of their error."""
    shortfall = 1e-13 * prior.diagonal(dim1=-2, dim2=-1) - covariances.diagonal(dim1=-2, dim2=-1)
    return covariances + shortfall.clamp(min=0).diag_embed()


def _from_root(matrix: Tensor, ridge: Tensor | float) -> Tensor:
    """Where rounding in M rivals the ridge, drop it from a root of M before the two meet."""
    lengths = matrix.diagonal().sqrt()
    lengths = torch.where(lengths > 0, lengths, 1.0)
    values, vectors = eigen(matrix.div_(lengths).div_(lengths[:, None]))
    kept = values > 0
    root = (vectors[:, kept] * values[kept].sqrt()).T * lengths
    ridge_root = (torch.ones_like(lengths) * ridge).sqrt().diag()
    upper = torch.linalg.qr(torch.cat([root, ridge_root]), mode="r").R
    return (upper * upper.diagonal().sign()[:, None]).T
