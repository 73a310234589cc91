"""Decisions that hold in finite samples, from the scores of held-back calibration examples.

Examples are exchangeable, and the positions of one example are not. So each example has the same
weight, shared between its positions, as in conformal risk control (Angelopoulos et al.).
"""

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from ..errors import SubnetlapError, warn
from ..model.layout import OutputLayout
from ..support.devices import CPU
from ..support.saved import Saved
from .abstention import fewest_trials, lowest_safe_log_odds

ONE_IN = 3  # of the calibration examples is held back
MOST_EXAMPLES = 20_000  # whose scores are kept

# A score that ties with a held-back one must still tie after another batch's rounding.
_ROUNDING = 1e-4
_ROUNDING_OF_PROBS = 3e-7
TABLES = ("misfit", "doubt", "wrong", "novelty")


@dataclass(frozen=True, eq=False)
class Guarantees:
    """The scores of the held-back examples, and the decisions that follow from them.

    Each table is (examples, some of their positions) in float32 on the CPU, with NaN for no
    position. `misfit` is the true target's conformal score, `doubt` minus the log-odds of the
    likeliest class, `wrong` whether that class was wrong, and `novelty` the prediction's.
    """

    tables: Mapping[str, Tensor]
    axis: int | None  # of the outputs' layout
    shape: tuple[int, ...] | None  # of every real target, if `misfit` has a column for each entry
    _sorted: dict[str, "_SortedScores"] = field(default_factory=dict, init=False, repr=False)

    def reaches(self, level: float) -> bool:
        """Whether there are enough examples for sets or intervals at this `level`."""
        return self._scores("misfit").examples >= _fewest_examples(level)

    def prediction_set(self, probs: Tensor, level: float, top_k: bool = False) -> Tensor:
        """Mark the classes of a set that holds the true one with a chance of at least `level`.

        With `top_k`, `probs` are those of the likeliest few classes, in order.
        """
        layout = OutputLayout(tuple(probs.shape[1:]), self.axis)
        return layout.unfold(self.folded_set(layout.fold(probs.detach()), level, top_k=top_k))

    def folded_set(self, probs: Tensor, level: float, *, top_k: bool = False) -> Tensor:
        """The same as `prediction_set`, for probabilities (batch, positions, width)."""
        misfits = self._scores("misfit")
        bound = misfits.bound(level, " with a label" if self.axis else " with a true label")
        # Logits that calibration shrank to next to nothing have had their rounding shrunk too.
        uniform = math.log(max(1, probs.shape[2] - 1) if self.axis else 2)
        extent = min(1.0, float((misfits.scores[[0, -1]] - uniform).abs().max()))
        bound += (_ROUNDING * extent + _ROUNDING_OF_PROBS) * (1 + abs(bound))
        if top_k:
            likeliest_left_out = _left_out(probs).minimum(probs[..., -1:])
            if bool((-likeliest_left_out.logit() <= bound).any()):
                raise SubnetlapError(
                    f"At level={level:g}, a set may hold more than the {probs.shape[2]} classes of "
                    "this prediction; predict with a larger top_k, or without it."
                )
        scores = _top_k_scores(probs) if top_k else class_scores(probs)
        return ~(scores > bound)  # so a row of NaN rules no class out

    def interval(self, mean: Tensor, variance: Tensor, level: float) -> tuple[Tensor, Tensor]:
        """Give the ends of intervals that hold a real target with a chance of at least `level`."""
        factor: Tensor | float = self._scores("misfit").bound(level)
        if tuple(mean.shape[1:]) == self.shape:
            factor = mean.new_tensor(self._bounds_by_output(level)).view(mean.shape[1:])
        rounding = 2 * torch.finfo(mean.dtype).eps * mean.abs()
        reach = (1 + _ROUNDING) * factor * variance.sqrt() + rounding
        return mean - reach, mean + reach

    def accepted(self, probs: Tensor, risk: float, confidence: float, top_k: bool) -> Tensor:
        """Mark the positions among which the likeliest class errs at most at the rate `risk`."""
        doubt = self._table("doubt")
        counted = ~doubt.isnan()
        asked = f"risk={risk:g} at confidence={confidence:g}"
        _require(fewest_trials(risk, confidence), int(counted.sum()), asked, " with a label")
        wrong = self._table("wrong")[counted].bool().numpy()
        lowest = lowest_safe_log_odds(-doubt[counted].double().numpy(), wrong, risk, confidence)
        layout = OutputLayout(tuple(probs.shape[1:]), self.axis)
        probs = layout.fold(probs.detach())
        log_odds = -_top_k_scores(probs)[..., 0] if top_k else top_log_odds(probs)[0]
        positions = () if layout.shape == (1,) else layout.position_shape
        return (log_odds > lowest).reshape(len(probs), *positions)

    def p_values(self, novelty: Tensor) -> Tensor:
        """Give the share of the held-back examples, and this one, that are at least as novel."""
        held_back = self._scores("novelty")
        _require(1, held_back.examples, "A p-value")
        values = novelty.detach().to(CPU).double()
        rounding = _ROUNDING * (1 + values.abs()).nan_to_num(posinf=0)
        shares = held_back.share_at_least(values - rounding).masked_fill(values.isnan(), math.nan)
        return shares.to(novelty.dtype).to(novelty.device)

    def saved(self) -> Saved:
        """Give what a file keeps of the guarantees, for which it needs format version 2."""
        header = {"axis": self.axis, "shape": self.shape, "tables": list(self.tables)}
        tensors = {f"held_back.{name}": table for name, table in self.tables.items()}
        return Saved({"held_back": header}, tensors)

    @classmethod
    def restore(cls, saved: Saved) -> Self:
        """Read what `saved` gave. A KeyError says that the file is damaged."""
        header = saved.header["held_back"]
        tables = {name: saved.tensors[f"held_back.{name}"] for name in header["tables"]}
        lengths = {len(table) for table in tables.values()}
        are_tables = all(t.ndim == 2 and t.dtype == torch.float32 for t in tables.values())
        shape = None if header["shape"] is None else tuple(header["shape"])
        if set(tables) - set(TABLES) or not are_tables or len(lengths) > 1:
            raise KeyError("held_back")
        if shape is not None and math.prod(shape) != tables["misfit"].shape[1]:
            raise KeyError("held_back")
        return cls(tables, header["axis"], shape)

    def _bounds_by_output(self, level: float) -> list[float]:
        """Each real output's own bound, or that of all where too many targets were missing."""
        columns = [_SortedScores(column) for column in self.tables["misfit"].split(1, dim=1)]
        rare = [
            at for at, scores in enumerate(columns) if scores.examples < _fewest_examples(level)
        ]
        if rare:
            warn(
                f"The outputs {rare} had too few calibration targets for a promise of their own at "
                f"level={level:g}, so they take the bound of all outputs. Calibrate on more."
            )
        for at in rare:
            columns[at] = self._scores("misfit")
        return [scores.bound(level) for scores in columns]

    def _table(self, name: str) -> Tensor:
        return self.tables.get(name, torch.empty(0, 1, device=CPU))

    def _scores(self, name: str) -> "_SortedScores":
        if name not in self._sorted:
            self._sorted[name] = _SortedScores(self._table(name))
        return self._sorted[name]


class _SortedScores:
    """A table's scores in order, with the weight of the examples up to each."""

    def __init__(self, table: Tensor) -> None:
        present = ~table.isnan()
        counts = present.sum(dim=1, keepdim=True)
        self.examples = int((counts > 0).sum())
        self.scores, order = table[present].double().sort()
        weights = (present / counts.double())[present][order]
        self.below = torch.cat([weights.new_zeros(1), weights.cumsum(dim=0)])

    def bound(self, level: float, which: str = "") -> float:
        """Find the score that a new example stays within, with a chance of at least `level`."""
        _require(_fewest_examples(level), self.examples, f"level={level:g}", which)
        place = int(torch.searchsorted(self.below[1:], level * (self.examples + 1) - 1e-7))
        return float(self.scores[min(place, len(self.scores) - 1)])

    def share_at_least(self, scores: Tensor) -> Tensor:
        """Give the share of examples that score as high. A p-value counts the new one too."""
        above = self.below[-1] - self.below[torch.searchsorted(self.scores, scores.contiguous())]
        return ((1 + above) / (self.examples + 1)).clamp(max=1)


def class_scores(probs: Tensor) -> Tensor:
    """Score folded probabilities by minus their log-odds, which tell apart those near 1."""
    if probs.shape[2] == 1:  # yes or no, where the other class's probability is not given
        return -_log(probs)
    top = probs.argmax(dim=2, keepdim=True)
    rest = probs.scatter(2, top, 0).sum(dim=2, keepdim=True)
    return _log((1 - probs).scatter(2, top, rest)) - _log(probs)


def top_log_odds(probs: Tensor) -> tuple[Tensor, Tensor]:
    """Give the likeliest class's log-odds and label, (batch, positions). Yes is 0, and no 1."""
    if probs.shape[2] == 1:
        probs = torch.cat([1 - probs, probs], dim=2)
        top, guess = probs.max(dim=2)
        return _log(top) - _log(probs.amin(dim=2)), 1 - guess
    top, guess = probs.max(dim=2)
    return _log(top) - _log(probs.scatter(2, guess.unsqueeze(2), 0).sum(dim=2)), guess


def check_share(name: str, value: float) -> float:
    """Return the user's option `name` as a float, if it lies strictly between 0 and 1."""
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
    rest = probs[..., 1:].sum(dim=2, keepdim=True) + _left_out(probs)
    return _log(torch.cat([rest, 1 - probs[..., 1:]], dim=2)) - _log(probs)


def _fewest_examples(level: float) -> int:
    return math.ceil(level / (1 - level) - 1e-7)


def _log(probs: Tensor) -> Tensor:
    return probs.clamp(min=torch.finfo(probs.dtype).tiny).log()


def _require(needed: int, available: int, asked: str, which: str = "") -> None:
    """Refuse what was `asked` if too few examples are held back. `which` says which count."""
    needed = max(needed, 1)
    if available >= needed:
        return
    if needed > MOST_EXAMPLES:
        cure = f"No more than {MOST_EXAMPLES} are kept, so ask for less."
    else:
        cure = "Pass more examples to calibrate, or ask for less."
    raise SubnetlapError(
        f"{asked} needs at least {ONE_IN * needed} calibration examples{which}. "
        f"One in {ONE_IN} is held back for guarantees, and this posterior has {available} of the "
        f"{needed} that it takes. {cure}"
    )
