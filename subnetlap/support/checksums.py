"""Checksums of a tensor's bits, the same on every device.

Saved posteriors hold digests of these sums: the arithmetic here must never change.
"""

import hashlib
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import accumulate, chain, pairwise

import numpy as np
import torch
from torch import Tensor

from .devices import CPU

_BLOCK = 2**16
_BLOCKS_AT_ONCE = 256  # 128 MiB of products, on a device


def block_sums(rows: Tensor) -> Iterator[Tensor]:
    """For each block of columns of `rows` (n, width), a (n,) int64 checksum of its bits."""
    for run in _runs_of_sums(rows):
        yield from run.unbind(dim=1)


def sums_of_blocks(tensors: Sequence[Tensor]) -> list[bytes]:
    """The checksums of each tensor's blocks, with one wait for their device."""
    by_tensor = [list(_runs_of_sums(tensor.reshape(1, -1))) for tensor in tensors]
    runs = list(chain.from_iterable(by_tensor))
    if not runs:
        return [b""] * len(tensors)
    joined = torch.cat([run.to(runs[0].device) for run in runs], dim=1)
    data = joined.to(CPU).numpy().astype("<i8").tobytes()
    ends = accumulate((sum(run.nbytes for run in own) for own in by_tensor), initial=0)
    return [data[start:stop] for start, stop in pairwise(ends)]


def _runs_of_sums(rows: Tensor) -> Iterator[Tensor]:
    """The checksums (n, blocks) of one run of blocks after another. A run takes two kernels."""
    if not rows.numel():
        return
    word = {1: torch.uint8, 2: torch.int16}.get(rows.element_size(), torch.int32)
    words = rows.contiguous().view(-1).view(word).view(len(rows), -1)
    count, rest = divmod(words.shape[1], _BLOCK)
    if count:
        blocks = words[:, : count * _BLOCK].unflatten(1, (count, _BLOCK))
        yield from map(_weighted_sums, blocks.split(max(1, _BLOCKS_AT_ONCE // len(rows)), dim=1))
    if rest:
        yield _weighted_sums(words[:, None, -rest:])


def _weighted_sums(blocks: Tensor) -> Tensor:
    """Σ word × multiplier modulo 2⁶⁴, from (n, blocks, words) to (n, blocks)."""
    multipliers = _multipliers(blocks.device)[: blocks.shape[2]]
    if not is_in_host_memory(blocks):
        return (blocks * multipliers).sum(dim=2)
    # NumPy widens, multiplies and adds in one pass. `.numpy()` would pin the tensor's size.
    return torch.from_numpy(np.einsum("nbj,j->nb", np.from_dlpack(blocks), multipliers.numpy()))


def is_in_host_memory(tensor: Tensor) -> bool:
    """Whether its values can be read at its address. A subclass may keep them anywhere."""
    return type(tensor) is Tensor and tensor.is_cpu


@cache
def _multipliers(device: torch.device) -> Tensor:
    # Odd, so that no change to a single word can cancel modulo 2⁶⁴.
    stream = hashlib.shake_128(b"subnetlap").digest(8 * _BLOCK)
    return torch.from_numpy(np.frombuffer(stream, dtype="<i8").astype(np.int64) | 1).to(device)
