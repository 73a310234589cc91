"""Where tensors live, in which precision, and how much memory is left there."""

from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor

from .errors import SubnetlapError, TooLargeError

CPU = torch.device("cpu")
DEFAULT_MEMORY_LIMIT = 2**30

# A container's limit, its use, and the name of its reclaimable cache: cgroup v2, then v1.
_CGROUPS = (
    ("/sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_cache"),
)


def float64_device(device: torch.device) -> torch.device:
    """The device for sums and solves: the model's own, unless it has no float64."""
    return CPU if device.type == "mps" else device


def to_float64(tensor: Tensor) -> Tensor:
    return tensor.to(float64_device(tensor.device)).double()


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy without waiting where that is safe, which is from the host to a CUDA device."""
    return tensor.to(device, non_blocking=tensor.is_cpu and device.type == "cuda")


def at_least_float32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def widen(tensor: Tensor) -> Tensor:
    """Half precision loses a long sum, and overflows in a square."""
    return tensor.to(at_least_float32(tensor.dtype))


def host_values(name: str, value: Any) -> Tensor:
    """A private float64 copy on the CPU of a number, sequence, array or tensor."""
    if isinstance(value, Tensor):
        value = value.detach().to(CPU).double().numpy()
    try:
        return torch.from_numpy(np.array(value, dtype=np.float64))
    except (TypeError, ValueError) as error:
        raise SubnetlapError(f"{name} must be a number or an array of numbers.") from error


def available_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    available = psutil.virtual_memory().available
    for folder, limit, used, cache in _CGROUPS:
        try:
            left = int(Path(folder, limit).read_text()) - int(Path(folder, used).read_text())
            lines = Path(folder, "memory.stat").read_text().splitlines()
            available = min(available, left + int(dict(map(str.split, lines))[cache]))
        except (OSError, ValueError, KeyError):
            continue
    return available


def require_memory(needed: int, device: torch.device, what: str, cure: str) -> None:
    if needed > 2**24 and needed > (available := available_bytes(device)):
        raise TooLargeError(
            f"{what} needs {needed:,} bytes ({needed / 1e9:,.1f} GB) of memory, but only "
            f"{available / 1e9:,.1f} GB are free on {device}. {cure}"
        )
