"""A hash of many tensors at the speed of memory, for one process. No file holds it.

Every prediction reads all of a model's weights, to see that they have not changed. The checksums
that files hold would take several times as long for that.
"""

import ctypes
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from .checksums import is_in_host_memory, sums_of_blocks

try:
    import xxhash
except ImportError:  # the checksums then stand in
    xxhash = None  # type: ignore[assignment]

_PIECE_BYTES = 2**23
_MOST_THREADS = 8  # more than fill the memory's bandwidth
_ANY_BYTES = ctypes.c_char * sys.maxsize  # one type for all lengths, as making one is slow
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}  # by the number of axes


def fast_hash(tensors: Sequence[Tensor]) -> bytes:
    """Bytes that are equal for the same dtypes, shapes, bits, device and order in memory."""
    hashed = [_dense(tensor) for tensor in tensors if xxhash and is_in_host_memory(tensor)]
    summed = [tensor for tensor in tensors if not (xxhash and is_in_host_memory(tensor))]
    forms = hash(tuple([(t.dtype, t.shape, t.stride()) for t in (*hashed, *summed)]))
    sums = sums_of_blocks(list(map(_in_whole_words, summed)))
    return b"".join([str(forms).encode(), *_hashes(hashed), *sums])


def _in_whole_words(tensor: Tensor) -> Tensor:
    """Narrow entries, several to an int32: a checksum writes 8 bytes for each entry that it reads.

    In an int64, two changes of sign could cancel.
    """
    flat = tensor.contiguous().view(-1)
    is_aligned = flat.nbytes % 4 == 0 and flat.storage_offset() * flat.itemsize % 4 == 0
    return flat.view(torch.int32) if flat.itemsize < 4 and flat.numel() and is_aligned else flat


def _dense(tensor: Tensor) -> Tensor:
    """The tensor itself if its elements fill one stretch of memory, and otherwise a copy."""
    channels_last = _CHANNELS_LAST.get(tensor.ndim)
    if channels_last and tensor.is_contiguous(memory_format=channels_last):
        return tensor
    return tensor.contiguous()


def _hashes(tensors: Sequence[Tensor]) -> list[bytes]:
    pieces = [piece for tensor in tensors for piece in _pieces(tensor)]
    threads = min(torch.get_num_threads(), _MOST_THREADS, sum(map(len, pieces)) // _PIECE_BYTES)
    if threads < 2:
        return [xxhash.xxh3_128_digest(piece) for piece in pieces]
    hashes = [b""] * len(pieces)
    waiting = enumerate(pieces)  # shared, so that each piece goes to one thread

    def work() -> None:
        for index, piece in waiting:
            hasher = xxhash.xxh3_128()  # which lets other threads run
            hasher.update(piece)
            hashes[index] = hasher.digest()

    # One more than torch has, whose idle workers spin for a while. A lasting pool would not
    # outlive a fork.
    with ThreadPoolExecutor(threads) as pool:
        helpers = [pool.submit(work) for _ in range(threads)]
        work()
        for helper in helpers:
            helper.result()
    return hashes


def _pieces(tensor: Tensor) -> Iterator[memoryview]:
    """Views of the tensor's bytes by address: `.numpy()` would forbid ever resizing it."""
    size = tensor.nbytes
    for start in range(0, size, _PIECE_BYTES):
        onwards = memoryview(_ANY_BYTES.from_address(tensor.data_ptr() + start)).cast("B")
        yield onwards[: min(_PIECE_BYTES, size - start)]
