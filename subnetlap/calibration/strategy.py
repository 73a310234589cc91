"""What calibration asks of each way of measuring examples, and the priors that both start from."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar, Generic

import numpy as np
import torch
from torch import Tensor

from ..adaptation.baseline import Baseline
from ..data.batches import Batch
from ..decisions.held_back import HeldBackScores
from ..likelihoods.base import FoldedLikelihood
from ..posterior.state import FitState
from ..prediction.calibration import Calibration
from ..prediction.drawn.examples import Examples, PartT
from ..prediction.predictor import Predictor
from ..support.devices import CPU, to_float64

# Powers of ten on the reference ridge, from narrow to wide. The narrowest leave no variance.
_DECADES = np.concatenate([np.arange(10, 4, -1), np.arange(4, -6.1, -0.25)])
# The places of the weak and the reference prior among them, which novelty compares.
WEAK = _DECADES.tolist().index(-5)
REFERENCE = _DECADES.tolist().index(0)
_REFERENCE_SHARE = 0.3


@dataclass(eq=False)
class Strategy(ABC, Generic[PartT]):
    """How one calibration gets at its examples' variances, and what it keeps of the examples."""

    too_few: ClassVar[str]  # ends the refusal of a `count` of examples

    predictor: Predictor  # without a calibration
    tolerance: float | None  # the user's
    level: float | None  # of the prior, if that is settled
    fits_bias: bool = False  # one for each class, so that the likeliest may change

    @abstractmethod
    def sample(self, groups: Iterable[Batch]) -> Examples[PartT]:
        """Read the data once, and keep a bounded sample of it."""

    @abstractmethod
    def tune(
        self, tuning: Examples[PartT], shifted: Examples[PartT] | None
    ) -> tuple[Calibration, Tensor]:
        """Choose the prior, novelty and link, and sum the `evidence_terms` of the tuning data."""

    @abstractmethod
    def score(
        self, calibration: Calibration, held: Examples[PartT], into: HeldBackScores
    ) -> Tensor:
        """Add the held-back examples' predictions to the scores, and sum their `evidence_terms`."""

    def score_without_backward(
        self, calibration: Calibration, held: Examples[PartT], into: HeldBackScores
    ) -> None:
        """The same under `calibration.forward_only`, for a strategy whose `tune` gives one."""
        raise NotImplementedError

    @abstractmethod
    def outputs(self, examples: Examples[PartT]) -> Iterator[tuple[Tensor, Tensor]]:
        """Give the network's folded outputs and the targets, a few examples at a time."""

    def tuning_novelties(self, calibration: Calibration, tuning: Examples[PartT]) -> Tensor | None:
        """Each tuning example's novelty as if it were new, (n,), where it has just one."""
        return None

    def baseline(self, calibration: Calibration, halves: list[Examples[PartT]]) -> Baseline | None:
        """Keep what `adapt` needs of all the examples, if it is for such outputs."""
        return None

    def fit_rival(self, calibration: Calibration, halves: list[Examples[PartT]]) -> float:
        """Find the plain network's best scale on all examples, unless `tune` has settled it."""
        return calibration.rival_scale


def candidate_ridges(state: FitState) -> list[float]:
    """List ridges around the one at which training examples keep 30% of the prior's variance."""
    from scipy.optimize import brentq  # slow to import

    values, counts = (tensor.to(CPU).numpy() for tensor in state.covariance.eigenvalues())
    masses = (values * counts)[values > 0]
    values = values[values > 0]

    def excess(log_ridge: float) -> float:
        shares = 1 / (1 + values / math.exp(log_ridge))
        return float(np.average(shares, weights=masses)) - _REFERENCE_SHARE

    reference = state.covariance.ridge
    if len(values) and values.max() > 1e-100:
        top = math.log(values.max())
        reference = math.exp(brentq(excess, top - 50, top + 1))
    return (reference * 10.0**_DECADES).tolist()


def evidence_terms(likelihood: FoldedLikelihood, outputs: Tensor, y: Tensor) -> Tensor:
    """Give the likelihood's two `evidence_terms` for folded outputs, as one tensor on the CPU."""
    f = to_float64(outputs)
    return torch.stack(likelihood.evidence_terms(f, y.to(f.device))).to(CPU)
