"""Names for the forms that public arguments take."""

from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from typing import Any, Protocol, TypeAlias

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset

Array: TypeAlias = Tensor | np.ndarray


class Table(Protocol):
    """A pandas DataFrame or Series."""

    def to_numpy(self) -> np.ndarray:
        """The table's values."""


class Graph(Protocol):
    """A PyG graph, or a batch of them."""

    def to_dict(self) -> dict[str, Any]:
        """The graph's attributes by name."""


# One call of the model: its only argument, its positional arguments, or its keywords.
Inputs: TypeAlias = Array | Table | Graph | Sequence[Any] | Mapping[str, Any]

# With the examples on axis 0.
Targets: TypeAlias = Array | Table | Sequence[float]

# Batches `(inputs, targets)`, mappings with `labels`, graphs, or whatever an adapter turns into
# those; or just one of them; or a dataset of examples.
Data: TypeAlias = Iterable[Any] | Dataset[Any]

Numbers: TypeAlias = float | Sequence[float] | Array

# One number, one for each selected weight, or numbers by tensor name or pattern.
PriorValues: TypeAlias = Numbers | Mapping[str, float]

# Flat indices into all the weights, or a boolean mask over them.
Indices: TypeAlias = Array | Sequence[int]

# "auto", "layerwise", "forward", "functional" or "loop".
Engine: TypeAlias = str

FilePath: TypeAlias = str | PathLike[str]
