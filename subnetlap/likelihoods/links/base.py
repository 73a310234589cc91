"""What every link does, and the one that serves any likelihood."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor

from ...model.layout import OutputLayout
from .adjustment import FOR_PRIOR_ALONE, Adjustment, Allowance
from .quadrature import Quadrature, covariance_root

Fields = dict[str, Tensor]  # of a `Prediction`, by name

_EXAMPLES_AT_ONCE = 256  # whose points are scored together


@dataclass(frozen=True, eq=False)
class Link:
    """Turns outputs N(f, covariance) into a prediction's fields, and scores targets under it.

    This one adds no field to the mean and variance, and scores by averaging over points.

    Covariances are (batch, positions, width, width), and novelty is (batch, positions, 1). A
    *spread* is the variance that the calibrated link reads at a position: its covariance; or the
    diagonal (width, 1), if it `ignores_correlations`; or (1, 1), the sum along its `contrasts`.

    A served module runs `predict`, `calibrated` and `output_features` under torch.compile and
    export. So those may not branch on a tensor's values, or take `len` of one.
    """

    is_softmax: ClassVar[bool] = False  # so that a shift common to all outputs changes nothing
    ignores_correlations: ClassVar[bool] = False  # it reads only the diagonal of a covariance
    allowance: ClassVar[Allowance] = FOR_PRIOR_ALONE

    log_prob: Callable[[Tensor, Tensor], Tensor]  # the likelihood's

    # Plain Laplace

    def predict(
        self, f: Tensor, covariance: Tensor, layout: OutputLayout, quadrature: Quadrature
    ) -> Fields:
        """What outputs N(f, covariance) say about the targets."""
        return self.from_moments(f, covariance.diagonal(dim1=2, dim2=3), {}, layout)

    def draw_statistics(self, f: Tensor, changes: Tensor, mirror: bool) -> Fields:
        """Terms (draws, batch, ...) to average over sampled outputs f + changes.

        With `mirror`, f − changes are as likely, and may be used too.
        """
        return {}

    def from_moments(
        self, f: Tensor, variances: Tensor, statistics: Fields, layout: OutputLayout
    ) -> Fields:
        """The same as `predict`, from sampled outputs' moments and mean `draw_statistics`."""
        return {}

    def without_variance(self, f: Tensor, layout: OutputLayout) -> Fields:
        """What the network says alone: a real target's fields, or the classes' folded `logits`."""
        return self.from_moments(f, torch.zeros_like(f), {}, layout)

    def log_predictive(
        self, f: Tensor, covariance: Tensor, y: Tensor, quadrature: Quadrature
    ) -> Tensor:
        """log p(y) with the outputs averaged out: (batch,), or (n, batch) for n covariances."""
        if covariance.ndim == 5:
            return torch.stack([self.log_predictive(f, one, y, quadrature) for one in covariance])
        # Positions are independent, so each takes its own coordinates of the points.
        points = quadrature.points(f.shape[1] * f.shape[2], f.device).double()
        count = points.shape[1]
        roots = covariance_root(covariance.flatten(0, 1), quadrature.may_wait)
        changes = roots.reshape_as(covariance) @ points.reshape(*f.shape[1:], count)
        draws = f.unsqueeze(1) + changes.movedim(3, 1)
        log_probs = self.log_prob(draws.flatten(0, 1), y.repeat_interleave(count, dim=0))
        return log_probs.view(len(f), -1).logsumexp(dim=1) - math.log(count)

    def covariance_layout(self, layout: OutputLayout) -> OutputLayout:
        """Which outputs must share a covariance for `predict`."""
        return layout

    def needs_draws(self, layout: OutputLayout) -> bool:
        """Whether these outputs are so many that variances come from a few draws of the weights."""
        return False

    def tensors(self) -> dict[str, Tensor]:
        """The link's own numbers by name, for a module to keep in its state dict."""
        return {}

    def with_tensors(self, tensors: dict[str, Tensor]) -> Self:
        """This link, reading a module's copy of its `tensors`."""
        return self

    # After calibration

    def calibrated(
        self, f: Tensor, spread: Tensor, novelty: Tensor, by: Adjustment, layout: OutputLayout
    ) -> Fields:
        """The calibrated counterpart of `predict`."""
        return {}

    def served(
        self, f: Tensor, spread: Tensor, novelty: Tensor, by: Adjustment, layout: OutputLayout
    ) -> Fields:
        """At least those of the `calibrated` fields that a module gives."""
        return self.calibrated(f, spread, novelty, by, layout)

    def calibrated_log_prob(
        self,
        f: Tensor,
        spread: Tensor,
        novelty: Tensor,
        by: Adjustment,
        y: Tensor,
        quadrature: Quadrature,
    ) -> Tensor:
        """The summed log p(y) under `calibrated`, a scalar."""
        blocks = [slice(at, at + _EXAMPLES_AT_ONCE) for at in range(0, len(f), _EXAMPLES_AT_ONCE)]
        scores = [self.log_predictive(f[at], spread[at], y[at], quadrature) for at in blocks]
        return torch.cat(scores).sum()

    def smoothed_labels(self, f: Tensor, y: Tensor, scale: float, share: float) -> Tensor:
        """Targets with a `share` of their noise averaged out, by the network at this `scale`."""
        return y

    def contrast_count(self, width: int) -> int:
        """How many `contrasts` there are. They involve the largest outputs, one more than this."""
        return 0

    def contrasts(self, f: Tensor) -> Tensor | None:
        """A few directions (batch, positions, k, width) that stand for all, if there are such."""
        return None

    def output_features(self, f: Tensor) -> tuple[Tensor, Tensor]:
        """For novelty: a predicted class (batch, positions), and features (batch, positions, m)."""
        return f.new_zeros(f.shape[:2], dtype=torch.long), f[..., :0]
