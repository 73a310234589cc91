"""A hash of many tensors at the speed of memory, for one process. No file holds it."""

import ctypes
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from .checksums import is_in_host_memory, sums_of_blocks

try:
    import xxhash
except ImportError:  # the checksums then stand in, at a quarter of the speed
    xxhash = None  # type: ignore[assignment]

_PIECE_BYTES = 2**23
_MOST_THREADS = 8  # more than fill the memory's bandwidth
_ANY_BYTES = ctypes.c_char * sys.maxsize  # one type for all lengths, as making one is slow
_DENSE = {4: torch.channels_last, 5: torch.channels_last_3d}  # by the number of axes


def fast_hash(tensors: Sequence[Tensor]) -> bytes:
    """Equal for the same dtypes, shapes and bits, on one device and in one order in memory."""
    hashed = [_dense(each) for each in tensors if xxhash and is_in_host_memory(each)]
    summed = [each for each in tensors if not (xxhash and is_in_host_memory(each))]
    forms = hash(tuple([(each.dtype, each.shape, each.stride()) for each in (*hashed, *summed)]))
    return b"".join([str(forms).encode(), *_hashes(hashed), *sums_of_blocks(summed)])


def _dense(tensor: Tensor) -> Tensor:
    """Itself, if its elements fill one stretch of memory."""
    other = _DENSE.get(tensor.ndim)
    return tensor if other and tensor.is_contiguous(memory_format=other) else tensor.contiguous()


def _hashes(tensors: Sequence[Tensor]) -> list[bytes]:
    pieces = [piece for tensor in tensors for piece in _pieces(tensor)]
    hashes, waiting = [b""] * len(pieces), iter(enumerate(pieces))

    def work() -> None:
        for index, piece in waiting:
            hasher = xxhash.xxh3_128()  # which lets other threads run
            hasher.update(piece)
            hashes[index] = hasher.digest()

    size = sum(map(len, pieces))
    if (threads := min(torch.get_num_threads(), _MOST_THREADS, size // _PIECE_BYTES)) < 2:
        return [xxhash.xxh3_128_digest(piece) for piece in pieces]
    # One more than torch has, whose idle workers spin for a while. A lasting pool would not
    # outlive a fork.
    with ThreadPoolExecutor(threads) as pool:
        helpers = [pool.submit(work) for _ in range(threads)]
        work()
        for helper in helpers:
            helper.result()
    return hashes


def _pieces(tensor: Tensor) -> Iterator[memoryview]:
    """By address, as `.numpy()` would forbid the user ever to resize the tensor."""
    if size := tensor.nbytes:
        whole = memoryview(_ANY_BYTES.from_address(tensor.data_ptr())).cast("B")[:size]
        yield from (whole[start : start + _PIECE_BYTES] for start in range(0, size, _PIECE_BYTES))
