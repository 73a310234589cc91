"""All that the rest of the package may ask of a structure.

A `Structure` sums rows into the curvature G, merges the ranks' sums, and saves them. Its
`Covariance` adds a prior, and is the operator Ω⁻¹. Only the abstract methods have to be written.
The others have defaults that are correct for any structure, and are overridden for speed.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import ClassVar, Self

import torch
from torch import Tensor

from ..jacobians.products import self_product
from ..jacobians.rows import Rows
from ..subnet import TensorPart
from ..support.devices import CPU
from ..support.memory import require_memory
from ..support.ranks import Ranks
from ..support.saved import Saved
from .per_weight import PerWeight


class Structure(ABC):
    """The curvature G = Σ RᵀR or an approximation, without prior, noise or temperature, in float64.

    It changes only while a fit sums into it; a fitted one is copied before it is added to.
    """

    name: ClassVar[str]
    by_layer: ClassVar[bool] = False  # whether it takes whole layers' rows as their two sides
    is_exact: ClassVar[bool] = False  # whether it is Σ RᵀR itself, so that rows can be taken back
    format_version: ClassVar[int] = 1  # of the oldest file that can hold it

    noise_groups = 0  # how many shares of G are kept apart, which only a `ByNoiseGroup` can do

    def __init__(self, parts: Sequence[TensorPart], device: torch.device) -> None:
        self.parts = parts
        self.device = device
        self.size = sum(part.count for part in parts)

    @abstractmethod
    def add(self, rows: Rows) -> None:
        """Add RᵀR to the curvature."""

    @abstractmethod
    def dense(self) -> Tensor:
        """The curvature as a new (S, S) matrix. It must be positive semi-definite."""

    @abstractmethod
    def covariance(self, scale: float, prior: PerWeight) -> "Covariance":
        """The inverse of scale · G + diag(prior)."""

    # `Summed` has the next four for any structure whose sums are one tensor.

    @abstractmethod
    def copy(self) -> Self:
        """A structure with the same sums, which can be added to without changing this one."""

    @abstractmethod
    def merge(self, ranks: Ranks) -> None:
        """Become the sum over all ranks, each of which calls this on the same kind of structure."""

    @abstractmethod
    def saved(self) -> Saved:
        """The sums as they go into a file."""

    @abstractmethod
    def restore(self, saved: Saved, model_device: torch.device) -> None:
        """Fill an empty structure. A KeyError or ValueError says that `saved` is inconsistent."""

    # Limits

    @classmethod  # noqa: B027
    def require_room(cls, size: int, device: torch.device, examples: int) -> None:
        """Refuse what cannot fit, as far as that is known before any data is read."""

    def check_prior(self, prior: PerWeight) -> None:  # noqa: B027
        """Refuse a prior precision that the covariance cannot take."""

    @property
    def row_bytes(self) -> int:
        """The working memory that `add` needs for each row."""
        return 8 * self.size

    # The course of a fit

    def empty(self) -> Self:
        """A structure of the same kind that has summed nothing."""
        return type(self)(self.parts, self.device)

    def keep_noise_groups(self, count: int) -> None:  # noqa: B027
        """Keep `count` shares apart if that is possible. Any count but 0 must precede the rows."""

    @property
    def kept_rows(self) -> float:
        """How many rows are stored as they came; infinite once they are summed for good."""
        return math.inf

    def for_rows(self, count: float) -> "Structure":
        """This structure, or one with the same sums that is cheaper for `count` rows in all."""
        return self

    def reserve(self, rows: Rows, count: int) -> None:  # noqa: B027
        """Refuse `count` more rows like these, if they will not fit."""

    def finish(self) -> None:  # noqa: B027
        """Complete the sums after a pass's last rows."""

    # Reading the sums

    def traces(self) -> Tensor:
        """The sum of G's diagonal within each selected tensor, (tensors,) on the CPU."""
        return sums_by_tensor(self.parts, self.dense().diagonal())

    def describe(self) -> list[tuple[str, str]]:
        """The names of each block's tensors and the block's form, where the forms differ."""
        return []

    def rank_per_example(self) -> list[int]:
        """For a structure that adds more than the rows' own rank, what it adds to each block."""
        return []

    def independent_values(self) -> Tensor | None:
        """G's diagonal (S,) if G has no other entries."""
        return None


class InputScores:
    """How unusual the layers' inputs are. This default is for a structure that cannot tell."""

    def of_layers(self, rows: Rows) -> Tensor | None:
        """The logarithms of how unusual each layer's input direction is, and of its square length.

        They are shaped (examples, layers, 2), with NaN for a layer that was not reached. No
        cotangent is read, but the rows' positions must be counted.
        """
        return None

    def of_last_layer(self, rows: Rows, outputs: int) -> Tensor | None:
        """The first of those scores, (examples,), for a last layer that gives all the `outputs`."""
        return None


class Covariance(ABC):
    """The operator Ω⁻¹, for the precision Ω = scale · G + diag(prior) = scale · (G + ridge / W).

    Tuning mostly moves only the level and the scale. So one spectrum, that of W^½ G W^½, serves
    every candidate. Results are in float64 on `device`.
    """

    # Cached properties that no common factor on the prior or the curvature changes.
    scale_free: ClassVar[tuple[str, ...]] = ()
    root_takes_float32: ClassVar[bool] = False  # as well as float64, and then twice as fast

    def __init__(self, curvature: Structure, scale: float, prior: PerWeight) -> None:
        self.curvature = curvature
        self.scale = scale
        self.prior = prior
        self.level = prior.range()[1]
        self.ridge = self.level / scale
        self.relative_variances = prior.dividing(self.level)  # W
        self.device = curvature.device

    @abstractmethod
    def _matmul(self, vectors: Tensor) -> Tensor:
        """`matmul` for (n, S)."""

    @abstractmethod
    def _precision_matmul(self, vectors: Tensor) -> Tensor:
        """`precision_matmul` for (n, S)."""

    @abstractmethod
    def _root_matmul(self, vectors: Tensor) -> Tensor:
        """`root_matmul` for (n, S)."""

    @abstractmethod
    def eigenvalues(self) -> tuple[Tensor, Tensor]:
        """The eigenvalues of W^½ G W^½, and how often each occurs. Zeros may be left out."""

    # Products with vectors, which are (..., S) in float64 on `device`

    def matmul(self, vectors: Tensor) -> Tensor:
        """Ω⁻¹ v for each vector v."""
        return self._for_each(self._matmul, vectors)

    def precision_matmul(self, vectors: Tensor) -> Tensor:
        """Ω v for each vector v."""
        return self._for_each(self._precision_matmul, vectors)

    def root_matmul(self, vectors: Tensor) -> Tensor:
        """A v for each vector v, where A Aᵀ = Ω⁻¹. It turns standard normal vectors into draws."""
        return self._for_each(self._root_matmul, vectors)

    def _for_each(self, product: Callable[[Tensor], Tensor], vectors: Tensor) -> Tensor:
        return product(vectors.reshape(-1, vectors.shape[-1])).reshape(vectors.shape)

    # Products with rows

    def between(self, rows: Sequence[Rows], other_rows: Sequence[Rows] | None = None) -> Tensor:
        """R Ω⁻¹ R'ᵀ for two sets of rows, each of which comes in any number of segments.

        Without `other_rows` it is the joint covariance of `rows`, which takes half the work.
        """
        matrix = _stacked(rows)
        return self._matmul(matrix) @ (matrix if other_rows is None else _stacked(other_rows)).T

    def diagonal_blocks(self, rows: Rows, size: int) -> Tensor:
        """The diagonal blocks of R Ω⁻¹ Rᵀ, shaped (len(rows) / size, size, size).

        `size` must divide the number of each example's rows, or be a multiple of it. A block is
        then the joint covariance of several examples.
        """
        blocks = rows.matrix64().reshape(-1, size, self.curvature.size)
        return self.matmul(blocks) @ blocks.mT

    def sweep(self, rows: Rows, size: int, ridges: Tensor) -> Tensor:
        """`diagonal_blocks` at scale 1 for each of the `ridges`, along a new first axis."""
        covariances = (self.rescaled(1.0, ridge / self.level) for ridge in ridges.tolist())
        return torch.stack([each.diagonal_blocks(rows, size) for each in covariances])

    def with_prior(self, rows: Rows, size: int) -> Tensor:
        """`diagonal_blocks`, and the same under the prior alone, along a new first axis."""
        prior = self_product(rows, size, self.relative_variances.on(self.device)) / self.level
        return torch.stack([self.diagonal_blocks(rows, size), prior])

    @property
    def row_bytes(self) -> int:
        """The working memory that `diagonal_blocks` needs for each row."""
        return 32 * self.curvature.size

    @property
    def layer_inputs(self) -> InputScores:
        """What the structure knows of each layer's inputs in training."""
        return InputScores()

    # The matrices and their determinant

    def precision(self) -> Tensor:
        """Ω as a new (S, S) matrix."""
        size = self.curvature.size
        what = f"A dense precision over {size:,} weights"
        require_memory(8 * size**2, self.device, what, "Use predict or sample, which need none.")
        matrix = self.curvature.dense().mul_(self.scale)
        matrix.diagonal().add_(self.prior.tensor().to(self.device))
        return matrix

    def dense(self) -> Tensor:
        """Ω⁻¹ as a new (S, S) matrix."""
        return self._matmul(torch.eye(self.curvature.size, dtype=torch.float64, device=self.device))

    def log_det_ratio(self) -> float:
        """log det Ω − Σ log prior."""
        values, counts = self.eigenvalues()
        return float((values / self.ridge).log1p_().mul_(counts).sum())

    def effective_parameters(self) -> Tensor:
        """Σ (1 − prior · variance) within each tensor, (tensors,) on the CPU.

        It counts the weights that the data pins down, and is minus the slope of `log_det_ratio`
        in the logarithm of that tensor's prior.
        """
        variance_left = self.dense().diagonal() * self.level / self.deviations.square()
        return sums_by_tensor(self.curvature.parts, 1 - variance_left)

    # The prior

    @cached_property
    def deviations(self) -> Tensor:
        """W^½, shaped () or (S,)."""
        return self.relative_variances.tensor().sqrt().to(self.device)

    def rescaled(self, scale: float, prior_factor: float) -> Self:
        """The covariance at another scale and level, with the decompositions made so far."""
        other = type(self)(self.curvature, scale, self.prior.scaled(prior_factor))
        vars(other).update({k: value for k, value in vars(self).items() if k in self.scale_free})
        return other


class BlockCovariance(Covariance):
    """A covariance that is zero between blocks of tensors.

    The blocks' terms of an output's covariance add up, so tuning can tabulate each alone.
    """

    @property
    @abstractmethod
    def blocks(self) -> list[list[int]]:
        """For each block, the indices of its tensors among the selected ones."""

    @abstractmethod
    def sweep_by_block(self, rows: Rows, size: int, ridges: Tensor) -> Iterator[Tensor]:
        """Each block's term of `sweep`."""

    def sweep(self, rows: Rows, size: int, ridges: Tensor) -> Tensor:
        return sum(self.sweep_by_block(rows, size, ridges), ridges.new_zeros(()))


def sums_by_tensor(parts: Sequence[TensorPart], values: Tensor) -> Tensor:
    """Add up (S,) values within each selected tensor, to (tensors,) on the CPU."""
    values = values.to(CPU)
    return torch.stack([values[part.columns].sum() for part in parts])


def _stacked(segments: Sequence[Rows]) -> Tensor:
    return torch.cat([rows.matrix64().flatten(0, 1) for rows in segments])
