"""Everything that a fit found, and the posterior and evidence that follow from it."""

import math
from dataclasses import astuple, dataclass, field, replace
from functools import cached_property
from typing import Any

from torch import Tensor

from ..errors import SubnetlapError
from ..likelihoods.base import FoldedLikelihood
from ..model.fingerprint import Fingerprint
from ..model.known_inputs import KnownInputs
from ..model.output_probe import OutputProbe
from ..model.output_reader import OutputReader
from ..structures.base import Covariance, Structure
from ..structures.noise_groups import by_noise_group
from ..subnet import Subnet
from .curvature import CurvatureSpec
from .prior import Prior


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
        sums = [a + b for a, b in zip(astuple(self), astuple(other), strict=True)]
        return Totals(*sums)


@dataclass(frozen=True, eq=False)
class FitState:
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
    # `totals.squares` by output, in the noise's shape on the CPU, if the curvature is kept so too.
    residual_squares: Tensor | None = None
    output: OutputReader = OutputReader()
    inputs: KnownInputs = field(default_factory=KnownInputs)
    # The mean less `theta`, (S,) in float64 on the CPU, once an update has moved it. The model is
    # still linearised at `theta`, so its outputs are f + J · shift.
    shift: Tensor | None = None
    no_evidence: str = ""  # why `totals` no longer give the evidence

    def __post_init__(self) -> None:
        self.curvature.check_prior(self.prior.precision)

    @cached_property
    def covariance(self) -> Covariance[Any]:
        return self.curvature.covariance(self.scale_at(self.noise), self.prior.precision)

    @property
    def mean(self) -> Tensor:
        return self.theta if self.shift is None else self.theta + self.shift

    @property
    def likelihood(self) -> FoldedLikelihood:
        return self.spec.likelihood

    @property
    def noise(self) -> float:
        return self.likelihood.noise.factor

    @property
    def noise_shape(self) -> tuple[int, ...]:
        """That of the noise which can be changed output by output."""
        return () if self.residual_squares is None else tuple(self.residual_squares.shape)

    def scale_at(self, noise: float) -> float:
        return 1 / (self.temperature * noise**self.spec.noise_power)

    def log_likelihood(self, noise: float) -> float:
        totals = self.totals
        spread = totals.outputs * math.log(noise) + totals.squares / (2 * noise**2)
        return (totals.log_likelihood - spread) / self.temperature

    def require_evidence(self) -> None:
        if self.no_evidence:
            raise SubnetlapError(
                f"This posterior has no evidence: {self.no_evidence}. Tune on validation data, as "
                "in tune(validation), or use the evidence before the update."
            )

    def log_evidence(self) -> float:
        complexity = float(self.prior.penalties(self.mean).sum()) + self.covariance.log_det_ratio()
        return self.log_likelihood(self.noise) - complexity / 2

    def with_likelihood(self, likelihood: FoldedLikelihood) -> "FitState":
        return replace(self, spec=replace(self.spec, likelihood=likelihood))

    def with_more_noise(self, factors: Tensor) -> "FitState":
        """As if fitted with the noise times one factor (1,), or one for each output kept apart."""
        old, totals = self.likelihood, self.totals
        if len(factors) == 1:
            return self.with_likelihood(old.at_noise_factor(self.noise * float(factors)))
        assert self.residual_squares is not None
        new = old.with_noise(old.noise.given(old.noise.std * factors.view(self.noise_shape)))
        # The sums are taken at a noise factor of 1.
        proportions = new.noise.std / new.noise.factor
        gains = (old.noise.std / old.noise.factor / proportions).square()
        squares, each = self.residual_squares * gains, totals.outputs / len(factors)
        totals = replace(
            totals,
            log_likelihood=totals.log_likelihood + each * float(gains.log().sum()) / 2,
            squares=float(squares.sum()),
            direction_squares=each * float(proportions.pow(-2).sum()),
        )
        return replace(
            self.with_likelihood(new),
            curvature=by_noise_group(self.curvature).reweighted(gains.flatten()),
            totals=totals,
            residual_squares=squares,
        )

    def rescaled(self, prior_factor: float, noise: float) -> "FitState":
        """With another level of prior and noise, keeping the decompositions made so far."""
        other = replace(self, prior=self.prior.scaled(prior_factor))
        other = other.with_likelihood(self.likelihood.at_noise_factor(noise))
        vars(other)["covariance"] = self.covariance.rescaled(self.scale_at(noise), prior_factor)
        return other
