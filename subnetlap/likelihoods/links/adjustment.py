"""What calibration changes in a likelihood's predictive, and how far it may go."""

from dataclasses import dataclass

from torch import Tensor

_MOST_WIDENING = 100.0


@dataclass(frozen=True)
class Adjustment:
    """The calibrated link's three numbers. Novelty counts the calibration data's deviations."""

    scale: float  # of the logits, or of the noise's deviation
    onset: float = 0.0  # the novelty around which a prediction is widened
    strength: float = 0.0  # of that widening

    def alarm(self, novelty: Tensor) -> Tensor:
        """How far to flatten class probabilities. It levels off, as uniform ones stay so."""
        return self.strength * (2 * (novelty - self.onset)).sigmoid()

    def widening(self, novelty: Tensor) -> Tensor:
        """The factor on a real target's whole deviation."""
        return (1 + self.strength * (novelty - self.onset).relu()).clamp(max=_MOST_WIDENING)


@dataclass(frozen=True)
class Allowance:
    """How clean data's NLL is spent. docs/calibrating.md says how these were chosen."""

    tolerance: float  # the default, in nats for each position
    prior_share: float  # of the tolerance, for a wider prior; novelty gets the rest
    lowest_onset: float | None  # None where the likelihood has nothing to scale or widen
    most_share: float | None = None  # of the best NLL, that the default tolerance may be


FOR_CLASSES = Allowance(tolerance=0.008, prior_share=0.15, lowest_onset=0.0, most_share=0.1)
FOR_REAL_TARGETS = Allowance(tolerance=0.05, prior_share=0.7, lowest_onset=2.0)
FOR_PRIOR_ALONE = Allowance(tolerance=0.02, prior_share=1.0, lowest_onset=None)
