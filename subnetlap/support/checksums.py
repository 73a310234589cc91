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
_BLOCKS_AT_ONCE = 64  # 32 MiB of products


def block_sums(rows: Tensor) -> Iterator[Tensor]:
    """For each block of columns of `rows` (n, width), a (n,) int64 checksum of its bits."""
    if not rows.numel():
        return
    word = {1: torch.uint8, 2: torch.int16}.get(rows.element_size(), torch.int32)
    multipliers = _multipliers(rows.device)
    words = rows.contiguous().view(-1).view(word).view(len(rows), -1)
    if is_in_host_memory(rows):
        # NumPy widens, multiplies and adds in one pass. `.numpy()` would pin the tensor's size.
        values = np.from_dlpack(words)
        factors = multipliers.numpy()
        for start in range(0, values.shape[1], _BLOCK):
            block = values[:, start : start + _BLOCK]
            yield torch.from_numpy(np.einsum("nj,j->n", block, factors[: block.shape[1]]))
        return
    # Elsewhere each kernel costs more than its work, so many blocks share one.
    count, rest = divmod(words.shape[1], _BLOCK)
    if count:
        blocks = words[:, : count * _BLOCK].unflatten(1, (count, _BLOCK))
        for several in blocks.split(max(1, _BLOCKS_AT_ONCE // len(rows)), dim=1):
            yield from (several * multipliers).sum(dim=2).unbind(dim=1)
    if rest:
        yield (words[:, -rest:] * multipliers[:rest]).sum(dim=1)


def sums_of_blocks(tensors: Sequence[Tensor]) -> list[bytes]:
    """The checksums of each tensor's blocks, with one wait for their device."""
    blocks = [list(block_sums(tensor.reshape(1, -1))) for tensor in tensors]
    flat = list(chain.from_iterable(blocks))
    if not flat:
        return [b""] * len(tensors)
    joined = torch.cat([total.to(flat[0].device) for total in flat])
    data = joined.to(CPU).numpy().astype("<i8").tobytes()
    ends = accumulate((8 * len(sums) for sums in blocks), initial=0)
    return [data[start:stop] for start, stop in pairwise(ends)]


def is_in_host_memory(tensor: Tensor) -> bool:
    """Whether its values can be read at its address. A subclass may keep them anywhere."""
    return type(tensor) is Tensor and tensor.is_cpu


@cache
def _multipliers(device: torch.device) -> Tensor:
    # Odd, so that no change to a single word can cancel modulo 2⁶⁴.
    stream = hashlib.shake_128(b"subnetlap").digest(8 * _BLOCK)
    return torch.from_numpy(np.frombuffer(stream, dtype="<i8").astype(np.int64) | 1).to(device)
