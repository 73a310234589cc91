"""What a model holds in Python: the attributes of its modules and tensors, and their containers.

They are put back in place, so that every other reference to a list or a dict stays good.
"""

import math
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property, partial
from operator import is_
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..support.torch_internals import MODULE_BOOKKEEPING, own_buffers, own_parameters

Container = Any  # a dict, list, set or deque of the user's, or the dict or list of its contents
Undo = Callable[[], object]

_SCALARS = frozenset({bool, int, float, str, bytes, type(None)})
_LONG = 1024  # items; a longer container is data, and only its length is watched


class Holdings:
    """The mutable objects that modules hold, found by one walk through their attributes.

    It opens an object that a module holds, but not the objects in that: a trainer holds all.
    """

    def __init__(self, modules: list[nn.Module]) -> None:
        self.scripts: list[nn.Module] = []
        self.containers: list[Container] = []
        self.arrays: list[np.ndarray] = []
        self.tensors: list[Tensor] = []  # those outside the tables of parameters and buffers
        self.owners: list[tuple[object, Container]] = []  # objects, each with its `__dict__`
        self._seen = set(map(id, modules))
        for module in modules:
            if isinstance(module, torch.jit.ScriptModule):  # its state lives in C++
                self.scripts.append(module)
                continue
            self.containers.append(vars(module))
            self.owners.append((module, vars(module)))
            for name, value in vars(module).items():
                if name not in MODULE_BOOKKEEPING:
                    self._visit(value, open_objects=True)
                elif type(value) not in _SCALARS:
                    self.containers.append(value)
            for tensor in (*own_parameters(module).values(), *own_buffers(module).values()):
                if tensor is not None:
                    self._visit(vars(tensor), open_objects=False)

    def _visit(self, value: object, open_objects: bool) -> None:
        if type(value) in _SCALARS or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, Tensor):
            self.tensors.append(value)
        elif isinstance(value, np.ndarray):
            if value.size <= _LONG and value.flags.writeable:
                self.arrays.append(value)
        elif isinstance(value, (tuple, dict, list, set, deque)):
            if not isinstance(value, tuple):
                self.containers.append(value)
            if len(value) <= _LONG:
                for item in _values(value):
                    self._visit(item, open_objects)
        elif open_objects and _holds_plain_state(type(value)):
            attributes = getattr(value, "__dict__", None)
            if isinstance(attributes, dict):
                self.owners.append((value, attributes))
                self._visit(attributes, open_objects=False)


class Snapshot:
    """The contents of a model's holdings at one moment, which can be compared and put back."""

    def __init__(self, holdings: Holdings) -> None:
        self.holdings = holdings
        # Most containers are empty tables of hooks, which are quicker to watch apart.
        self._empty = [item for item in holdings.containers if not item]
        self._filled = [(item, _contents(item)) for item in holdings.containers if item]
        self._arrays = [(array, array.copy()) for array in holdings.arrays]
        self._script_state = [undo for script in holdings.scripts for undo in _script_state(script)]

    def is_current(self) -> bool:
        """Whether a new walk would find the very same objects. TorchScript does not tell."""
        if self.holdings.scripts or self._changed_arrays() or any(self._changed(math.inf)):
            return False
        return all(vars(owner) is attributes for owner, attributes in self.holdings.owners)

    def restore(self) -> None:
        """Put all contents back. It is safe to repeat, so an interrupt cannot leave half undone."""
        try:
            self._restore()
        except KeyboardInterrupt:
            self._restore()
            raise

    def traces(self) -> list[Undo]:
        """Steps that undo what has changed since the snapshot, and nothing that changes later."""
        undo: list[Undo] = []
        for container, saved in self._changed():
            if not isinstance(container, dict):
                undo.append(partial(_refill, container, saved))
                continue
            undo += [partial(container.pop, key, None) for key in container.keys() - saved.keys()]
            for key, value in saved.items():
                if key not in container or container[key] is not value:
                    undo.append(partial(container.__setitem__, key, value))
        return undo + [partial(np.copyto, array, saved) for array, saved in self._changed_arrays()]

    def swap(self, replacements: Mapping[int, object]) -> None:
        """Put other objects wherever a dict or a list holds those with these ids."""
        for container, saved in self._filled:
            if isinstance(container, dict | list) and len(saved) <= _LONG:
                entries = saved.items() if isinstance(saved, dict) else enumerate(saved)
                for key, value in entries:
                    if id(value) in replacements:
                        container[key] = replacements[id(value)]

    @cached_property
    def signature(self) -> int:
        """A number that, within one process, changes when any content is set to something else."""
        short = (saved for _, saved in self._filled if len(saved) <= _LONG)
        values = (value for saved in short for value in _values(saved))
        return hash(tuple([value if type(value) in _SCALARS else id(value) for value in values]))

    def _restore(self) -> None:
        for container, saved in self._changed():
            _refill(container, saved)
        for array, saved in self._changed_arrays():
            np.copyto(array, saved)
        for undo in self._script_state:
            undo()

    def _changed(self, longest: float = _LONG) -> Iterator[tuple[Container, Container]]:
        """Changed containers, with what they held. Beyond `longest` items, only lengths count."""
        for container in filter(None, self._empty):
            yield container, {}
        for container, saved in self._filled:
            same = len(container) == len(saved)
            if same and len(saved) <= longest:
                same = all(map(is_, container, saved))
                if same and type(saved) is dict:
                    same = all(map(is_, container.values(), saved.values()))
            if not same:
                yield container, saved

    def _changed_arrays(self) -> list[tuple[np.ndarray, np.ndarray]]:
        return [(now, saved) for now, saved in self._arrays if now.tobytes() != saved.tobytes()]


def _holds_plain_state(kind: type) -> bool:
    """Queues, loggers and torch's own objects are shared with other threads, or with C++."""
    package = kind.__module__.partition(".")[0]
    foreign = package == "torch" or package in sys.stdlib_module_names
    return kind is SimpleNamespace or issubclass(kind, nn.Module) or not foreign


def _contents(container: Container) -> Container:
    if type(container) is dict:
        return container.copy()
    return dict(container.items()) if isinstance(container, dict) else list(container)


def _values(container: Container) -> Iterable[object]:
    return container.values() if isinstance(container, dict) else container


def _refill(container: Container, saved: Container) -> None:
    if isinstance(container, dict):
        # Emptied only if the order demands it, as another thread may be looking up an attribute.
        for key in container.keys() - saved.keys():
            del container[key]
        if list(container) != list(saved):
            container.clear()
        for key, value in saved.items():  # a Counter's `update` would add
            container[key] = value
        return
    container.clear()
    add_all = container.update if isinstance(container, set) else container.extend
    add_all(saved)


def _script_state(module: nn.Module) -> Iterator[Undo]:
    yield partial(setattr, module, "training", module.training)
    for table in own_parameters(module), own_buffers(module):
        for name, tensor in table.items():
            yield partial(table.__setitem__, name, tensor)
