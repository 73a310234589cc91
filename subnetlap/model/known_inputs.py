"""What a fit's data showed about the model's inputs, and no later call could find out again."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from torch import Tensor

from ..data.batches import Batch, paths_of
from ..data.reading import batch_of_leaves
from ..data.values import UserValue
from .columns import Orders


@dataclass(eq=False)
class KnownInputs:
    """Which inputs are shared, and the columns of frames, by the names of forward's parameters.

    It is filled during the fit, and saved with it. A later posterior may have more `columns`.
    """

    shared: dict[str, int] = field(default_factory=dict)  # marked inputs, with their axes' number
    columns: Orders = field(default_factory=dict)
    whole: bool = False  # whether batches of plain tensors are taken whole
    is_open: bool = True  # to more; after the fit, no call changes what a later one means

    def applied(self, batch: Batch, names_of: Callable[[Batch], list[str]]) -> Batch:
        """The batch with the fit's marks. An open one learns them here."""
        hints = batch.hints
        if not (hints.marked or self.shared):
            return batch
        names = names_of(batch)
        if self.is_open:
            self.shared |= {names[index]: batch.leaves[index].ndim for index in hints.marked}
        marked = hints.marked | {
            index
            for index, leaf in enumerate(batch.leaves)
            if isinstance(leaf, Tensor) and self.shared.get(names[index]) == leaf.ndim
        }
        if marked == hints.marked:
            return batch
        hints = replace(hints, marked=marked, refusal="")
        sized = batch_of_leaves(batch.leaves, batch.tree, batch.targets, batch.origin[0, 0], hints)
        return replace(sized, target_parts=batch.target_parts, decoded=batch.decoded)

    def saved(self) -> dict[str, object]:
        """The JSON for a file; empty if there is nothing to know."""
        known = {"shared": self.shared, "columns": self.columns, "whole": self.whole}
        return {key: value for key, value in known.items() if value}

    @classmethod
    def restored(cls, saved: Mapping[str, UserValue]) -> Self:
        """Read what `saved` wrote."""
        columns = {name: tuple(names) for name, names in saved.get("columns", {}).items()}
        return cls(dict(saved.get("shared", {})), columns, saved.get("whole", False), is_open=False)


def input_names(batch: Batch, parameters: Sequence[str]) -> list[str]:
    """A name for each leaf, which is the same whether it is passed by position or by name."""
    names = []
    for args_or_kwargs, argument, *inner in paths_of(batch.tree):
        if args_or_kwargs.idx == 1:
            name = str(argument.key)
        elif argument.idx < len(parameters):
            name = parameters[argument.idx]
        else:
            name = f"argument {argument.idx}"
        names.append(name + "".join(map(str, inner)))
    return names
