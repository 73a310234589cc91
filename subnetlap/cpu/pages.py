"""Zeros whose pages the operating system provides only when they are written to."""

import math
import mmap
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import cpu

_LEAST_BYTES = 2**22


def mostly_zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Zeros for a table of which few rows will be written. On a CPU, the others take no memory."""
    size = math.prod(shape) * dtype.itemsize
    if size < _LEAST_BYTES or not cpu.tuning_applies(device):
        return torch.zeros(tuple(shape), dtype=dtype, device=device)
    return torch.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), dtype=dtype).view(*shape)
