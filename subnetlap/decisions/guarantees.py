"""Decisions that hold in finite samples, from the scores of held-back calibration examples.

Examples are exchangeable, and the positions of one example are not. So each example has the same
weight, shared between its positions, as in conformal risk control (Angelopoulos et al.).
"""

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from ..errors import SubnetlapError
from ..model.layout import OutputLayout
from ..support.devices import CPU
from ..support.saved import Saved
from .abstention import fewest_trials, lowest_safe_log_odds

ONE_IN = 3  # of the calibration examples is held back
MOST_EXAMPLES = 20_000  # whose scores are kept

# A score that ties with a held-back one must still tie after another batch's rounding.
_ROUNDING = 1e-4
_ROUNDING_OF_PROBS = 3e-7
_TABLES = ("misfit", "doubt", "wrong", "novelty")


@dataclass(frozen=True, eq=False)
class Guarantees:
    """Tables (examples, some of their positions) in float32 on the CPU, with NaN for no position.

    `misfit` is the true target's score, `doubt` minus the log-odds of the likeliest class, `wrong`
    whether that class was wrong, and `novelty` the prediction's.
    """

    tables: Mapping[str, Tensor]
    axis: int | None  # of the outputs' layout
    shape: tuple[int, ...] | None  # of every real target, if `misfit` has a column for each entry

    def reaches(self, level: float) -> bool:
        """Whether there are enough examples for sets or intervals."""
        return self._ranks("misfit").examples >= _fewest_ranks(level)

    def prediction_set(self, probs: Tensor, level: float, top_k: bool = False) -> Tensor:
        layout = OutputLayout(tuple(probs.shape[1:]), self.axis)
        probs = layout.fold(probs.detach())
        counted = "with a label" if layout.axis else "with a true label"
        ranks = self._ranks("misfit")
        bound = ranks.bound(level, counted)
        # Logits that calibration shrank to next to nothing have had their rounding shrunk too.
        uniform = math.log(max(1, probs.shape[2] - 1) if layout.axis else 2)
        extent = min(1.0, float((ranks.scores[[0, -1]] - uniform).abs().max()))
        bound += (_ROUNDING * extent + _ROUNDING_OF_PROBS) * (1 + abs(bound))
        if top_k:
            likeliest_left_out = _left_out(probs).minimum(probs[..., -1:])
            if bool((-likeliest_left_out.logit() <= bound).any()):
                raise SubnetlapError(
                    f"At level={level:g}, a set may hold more than the {probs.shape[2]} classes of "
                    "this prediction; predict with a larger top_k, or without it."
                )
        scores = _top_k_scores(probs) if top_k else class_scores(probs)
        return layout.unfold(~(scores > bound))  # so a row of NaN rules no class out

    def interval(self, mean: Tensor, variance: Tensor, level: float) -> tuple[Tensor, Tensor]:
        factor: Tensor | float = self._ranks("misfit").bound(level)
        if tuple(mean.shape[1:]) == self.shape:
            columns = self.tables["misfit"].split(1, dim=1)
            factor = mean.new_tensor([_Ranks(each).bound(level) for each in columns])
            factor = factor.view(mean.shape[1:])
        rounding = 2 * torch.finfo(mean.dtype).eps * mean.abs()
        reach = (1 + _ROUNDING) * factor * variance.sqrt() + rounding
        return mean - reach, mean + reach

    def accepted(self, probs: Tensor, risk: float, confidence: float, top_k: bool) -> Tensor:
        doubt, wrong = (
            self.tables.get(name, torch.empty(0, device=CPU)) for name in ("doubt", "wrong")
        )
        counted = ~doubt.isnan()
        asked = f"risk={risk:g} at confidence={confidence:g}"
        _require(fewest_trials(risk, confidence), int(counted.sum()), asked, "with a label")
        lowest = lowest_safe_log_odds(
            -doubt[counted].double().numpy(), wrong[counted].bool().numpy(), risk, confidence
        )
        layout = OutputLayout(tuple(probs.shape[1:]), self.axis)
        probs = layout.fold(probs.detach())
        accepted = (-_top_k_scores(probs)[..., 0] if top_k else top_log_odds(probs)[0]) > lowest
        return accepted.reshape(
            len(probs), *(() if layout.shape == (1,) else layout.position_shape)
        )

    def p_values(self, novelty: Tensor) -> Tensor:
        ranks = self._ranks("novelty")
        _require(1, ranks.examples, "A p-value", "")
        values = novelty.detach().to(CPU).double()
        shares = ranks.share_at_least(values - _ROUNDING * (1 + values.abs()).nan_to_num(posinf=0))
        return shares.masked_fill(values.isnan(), math.nan).to(novelty.dtype).to(novelty.device)

    def saved(self) -> Saved:
        """A file that holds these needs format version 2."""
        header = {"axis": self.axis, "shape": self.shape, "tables": list(self.tables)}
        tensors = {f"held_back.{name}": table for name, table in self.tables.items()}
        return Saved({"held_back": header}, tensors)

    @classmethod
    def restore(cls, saved: Saved) -> Self:
        header = saved.header["held_back"]
        tables = {name: saved.tensors[f"held_back.{name}"] for name in header["tables"]}
        forms = {(len(table), table.ndim, table.dtype) for table in tables.values()}
        if set(tables) - set(_TABLES) or {form[1:] for form in forms} - {(2, torch.float32)}:
            raise KeyError("held_back")
        if len(forms) > 1 or not isinstance(header["axis"], int | None):
            raise KeyError("held_back")
        shape = None if header["shape"] is None else tuple(map(int, header["shape"]))
        if shape is not None and math.prod(shape) != tables["misfit"].shape[1]:
            raise KeyError("held_back")
        return cls(tables, header["axis"], shape)

    @cached_property
    def _sorted(self) -> dict[str, "_Ranks"]:
        return {}

    def _ranks(self, name: str) -> "_Ranks":
        if name not in self._sorted:
            self._sorted[name] = _Ranks(self.tables.get(name, torch.empty(0, 1, device=CPU)))
        return self._sorted[name]


class _Ranks:
    """A table's scores in order, with the weight of the examples up to each."""

    def __init__(self, table: Tensor) -> None:
        present = ~table.isnan()
        counts = present.sum(dim=1, keepdim=True)
        self.examples = int((counts > 0).sum())
        self.scores, order = table[present].double().sort()
        weights = (present / counts.double())[present][order]
        self.below = torch.cat([weights.new_zeros(1), weights.cumsum(dim=0)])

    def bound(self, level: float, counted: str = "") -> float:
        """A new example's score is at most this, with a chance of at least `level`."""
        _require(_fewest_ranks(level), self.examples, f"level={level:g}", counted)
        place = int(torch.searchsorted(self.below[1:], level * (self.examples + 1) - 1e-7))
        return float(self.scores[min(place, len(self.scores) - 1)])

    def share_at_least(self, scores: Tensor) -> Tensor:
        """The new example counts itself, which is what makes this a p-value."""
        above = self.below[-1] - self.below[torch.searchsorted(self.scores, scores.contiguous())]
        return ((1 + above) / (self.examples + 1)).clamp(max=1)


def class_scores(probs: Tensor) -> Tensor:
    """Folded probabilities -> minus their log-odds, which tell apart those that round to 1."""
    if probs.shape[2] == 1:  # yes or no, where the other class's probability is not given
        return -_log(probs)
    top = probs.argmax(dim=2, keepdim=True)
    others = probs.scatter(2, top, 0).sum(dim=2, keepdim=True)
    return _log((1 - probs).scatter(2, top, others)) - _log(probs)


def top_log_odds(probs: Tensor) -> tuple[Tensor, Tensor]:
    """The likeliest class's log-odds and its label, (batch, positions). Yes is 0, and no is 1."""
    if probs.shape[2] == 1:
        probs = torch.cat([1 - probs, probs], dim=2)
        top, guess = probs.max(dim=2)
        return _log(top) - _log(probs.amin(dim=2)), 1 - guess
    top, guess = probs.max(dim=2)
    return _log(top) - _log(probs.scatter(2, guess.unsqueeze(2), 0).sum(dim=2)), guess


def check_share(name: str, value: float) -> float:
    if isinstance(value, Tensor) and value.numel() == 1:
        value = float(value)
    if not (isinstance(value, numbers.Real) and 0 < value < 1):
        raise SubnetlapError(f"{name} must lie strictly between 0 and 1; got {value!r}.")
    return float(value)


def _left_out(probs: Tensor) -> Tensor:
    """The probability of all classes but these, less what rounding may have put there."""
    return (1 - probs.sum(dim=2, keepdim=True) - torch.finfo(probs.dtype).eps).clamp(min=0)


def _top_k_scores(probs: Tensor) -> Tensor:
    """`class_scores` of the likeliest few classes, in order."""
    others = probs[..., 1:].sum(dim=2, keepdim=True) + _left_out(probs)
    return _log(torch.cat([others, 1 - probs[..., 1:]], dim=2)) - _log(probs)


def _fewest_ranks(level: float) -> int:
    return math.ceil(level / (1 - level) - 1e-7)


def _log(probs: Tensor) -> Tensor:
    return probs.clamp(min=torch.finfo(probs.dtype).tiny).log()


def _require(needed: int, found: int, asked: str, counted: str) -> None:
    needed = max(needed, 1)
    if found >= needed:
        return
    if needed > MOST_EXAMPLES:
        cure = f"No more than {MOST_EXAMPLES} are kept, so ask for less."
    else:
        cure = "Pass more examples to calibrate, or ask for less."
    raise SubnetlapError(
        f"{asked} needs at least {ONE_IN * needed} calibration examples{counted and ' '}{counted}. "
        f"One in {ONE_IN} is held back for guarantees, and this posterior has {found} of the "
        f"{needed} that it takes. {cure}"
    )
