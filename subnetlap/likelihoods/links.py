"""From a Gaussian over logits to class probabilities."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
import torch
from scipy.special import ndtri
from torch import Tensor

from ..support.devices import send
from ..support.randomness import generator

_BLOCK_ELEMENTS = 2**19  # of sampled logits at once on a CPU, to stay in the cache
_SOBOL_DIMENSIONS = 21201


@dataclass(frozen=True, eq=False)
class Quadrature:
    """How a Gaussian over the outputs is averaged out."""

    dtype: torch.dtype
    name: str = "sobol"
    samples: int | None = None
    seed: int = 0
    may_wait: bool = True  # for a device, to see whether a root needs mending

    @cached_property
    def _points(self) -> dict[int, Tensor]:
        return {}

    def points(self, width: int, device: torch.device) -> Tensor:
        """The same for every example, so that no split into batches changes a result."""
        if width not in self._points:
            if self.name == "mc":
                points = generator(self.seed).standard_normal((width, self.samples or 1000))
            else:
                points = sobol_points(width, self.samples or default_points(width))
            self._points[width] = as_points(points, self.dtype, device)
        return self._points[width]


def default_points(width: int) -> int:
    return 512 if width <= 32 else 1024


@lru_cache(maxsize=8)
def sobol_points(width: int, count: int) -> np.ndarray:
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


def as_points(points: np.ndarray, dtype: torch.dtype, device: torch.device) -> Tensor:
    return send(torch.from_numpy(points).to(dtype), device)


def covariance_root(covariance: Tensor, may_wait: bool = True) -> Tensor:
    """A with A Aᵀ = covariance, for (n, C, C) that may be singular or, in some rows, NaN.

    The diagonal gains 1e-13 of the trace, about what rounding has put there.
    """
    size = covariance.diagonal(dim1=1, dim2=2).sum(dim=1)
    eye = torch.eye(covariance.shape[1], dtype=covariance.dtype, device=covariance.device)
    floor = (1e-13 * size.detach() + 1e-200)[:, None, None]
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
    bad = covariance[broken].detach()
    lowest = torch.linalg.eigvalsh(bad.nan_to_num(0, 0, 0))[:, :1, None]
    floor = floor.index_put((broken,), 2 * (floor[broken].abs() + lowest.abs()))
    root, status = torch.linalg.cholesky_ex(covariance + floor * eye)
    return root.masked_fill((status != 0)[:, None, None], torch.nan)


def logit_root(covariance: Tensor, may_wait: bool = True) -> Tensor:
    """A root of the covariance without the shift common to all logits, which changes nothing."""
    for dim in 1, 2, 1, 2:  # twice, as the rounding in a large shift is itself a shift
        covariance = covariance - covariance.mean(dim=dim, keepdim=True)
    return covariance_root(covariance, may_wait)


def average_softmax(
    logits: Tensor, root: Tensor, points: Tensor, entropy: bool = True
) -> tuple[Tensor, Tensor]:
    """log E softmax (n, C) and E entropy (n,) over logits + root · points, in the points' dtype.

    `logits` is (n, C), `root` (n, C, D) and `points` (D, count).
    """
    logits = (logits - logits.amax(dim=1, keepdim=True)).to(points.dtype).unsqueeze(2)
    width, count = logits.shape[1], points.shape[1]
    budget = _BLOCK_ELEMENTS * (1 if logits.is_cpu else 32)
    step = max(1, budget // (width * count))
    log_probs, entropies = [], []
    for centre, spread in zip(logits.split(step), root.to(points.dtype).split(step), strict=True):
        totals, entropy_sum = [], centre.new_zeros(len(centre))
        for some in points.split(max(1, 8 * budget // width), dim=1):
            log_p = (spread @ some).add_(centre).log_softmax(dim=1).clamp(min=-1e30)
            # Scaled by its largest draw, even a hopeless class keeps a finite log-probability.
            peak = log_p.detach().amax(dim=2, keepdim=True)
            scaled = (log_p - peak).exp_()
            totals.append(scaled.sum(dim=2).log() + peak.squeeze(2))
            if entropy:
                entropy_sum = entropy_sum - ((scaled * log_p).sum(dim=2) * peak[..., 0].exp()).sum(
                    1
                )
        log_probs.append(torch.stack(totals).logsumexp(dim=0).log_softmax(dim=1))
        entropies.append(entropy_sum / count)
    return torch.cat(log_probs), torch.cat(entropies)


def probit(logits: Tensor, variances: Tensor) -> Tensor:
    """Log-probabilities by MacKay's approximation, logit by logit. It sees the common shift."""
    return (logits * (1 + math.pi / 8 * variances).rsqrt()).log_softmax(dim=1)


def bridge(logits: Tensor, covariance: Tensor) -> Tensor:
    """Log-probabilities from the Dirichlet of the Laplace bridge (Hobbhahn et al., 2022)."""
    classes, shared = logits.shape[1], covariance.sum(dim=2)
    # The bridge assumes logits that sum to zero, so condition on that.
    gain = shared / shared.sum(dim=1, keepdim=True).clamp(min=1e-300)
    centred = logits - gain * logits.sum(dim=1, keepdim=True)
    variances = (covariance.diagonal(dim1=1, dim2=2) - gain * shared).clamp(min=1e-300)
    log_odds = centred + (-centred).logsumexp(dim=1, keepdim=True) - 2 * math.log(classes)
    log_alpha = log_odds.logaddexp(torch.full_like(log_odds, 1 - 2 / classes).log())
    return (log_alpha - variances.log()).log_softmax(dim=1)


def entropy_of(log_probs: Tensor) -> Tensor:
    """Over the last axis, in nats."""
    return -(log_probs.exp() * log_probs.clamp(min=-1e30)).sum(dim=-1)
