"""A subsample of the data that depends on the examples alone, not on their order or batches.

Each example gets a key from its inputs' bits, and the smallest keys are kept. So a shuffled loader,
another batch size, or shards on several machines all give the same subsample.
"""

import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..support import budget
from ..support.checksums import block_sums
from ..support.devices import CPU
from ..support.reservoir import BoundedSample, Piece
from .batches import Batch, join


@dataclass(frozen=True, eq=False)
class AnnotatedBatch:
    """A batch with a note on each example, as rows for a `BoundedSample`.

    The rows that are taken from it move to the host, so that a sample fills no device.
    """

    batch: Batch
    notes: np.ndarray  # (examples, ...)

    def __len__(self) -> int:
        return len(self.batch)

    def __getitem__(self, rows: list[int]) -> "AnnotatedBatch":
        return AnnotatedBatch(self.batch[rows].on_host(), self.notes[rows])


_Counted = Piece[AnnotatedBatch]  # whose notes say how often each example occurred


class Subsample:
    """Up to `capacity` distinct examples, and fewer if they are too large for the memory limit."""

    def __init__(self, capacity: int, memory_limit: int) -> None:
        self.population = 0  # how many examples were read
        self._kept = BoundedSample(capacity, budget.SAMPLE.of(memory_limit), merge=_merge_repeats)
        self._pieces: list[_Counted] = []  # each in the order of its keys

    def __len__(self) -> int:
        return sum(len(piece.keys) for piece in self._pieces)

    @property
    def capacity(self) -> int:
        """How many distinct examples it may hold, given the size of those that it has read."""
        return self._kept.most_rows

    def read(self, groups: Iterable[Batch]) -> "Subsample":
        """Go through `groups` once, and return this subsample."""
        for group in groups:
            self.population += len(group)
            once_each = AnnotatedBatch(group, np.ones(len(group)))
            self._kept.offer(once_each, group.example_bytes, keys=_keys(group))
        self._pieces = self._kept.pieces()
        return self

    @staticmethod
    def merged(shards: list["Subsample"]) -> "Subsample":
        """The subsample of all the data, from those of its shards. The first one takes the rest."""
        merged, *rest = shards
        merged._kept.most_rows = min(shard.capacity for shard in shards)
        for shard in rest:
            merged.population += shard.population
            for piece in shard._pieces:
                merged._kept.offer(piece.rows, piece.row_bytes, keys=piece.keys)
        return merged.read([]) if rest else merged

    def sample(self, count: int) -> Iterator[tuple[Batch, np.ndarray]]:
        """Up to `count` examples, each with the number of the population's that it stands for."""
        highest = np.sort(np.concatenate([piece.keys for piece in self._pieces]))[:count][-1]
        sizes = [(p.rows, int((p.keys <= highest).sum())) for p in self._pieces]
        scale = self.population / sum(rows.notes[:size].sum() for rows, size in sizes)
        return ((rows.batch[:size], scale * rows.notes[:size]) for rows, size in sizes if size)


def _merge_repeats(pieces: list[_Counted]) -> list[_Counted]:
    """Join the pieces that can be joined, with one row for all the repeats of an example."""
    families: list[list[_Counted]] = []
    for piece in pieces:
        for family in families:
            if family[0].rows.batch.can_join(piece.rows.batch):
                family.append(piece)
                break
        else:
            families.append([piece])
    return sorted(map(_distinct, families), key=lambda piece: piece.keys[0])


def _distinct(pieces: list[_Counted]) -> _Counted:
    all_keys = np.concatenate([piece.keys for piece in pieces])
    keys, first, inverse = np.unique(all_keys, return_index=True, return_inverse=True)
    counts = np.bincount(inverse, np.concatenate([piece.rows.notes for piece in pieces]))
    batch = join([piece.rows.batch for piece in pieces])[first.tolist()]
    return Piece(AnnotatedBatch(batch, counts), keys, pieces[0].row_bytes)


def _keys(batch: Batch) -> np.ndarray:
    """The inputs set the high bits, and so the order. The low bits keep equal inputs apart."""
    if batch.is_whole:
        # Its examples stay together, as each one holds all the inputs, and costs a pass over them.
        inputs = [x[None] for x in batch.tensors if x.layout == torch.strided and x.numel()]
        keys = _hash(inputs, 1)
        low_bits = np.uint64(2**40 - 1)
        tie_breakers = [torch.from_numpy(batch.origin[:, 1].copy())]
    else:
        keys = _hash(batch.tensors, len(batch))
        low_bits = np.uint64(2**16 - 1)
        # A list's items may be objects whose text differs between runs, so they set no order.
        tie_breakers = [
            torch.tensor([zlib.crc32(repr(item).encode()) for item in items], device=CPU)
            for items in batch.lists
        ]
    if batch.targets is not None:
        tie_breakers.append(batch.targets.to(CPU).double())
    if not tie_breakers:
        return keys
    return (keys & ~low_bits) | (_hash(tie_breakers, len(batch)) & low_bits)


def _hash(tensors: list[Tensor], examples: int) -> np.ndarray:
    keys = np.zeros(examples, dtype=np.uint64)
    for tensor in tensors:
        for sums in block_sums(tensor.detach().reshape(examples, -1)):
            # Sums are linear in the bits, so scramble them (the finaliser of SplitMix64).
            keys = keys + sums.to(CPU).numpy().view(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
            for shift, multiplier in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1):
                keys = (keys ^ (keys >> np.uint64(shift))) * np.uint64(multiplier)
    return keys
