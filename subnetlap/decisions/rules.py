"""Thresholds, and the code that applies them to a prediction's fields.

A `Prediction` and a served module run the same rules, so none may branch on a tensor's values,
unless it is for `top_k`. Each gives its decisions under the names that a module's answer has.
"""

import math

import torch
from torch import Tensor

from ..errors import SubnetlapError
from ..likelihoods.links.base import Fields
from ..model.layout import OutputLayout
from ..support.buffers import Constants
from ..support.devices import CPU, convert, convert_like
from .scores import MARGIN, class_scores, left_out, top_k_scores, top_log_odds, top_margin

# A score that ties with a held-back one must still tie after another batch's rounding.
_ROUNDING = 1e-4
_ROUNDING_OF_PROBS = 3e-7


class SetRule(Constants):
    """Marks the classes whose scores are within their bounds.

    `bounds` has one for each of the first classes, and a last for all others. `extremes` are the
    lowest and highest held-back score. Of yes-or-no outputs, each is a class.
    """

    bounds: Tensor
    extremes: Tensor

    def __init__(
        self, axis: int | None, bounds: list[float], extremes: Tensor, allow_empty: bool
    ) -> None:
        super().__init__()
        self.axis = axis
        self.allow_empty = allow_empty
        self.keep(bounds=_float64(bounds), extremes=extremes)

    def forward(self, fields: Fields) -> Fields:
        layout = OutputLayout(tuple(fields["probs"].shape[1:]), self.axis)
        probs = layout.fold(fields["probs"].detach())
        top_classes = layout.fold(fields["classes"]) if "classes" in fields else None
        return {"prediction_set": layout.unfold(self.folded(probs, top_classes))}

    def folded(self, probs: Tensor, top_classes: Tensor | None = None) -> Tensor:
        """Give the sets for probabilities (batch, positions, width), or for those of `top_k`."""
        bounds = self._rounded_up(probs)
        if top_classes is not None:
            self._require_no_other(probs, bounds)
            classes = top_classes
            scores = top_k_scores(probs)
        elif self.axis:
            classes = torch.arange(probs.shape[2], device=probs.device)
            scores = class_scores(probs)
        else:
            classes = torch.arange(probs.shape[1], device=probs.device).unsqueeze(1)
            scores = class_scores(probs)
        # Negated, so that a row of NaN rules no class out.
        inside = ~(scores > bounds[classes.clamp(0, bounds.shape[0] - 1)])
        return inside if self.allow_empty else inside | self._likeliest(probs)

    def _rounded_up(self, probs: Tensor) -> Tensor:
        bounds = convert_like(self.bounds, probs)
        # Logits that calibration shrank to next to nothing have had their rounding shrunk too.
        uniform = probs.new_full((), probs.shape[2] - 1 if self.axis else 2).clamp(min=1).log()
        extent = (convert_like(self.extremes, probs) - uniform).abs().max().clamp(max=1)
        return bounds + (_ROUNDING * extent + _ROUNDING_OF_PROBS) * (1 + bounds.abs())

    def _likeliest(self, probs: Tensor) -> Tensor:
        if self.axis:
            return _is_first_largest(probs)
        if probs.shape[1] == 1:  # the empty set stands for a no
            return probs > 0.5
        return _is_first_largest(probs.mT).mT

    def _require_no_other(self, probs: Tensor, bounds: Tensor) -> None:
        if probs.shape[2] == len(bounds) - 1:  # no class is left out
            return
        likeliest_left_out = left_out(probs).minimum(probs[..., -1:])
        widest = bounds[: max(1, len(bounds) - 1)].max()
        if bool((-likeliest_left_out.logit() <= widest).any()):
            raise SubnetlapError(
                f"At this level, a set may hold more than the {probs.shape[2]} classes of this "
                "prediction; predict with a larger top_k, or without it."
            )


class IntervalRule(Constants):
    """Gives the ends of intervals that reach so many predicted deviations from the mean.

    `factors` has one for each output of a fixed shape, and a last for outputs of any other.
    """

    factors: Tensor

    def __init__(self, factors: list[float]) -> None:
        super().__init__()
        self.keep(factors=_float64(factors))

    def forward(self, fields: Fields) -> Fields:
        deviation = fields["total_variance"].sqrt()
        mean = fields["target_mean"]
        last = self.factors.shape[0] - 1
        outputs = torch.arange(math.prod(mean.shape[1:]), device=mean.device)
        places = outputs.where(outputs[-1] + 1 == last, last).view(mean.shape[1:])
        factors = convert_like(self.factors, deviation)[places]
        rounding = 2 * torch.finfo(deviation.dtype).eps * mean.abs()
        reach = (1 + _ROUNDING) * factors * deviation + rounding
        return {"low": mean - reach, "high": mean + reach}


class AcceptRule(Constants):
    """Accepts a position if it is sure enough, and not too novel.

    `ranking` is "margin", or "log_odds" for those of the likeliest class after calibration.
    """

    most_novelty: Tensor

    def __init__(self, axis: int | None, ranking: str, lowest: float, most_novelty: float) -> None:
        super().__init__()
        self.axis = axis
        self.ranking = ranking
        # Named for its ranking, so that the other's cannot be loaded in its place.
        self.keep(**{ranking: _float64(lowest)}, most_novelty=_float64(most_novelty))

    def forward(self, fields: Fields) -> Fields:
        layout = OutputLayout(tuple(fields["probs"].shape[1:]), self.axis)
        sureness = self._sureness(fields, layout)
        novelty = fields["novelty"].unsqueeze(-1).flatten(1)  # (batch, 1 or positions)
        is_sure = sureness > convert_like(getattr(self, self.ranking), sureness)
        is_familiar = novelty <= convert_like(self.most_novelty, novelty)
        positions = () if layout.shape == (1,) else layout.position_shape
        return {"accepted": (is_sure & is_familiar).reshape(sureness.shape[0], *positions)}

    def _sureness(self, fields: Fields, layout: OutputLayout) -> Tensor:
        if self.ranking == "margin":
            if MARGIN in fields:
                return fields[MARGIN]
            return top_margin(layout.fold(fields["mean"]))[0]
        probs = layout.fold(fields["probs"])
        return -top_k_scores(probs)[..., 0] if "classes" in fields else top_log_odds(probs)[0]


class PValueRule(Constants):
    """Looks up a novelty's p-value by how many of the sorted held-back `scores` lie below it."""

    scores: Tensor  # (n,)
    p_values: Tensor  # (n + 1,)

    def __init__(self, scores: Tensor, p_values: Tensor) -> None:
        super().__init__()
        self.keep(scores=scores, p_values=p_values)

    def forward(self, fields: Fields) -> Fields:
        novelty = fields["novelty"].detach()
        values = convert(novelty, self.scores.device, torch.float64)
        sizes = values.abs()
        lowered = values - _ROUNDING * (1 + sizes.where(sizes.isfinite(), 0))
        p_values = self.p_values[_count_below(self.scores, lowered)]
        return {"novelty_p_value": convert_like(values.where(values.isnan(), p_values), novelty)}


def _float64(values: float | list[float]) -> Tensor:
    return torch.tensor(values, dtype=torch.float64, device=CPU)


def _is_first_largest(values: Tensor) -> Tensor:
    return values.argmax(dim=2, keepdim=True) == torch.arange(values.shape[2], device=values.device)


def _count_below(ordered: Tensor, values: Tensor) -> Tensor:
    if not torch.compiler.is_exporting():
        return torch.searchsorted(ordered, values.contiguous())
    # ONNX has no such operator, so this is the same binary search, unrolled.
    size = ordered.shape[0]
    count = torch.zeros_like(values, dtype=torch.long)
    for power in reversed(range(size.bit_length())):
        further = (count + 2**power).clamp(max=size)
        count = further.where(ordered[further - 1] < values, count)
    return count
