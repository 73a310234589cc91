"""Keeping each noise group's share of the curvature apart, so that each can get another noise."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from ..jacobians.rows import Dense, Factored, Rows, materialise
from ..support.devices import CPU
from ..support.saved import Saved
from .base import Structure

SHARES_BYTES = 2**26  # that the shares of a curvature may take together

DirectionIndex = slice | list[int]


class ByNoiseGroup(Structure):
    """A structure that can keep G as a sum of shares. These methods need `noise_groups` above 0."""

    @abstractmethod
    def add_by_noise_group(self, rows: Rows, groups: Sequence[int]) -> None:
        """Add rows in place of `add`, given the noise group of each direction."""

    @abstractmethod
    def reweighted(self, gains: Tensor) -> Self:
        """A new structure with each share times its entry of `gains`."""

    @abstractmethod
    def saved_shares(self) -> Saved:
        """What a file needs beyond `saved`, which must be whole without it."""

    @abstractmethod
    def restore_shares(self, saved: Saved, count: int, model_device: torch.device) -> None:
        """Read `count` shares, after `restore`."""

    def dense_shares(self) -> Iterator[Tensor]:
        """Each share as an (S, S) matrix."""
        units = torch.eye(self.noise_groups, dtype=torch.float64, device=CPU)
        return (self.reweighted(gains).dense() for gains in units)


def by_noise_group(curvature: Structure) -> ByNoiseGroup:
    """The same object under its fuller type, for a caller who knows that it can keep shares."""
    if not isinstance(curvature, ByNoiseGroup):
        raise KeyError("residual_squares")  # only a damaged file can claim shares of another kind
    return curvature


def directions_by_group(groups: Sequence[int]) -> dict[int, DirectionIndex]:
    """Turn each direction's noise group into each group's directions, as a slice if possible."""
    directions: dict[int, list[int]] = {}
    for direction, group in enumerate(groups):
        directions.setdefault(group, []).append(direction)
    return {group: _as_slice(numbers) for group, numbers in directions.items()}


def of_directions(rows: Rows, directions: DirectionIndex) -> Rows:
    """Only the rows along these directions."""
    count = len(range(rows.directions)[directions] if isinstance(directions, slice) else directions)
    return replace(_mapped(rows, lambda values: values[:, directions]), directions=count)


def times_directions(rows: Rows, factors: Tensor) -> Rows:
    """Each direction's rows times its entry of `factors` (K,)."""
    return _mapped(rows, lambda values: values * factors.to(values.dtype).to(rows.device)[:, None])


def _mapped(rows: Rows, function: Callable[[Tensor], Tensor]) -> Rows:
    """`function` takes the tensor of each block that has the directions on axis 1."""

    def mapped(block: Dense | Factored) -> Dense | Factored:
        if isinstance(block, Factored):
            return Factored(block.inputs, function(block.cotangents))
        return Dense(function(block.values))

    return rows.with_blocks([mapped(materialise(block)) for block in rows.blocks])


def _as_slice(numbers: list[int]) -> DirectionIndex:
    step = numbers[1] - numbers[0] if len(numbers) > 1 else 1
    if numbers == list(range(numbers[0], numbers[-1] + 1, step)):
        return slice(numbers[0], numbers[-1] + 1, step)
    return numbers
