"""What calibration changes in a likelihood's predictive, and how far it may go."""

from dataclasses import dataclass, fields
from typing import Self

import torch
from torch import Tensor

from ...support.saved import Saved

_MOST_WIDENING = 100.0


@dataclass(frozen=True, eq=False)
class Adjustment:
    """The calibrated link's numbers. Novelty counts the calibration data's deviations.

    A field's default is the arithmetic of the files that lack it. Tensors are in float64.
    """

    scale: float  # of the logits, or of the noise's deviation
    onset: float = 0.0  # the novelty around which a prediction is widened
    strength: float = 0.0  # of that widening
    # A real target's epistemic over its noise variance, below which the widening fades out.
    full_share: float = 0.0
    # (2, *shape): factors on each real output's epistemic and noise variance.
    by_output: Tensor | None = None
    bias: Tensor | None = None  # (classes,), added to the logits before all else

    def alarm(self, novelty: Tensor) -> Tensor:
        """How far to flatten class probabilities. It levels off, as uniform ones stay so."""
        return self.strength * (2 * (novelty - self.onset)).sigmoid()

    def widening(self, novelty: Tensor, share: Tensor) -> Tensor:
        """The factor on a real target's whole deviation, where its variances have this `share`."""
        excess = self.strength * (novelty - self.onset).relu()
        if self.full_share:
            excess = excess * (share / self.full_share).clamp(max=1).square()
        return (1 + excess).clamp(max=_MOST_WIDENING)

    def saved(self) -> Saved:
        """Its numbers, and the tensors that it has, by their fields' names."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        tensors = {name: value for name, value in values.items() if isinstance(value, Tensor)}
        numbers = {name: value for name, value in values.items() if isinstance(value, int | float)}
        return Saved(numbers, tensors)

    @classmethod
    def restore(cls, saved: Saved, device: torch.device) -> Self:
        """Make again what gave `saved`. A KeyError says that no calibration gave these tensors."""
        if not {"scale", "onset", "strength"} <= saved.header.keys():
            raise KeyError("calibration")
        names = {field.name for field in fields(cls)}
        numbers = {name: float(value) for name, value in saved.header.items() if name in names}
        for name, tensor in saved.tensors.items():
            is_known = name in names and name not in numbers
            if not is_known or tensor.dtype != torch.float64 or not tensor.isfinite().all():
                raise KeyError(name)
        factors = saved.tensors.get("by_output")
        if factors is not None and (factors.shape[:1] != (2,) or not _are_positive(factors)):
            raise KeyError("by_output")
        bias = saved.tensors.get("bias")
        if bias is not None and (bias.ndim != 1 or not len(bias)):
            raise KeyError("bias")
        tensors = {name: tensor.to(device) for name, tensor in saved.tensors.items()}
        return cls(**numbers, **tensors)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Allowance:
    """How clean data's NLL is spent. docs/results.md says how these were chosen."""

    tolerance: float  # the default, in nats for each position
    prior_share: float  # of the tolerance, for a wider prior; novelty gets the rest
    lowest_onset: float | None  # None where the likelihood has nothing to scale or widen
    most_share: float | None = None  # of the best NLL, that the default tolerance may be
    strength: float = 1.0  # of the widening, unless shifted data sets it


def _are_positive(values: Tensor) -> bool:
    return values.numel() > 0 and bool(values.min() > 0)


FOR_CLASSES = Allowance(
    tolerance=0.008, prior_share=0.15, lowest_onset=0.0, most_share=0.1, strength=1.5
)
FOR_REAL_TARGETS = Allowance(tolerance=0.05, prior_share=0.7, lowest_onset=2.0)
FOR_PRIOR_ALONE = Allowance(tolerance=0.02, prior_share=1.0, lowest_onset=None)
