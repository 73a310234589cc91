"""A layer's variances 1 / (left ⊗ right + ridge), as a short sum of outer products.

Under one outer product of variances, the product of two rows δ ⊗ a parts into one of their
cotangents and one of their inputs. So a few dozen terms replace a sum over all the layer's weights.
"""

import numpy as np
import torch
from torch import Tensor

from ...support.devices import CPU, send


def separated(
    left: Tensor, right: Tensor, ridge: float, tolerance: float
) -> tuple[Tensor, Tensor] | None:
    """U (terms, m) and V (terms, n) with UᵀV = 1 / (left ⊗ right + ridge), for (m,) and (n,).

    Each entry is right to within the relative `tolerance`. None says that the terms would hold more
    numbers than the matrix. This is Gaussian elimination on a Cauchy matrix: after each pivot, the
    relative error is an outer product too, and is known exactly.
    """
    lefts = left.to(CPU).numpy()
    rights = right.to(CPU).numpy()
    left_error = np.ones_like(lefts)
    right_error = np.ones_like(rights)
    left_pivot = 0.0
    right_pivot = rights.max()
    terms = []
    for step in range(len(lefts) * len(rights) // (len(lefts) + len(rights))):
        column = left_error / (lefts * right_pivot + ridge)
        row = right_error / (left_pivot * rights + ridge)
        terms.append(np.concatenate([column * (left_pivot * right_pivot + ridge), row]))
        left_error = column * (left_pivot - lefts)
        right_error = row * (rights - right_pivot) * ridge
        largest = np.abs(left_error).max()
        if largest * np.abs(right_error).max() <= tolerance:
            table = send(torch.from_numpy(np.stack(terms)), left.device)
            return table[:, : len(lefts)], table[:, len(lefts) :]
        left_error /= largest
        right_error *= largest
        if step % 2:
            left_pivot = lefts[np.abs(left_error).argmax()]
            right_pivot = _partner(left_pivot, lefts.max(), rights.max(), ridge)
        else:
            right_pivot = rights[np.abs(right_error).argmax()]
            left_pivot = _partner(right_pivot, rights.max(), lefts.max(), ridge)
    return None


def _partner(pivot: float, own_largest: float, other_largest: float, ridge: float) -> float:
    """The other side's pivot under which no entry's error grows, so that no digits cancel."""
    return other_largest * (1 - pivot / own_largest) / (1 + pivot * other_largest / ridge)
