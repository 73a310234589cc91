"""Counting and ranking weights, with no table that has an entry for each."""

import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Sequence
from fractions import Fraction

import numpy as np
from torch import Tensor

from ..errors import SubnetlapError
from ..support.devices import CPU, require_values

_SHORT = 2**18  # scores that stay in the cache

# Gives the scores of all weights in order, in pieces, each time that it is called.
ScoreSource = Callable[[], Iterable[np.ndarray]]


def check_size(n: object) -> None:
    """Refuse a size that is neither a count nor a fraction."""
    count = isinstance(n, numbers.Integral) and not isinstance(n, bool) and int(n) >= 1
    if not count and not (isinstance(n, float | np.floating) and 0 < n <= 1):
        raise SubnetlapError(
            f"The subnet's size must be an int of at least 1, or a fraction in (0, 1]; got {n!r}."
        )


def to_count(n: int | float, total: int) -> int:
    """Turn a size into a count out of `total`. A fraction rounds halves up, to at least one."""
    check_size(n)
    if not isinstance(n, numbers.Integral):
        return max(1, math.floor(Fraction(str(n)) * total + Fraction(1, 2)))
    if int(n) > total:
        raise SubnetlapError(
            f"{n} weights were asked for, but the model has {total}; take 1..{total}."
        )
    return int(n)


def on_host(scores: Tensor, name: str) -> np.ndarray:
    """The scores of the tensor `name` as an array, refusing any that are not finite."""
    require_values(name, scores)
    values = scores.to(CPU).numpy()
    if not np.isfinite(values).all():
        raise SubnetlapError(f"{name} holds or gives NaN or infinity, so it cannot be ranked.")
    return values


def largest(scores: ScoreSource, count: int) -> np.ndarray:
    """The ascending indices of exactly `count` largest scores. Ties go to the lowest index."""
    best = np.empty(0, dtype=np.float32)
    threshold = -np.inf
    for piece in short_views(scores()):  # partitioning millions of equal scores would be slow
        best = np.concatenate([best, piece[piece > threshold]])
        if len(best) >= 2 * count:
            best = np.partition(best, -count)[-count:]
            threshold = best[0]
    best = np.partition(best, -count)[-count:]
    return above(scores, best[0], ties=int((best == best[0]).sum()))


def above(scores: ScoreSource, threshold: float, ties: int) -> np.ndarray:
    """The indices of all scores above `threshold`, and of the first `ties` equal to it."""
    indices = []
    offset = 0
    for piece in short_views(scores()):
        chosen = piece > threshold
        if ties:
            tied = np.flatnonzero(piece == threshold)[:ties]
            chosen[tied] = True
            ties -= len(tied)
        indices.append(np.flatnonzero(chosen) + offset)
        offset += len(piece)
    return np.concatenate(indices)


def short_views(arrays: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Cut arrays of scores into views that are short enough to stay in the cache."""
    return (array[at : at + _SHORT] for array in arrays for at in range(0, len(array), _SHORT))


def apportion(count: int, sizes: Sequence[int]) -> list[int]:
    """Shares in proportion to `sizes` that sum to `count`, by largest remainders."""
    total = sum(sizes)
    shares = [count * size // total for size in sizes]
    by_remainder = sorted(range(len(sizes)), key=lambda i: -(count * sizes[i] % total))
    for index in by_remainder[: count - sum(shares)]:
        shares[index] += 1
    return shares
