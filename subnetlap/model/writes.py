"""Seeing, before it runs, which tensors a torch function is going to change."""

from torch import Tensor

from .interceptor import Args, Kwargs, TorchFunction

_OPERATORS = "add sub mul div truediv floordiv mod pow matmul and or xor lshift rshift"
_IN_PLACE = {f"__i{name}__" for name in _OPERATORS.split()} | {"__setitem__"}
_LEAVE_VALUES = {"requires_grad_", "detach_", "share_memory_"}
_EXPOSING = {"numpy", "__array__"}
SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]


def exposes(func: TorchFunction) -> bool:
    """Whether the function hands a tensor's memory to NumPy, which writes out of our sight."""
    return _name_of(func) in _EXPOSING


def works_in_place(func: TorchFunction, kwargs: Kwargs) -> bool:
    """Whether the function changes the values of its first argument."""
    name = _name_of(func).removesuffix(".default")
    if name.endswith("__"):
        return name in _IN_PLACE
    return (name.endswith("_") and name not in _LEAVE_VALUES) or kwargs.get("inplace") is True


def written_by(func: TorchFunction, args: Args, kwargs: Kwargs) -> list[Tensor]:
    """The tensors whose values this call may change."""
    name = _name_of(func)
    if name in _EXPOSING or works_in_place(func, kwargs):
        target = args[0] if args else next(iter(kwargs.values()), None)
    elif name == "__set__" and func == SET_DATA:  # `module.to()` sets each to what it is
        target = None if _share_memory(*args) else args[0]
    elif kwargs.get("max_norm") is not None and name.startswith("embedding"):
        target = args[1]
    elif "out" in kwargs:
        target = kwargs["out"]
    else:
        return []
    targets = target if isinstance(target, tuple | list) else [target]
    return [tensor for tensor in targets if isinstance(tensor, Tensor)]


def memory_of(tensor: Tensor) -> int:
    """The address of a tensor's storage; 0 if it is empty, sparse, or wrapped by torch.func."""
    try:
        return tensor.untyped_storage().data_ptr()
    except (RuntimeError, NotImplementedError):
        return 0


def _share_memory(first: Tensor, second: Tensor) -> bool:
    return bool(memory_of(first)) and memory_of(first) == memory_of(second)


def _name_of(func: TorchFunction) -> str:
    return getattr(func, "__name__", "")
