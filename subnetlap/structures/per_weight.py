"""A number for each selected weight, in memory that follows the tensors where it can."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..subnet import TensorPart, assemble


@dataclass(frozen=True, eq=False)
class PerWeight:
    """For each tensor one number () or one for each entry (count,), in float64 on the CPU."""

    parts: Sequence[TensorPart]
    values: Sequence[Tensor]
    is_scalar: bool = False  # given as one number, and so reported as one

    @classmethod
    def of(cls, parts: Sequence[TensorPart], values: Tensor) -> "PerWeight":
        """Make it from one number () or from (S,)."""
        if values.ndim == 0:
            return cls(parts, [values] * len(parts), is_scalar=True)
        return cls(parts, [one_if_equal(values[part.columns]).clone() for part in parts])

    def __iter__(self) -> Iterator[tuple[TensorPart, Tensor]]:
        return zip(self.parts, self.values, strict=True)

    def tensor(self) -> Tensor:
        """The numbers as one tensor, () if one was given and otherwise (S,)."""
        if self.is_scalar:
            return self.values[0]
        return assemble(self.parts, [value.expand(part.count) for part, value in self])

    def range(self) -> tuple[float, float]:
        """The smallest and the largest number."""
        return min(float(v.min()) for v in self.values), max(float(v.max()) for v in self.values)

    def scaled(self, factor: float | Tensor) -> "PerWeight":
        """The numbers times one factor, or times (tensors,) with one for each tensor."""
        if isinstance(factor, Tensor):
            return PerWeight(self.parts, [v * f for v, f in zip(self.values, factor, strict=True)])
        return replace(self, values=[value * factor for value in self.values])

    def dividing(self, numerator: float) -> "PerWeight":
        """`numerator` divided by each number."""
        return replace(self, values=[numerator / value for value in self.values])

    def on(self, device: torch.device) -> list[float | Tensor]:
        """The numbers in the form in which `jacobians.products` takes weights."""
        return [value.to(device) if value.ndim else float(value) for value in self.values]


def one_if_equal(values: Tensor) -> Tensor:
    """A tensor's (count,) values as one number () if they are all equal, or else as they are."""
    return values[0].clone() if bool((values == values[0]).all()) else values
