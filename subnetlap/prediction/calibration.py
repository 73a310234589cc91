"""What `Laplace.calibrate` found, and the predictions that follow from it."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from ..adaptation.baseline import Baseline
from ..adaptation.record import Adaptation
from ..decisions.guarantees import Guarantees
from ..likelihoods.base import FoldedLikelihood
from ..likelihoods.links.adjustment import Adjustment
from ..likelihoods.links.base import Fields
from ..model.layout import OutputLayout
from ..novelty.combined import Novelty
from ..novelty.features import NoveltyFeatures, as_field
from ..posterior.state import FitState
from ..support.saved import Saved
from .closed_form.calibration import ForwardOnly

_LINK = "link."  # before the names of the adjustment's tensors in a file


@dataclass(frozen=True, eq=False)
class Calibration:
    """A calibrated link, the novelty that it reads, and the guarantees that hold for both."""

    state: FitState  # the one that it holds for
    adjustment: Adjustment
    ridges: tuple[float, float]  # of the weak and the reference prior, which novelty compares
    novelty: Novelty
    guarantees: Guarantees | None = None
    rival_scale: float = 1.0  # the plain network's best on the same data, for `evaluate`
    forward_only: ForwardOnly | None = None  # where this link and novelty take backward passes
    reads_variance: bool = True  # if neither the link nor novelty does, they take one forward pass
    baseline: Baseline | None = None  # of a classifier's calibration data, for `adapt`
    adaptation: Adaptation | None = None

    @property
    def without_backward(self) -> ForwardOnly | None:
        """The link and novelty for `to_module(backward=False)`, if there are any."""
        if self.reads_variance:
            return self.forward_only
        return ForwardOnly(
            self.state.noise, self.adjustment, self.novelty, guarantees=self.guarantees
        )

    @property
    def novelty_ridges(self) -> tuple[float, ...]:
        """The `ridges`, or none if novelty does not read the variances under them."""
        return self.ridges if self.novelty.reads_variances else ()

    def novelty_of(self, features: NoveltyFeatures, layout: OutputLayout) -> Tensor:
        """Give `Prediction.novelty` for examples with these features."""
        return as_field(self.novelty(features), layout)

    def fields(
        self,
        likelihood: FoldedLikelihood,
        layout: OutputLayout,
        f: Tensor,
        spread: Tensor,
        novelty: Tensor,
    ) -> Fields:
        """Give what the calibrated link says about the targets of folded outputs f."""
        spread, by_position = link_inputs(f, spread, novelty, self.reads_variance)
        return likelihood.link.calibrated(f, spread, by_position, self.adjustment, layout)

    def describe(self) -> str:
        """Give the calibration's line in a posterior's description."""
        link = self.adjustment
        word = "calibrated"
        if self.adaptation is not None:
            word = f"adapted to {self.adaptation.report.examples:,} inputs"
        if not link.strength:
            return word
        line = f"{word}: scale {link.scale:.3g}, wider from a novelty of {link.onset:.2f}"
        if link.bias is not None:
            line += ", with a bias for each class"
        if link.full_share:
            line += " where the variance agrees"
        return line if link.by_output is None else f"{line}, with a width for each output"

    def saved(self) -> Saved:
        """Give what a file keeps of a calibration that has its guarantees.

        The header's `calibration` has the `Adjustment`'s numbers, `ridges`, `rival_scale` and, from
        version 3, `reads_variance`. Its tensors are `link.NAME`. For regression, `scale` is the
        fit's `noise` again. A ridge is a prior's largest precision times temperature · noise^p.
        """
        assert self.guarantees is not None
        numbers = {"ridges": self.ridges, "rival_scale": self.rival_scale}
        numbers["reads_variance"] = self.reads_variance
        link = self.adjustment.saved()
        header = {"calibration": {**link.header, **numbers}}
        tensors = {_LINK + name: tensor for name, tensor in link.tensors.items()}
        parts = self.novelty, self.guarantees, self.forward_only, self.baseline, self.adaptation
        for part in parts:
            if part is not None:
                saved = part.saved()
                header |= saved.header
                tensors |= saved.tensors
        return Saved(header, tensors)

    @classmethod
    def restore(cls, saved: Saved, state: FitState) -> Self:
        """Read what `saved` gave, for the fit `state`. Loading has checked the header's values."""
        header = saved.header["calibration"]
        link = Adjustment.restore(Saved(header, saved.under(_LINK).tensors), state.curvature.device)
        weak, reference = header["ridges"]
        novelty = Novelty.restore(saved, state.curvature.device)
        if ("reads_variance" in header) != ("full_share" in header):  # version 2 has neither
            raise KeyError("calibration")
        reads_variance = header.get("reads_variance", True)
        if not reads_variance and (state.activations is None or novelty.reads_variances):
            raise KeyError("reads_variance")
        guarantees = Guarantees.restore(saved, state.spec.class_dim)
        forward_only = ForwardOnly.restore(saved, state)
        baseline = Baseline.restore(saved)
        links = 1 if forward_only is None else 2
        adaptation = Adaptation.restore(saved, baseline, links, state.curvature.device)
        if guarantees.is_adapted != (adaptation is not None):
            raise KeyError("held_back")
        return cls(
            state,
            link,
            (weak, reference),
            novelty,
            guarantees=guarantees,
            rival_scale=header["rival_scale"],
            forward_only=forward_only,
            reads_variance=reads_variance,
            baseline=baseline,
            adaptation=adaptation,
        )


def link_inputs(
    f: Tensor, spread: Tensor, novelty: Tensor, reads_variance: bool
) -> tuple[Tensor, Tensor]:
    """The spread that a calibrated link reads for folded f, and novelty (batch, positions, 1)."""
    if not reads_variance:
        spread = torch.zeros_like(spread)
    return spread, novelty.reshape(f.shape[0], -1, 1).expand(-1, f.shape[1], -1)
