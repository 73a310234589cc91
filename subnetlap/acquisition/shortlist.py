"""Samples of a pool that favour its weighty inputs, by priority sampling.

An input's priority is its weight over a uniform number, and the highest are kept. Taking the
heaviest instead would give inputs that are all alike.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ..data.batches import Batch
from ..data.hashing import hash_inputs
from ..errors import SubnetlapError, warn
from ..support.devices import CPU
from .measuring import Measurer

# From the caption of a progress bar, to one pass over the inputs.
Reader = Callable[[str], Iterable[Batch]]


@dataclass(frozen=True, eq=False)
class Survey:
    """What a pass over some inputs has found. They are numbered in the order of reading."""

    read: Reader
    weights: np.ndarray  # (inputs,), none of them negative
    hashes: np.ndarray  # (inputs,)
    size: int  # the most rows that one of them needs

    @classmethod
    def of(cls, read: Reader, weigh: Callable[[Batch], Tensor], measurer: Measurer) -> Self:
        """Read the inputs once. `weigh` gives (examples,) for a group."""
        weights = []
        hashes = []
        size = 1
        for batch in read("Choose: survey"):
            size = max(size, measurer.size(batch))
            weights.append(weigh(batch).to(CPU))
            hashes.append(hash_inputs(batch).to(CPU))
        joined = torch.cat(weights).clamp(min=0).numpy()
        return cls(read, joined, torch.cat(hashes).numpy(), size)

    def __len__(self) -> int:
        return len(self.weights)

    @cached_property
    def originals(self) -> np.ndarray:
        """For each input, the number of the first that equals it."""
        # A hash does not see every kind of input, so a copy must weigh the same too.
        identities = self.hashes ^ self.weights.astype(np.float32).view(np.int32)
        _, firsts, groups = np.unique(identities, return_index=True, return_inverse=True)
        return firsts[groups]

    def shortlist(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """The rising numbers of up to `count` inputs. Copies only fill what room is left."""
        is_copy = self.originals != np.arange(len(self))
        return np.sort(np.lexsort((-_priorities(self.weights, rng), is_copy))[:count])

    def sample(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The rising numbers of up to `count` inputs, and the weight that each stands for.

        A sum with those weights is an unbiased estimate of the weighted sum over all inputs.
        """
        weights = np.bincount(self.originals, self.weights, minlength=len(self))
        priorities = _priorities(weights, rng)
        order = np.argsort(-priorities)
        threshold = priorities[order[count]] if count < len(self) else 0.0
        numbers = np.sort(order[:count])
        return numbers, np.maximum(weights[numbers], threshold)

    def fetch(self, numbers: np.ndarray) -> Iterator[Batch]:
        """Read the inputs again, for those with these rising numbers."""
        expected = self.hashes[numbers]
        has_changed = False
        for batch in selected(self._read_again(), numbers):
            hashes = hash_inputs(batch).to(CPU).numpy()
            has_changed |= not np.array_equal(hashes, expected[: len(batch)])
            expected = expected[len(batch) :]
            yield batch
        if has_changed:
            warn(
                "choose read the same data twice, and got other inputs the second time. Turn off "
                "any shuffling or augmentation, or pass iter(data) to have it read only once."
            )

    def _read_again(self) -> Iterator[Batch]:
        count = 0
        for batch in self.read("Choose: fetch"):
            count += len(batch)
            yield batch
        if count != len(self):
            raise SubnetlapError(
                f"choose read {len(self):,} inputs, and then {count:,} from the same data. Pass "
                "data that is the same each time, or iter(data) to have it read only once."
            )


def _priorities(weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return weights / (1 - rng.random(len(weights)))


def selected(batches: Iterable[Batch], numbers: np.ndarray) -> Iterator[Batch]:
    """The examples with these rising numbers, counted through all the batches."""
    start = 0
    for batch in batches:
        low, high = np.searchsorted(numbers, [start, start + len(batch)])
        if low < high:
            yield batch[(numbers[low:high] - start).tolist()]
        start += len(batch)
