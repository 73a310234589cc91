"""The posterior's rival: the plain network, with one scale that is fitted on labelled data.

The scale multiplies the logits, or the deviation of a real target's noise. `calibrate` fits it, and
`evaluate` scores it. A *row* is what the network says of one target: of a position's class, or of
one real output. A user's own likelihood has no rival.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from ..likelihoods.links.base import Link
from ..model.layout import OutputLayout
from ..support.devices import CPU, to_float64
from ..support.pieces import slices
from ..support.reservoir import TableSample
from .ranked import ranked_softmax

_MOST_ROWS = 2**18  # in a sample
_LOG_SCALES = math.log(1e-4), math.log(1e4)
# For a class that some batches lack, as a question's answer may lie at any position of its text.
_ABSENT_LOGIT = -1e30


class Rival(ABC):
    """A way to scale what the plain network says."""

    name: ClassVar[str]  # as a report calls it
    temperature_power: ClassVar[int]  # of the scale, as people quote it: higher for less sure

    @abstractmethod
    def rows(self, link: Link, outputs: Tensor, layout: OutputLayout) -> Tensor:
        """Turn folded outputs into rows, (examples, rows, m)."""

    @abstractmethod
    def targets(self, observed: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Line up `Labels.observed` with `rows` on the CPU, and say which of the rows count."""

    @abstractmethod
    def scaled(self, rows: Tensor, scale: Tensor | float) -> Tensor:
        """Scale rows (n, m) by one number, or by one for each, (n, 1)."""

    @abstractmethod
    def best_scale(self, rows: Tensor, targets: Tensor) -> float:
        """Find the scale with the lowest NLL, for rows (n, m)."""


class TemperatureScaling(Rival):
    """For classes. A row holds logits, and its target each class's share."""

    name = "temperature scaling"
    temperature_power = -1

    def rows(self, link: Link, outputs: Tensor, layout: OutputLayout) -> Tensor:
        return link.without_variance(to_float64(outputs), layout)["logits"].to(CPU)

    def targets(self, observed: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        shares = observed.to(CPU)
        if not shares.is_floating_point():
            shares = one_hot(shares + 1, rows.shape[2] + 1)[..., 1:]
        return shares.to(rows.dtype), shares.sum(dim=2) > 0

    def scaled(self, rows: Tensor, scale: Tensor | float) -> Tensor:
        return rows * scale

    def best_scale(self, rows: Tensor, targets: Tensor) -> float:
        # Without an error the best scale is infinite, so then allow for one to come, as Platt did.
        is_flawless = bool((targets.gather(1, rows.argmax(dim=1, keepdim=True)) == 1).all())
        smoothing = 2 / (len(rows) + 2) if is_flawless else 0.0

        def slope(scale: float) -> float:
            total = 0.0
            for block in slices(len(rows), rows.shape[1], CPU):
                logits = rows[block]
                present = (logits > _ABSENT_LOGIT).to(targets.dtype)
                uniform = present / present.sum(dim=1, keepdim=True).clamp(min=1)
                shares = targets[block].lerp(uniform, smoothing)
                expected = (logits * scale).softmax(dim=1) * shares.sum(dim=1, keepdim=True)
                total += float(((expected - shares) * logits).sum())
            return total

        # No error speaks for less confidence.
        return _scale_without_slope(slope, floor=1.0 if is_flawless else 0.0)


@dataclass(frozen=True)
class RankedTemperatureScaling(TemperatureScaling):
    """For a vocabulary, whose logits are too many to copy.

    `rows` leaves them where they are, and `targets` gives labels. The other methods take the rows
    of ranked.py, with the labels' ranks for targets.
    """

    classes: int

    def rows(self, link: Link, outputs: Tensor, layout: OutputLayout) -> Tensor:
        return outputs

    def targets(self, observed: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        labels = observed.to(CPU)
        return labels.unsqueeze(2), labels >= 0

    def best_scale(self, rows: Tensor, targets: Tensor) -> float:
        if not targets.any():  # no error speaks for less confidence, or shows how much more
            return 1.0

        def slope(scale: float) -> float:
            total = 0.0
            for block in slices(len(rows), rows.shape[1], CPU):
                gaps = rows[block] - rows[block, :1]
                _, masses = ranked_softmax(self.classes, scale * gaps)
                total += float((masses * gaps).sum())
            return total

        return _scale_without_slope(slope)


class TunedNoise(Rival):
    """For real targets. A row holds one output's mean and variance, and its target the value."""

    name = "tuned noise"
    temperature_power = 1

    def rows(self, link: Link, outputs: Tensor, layout: OutputLayout) -> Tensor:
        fields = link.without_variance(to_float64(outputs), layout)
        return as_rows([fields["target_mean"], fields["total_variance"]], layout)

    def targets(self, observed: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        values = observed.to(CPU).flatten(1)
        return values.unsqueeze(2), torch.ones_like(values, dtype=torch.bool)

    def scaled(self, rows: Tensor, scale: Tensor | float) -> Tensor:
        return torch.cat([rows[:, :1], rows[:, 1:] * scale**2], dim=1)

    def best_scale(self, rows: Tensor, targets: Tensor) -> float:
        squares = (targets[:, 0] - rows[:, 0]).square() / rows[:, 1]
        return max(float(squares.mean().sqrt()), 1e-30)


def choose_rival(link: Link, layout: OutputLayout) -> Rival | None:
    """Choose the rival by what the link says of such outputs, which are not a vocabulary's."""
    outputs = torch.zeros(1, layout.positions, layout.width, dtype=torch.float64, device=CPU)
    fields = link.without_variance(outputs, layout)
    if "logits" in fields:
        return TemperatureScaling()
    return TunedNoise() if "total_variance" in fields else None


def row_sample(most_bytes: int) -> TableSample:
    """Start a bounded sample, whose columns "rows" and "targets" may differ in their classes."""
    return TableSample(_MOST_ROWS, most_bytes, fills={"rows": _ABSENT_LOGIT, "targets": 0.0})


def as_rows(values: list[Tensor], layout: OutputLayout) -> Tensor:
    """Put m tensors that are shaped like real targets side by side: (examples, rows, m)."""
    return torch.stack([layout.fold(v.to(CPU)).flatten(1).double() for v in values], dim=2)


def _scale_without_slope(slope: Callable[[float], float], floor: float = 0.0) -> float:
    """Where the NLL's `slope` is zero, but at least `floor`; or else an end of the range."""
    from scipy.optimize import brentq  # slow to import

    low, high = _LOG_SCALES
    if slope(math.exp(low)) >= 0:
        return math.exp(low)
    if slope(math.exp(high)) <= 0:
        return math.exp(high)
    log_scale = brentq(lambda x: slope(math.exp(x)), low, high, xtol=1e-8)
    return max(math.exp(log_scale), floor)
