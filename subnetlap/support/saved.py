"""The form in which anything goes into a file, and comes out of one."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True, eq=False)
class Saved:
    """One object's part of a file: entries of the JSON header, and tensors."""

    header: Mapping[str, Any]
    tensors: Mapping[str, Tensor]

    def shaped(self, name: str, *shape: int) -> Tensor:
        """The tensor of that name. A KeyError says that it is absent, or has another shape."""
        if self.tensors[name].shape != shape:
            raise KeyError(name)
        return self.tensors[name]

    def under(self, stem: str) -> "Saved":
        """The same header, with the tensors whose names begin with `stem`, renamed without it."""
        names = [name for name in self.tensors if name.startswith(stem)]
        return Saved(self.header, {name.removeprefix(stem): self.tensors[name] for name in names})
