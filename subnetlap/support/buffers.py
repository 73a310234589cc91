"""Modules for numbers that must outlast a change of the model's precision."""

from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn

from .devices import CPU, float64_device
from .torch_internals import Convertible


class Constants(Convertible):
    """A module whose buffers follow `.to()` onto another device, but keep their dtype."""

    beside_float64: ClassVar[bool] = True  # on a device that lacks it, they then stay on the host

    def __init__(self) -> None:
        super().__init__()
        self.register_load_state_dict_pre_hook(_take_shapes)

    def keep(self, **tensors: Tensor | None) -> None:
        """Register copies of the tensors as buffers, which `load_state_dict` may write to."""
        for name, tensor in tensors.items():
            copy = None if tensor is None else tensor.clone(memory_format=torch.contiguous_format)
            self.register_buffer(name, copy)

    def conversion(self, function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        def move(tensor: Tensor) -> Tensor:
            device = function(tensor.new_empty(0, dtype=torch.uint8)).device
            return tensor.to(float64_device(device) if self.beside_float64 else device)

        return move


class Settings(Constants):
    """Python numbers, which a traced program takes as constants, and a state dict as a tensor."""

    def __init__(self, numbers: Sequence[float]) -> None:
        super().__init__()
        self.numbers = tuple(map(float, numbers))

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.numbers, dtype=torch.float64, device=CPU)

    def set_extra_state(self, state: Tensor) -> None:
        if state.shape != (len(self.numbers),):
            raise RuntimeError("The state dict is of a module with another link or calibration.")
        self.numbers = tuple(state.tolist())


def _take_shapes(module: nn.Module, state: Mapping[str, object], prefix: str, *_: object) -> None:
    """Resize buffers to those about to be loaded, whose sizes follow the data.

    A rounded copy is of no use, so it is refused.
    """
    for name, buffer in list(module.named_buffers(recurse=False)):
        loaded = state.get(prefix + name)
        if not isinstance(loaded, Tensor):
            continue
        if loaded.dtype.itemsize < buffer.dtype.itemsize:
            raise RuntimeError(
                f"{prefix}{name} is {loaded.dtype} in the state dict, but the posterior needs "
                f"{buffer.dtype}. Load it as it was saved, and cast the module afterwards."
            )
        if loaded.shape != buffer.shape:
            setattr(module, name, buffer.new_empty(loaded.shape))
