"""Averaging over a Gaussian: the points that stand for it, and the root that places them."""

import math
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
import torch
from scipy.special import ndtri
from torch import Tensor

from ...support.devices import send
from ...support.randomness import generator

_SOBOL_DIMENSIONS = 21201
_MOST_UNROLLED = 64  # classes, up to which any exported program can be converted to ONNX


@dataclass(frozen=True, eq=False)
class Quadrature:
    """How a Gaussian over the outputs is averaged out. `name` is `predict`'s `link`."""

    dtype: torch.dtype
    name: str = "sobol"
    samples: int | None = None
    seed: int = 0
    may_wait: bool = True  # for a device, to see whether a root needs mending
    may_skip_root: bool = True  # where a covariance's factors can place the points themselves
    kept_points: Tensor | None = None  # a module's, as a traced program cannot make any
    _points: dict[int, Tensor] = field(default_factory=dict, init=False, repr=False)

    def points(self, width: int, device: torch.device) -> Tensor:
        """Standard normal points (width, count). All examples share them, whatever their batch."""
        if self.kept_points is not None:
            return self.kept_points
        if width not in self._points:
            if self.name == "mc":
                points = generator(self.seed).standard_normal((width, self.samples or 1000))
            else:
                points = _sobol_points(width, self.samples or default_points(width))
            self._points[width] = send(torch.from_numpy(points).to(self.dtype), device)
        return self._points[width]


def default_points(width: int) -> int:
    """How many points stand for a Gaussian of this many dimensions."""
    return 512 if width <= 32 else 1024


@lru_cache(maxsize=8)
def _sobol_points(width: int, count: int) -> np.ndarray:
    """(width, count) fixed standard normal points, in mirrored pairs, with unit variance."""
    from scipy.stats import qmc  # slow to import

    half = -(-count // 2)
    if width == 1:
        uniform = (np.arange(half)[:, None] + 0.5) / (2 * half)
    elif width <= _SOBOL_DIMENSIONS:
        sequence = qmc.Sobol(width, seed=np.random.default_rng(0))
        uniform = sequence.random_base2(math.ceil(math.log2(half)))[:half].clip(1e-9, 1 - 1e-9)
    else:
        uniform = np.random.default_rng(0).uniform(1e-9, 1 - 1e-9, (half, width))
    points = ndtri(uniform).T
    if 4 * width <= half:
        points = np.linalg.solve(np.linalg.cholesky(points @ points.T / half), points)
    points /= np.sqrt((points**2).mean(axis=1, keepdims=True))
    return np.concatenate([points, -points], axis=1)


def covariance_root(covariance: Tensor, may_wait: bool = True) -> Tensor:
    """A with A Aᵀ = covariance, for (n, C, C) that may be singular or, in some rows, NaN.

    The diagonal gains 1e-13 of the trace, about what rounding has put there.
    """
    trace = covariance.diagonal(dim1=1, dim2=2).sum(dim=1)
    eye = torch.eye(covariance.shape[1], dtype=covariance.dtype, device=covariance.device)
    if torch.compiler.is_compiling():
        return _traced_root(covariance, eye, (1e-13 * trace + 1e-30)[:, None, None])
    floor = (1e-13 * trace.detach() + 1e-200)[:, None, None]
    if not (may_wait or covariance.is_cpu):
        # Where that floor is too low, raise it in steps. The last passes every eigenvalue.
        fixed = covariance.detach()
        bound = torch.linalg.matrix_norm(fixed, keepdim=True)
        for share in 1e-9, 1e-4, 2.0:
            failed = torch.linalg.cholesky_ex(fixed + floor * eye).info != 0
            floor = torch.where(failed[:, None, None], share * bound + 1e-200, floor)
        return torch.linalg.cholesky_ex(covariance + floor * eye).L
    root, status = torch.linalg.cholesky_ex(covariance + floor * eye)
    broken = status != 0
    if not bool(broken.any()):
        return root
    indefinite = covariance[broken].detach()
    lowest = torch.linalg.eigvalsh(indefinite.nan_to_num(0, 0, 0))[:, :1, None]
    floor = floor.index_put((broken,), 2 * (floor[broken].abs() + lowest.abs()))
    root, status = torch.linalg.cholesky_ex(covariance + floor * eye)
    return root.masked_fill((status != 0)[:, None, None], torch.nan)


def _traced_root(covariance: Tensor, eye: Tensor, floor: Tensor) -> Tensor:
    """`covariance_root` without a branch on any value."""
    is_small = covariance.shape[1] <= _MOST_UNROLLED
    if torch.compiler.is_exporting() and (is_small or torch.onnx.is_in_onnx_export()):
        return _unrolled_cholesky(covariance + floor * eye, floor) * eye.cumsum(dim=0)
    failed = torch.linalg.cholesky_ex(covariance + floor * eye)[1] != 0
    floor = torch.where(failed[:, None, None], 1e4 * floor, floor)
    root, status = torch.linalg.cholesky_ex(covariance + floor * eye)
    return root.masked_fill((status != 0)[:, None, None], torch.nan)


def _unrolled_cholesky(matrix: Tensor, floor: Tensor) -> Tensor:
    """ONNX has no factorisations. A column whose pivot rounding has eaten is left out."""
    columns = []
    for index in range(matrix.shape[1]):
        column = matrix[:, :, index : index + 1]
        pivot = column[:, index : index + 1]
        column = column * (pivot > floor / 2) / pivot.maximum(floor / 2).sqrt()
        matrix = matrix - column * column.mT
        columns.append(column)
    return torch.cat(columns, dim=2)


def logit_root(covariance: Tensor, may_wait: bool = True) -> Tensor:
    """A root of the covariance without the shift common to all logits, which changes nothing."""
    for dim in 1, 2, 1, 2:  # twice, as the rounding in a large shift is itself a shift
        covariance = covariance - covariance.mean(dim=dim, keepdim=True)
    return covariance_root(covariance, may_wait)
