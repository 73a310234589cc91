"""Sparing a CPU page faults, which can cost more than the arithmetic."""

import math
import mmap
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from .. import cpu

_LEAST_BYTES = 2**22


@cache
def reuse_freed_memory(device: torch.device) -> None:
    """Make glibc keep large freed blocks, so that each chunk need not fault its pages in again.

    It keeps blocks up to the largest that it has freed so far, to at most 32 MiB. This one is never
    touched, so it costs nothing.
    """
    if cpu.tuning_applies(device):
        torch.empty(31 * 2**20, dtype=torch.uint8, device=device)


def mostly_zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Zeros for a table of which few rows will be written. On a CPU, the others take no memory."""
    size = math.prod(shape) * dtype.itemsize
    if size < _LEAST_BYTES or not cpu.tuning_applies(device):
        return torch.zeros(tuple(shape), dtype=dtype, device=device)
    return torch.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), dtype=dtype).view(*shape)
