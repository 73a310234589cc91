"""Where tensors live, and in which precision."""

from functools import cache
from itertools import chain

import torch
from torch import Tensor, nn

from ..errors import SubnetlapError, UnsupportedModelError

CPU = torch.device("cpu")
# Kinds of device that read the host's memory before a non-blocking copy returns. MPS does not.
QUEUES_COPIES = {"cuda"}
_OUT_OF_MEMORY = (  # in the messages of plain RuntimeErrors
    "out of memory",
    "_alloc_failed",  # CUDA's libraries, for their own buffers
    "can't allocate memory",  # a CPU on Linux
    "not enough memory",  # on Windows and Arm
    "bad_alloc",  # C++, outside torch's allocator
    "bad allocation",  # the same on Windows
    "invalid buffer size",  # MPS, for one tensor above its limit
)


@cache
def float64_device(device: torch.device) -> torch.device:
    """The device for sums and solves: the model's own, unless it has no float64."""
    if device.type in ("cpu", "cuda"):
        return device
    try:  # MPS refuses the tensor, and some of Intel's GPUs the arithmetic
        torch.ones(1, dtype=torch.float64, device=device).mul(2)
    except (TypeError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise
        return CPU
    return device


def to_float64(tensor: Tensor) -> Tensor:
    """The tensor in float64, on the host if its device has none."""
    if tensor.is_cpu or tensor.is_cuda:  # torch.compile warns of any cached function
        return tensor.double()
    return tensor.to(float64_device(tensor.device)).double()


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to a device, without waiting where that is safe."""
    return tensor.to(device, non_blocking=tensor.is_cpu and device.type in QUEUES_COPIES)


def convert(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Move and cast in two steps, so that float64 is only ever on the side that asks for it.

    On MPS, one `.to()` that does both can return zeros.
    """
    if dtype == torch.float64:
        return send(tensor, device).to(dtype)
    return send(tensor.to(dtype), device)


def convert_like(tensor: Tensor, other: Tensor) -> Tensor:
    """Give a tensor the device and dtype of `other`, as `convert` does."""
    return convert(tensor, other.device, other.dtype)


def check_device(device: torch.device | str | int) -> torch.device:
    """Read a user's argument as a device, or refuse it."""
    try:
        return torch.device(device)
    except (TypeError, RuntimeError) as error:
        raise SubnetlapError(
            f'to() takes a device, such as "cpu" or "cuda:0"; got {device!r}.'
        ) from error


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an error says that memory ran out."""
    message = str(error).lower() if isinstance(error, RuntimeError) else ""
    plain = any(wording in message for wording in _OUT_OF_MEMORY)
    return plain or isinstance(error, torch.OutOfMemoryError)


def refuse_offloaded(model: nn.Module) -> None:
    """Refuse a model that has a parameter or buffer with no values."""
    for name, tensor in chain(model.named_parameters(), model.named_buffers()):
        require_values(name, tensor)


def require_values(name: str, tensor: Tensor) -> None:
    """Refuse a tensor on the "meta" device."""
    if tensor.is_meta:
        raise UnsupportedModelError(
            f'{name} is on the "meta" device, which holds no values: it is offloaded, or was never '
            'loaded. Load all weights onto GPUs or the CPU, with no "disk" and, beside GPUs, no '
            '"cpu" in a device_map.'
        )


def at_least_float32(dtype: torch.dtype) -> torch.dtype:
    """The dtype itself, or float32 in place of half precision."""
    return torch.promote_types(dtype, torch.float32)


def widen(tensor: Tensor) -> Tensor:
    """Cast half precision to float32, as it loses a long sum and overflows in a square."""
    return tensor.to(at_least_float32(tensor.dtype))
