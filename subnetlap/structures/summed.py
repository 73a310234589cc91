"""The base of the structures whose sums are one tensor."""

from collections.abc import Iterator, Sequence
from typing import Self

import torch
from torch import Tensor

from ..jacobians.rows import Rows
from ..support.ranks import Ranks
from ..support.saved import Saved
from .noise_groups import SHARES_BYTES, ByNoiseGroup, directions_by_group, of_directions


class Summed(ByNoiseGroup):
    """A structure that adds into one float64 tensor, `values`, which is linear in G.

    A subclass makes `values` as zeros in `__init__`, and writes `add`, `dense` and `covariance`.
    Updates, ranks, files and noise groups follow: each share is a structure of the same kind.
    """

    values: Tensor
    shares: Sequence["Summed"] = ()

    def copy(self) -> Self:
        twin = self.empty()
        twin.values.copy_(self.values)
        twin._set_shares([share.copy() for share in self.shares])
        return twin

    def merge(self, ranks: Ranks) -> None:
        for structure in [self, *self.shares]:
            ranks.sum_in_place(structure.values)

    def saved(self) -> Saved:
        return Saved({}, {"curvature": self.values})

    def restore(self, saved: Saved, model_device: torch.device) -> None:
        self.values.copy_(saved.shaped("curvature", *self.values.shape))

    def keep_noise_groups(self, count: int) -> None:
        self.finish()
        if count * self.values.nbytes > SHARES_BYTES:
            count = 0
        self._set_shares([self.empty() for _ in range(count)])

    def add_by_noise_group(self, rows: Rows, groups: Sequence[int]) -> None:
        rows = rows.materialised()
        for group, directions in directions_by_group(groups).items():
            self.shares[group].add(of_directions(rows, directions))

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

    def dense_shares(self) -> Iterator[Tensor]:
        return (share.dense() for share in self.shares)

    def saved_shares(self) -> Saved:
        tensors = {
            f"outputs.{group}.{name}": tensor
            for group, share in enumerate(self.shares)
            for name, tensor in share.saved().tensors.items()
        }
        return Saved({}, tensors)

    def restore_shares(self, saved: Saved, count: int, model_device: torch.device) -> None:
        shares = []
        for group in range(count):  # one at a time, as a damaged file may claim any count
            shares.append(self.empty())
            shares[-1].restore(saved.under(f"outputs.{group}."), model_device)
        self._set_shares(shares)

    def _set_shares(self, shares: Sequence["Summed"]) -> None:
        self.shares = shares
        self.noise_groups = len(shares)
