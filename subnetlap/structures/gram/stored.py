"""The data's rows as they came, and products with them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...jacobians.products import column_squares, combinations, times
from ...jacobians.rows import Rows
from ...subnet import TensorPart
from ...support.devices import CPU
from ..noise_groups import ByNoiseGroup


class StoredRows(ByNoiseGroup):
    """What a covariance reads of `Gram`: the rows R, in segments whose examples are alike."""

    row_bytes = 0

    def __init__(self, parts: Sequence[TensorPart], device: torch.device) -> None:
        super().__init__(parts, device)
        self.segments: list[Rows] = []
        self.labels: list[tuple[int, ...]] = []  # the noise groups of each segment's directions

    @property
    def kept_rows(self) -> int:
        return sum(map(len, self.segments))

    def traces(self) -> Tensor:
        sums = [[column_squares(block).sum() for block in rows.blocks] for rows in self.segments]
        return torch.stack([torch.stack(by_tensor) for by_tensor in sums]).sum(dim=0).to(CPU)

    def labelled(self) -> list[tuple[Rows, tuple[int, ...]]]:
        """Each segment with its directions' noise groups, which are () where none are kept."""
        return list(zip(self.segments, self.labels, strict=True))

    def row_groups(self) -> Tensor:
        """The noise group of each stored row."""
        groups = [labels * rows.examples for rows, labels in self.labelled()]
        return torch.cat([torch.tensor(each, device=self.device) for each in groups])

    def rows_matmul(self, vectors: Tensor) -> Tensor:
        """`vectors` (n, S) · Rᵀ."""
        return torch.cat([times(rows, vectors) for rows in self.segments], dim=1)

    def combine(self, coefficients: Tensor) -> Tensor:
        """`coefficients` (n, stored rows) · R."""
        pieces = coefficients.split([len(rows) for rows in self.segments], dim=1)
        return sum(map(combinations, pieces, self.segments), coefficients.new_zeros(()))
