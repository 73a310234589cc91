"""Greedy choice of columns by their gain in predictive variance.

With curvature rows A, target rows J and a unit prior, adding weight j to the set S gains
‖J_j − J_S a‖² / (Ω_jj − Ω_jS a), for Ω = AᵀA + I and a = Ω_SS⁻¹ Ω_Sj. Here both matrices are
updated in place, as in Gram–Schmidt, so that the gain is always ‖J_j‖² / (1 + ‖A_j‖²) in what is
left of them. Nothing of size candidates × candidates or candidates × S is ever stored.
"""

import numpy as np
import torch
from torch import Tensor

from ..support.devices import CPU, convert_like, to_float64
from .progress import Step

_SHORTLIST = (48, 384)  # bounds; its square is the cost of a round's exact steps
_SHORTLIST_PER_PICK = 6
_LEAST_ROUNDS = 24  # each round reads both matrices, so rounds are few and take many weights
_MOST_PER_ROUND = 128


def greedy_columns(curvature: Tensor, target: Tensor, count: int, step: Step) -> np.ndarray:
    """Choose `count` candidates from Aᵀ (candidates, n) and Jᵀ (candidates, m), ruining both."""
    taken = np.zeros(len(curvature), dtype=bool)
    per_round = int(np.clip(count // _LEAST_ROUNDS, 1, _MOST_PER_ROUND))
    width = int(np.clip(_SHORTLIST_PER_PICK * per_round, *_SHORTLIST))
    left = count
    while left > 0:
        gains = target.norm(dim=1).square() / (1 + curvature.norm(dim=1).square())
        order = np.argsort(np.where(taken, 1, -gains.to(CPU).numpy()), kind="stable")
        untaken = len(taken) - (count - left)
        shortlist = order[: min(width, untaken)]
        to_pick = left if untaken <= width else min(left, per_round)
        rows = torch.from_numpy(shortlist).to(curvature.device)
        picks = _within(curvature[rows], target[rows], to_pick)
        taken[shortlist[picks]] = True
        step(len(picks))
        left -= len(picks)
        if left:
            _condition(curvature, target, rows[picks])
    return np.flatnonzero(taken)


def _within(curvature: Tensor, target: Tensor, count: int) -> list[int]:
    """Exact greedy steps among a few candidates, by a pivoted Cholesky on their small matrices."""
    precision = _gram_on_host(curvature)
    overlap = _gram_on_host(target)
    precision.diagonal().add_(1)
    picks: list[int] = []
    for _ in range(count):
        gains = overlap.diagonal() / precision.diagonal().clamp(min=1)
        gains[picks] = -torch.inf
        best = int(gains.argmax())
        picks.append(best)
        column = precision[best].clone()
        slope = column / column[best].clamp(min=1)
        shared = overlap[best] - overlap[best, best] / 2 * slope
        overlap.addr_(slope, shared, alpha=-1).addr_(shared, slope, alpha=-1)
        precision.addr_(slope, column, alpha=-1)
    return picks


def _gram_on_host(rows: Tensor) -> Tensor:
    rows = to_float64(rows)
    return (rows @ rows.T).to(CPU)


def _condition(curvature: Tensor, target: Tensor, picks: Tensor) -> None:
    """With B the picked columns of A: J loses J_B (I + BᵀB)⁻¹ BᵀA, and A becomes (I + BBᵀ)^−½ A."""
    block = to_float64(curvature[picks])
    values, vectors = torch.linalg.eigh(block @ block.T)
    grown = (1 + values.clamp(min=0))[:, None]
    basis = vectors.T @ block
    overlaps = curvature @ convert_like(basis, curvature).T
    explained = vectors.T @ to_float64(target[picks]) / grown
    target.addmm_(overlaps, convert_like(explained, target), alpha=-1)
    curvature.addmm_(overlaps, convert_like(basis / (grown + grown.sqrt()), curvature), alpha=-1)
