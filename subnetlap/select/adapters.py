"""Whatever a user passes as `subnet=`, as a `Selector`."""

import numbers
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from ..errors import SubnetlapError
from ..model.isolation import preserved
from ..subnet import Subnet, bind, weight_count
from ..support.modes import read_as_the_user
from ..types import Indices
from .base import SelectionTask, Selector
from .greedy import Greedy


class SubnetMask(Protocol):
    """One of laplace-torch's masks."""

    def get_subnet_mask(self, train_loader: Any) -> Tensor:
        """Booleans (P,) that mark the selected weights."""


# A user's own selector, called with the model, the data and the likelihood as they gave them.
_Function: TypeAlias = Callable[[nn.Module, Any, Any], Subnet | Indices]

SubnetLike: TypeAlias = Subnet | Indices | int | float | _Function | SubnetMask


def as_selector(subnet: Any) -> Selector:
    """Wrap a `SubnetLike`. A size means `Greedy`, and an overridden `__call__` a function."""
    if isinstance(subnet, Selector) and type(subnet).__call__ is Selector.__call__:
        return subnet
    if isinstance(subnet, numbers.Real):
        return Greedy(subnet)  # type: ignore[arg-type]
    if hasattr(subnet, "get_subnet_mask"):
        return _FromMask(subnet)
    return _FromFunction(subnet) if callable(subnet) else _AlreadyChosen(subnet)


@dataclass(frozen=True, eq=False)
class _AlreadyChosen(Selector):
    """A subnet, or indices, that the user gave."""

    subnet: Subnet | Indices

    def _choose(self, task: SelectionTask) -> Subnet:
        """Each rank keeps its own, so that the fit can tell if they differ."""
        return task.ranks.together(lambda: self._select(task))

    def _select(self, task: SelectionTask) -> Subnet:
        return bind(self.subnet, task.model)


@dataclass(frozen=True, eq=False)
class _FromFunction(Selector):
    """A user's function that selects."""

    function: _Function

    def _select(self, task: SelectionTask) -> Subnet:
        chosen = self.function(task.model, _data_for(self.function, task), task.likelihood)
        return bind(chosen, task.model)


@dataclass(frozen=True, eq=False)
class _FromMask(Selector):
    """One of laplace-torch's masks, which has no public way to tell its size or if it has run."""

    mask: Any  # laplace-torch's masks count all parameters, as we do

    def _select(self, task: SelectionTask) -> Subnet:
        mask = self.mask
        model = task.model
        if mask._n_params != weight_count(model):
            raise SubnetlapError(
                f"The mask was made for a model with {mask._n_params} weights, "
                f"not {weight_count(model)}."
            )
        if mask._indices is not None:
            return bind(mask.indices, model)
        data = _data_for(mask, task)
        if isinstance(data, Sequence):  # one mask asks for the loader's dataset
            data = DataLoader(data, batch_size=None, generator=torch.Generator())  # type: ignore[arg-type]
        with preserved(mask.model):  # some masks train the model itself, or leave a hook on it
            indices = mask.convert_subnet_mask_to_indices(mask.get_subnet_mask(_Unlocked(data)))
        return bind(indices, model)


@dataclass(frozen=True, eq=False)
class _Unlocked:
    """The user's data for foreign code that runs under our lock, which reading it gives up."""

    data: Any

    def __iter__(self) -> Iterator[Any]:
        return read_as_the_user(lambda: iter(self.data))

    def __len__(self) -> int:
        return len(self.data)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.data, name)


@dataclass(frozen=True, eq=False)
class _Unreadable:
    """Stands in for one-shot data that the fit still needs, before foreign code."""

    task: SelectionTask
    reader: object

    def __iter__(self) -> Iterator[Any]:
        self.task.require_rereadable(self.reader)
        return iter(self.task.stream.data)


def _data_for(reader: object, task: SelectionTask) -> Any:
    return _Unreadable(task, reader) if task.stream.one_shot else task.stream.data
