"""What the structures have in common whose sums are one tensor."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from ..jacobians.rows import Rows
from ..support.ranks import Ranks
from ..support.saved import Saved
from .base import Structure
from .outputs import SHARES_BYTES, directions_by_output, of_directions


class Summed(Structure):
    """`values` is linear in G. Each output's share is one more structure of the same kind."""

    values: Tensor
    shares: Sequence["Summed"] = ()

    def copy(self) -> Self:
        twin = self.empty()
        twin.values.copy_(self.values)
        twin.outputs, twin.shares = self.outputs, [share.copy() for share in self.shares]
        return twin

    def merge(self, ranks: Ranks) -> None:
        for each in [self, *self.shares]:
            ranks.sum_in_place(each.values)

    def keep_outputs(self, count: int) -> None:
        self.finish()
        self.outputs = count if count * self.values.nbytes <= SHARES_BYTES else 0
        self.shares = [self.empty() for _ in range(self.outputs)]

    def add_by_output(self, rows: Rows, outputs: Sequence[int]) -> None:
        rows = rows.materialised()
        for output, directions in directions_by_output(outputs).items():
            self.shares[output].add(of_directions(rows, directions))

    def finish(self) -> None:
        if self.shares:
            self.values.zero_()
        for share in self.shares:
            self.values += share.values

    def reweighted(self, gains: Tensor) -> Self:
        twin = self.copy()
        for share, gain in zip(twin.shares, gains.tolist(), strict=True):
            share.values *= gain
        twin.finish()
        return twin

    def dense_shares(self) -> list[Tensor]:
        return [share.dense() for share in self.shares]

    def saved_outputs(self) -> Saved:
        tensors = {
            f"outputs.{output}.{name}": tensor
            for output, share in enumerate(self.shares)
            for name, tensor in share.saved().tensors.items()
        }
        return Saved({}, tensors)

    def restore_outputs(self, saved: Saved, count: int, model_device: torch.device) -> None:
        shares = []
        for output in range(count):
            shares.append(self.empty())
            shares[-1].restore(saved.under(f"outputs.{output}."), model_device)
        self.outputs, self.shares = count, shares
