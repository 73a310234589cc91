"""All that the rest of the package may ask of a structure.

A `Structure` sums rows into the curvature G, merges the ranks' sums, and saves them. Its
`Covariance` adds a prior, and solves, samples and gives the log-determinant.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, ClassVar, Generic, Self, TypeVar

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
from .response import DenseResponse, Response, SearchSpace

# From the logarithms of the factors on the groups' priors and of the gains, to a scalar.
LogDet = Callable[[Tensor, Tensor], Tensor]


class Structure(ABC):
    """G = Σ RᵀR or an approximation, without prior, noise or temperature, in float64.

    It changes only while a fit sums into it; a fitted one is copied before it is added to.
    """

    name: ClassVar[str]
    by_layer: ClassVar[bool] = False  # whether it takes whole layers' rows as their two sides
    format_version: ClassVar[int] = 1  # of the oldest file that can hold it

    outputs = 0  # how many outputs' shares of G it keeps apart, if any

    def __init__(self, parts: Sequence[TensorPart], device: torch.device) -> None:
        self.parts, self.device = parts, device
        self.size = sum(part.count for part in parts)

    @classmethod
    @abstractmethod
    def require_room(cls, size: int, device: torch.device, examples: int) -> None:
        """Refuse what cannot fit, as far as that is known before any data is read."""

    def check_prior(self, prior: PerWeight) -> None:  # noqa: B027
        """Refuse a prior precision that the posterior cannot take."""

    # Summing rows

    @property
    def row_bytes(self) -> int:
        """The working memory that `add` needs for each row."""
        return 0

    @property
    def kept_rows(self) -> float:
        """How many rows are stored as they came; infinite once they are summed for good."""
        return math.inf

    def for_rows(self, count: float) -> "Structure":
        """This structure, or one with the same sums that is cheaper for `count` rows in all."""
        return self

    def reserve(self, rows: Rows, count: int) -> None:  # noqa: B027
        """Refuse `count` more rows like these, if they will not fit."""

    @abstractmethod
    def add(self, rows: Rows) -> None: ...

    def finish(self) -> None:  # noqa: B027
        """Called after a pass's last rows."""

    def empty(self) -> Self:
        return type(self)(self.parts, self.device)

    @abstractmethod
    def copy(self) -> Self: ...

    @abstractmethod
    def merge(self, ranks: Ranks) -> None:
        """Become the sum over all ranks, each of which calls this on the same kind of structure."""

    # Keeping G = Σ G_o by output, so that each can be given another noise. This is optional.

    def keep_outputs(self, count: int) -> None:  # noqa: B027
        """Set `outputs` before the first rows, if that is affordable; or to 0 at any time."""

    def add_by_output(self, rows: Rows, outputs: Sequence[int]) -> None:
        """In place of `add` while there are `outputs`, with the output of each direction."""
        raise NotImplementedError

    def reweighted(self, gains: Tensor) -> Self:
        """A new structure for Σ gains[o] · G_o."""
        raise NotImplementedError

    def dense_shares(self) -> list[Tensor]:
        """`dense` for each output."""
        units = torch.eye(self.outputs, dtype=torch.float64, device=CPU)
        return [self.reweighted(gains).dense() for gains in units]

    def saved_outputs(self) -> Saved:
        """What a reader needs beyond `saved`, which must be whole without it."""
        raise NotImplementedError

    def restore_outputs(self, saved: Saved, count: int, model_device: torch.device) -> None:
        """After `restore`."""
        raise NotImplementedError

    # Reading the sums

    @abstractmethod
    def dense(self) -> Tensor:
        """A new symmetric (S, S) matrix."""

    @abstractmethod
    def traces(self) -> Tensor:
        """The sum of G's diagonal within each selected tensor, (tensors,) on the CPU."""

    def describe(self) -> list[tuple[str, str]]:
        """(tensors, their form) for each block, where the forms differ."""
        return []

    def independent_values(self) -> Tensor | None:
        """G's diagonal (S,) if G has no other entries."""
        return None

    @abstractmethod
    def covariance(self, scale: float, prior: PerWeight) -> "Covariance[Any]": ...

    def log_det_ratio(self, scale: float, prior: PerWeight, log_factors: Tensor) -> Tensor:
        """log det Ω − Σ log prior, differentiable once in `log_factors` (tensors,) on the prior."""
        fixed = log_factors.detach()
        covariance = self.covariance(scale, prior.scaled(fixed.exp()))
        return covariance.log_det_ratio() - covariance.effective_parameters() @ (
            log_factors - fixed
        )

    # The file

    @abstractmethod
    def saved(self) -> Saved: ...

    @abstractmethod
    def restore(self, saved: Saved, model_device: torch.device) -> None:
        """Fill an empty structure. A KeyError or ValueError says that `saved` is inconsistent."""


S = TypeVar("S", bound=Structure)


class Covariance(ABC, Generic[S]):
    """The Gaussian around zero with the precision Ω = scale · G + diag(prior).

    With prior = level / W for W ≥ 1, Ω = scale · (G + ridge / W) and ridge = level / scale. Tuning
    moves only level and scale, so one spectrum, that of W^½ G W^½, serves every candidate.
    """

    # Cached properties that no common factor on the prior or the curvature changes.
    scale_free: ClassVar[tuple[str, ...]] = ()
    root_takes_float32: ClassVar[bool] = False  # as well as float64, and then twice as fast

    def __init__(self, curvature: S, scale: float, prior: PerWeight) -> None:
        self.curvature, self.scale, self.prior = curvature, scale, prior
        self.level = prior.range()[1]
        self.relative_variances = prior.dividing(self.level)  # W
        self.device = curvature.device

    @property
    def ridge(self) -> float:
        return self.level / self.scale

    @cached_property
    def deviations(self) -> Tensor:
        """W^½, () or (S,), on the posterior's device."""
        return self.relative_variances.tensor().sqrt().to(self.device)

    def rescaled(self, scale: float, prior_factor: float) -> Self:
        other = type(self)(self.curvature, scale, self.prior.scaled(prior_factor))
        vars(other).update({k: value for k, value in vars(self).items() if k in self.scale_free})
        return other

    def precision(self) -> Tensor:
        size = self.curvature.size
        what = f"A dense precision over {size:,} weights"
        require_memory(8 * size**2, self.device, what, "Use predict or sample, which need none.")
        matrix = self.curvature.dense().mul_(self.scale)
        matrix.diagonal().add_(self.prior.tensor().to(self.device))
        return matrix

    # The log-determinant

    @abstractmethod
    def log_det_ratio(self) -> float:
        """log det Ω − Σ log prior."""

    @abstractmethod
    def effective_parameters(self) -> Tensor:
        """Σ (1 − prior · variance) within each tensor, (tensors,) on the CPU.

        It counts the weights that the data pins down, and is minus the slope of `log_det_ratio`
        in the logarithm of that tensor's prior.
        """

    @abstractmethod
    def eigenvalues(self) -> tuple[Tensor, Tensor]:
        """Those of W^½ G W^½, and how often each occurs. Zeros may be left out."""

    # Other priors and gains nearby, for a search by gradient

    def log_det_near(self, freedom: SearchSpace) -> LogDet:
        """`log_det_ratio`, differentiable once. With a gain for each output it may be a bound."""
        groups = list(freedom.groups)

        def log_det(log_factors: Tensor, log_gains: Tensor) -> Tensor:
            log_factors, log_gains = log_factors[groups].to(CPU), log_gains.to(CPU)
            if not freedom.by_output:
                return self.curvature.log_det_ratio(self.scale, self.prior, log_factors - log_gains)
            factors, gains = log_factors.detach(), log_gains.detach()
            curvature = self.curvature.reweighted(gains.exp())
            there = curvature.covariance(self.scale, self.prior.scaled(factors.exp()))
            slopes = there.effective_parameters_by_output() @ (log_gains - gains)
            return (
                there.log_det_ratio()
                - there.effective_parameters() @ (log_factors - factors)
                + slopes
            )

        return log_det

    def effective_parameters_by_output(self) -> Tensor:
        """The trace of Ω⁻¹ · scale · G_o, (outputs,) on the CPU: the slopes in the log-gains."""
        inverse = torch.linalg.inv(self.precision())
        traces = [(inverse * share).sum() for share in self.curvature.dense_shares()]
        return self.scale * torch.stack(traces).to(CPU)

    def response(self, freedom: SearchSpace, width: int, room: int) -> Response:
        """For `width` outputs at a position, whose record should take about `room` bytes."""
        return DenseResponse(self, freedom)

    @property
    def blocks(self) -> list[list[int]]:
        """The numbers of the tensors in each block, where Ω is zero between the blocks."""
        return [list(range(len(self.curvature.parts)))]

    def sweep_by_block(self, rows: Rows, group: int, ridges: Tensor) -> Iterator[Tensor]:
        """Each block's share of `sweep`."""
        yield self.sweep(rows, group, ridges)

    # Solving and sampling

    @property
    @abstractmethod
    def row_bytes(self) -> int:
        """The working memory that `covariance` needs for each row."""

    @abstractmethod
    def diagonal_blocks(self, rows: Rows, group: int) -> Tensor:
        """The diagonal blocks (len(rows) / group, group, group) of R Ω⁻¹ Rᵀ."""

    @abstractmethod
    def sweep(self, rows: Rows, group: int, ridges: Tensor) -> Tensor:
        """`covariance` at scale 1 for each ridge: (ridges, len(rows) / group, group, group)."""

    def with_prior(self, rows: Rows, group: int) -> Tensor:
        """`covariance`, and the same under the prior alone, along a new first axis."""
        prior = self_product(rows, group, self.relative_variances.on(self.device)) / self.level
        return torch.stack([self.diagonal_blocks(rows, group), prior])

    def input_scores(self, rows: Rows) -> Tensor | None:
        """(examples, layers, 2), if the structure knows what each layer's inputs were in training.

        The logarithms of how unusual an input's direction is, and of its square length; NaN for a
        layer that was not reached. It reads no cotangent, but needs the positions counted.
        """
        return None

    def last_layer_score(self, rows: Rows, outputs: int) -> Tensor | None:
        """(examples,): the first of those for a last layer that gives these `outputs` at once."""
        return None

    def precision_matmul(self, vector: Tensor) -> Tensor:
        """Ω v, for one (S,) vector on the posterior's device."""
        return self.precision() @ vector

    def matmul(self, vector: Tensor) -> Tensor:
        """Ω⁻¹ v, likewise."""
        return torch.linalg.solve(self.precision(), vector)

    @abstractmethod
    def between(self, segments: Sequence[Rows]) -> Tensor:
        """All of R Ω⁻¹ Rᵀ."""

    @abstractmethod
    def root_matmul(self, noise: Tensor) -> Tensor:
        """Standard normal (n, S) -> draws with covariance Ω⁻¹."""


def sums_by_tensor(parts: Sequence[TensorPart], values: Tensor) -> Tensor:
    """(S,) -> (tensors,) on the CPU."""
    values = values.to(CPU)
    return torch.stack([values[part.columns].sum() for part in parts])
