"""Matrix products through oneDNN, on the processors where torch's usual BLAS runs at half speed."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import cpu
from ..support.torch_internals import in_forward_mode, in_function_transform, onednn_linear

# oneDNN compiles a kernel for each shape and keeps it, about 0.6 MB. So the rows go in few sizes.
_TILES = (1024, 512, 256, 128, 64, 32)
_LEAST_WORK = 2**23  # multiply-adds, below which a call of oneDNN costs what it saves


@cache
def onednn_is_quicker() -> bool:
    """Whether this is an AMD processor with AVX-512, which MKL uses only on Intel's."""
    if not (torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()):
        return False
    if not hasattr(torch.cpu, "get_capabilities"):  # an older torch
        return False
    is_amd = "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
    return is_amd and torch.backends.cpu.get_cpu_capability() == "AVX512"


def _onednn_takes(tensor: Tensor) -> bool:
    suits = tensor.dtype == torch.float32 and cpu.tuning_applies(tensor.device)
    return suits and onednn_is_quicker() and bool(torch.backends.mkldnn.enabled)


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` of (n, in) and (out, in), where no gradient is wanted."""
    is_packed = weight.is_contiguous() or weight.T.is_contiguous()
    if not (is_packed and len(rows) >= _TILES[-1] and _onednn_takes(rows)):
        return F.linear(rows, weight, bias)
    rows = rows.contiguous()
    bias = None if bias is None else bias.contiguous()
    pieces = []
    for size in _TILES:
        while len(rows) >= size:
            pieces.append(onednn_linear(rows[:size], weight, bias))
            rows = rows[size:]
    if len(rows):
        pieces.append(F.linear(rows, weight, bias))
    return torch.cat(pieces) if len(pieces) > 1 else pieces[0]


def suits_onednn(first: Tensor, second: Tensor, work: int) -> bool:
    """Whether a product of these, of so many multiply-adds, is worth giving to `linear`."""
    if torch.compiler.is_compiling() or in_function_transform() or in_forward_mode():
        return False
    if any(type(tensor) is not Tensor or tensor.requires_grad for tensor in (first, second)):
        return False
    return work >= _LEAST_WORK and _onednn_takes(first) and _onednn_takes(second)


def matmul(rows: Tensor, matrix: Tensor) -> Tensor:
    """Multiply (n, in) by (in, out), with any derivative that is wanted."""
    if suits_onednn(rows, matrix, len(rows) * matrix.numel()):
        return linear(rows, matrix.T)
    return rows @ matrix
