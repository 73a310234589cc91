"""Directions V in output space, kept position by position so that many outputs stay cheap."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..model.layout import TOGETHER, OutputLayout
from ..support.devices import at_least_float32


@dataclass(frozen=True, eq=False)
class Directions:
    """The K = positions × k directions that `vectors` (batch, positions, k, width) give.

    They are numbered position first, and each is zero away from its position. `start` and `stop`
    keep a range of them.
    """

    vectors: Tensor
    layout: OutputLayout
    start: int = 0
    stop: int | None = None

    @classmethod
    def identity(cls, outputs: Tensor, layout: OutputLayout) -> "Directions":
        """A direction for each output, so that the rows are the Jacobian."""
        eye = torch.eye(layout.width, dtype=outputs.dtype, device=outputs.device)
        return cls(eye.expand(len(outputs), layout.positions, -1, -1), layout)

    @classmethod
    def spanning(cls, vectors: Tensor, layout: OutputLayout) -> "Directions":
        """k directions in all, each made of one of the k `vectors` at every position."""
        batch, _, k, _ = vectors.shape
        whole = layout.unfold(vectors.transpose(1, 2).flatten(0, 1))
        return cls(whole.reshape(batch, 1, k, -1), OutputLayout(layout.shape, TOGETHER))

    @property
    def _numbers(self) -> range:
        return range(self.vectors.shape[1] * self.vectors.shape[2])[self.start : self.stop]

    def __len__(self) -> int:
        return len(self._numbers)

    def narrow(self, start: int, stop: int) -> "Directions":
        """A range of these directions."""
        kept = self._numbers[start:stop]
        return Directions(self.vectors, self.layout, kept.start, kept.stop)

    def examples(self, rows: slice | list[int]) -> "Directions":
        """The directions of some of the examples."""
        return replace(self, vectors=self.vectors[rows])

    def scaled(self, factors: Tensor) -> "Directions":
        """Each example's directions times its entry of `factors` (batch,)."""
        return replace(self, vectors=self.vectors * factors[:, None, None, None])

    def without(self, outputs: Tensor) -> "Directions":
        """The directions with zeros at the `outputs` (batch, *shape) that are true."""
        folded = self.layout.fold(outputs.to(self.vectors.device))
        return replace(self, vectors=self.vectors.masked_fill(folded.unsqueeze(2), 0))

    def cotangents(self, like: Tensor) -> Tensor:
        """The directions written out, (K, batch, *shape), with the dtype and device of `like`."""
        batch, positions, k, width = self.vectors.shape
        kept = self._numbers
        if positions == 1:
            folded = self.vectors[:, :, kept.start : kept.stop].permute(2, 0, 1, 3)
        else:
            numbers = torch.arange(kept.start, kept.stop, device=self.vectors.device)
            at = numbers // k
            folded = self.vectors.new_zeros(len(kept), batch, positions, width)
            folded[numbers - kept.start, :, at] = self.vectors[:, at, numbers % k].transpose(0, 1)
        whole = self.layout.unfold(folded.to(like.dtype).flatten(0, 1))
        return whole.unflatten(0, (len(kept), batch)).to(like.device)

    def project(self, columns: Tensor) -> Tensor:
        """Turn Jacobian columns (n, batch, *shape) into rows (batch, K, n)."""
        k = self.vectors.shape[2]
        first, skipped = divmod(self._numbers.start, k)
        positions = slice(first, -(-self._numbers.stop // k))
        folded = self.layout.fold(columns.flatten(0, 1)).unflatten(0, columns.shape[:2])
        dtype = at_least_float32(columns.dtype)
        vectors = self.vectors[:, positions].to(dtype).to(columns.device)
        rows = torch.einsum("bpkw,nbpw->bpkn", vectors, folded[:, :, positions].to(dtype))
        return rows.flatten(1, 2)[:, skipped : skipped + len(self)]
