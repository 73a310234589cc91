"""What every way of computing the outputs' variance does: predict, and measure for calibration."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from ..activations.passes import WatchedPasses
from ..activations.reference import Reference
from ..activations.statistics import ActivationStatistics
from ..data.batches import Batch
from ..jacobians.differentiator import Session
from ..likelihoods.links.base import Fields
from ..likelihoods.links.quadrature import Quadrature
from ..model.layout import OutputLayout
from ..posterior.linearisation import Linearisation
from ..posterior.state import FitState
from .calibration import Calibration

SAMPLED_LINKS = ("sampled", "network")
LINKS = ("auto", "sobol", "mc", "probit", "bridge", *SAMPLED_LINKS)

_ALWAYS_KEPT_ELEMENTS = 1024  # of one example's covariance
_KEPT_BYTES = 2**28


@dataclass(frozen=True, kw_only=True)
class Wanted:
    """What a prediction is to hold. Most of these are the arguments of `Laplace.predict`."""

    link: str = "auto"
    samples: int | None = None
    seed: int = 0
    top_k: int | None = None
    covariance: bool | None = False  # None keeps it while it is small
    joint: bool = False
    # For scoring: `variance` may be left out, and the link is computed in float64, as float32
    # would round a likely yes to certainty.
    for_scoring: bool = False

    def quadrature(self, dtype: torch.dtype) -> Quadrature:
        """How to average the link, for a model whose results have this `dtype`."""
        name = "sobol" if self.link == "auto" else self.link
        dtype = torch.float64 if self.for_scoring else dtype
        return Quadrature(dtype, name, self.samples, self.seed)


class CovarianceRoom:
    """Decides, as the examples come, whether a prediction keeps their covariances."""

    def __init__(self, wanted: bool | None, dtype: torch.dtype) -> None:
        self._wanted = wanted
        self._itemsize = dtype.itemsize
        self._bytes = 0

    def takes(self, examples: int, blocks: OutputLayout) -> bool:
        """Whether to keep those of more examples, with one at each position of `blocks`."""
        elements = blocks.positions * blocks.width**2
        self._bytes += examples * elements * self._itemsize
        if self._wanted is None and elements > _ALWAYS_KEPT_ELEMENTS and self._bytes > _KEPT_BYTES:
            self._wanted = False
        return self._wanted is not False


class Predicted(NamedTuple):
    """The prediction for a few consecutive examples."""

    group: Linearisation  # of just those examples, with their targets if they came with any
    fields: Fields  # in the user's shapes; any but `mean` may still be in float64


class Measurement(NamedTuple):
    """What calibration needs to know of a few consecutive examples."""

    group: Linearisation  # of just those examples
    outputs: Tensor  # folded, in the model's precision
    spreads: Tensor  # (examples, positions, ridges, g, g) in float64, at a curvature scale of 1
    layer_scores: Tensor | None  # (examples, layers, 2), where an example has one novelty
    novelty_outputs: Tensor  # the folded outputs that novelty reads, in float64
    distances: Tensor | None = None  # (examples, 1 or tokens, layers + 1), of the activations
    took_one_pass: bool = False  # whether all this came from a closed form


@dataclass(eq=False)
class Predictor(ABC):
    """One way to get the outputs' variance under the posterior. `choose_predictor` picks one.

    Both methods keep the examples in order, and hold only a few at a time. Examples that have
    targets must have finite outputs.
    """

    sweeps_ridges: ClassVar[bool] = True  # whether `measure` takes many ridges at the cost of one

    session: Session
    state: FitState
    calibration: Calibration | None = None
    stand_in: ActivationStatistics | None = None  # for `measure`, if the fit kept no activations

    @abstractmethod
    def predict(self, groups: Iterable[Batch], wanted: Wanted) -> Iterator[Predicted]:
        """Predict for the examples, a few at a time."""

    @abstractmethod
    def measure(self, groups: Iterable[Batch], ridges: Tensor) -> Iterator[Measurement]:
        """Find the examples' spreads under the priors that these `ridges` (R,) stand for."""

    def joint_covariance(self, shape: torch.Size) -> Tensor:
        """After `predict` with `joint`: (*shape, *shape), where `shape` is that of all outputs."""
        raise NotImplementedError

    @cached_property
    def reference(self) -> Reference | None:
        """What measures the distances of the examples' activations, if there are any to compare."""
        statistics = self.state.activations or self.stand_in
        return None if statistics is None else statistics.reference(self.session.device)

    @cached_property
    def passes(self) -> WatchedPasses | None:
        """What watches the layers that the `reference` knows."""
        if self.reference is None:
            return None
        return WatchedPasses(self.session, self.reference.projections)

    @property
    def novelty_scale(self) -> float:
        """What novelty divides measured spreads by. Saved calibrations depend on it."""
        return 1.0

    def uses_calibrated_link(self, wanted: Wanted) -> bool:
        """Whether there is a calibrated link, and no other is named."""
        return self.calibration is not None and wanted.link == "auto"
