"""What `Laplace.calibrate` found, and the predictions that follow from it."""

import math
from dataclasses import asdict, dataclass
from typing import Self

from torch import Tensor

from ..decisions.guarantees import Guarantees
from ..likelihoods.base import FoldedLikelihood
from ..likelihoods.links.adjustment import Adjustment
from ..likelihoods.links.base import Fields
from ..model.layout import OutputLayout
from ..novelty.scores import Novelty, NoveltyFeatures, as_field
from ..posterior.state import FitState
from ..support.saved import Saved
from .closed_form.calibration import ForwardOnly


@dataclass(frozen=True, eq=False)
class Calibration:
    state: FitState  # the one that it holds for
    adjustment: Adjustment
    ridges: tuple[float, float]  # of the weak and the reference prior, which novelty compares
    novelty: Novelty
    guarantees: Guarantees | None = None
    rival_scale: float = 1.0  # the plain network's best on the same data, for `evaluate`
    forward_only: ForwardOnly | None = None  # for `to_module(backward=False)`

    def novelty_of(self, signs: NoveltyFeatures, layout: OutputLayout) -> Tensor:
        """`Prediction.novelty`."""
        return as_field(self.novelty(signs), layout)

    def fields(
        self,
        likelihood: FoldedLikelihood,
        layout: OutputLayout,
        f: Tensor,
        spread: Tensor,
        novelty: Tensor,
    ) -> Fields:
        """What the calibrated link says about the targets."""
        by_position = novelty.reshape(len(f), -1, 1).expand(-1, f.shape[1], -1)
        return likelihood.link.calibrated(f, spread, by_position, self.adjustment, layout)

    def describe(self) -> str:
        by = self.adjustment
        link = f": scale {by.scale:.3g}, wider from a novelty of {by.onset:.2f}"
        return "calibrated" + (link if by.strength else "")

    def saved(self) -> Saved:
        assert self.guarantees is not None
        held = self.guarantees.saved()
        numbers = {"ridges": self.ridges, "rival_scale": self.rival_scale}
        header = {"calibration": asdict(self.adjustment) | numbers}
        other = self.forward_only.saved() if self.forward_only else Saved({}, {})
        tensors = {**self.novelty.saved(), **held.tensors, **other.tensors}
        return Saved({**header, **held.header, **other.header}, tensors)

    @classmethod
    def restore(cls, saved: Saved, state: FitState) -> Self:
        header = saved.header["calibration"]
        scale, onset, strength = (float(header[key]) for key in ("scale", "onset", "strength"))
        weak, reference = map(float, header["ridges"])
        rival = float(header["rival_scale"])
        finite = all(map(math.isfinite, (scale, onset, strength, weak, reference, rival)))
        if not (finite and min(scale, weak, reference, rival) > 0 and strength >= 0):
            raise KeyError("calibration")
        adjustment = Adjustment(scale, onset, strength)
        novelty = Novelty.restore(saved, state.curvature.device)
        held, other = Guarantees.restore(saved), ForwardOnly.restore(saved, state)
        return cls(state, adjustment, (weak, reference), novelty, held, rival, other)
