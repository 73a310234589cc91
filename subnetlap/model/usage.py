"""Which of a model's tensors its passes read, and which they take for caches."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn

from ..support.torch_internals import non_persistent_buffers, own_buffers
from .interceptor import Args, Kwargs, TorchFunction
from .inventory import Inventory
from .writes import memory_of

# Methods and properties of a tensor that show none of its values.
_ABOUT_FORM = {"dtype", "device", "shape", "ndim", "layout", "requires_grad", "is_cuda", "is_meta"}
_ABOUT_FORM |= {"size", "dim", "numel", "element_size", "is_floating_point", "__len__"}


class Usage:
    """Watches some `tensors` of the model, by name, through the passes of one sandbox.

    `stand_ins` has what the sandbox gives the model in place of each, by the original's id.
    """

    def __init__(
        self, tensors: Mapping[str, Tensor], stand_ins: Mapping[int, Tensor], inventory: Inventory
    ) -> None:
        hidden = _read_out_of_sight(tensors.values(), inventory)
        names = {id(stand_ins[id(tensor)]): name for name, tensor in tensors.items()}
        self.read = {name for name, tensor in tensors.items() if id(tensor) in hidden}
        self.rewritten: set[str] = set()  # non-persistent buffers that a pass has set anew
        self._unread = {key: name for key, name in names.items() if name not in self.read}
        self._caches = [
            (table, key, table[key], names[id(table[key])])
            for table, key in _non_persistent_slots(inventory.modules)
            if id(table[key]) in names
        ]

    def see_call(self, func: TorchFunction, args: Args, kwargs: Kwargs) -> None:
        """Note the tensors that a torch function is about to get."""
        for value in (*args, *kwargs.values()) if self._unread else ():
            if type(value) is tuple or type(value) is list:
                self.see_call(func, tuple(value), {})
            elif id(value) in self._unread and _name_of(func) not in _ABOUT_FORM:
                self.read.add(self._unread.pop(id(value)))

    def see_end_of_pass(self) -> None:
        """Note the buffers that the pass has replaced. It got a copy of any that it writes to."""
        for table, key, buffer, name in self._caches:
            if table.get(key) is not buffer:
                self.rewritten.add(name)


def _name_of(func: TorchFunction) -> str:
    name = getattr(func, "__name__", "")
    return getattr(getattr(func, "__self__", None), "__name__", "") if name == "__get__" else name


def _non_persistent_slots(modules: Sequence[nn.Module]) -> list[tuple[dict[str, Tensor], str]]:
    return [
        (own_buffers(module), key)
        for module in modules
        for key in non_persistent_buffers(module)
        if key in own_buffers(module)
    ]


def _read_out_of_sight(tensors: Iterable[Tensor], inventory: Inventory) -> set[int]:
    """The ids of those that TorchScript holds, or whose memory another attribute shares."""
    scripts = [module for module in inventory.modules if isinstance(module, torch.jit.ScriptModule)]
    scripted = {id(t) for script in scripts for t in (*script.parameters(), *script.buffers())}
    own = inventory.positions.keys() | {id(buffer) for _, buffer in inventory.named_buffers}
    attributes = inventory.snapshot.holdings.tensors
    shared = {memory_of(tensor) for tensor in attributes if id(tensor) not in own}
    return scripted | {id(tensor) for tensor in tensors if memory_of(tensor) in shared}
