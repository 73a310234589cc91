"""A model's modules and tensors, listed once and kept for as long as the lists stay true."""

from torch import Tensor, nn

from ..support.torch_internals import own_parameters
from .snapshot import Holdings, Snapshot

Slot = tuple[dict[str, Tensor], str]  # a module's table of parameters, and a name in it


class Inventory:
    """The modules, tensors and attributes of a model, as the user has it.

    A tensor's values, dtype and device are no part of this. A weight's position is its place in
    `model.parameters()`; a tied weight has one position and several slots.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.modules = list(model.modules())
        self.snapshot = Snapshot(Holdings(self.modules))
        self.named_parameters = list(model.named_parameters())
        self.named_buffers = list(model.named_buffers())
        self.parameters = [weight for _, weight in self.named_parameters]
        self.positions = {id(weight): position for position, weight in enumerate(self.parameters)}
        self.slots: list[list[Slot]] = [[] for _ in self.parameters]  # by position
        for table in map(own_parameters, self.modules):
            for name, weight in table.items():
                if weight is not None:
                    self.slots[self.positions[id(weight)]].append((table, name))


class LatestInventory:
    """A cache of one inventory, which is several times as quick to check as to make."""

    def __init__(self) -> None:
        self._latest: Inventory | None = None

    def of(self, model: nn.Module) -> Inventory:
        """The model's inventory, made again if anything was set. Call it under the lock."""
        latest = self._latest
        if latest is None or latest.model is not model or not latest.snapshot.is_current():
            latest = self._latest = Inventory(model)
        return latest

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()  # a copy of the model has other objects
