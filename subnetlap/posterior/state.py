"""Everything that a fit found, and the posterior and evidence that follow from it."""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass, field, replace
from functools import cached_property
from operator import add

import numpy as np
from torch import Tensor

from ..activations.statistics import ActivationStatistics
from ..data.seen import SeenExamples
from ..errors import SubnetlapError
from ..jacobians.differentiator import Differentiator
from ..jacobians.planning.plan import check_engine
from ..likelihoods.base import FoldedLikelihood
from ..model.calling import ModelCall
from ..model.fingerprint import Fingerprint
from ..model.known_inputs import KnownInputs
from ..model.output_probe import OutputProbe
from ..model.output_reader import OutputReader
from ..structures.base import Covariance, Structure
from ..structures.noise_groups import by_noise_group
from ..subnet import Subnet
from .curvature import CurvatureSpec
from .evidence import Differentiable, Evidence
from .prior import Prior

NOT_KEPT_BY_HEAD = (
    'The curvature was not kept by head, as it is only without clip, curvature="ef" or a moved '
    'mean, and for "full" with a subnet of at most about 2,000 weights'
)


@dataclass(frozen=True)
class Totals:
    """Sums over the examples seen, at a noise factor of 1."""

    examples: int = 0
    outputs: int = 0
    log_likelihood: float = 0.0  # without the term in `squares`
    squares: float = 0.0  # of a Gaussian's residuals
    output_squares: float = 0.0
    direction_squares: float = 0.0
    drawn: int = 0  # random signs used

    def __add__(self, other: "Totals") -> "Totals":
        return Totals(*map(add, astuple(self), astuple(other)))


@dataclass(frozen=True, eq=False)
class FitState:
    """A posterior: the subnet, its curvature and prior, and the sums that give the evidence."""

    subnet: Subnet
    theta: Tensor  # (S,) on the CPU, in the model's dtype
    fingerprint: Fingerprint
    spec: CurvatureSpec
    curvature: Structure
    prior: Prior
    temperature: float
    totals: Totals = Totals()
    arity: int = 0  # of the training data, as in `ModelCall`
    output_probe: OutputProbe | None = None  # of the function that was fitted
    reasons: tuple[str, ...] = ()  # what was chosen for the user, and why
    # The noise's `residual_sums` on the CPU, if the curvature is kept by noise group too.
    residual_squares: Tensor | None = None
    output: OutputReader = OutputReader()
    inputs: KnownInputs = field(default_factory=KnownInputs)
    # The mean less `theta`, (S,) in float64 on the CPU, once an update has moved it. The model is
    # still linearised at `theta`, so its outputs are f + J · shift.
    shift: Tensor | None = None
    no_evidence: str = ""  # why `totals` no longer give the evidence
    seen: SeenExamples = SeenExamples()  # hashes of some of the examples; none with `clip`
    activations: ActivationStatistics | None = None  # of the data, for novelty
    is_default: bool = False  # whether the user chose neither the subnet nor the structure
    # Whether thousands of classes may be averaged with no root of their covariance. That takes
    # other points, so a file from before it keeps the root.
    may_skip_root: bool = True

    def __post_init__(self) -> None:
        self.curvature.check_prior(self.prior.precision)

    @cached_property
    def covariance(self) -> Covariance:
        """The posterior's covariance, which keeps its decompositions."""
        return self.curvature.covariance(self.scale_at(self.noise), self.prior.precision)

    @property
    def mean(self) -> Tensor:
        """The posterior's mean, (S,) on the CPU."""
        return self.theta if self.shift is None else self.theta + self.shift

    @property
    def likelihood(self) -> FoldedLikelihood:
        """The likelihood, with the present noise."""
        return self.spec.likelihood

    @property
    def noise(self) -> float:
        """The factor that is common to all outputs' noise."""
        return self.likelihood.noise.factor

    def scale_at(self, noise: float) -> float:
        """The factor on the curvature, if the noise's common factor were `noise`."""
        return 1 / (self.temperature * noise**self.spec.noise_power)

    def differentiator(self, call: ModelCall, engine: str, memory_limit: int) -> Differentiator:
        """Make what gives the structure its rows, or refuse an engine that cannot serve it."""
        by_layer = self.curvature.by_layer
        if by_layer and engine not in ("auto", "layerwise"):
            check_engine(engine)
            raise SubnetlapError(
                f'structure="{self.curvature.name}" needs the inputs of each layer, which '
                f'engine="{engine}" does not give; use engine="auto".'
            )
        return Differentiator(call, self.subnet, engine, memory_limit, by_layer)

    # The evidence

    def require_evidence(self) -> None:
        """Refuse a posterior whose sums no longer give the evidence."""
        if self.no_evidence:
            raise SubnetlapError(
                f"This posterior has no evidence: {self.no_evidence}. Tune on validation data, as "
                "in tune(validation), or give all data its targets."
            )

    def residuals(self, by_noise_group: bool) -> tuple[np.ndarray, np.ndarray]:
        """The summed squared residuals in units of the noise, and how many they are.

        Both have an entry for each noise group, or else one for all outputs.
        """
        totals = self.totals
        if not by_noise_group or self.residual_squares is None:
            return np.array([totals.squares / self.noise**2]), np.array([totals.outputs])
        squares, counts = self.likelihood.noise.by_group(self.residual_squares)
        return squares.numpy() / self.noise**2, counts.numpy()

    def evidence(
        self, log_det: Differentiable, groups: Sequence[int] = (), by_noise_group: bool = False
    ) -> Evidence:
        """The log-evidence as a function, given each tensor's prior group; by default one for all.

        `log_det` must take the same groups of the prior and of the noise.
        """
        penalties = self.prior.penalties(self.mean).numpy()
        penalties = np.bincount(groups or [0] * len(penalties), weights=penalties)
        squares, counts = self.residuals(by_noise_group)
        constant = self.totals.log_likelihood - self.totals.outputs * math.log(self.noise)
        if not self.likelihood.noise.is_free:  # the heads' squares are part of the log-likelihood
            constant += float(squares.sum() - self.totals.squares) / 2
        power = self.spec.noise_power
        return Evidence(constant, squares, counts, penalties, self.temperature, power, log_det)

    def log_evidence(self) -> float:
        """The Laplace estimate of log p(data): the value of `evidence` at zero."""
        evidence = self.evidence(lambda zero: (self.covariance.log_det_ratio(), zero))
        return evidence(np.zeros(2))[0]

    # Another prior or noise

    def with_likelihood(self, likelihood: FoldedLikelihood) -> "FitState":
        """The same sums under another likelihood, which must have the same curvature."""
        return replace(self, spec=replace(self.spec, likelihood=likelihood))

    def rescaled(self, prior_factor: float, noise: float) -> "FitState":
        """The posterior at another level of prior and noise, with the decompositions so far."""
        other = replace(self, prior=self.prior.scaled(prior_factor))
        other = other.with_likelihood(self.likelihood.at_noise_factor(noise))
        vars(other)["covariance"] = self.covariance.rescaled(self.scale_at(noise), prior_factor)
        return other

    def with_more_noise(self, factors: Tensor) -> "FitState":
        """As if fitted with the noise times one factor (1,), or one for each output or head."""
        noise = self.likelihood.noise
        if not noise.is_free and np.allclose(factors.numpy(), 1, rtol=1e-12, atol=0):
            return self
        if noise.is_free and len(factors) == 1:
            factor = noise.factor * float(factors)
            return self.with_likelihood(self.likelihood.at_noise_factor(factor))
        if self.residual_squares is None:
            raise SubnetlapError(f"{NOT_KEPT_BY_HEAD}; fit again with the other noise_std.")
        new_noise = noise.times(factors, self.residual_squares.shape)
        # The sums are taken at a common factor of 1, so only the rest of the change enters them.
        gains = (factors * (noise.factor / new_noise.factor)) ** -2
        squares, counts = noise.by_group(self.residual_squares)
        totals = self.totals + Totals(log_likelihood=float(counts @ gains.log()) / 2)
        if noise.is_free:
            directions = float(counts @ (new_noise.std.flatten() / new_noise.factor) ** -2)
            totals = replace(totals, squares=float(squares @ gains), direction_squares=directions)
        else:
            totals += Totals(log_likelihood=-float(squares @ (gains - 1)) / 2)
        return replace(
            self.with_likelihood(self.likelihood.with_noise(new_noise)),
            curvature=by_noise_group(self.curvature).reweighted(gains),
            totals=totals,
            residual_squares=noise.reweighted_sums(self.residual_squares, gains),
        )
