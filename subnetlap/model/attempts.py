"""Running the model on a batch that may have been cut wrongly."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..data.batches import Batch
from ..data.values import UserValue
from .interceptor import Args, Kwargs, TorchFunction
from .sandbox import Sandbox

# Each takes (input, dim, index), and PyG's layers are made of them.
_INDEXED = {"index_select", "gather", "scatter", "scatter_add", "scatter_reduce", "index_add"}
_INDEXED |= {"index_reduce", "index_copy", "index_fill"}


@dataclass(eq=False)
class Attempt:
    """What a pass gave, or else why it failed."""

    outputs: Tensor | None = None
    error: Exception | None = None
    largest: int = 0  # bytes of any one result
    epsilon: float = 0.0  # of the coarsest precision on the way


def attempt(sandbox: Sandbox, batch: Batch) -> Attempt:
    """Run the model on the batch, and return any error in place of raising it."""
    record = Attempt()

    def measure(func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
        if not batch.is_whole:
            _require_indices_in_range(getattr(func, "__name__", ""), args, kwargs)
        result = func(*args, **kwargs)
        for value in result if isinstance(result, tuple) else (result,):
            if isinstance(value, Tensor) and value.is_floating_point():
                record.largest = max(record.largest, value.numel() * value.element_size())
                record.epsilon = max(record.epsilon, torch.finfo(value.dtype).eps)
        return result

    try:
        record.outputs = sandbox.run(batch.map(Tensor.detach).to(sandbox.device), measure).detach()
        record.epsilon = max(record.epsilon, torch.finfo(record.outputs.dtype).eps)
    except Exception as error:  # a wrong cut fails in any way; a real error comes again later
        record.error = error
    return record


def _require_indices_in_range(name: str, args: Args, kwargs: Kwargs) -> None:
    """A graph's edges point beyond a part of its nodes. On a GPU, that would end the process."""
    indexed: list[tuple[object, UserValue]] = []  # an axis and its index
    if name == "sparse_coo_tensor":  # which by default checks nothing, even on a CPU
        kwargs = kwargs | {"check_invariants": True}
        torch.sparse_coo_tensor(*args, **kwargs)
    elif name.rstrip("_") in _INDEXED and args:
        named = dict(zip(("dim", "index"), args[1:], strict=False)) | kwargs
        indexed = [(named.get("dim"), named.get("index"))]
    elif name in ("__getitem__", "__setitem__"):
        keys = args[1] if isinstance(args[1], tuple) else (args[1],)
        is_plain = all(isinstance(key, slice | int) or _is_index(key) for key in keys)
        indexed = list(enumerate(keys if is_plain else keys[:1]))
    for axis, index in indexed:
        can_tell = _is_index(index) and index.numel() and isinstance(axis, int) and args[0].ndim
        if can_tell and int(index.max()) >= args[0].shape[axis]:
            raise IndexError(f"{name} has an index beyond the {args[0].shape[axis]} entries")


def _is_index(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype in (torch.long, torch.int)
