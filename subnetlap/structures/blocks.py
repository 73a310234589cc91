"""A covariance that is zero between blocks of tensors."""

from abc import abstractmethod
from collections.abc import Iterator

from torch import Tensor

from ..jacobians.rows import Rows
from .base import Covariance


class BlockCovariance(Covariance):
    """The blocks' terms of an output's covariance add up, so tuning can tabulate each alone."""

    @property
    @abstractmethod
    def blocks(self) -> list[list[int]]:
        """For each block, the indices of its tensors among the selected ones."""

    @abstractmethod
    def sweep_by_block(self, rows: Rows, size: int, ridges: Tensor) -> Iterator[Tensor]:
        """Each block's term of `sweep`."""

    def sweep(self, rows: Rows, size: int, ridges: Tensor) -> Tensor:
        return sum(self.sweep_by_block(rows, size, ridges), ridges.new_zeros(()))
