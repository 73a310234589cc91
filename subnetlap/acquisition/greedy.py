"""Greedy conditioning of a Gaussian on noisy measurements. No weight appears here."""

import torch
from torch import Tensor

from ..support.forecast import paced


def greedy_picks(among: Tensor, cross: Tensor, size: int, count: int) -> Tensor:
    """(count,) distinct candidates, each of which removes the most of the targets' variance left.

    A candidate is `size` consecutive measurements, whose noise is independent with variance 1.

    Args:
        among: the covariance of all the candidates' measurements without their noise, (m, m).
        cross: their covariance with the targets, (m, targets). It is overwritten.
    """
    candidates = len(among) // size
    noise = torch.eye(size, dtype=among.dtype, device=among.device)
    among = among.reshape(candidates, size, -1)
    by_candidate = cross.view(candidates, size, -1)
    own = among.unflatten(2, (candidates, size)).diagonal(dim1=0, dim2=2).movedim(2, 0) + noise
    # The picks have lowered `among` by explainedᵀ · explained, as in a Cholesky factorisation.
    explained = among.new_zeros(count * size, candidates, size)
    is_picked = torch.zeros(candidates, dtype=torch.bool, device=among.device)
    picks = []
    for step in paced(range(count), "picks"):
        whiteners = _inverse_roots(own)
        gains = (whiteners @ _outer_products(by_candidate) * whiteners).sum(dim=(1, 2))
        pick = gains.masked_fill_(is_picked, -1).argmax(dim=0, keepdim=True)
        is_picked.index_fill_(0, pick, True)
        picks.append(pick)

        earlier = explained[: step * size]
        left = among[pick][0] - earlier[:, pick][:, 0].T @ earlier.flatten(1)
        whitener = whiteners[pick][0]
        with_candidates = whitener @ left
        with_targets = whitener @ by_candidate[pick][0]
        cross.addmm_(with_candidates.T, with_targets, alpha=-1)
        blocks = with_candidates.view(size, candidates, size)
        own -= _outer_products(blocks.permute(1, 2, 0))
        explained[step * size : (step + 1) * size] = blocks
    return torch.cat(picks)


def _outer_products(blocks: Tensor) -> Tensor:
    """B Bᵀ for each of the blocks (n, size, columns)."""
    if blocks.shape[1] == 1:  # several times as quick as a batch of tiny products
        return torch.linalg.vector_norm(blocks, dim=2, keepdim=True).square_()
    return blocks @ blocks.mT


def _inverse_roots(covariances: Tensor) -> Tensor:
    """W with WᵀW the inverse of each covariance (n, size, size), which includes a unit noise.

    Under a weak prior, rounding can leave less than that noise, so it is put back.
    """
    if covariances.shape[1] == 1:
        return covariances.clamp(min=1).rsqrt_()
    values, vectors = torch.linalg.eigh(covariances)
    return vectors.mT * values.clamp(min=1).rsqrt_().unsqueeze(2)
