"""The calibration examples' scores, and the rules with guarantees that follow from them."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from ..errors import SubnetlapError, warn
from ..support.devices import CPU
from ..support.saved import Saved
from .abstention import Record, fewest_examples
from .quantiles import SortedScores, by_group, fewest_to_cover
from .rules import AcceptRule, IntervalRule, PValueRule, SetRule
from .version_2 import lowest_safe_log_odds

ONE_IN = 3  # of the calibration examples is held back
MOST_EXAMPLES = 20_000  # whose scores are kept
MOST_POSITIONS = 64  # that are kept of one example, unless each output has a column
CONFIDENCE = 0.9  # of abstention, by default
RANKINGS = ("margin", "log_odds", "doubt")  # a calibration of classes has one of these tables
_MONITORED = ("example_novelty", "tuning_novelty")
TABLES = ("misfit", "class_misfit", "class", "novelty", *_MONITORED, *RANKINGS, "wrong")

_BEYOND_THE_MOST_NOVEL = 1.0  # standard deviations, from where nothing is accepted
_MOST_NAMED = 8  # classes or outputs in a warning


@dataclass(frozen=True, eq=False)
class Guarantees:
    """The scores of calibration examples, from which each kind of decision gets its rule.

    Each table is (examples, some of their positions) in float32 on the CPU, with NaN for no
    position. `misfit` is the true target's conformal score, and `novelty` the prediction's.
    The misfit is minus the true class's log-odds, minus a true Bernoulli label's log-probability,
    or a real target's absolute error over the predicted deviation.
    `class_misfit` has the misfits at positions of each `class` that an example holds.
    `example_novelty` has one column, the mean over all real positions, with a target or not.
    `tuning_novelty` has the other examples', across folds, where an example has just one.

    `wrong` says whether the likeliest class was wrong, beside one of the `RANKINGS`: the `margin`
    of all the examples; or, of the held-back ones, its `log_odds`, which format version 2 negates
    as `doubt`.
    """

    tables: Mapping[str, Tensor]
    axis: int | None  # of the outputs' layout
    shape: tuple[int, ...] | None  # of every real target, if `misfit` has a column for each entry
    classes: int | None = None  # how many there are, if `class` is among the tables
    is_adapted: bool = False  # to unlabelled inputs, whose `novelty` is then the only table
    _lowest_safe: dict[tuple[float, float], float] = field(default_factory=dict, repr=False)

    @classmethod
    def of_novelty_alone(cls, novelty: Tensor, axis: int | None) -> Self:
        """For a posterior that was adapted to unlabelled inputs with this novelty, (n,)."""
        return cls({"novelty": novelty.float().unsqueeze(1)}, axis, None, is_adapted=True)

    def require_labels(self) -> None:
        """Refuse sets and abstention, if no labelled examples back them."""
        if self.is_adapted:
            raise SubnetlapError(
                "An adapted posterior has no sets or abstention, as the guarantees held only for "
                "data like the calibration data. Label a few hundred of the new inputs, and call "
                "laplace = laplace.calibrate(those, bias=True)."
            )

    @property
    def has_classes(self) -> bool:
        """Whether there are sets and abstention."""
        return "wrong" in self.tables

    @property
    def has_intervals(self) -> bool:
        """Whether the targets are real, and their likelihood gives them a deviation."""
        return "misfit" in self.tables and not self.has_classes

    def reaches(self, level: float) -> bool:
        """Whether there are enough examples for sets or intervals at this `level`."""
        return self._misfits.examples >= fewest_to_cover(level)

    def set_rule(self, level: float, by_class: bool = False, allow_empty: bool = True) -> SetRule:
        """Make sets that hold the true class with a chance of at least `level`."""
        self.require_labels()
        bounds = [self._bound(level, " with a label" if self.axis else " with a true label")]
        if by_class:
            bounds = [*self._class_bounds(level), math.inf]
        return SetRule(self.axis, bounds, self._misfits.scores[[0, -1]], allow_empty)

    def interval_rule(self, level: float) -> IntervalRule:
        """Make intervals that hold a real target with a chance of at least `level`."""
        pooled = self._bound(level)
        outputs = 0 if self.shape is None else math.prod(self.shape)
        bounds = self._group_bounds(level, outputs, "output", "they take the bound of all outputs")
        return IntervalRule([bounds.get(output, pooled) for output in range(outputs + 1)])

    def accept_rule(self, risk: float, confidence: float = CONFIDENCE) -> AcceptRule:
        """Make abstention with an error rate of at most `risk`. Warns if it accepts nothing."""
        self.require_labels()
        asked = f"risk={risk:g} at confidence={confidence:g}"
        by_margin = "margin" in self.tables
        one_in = 1 if by_margin else ONE_IN
        record = self._record
        _require(fewest_examples(risk, confidence), len(record), asked, " with a label", one_in)
        if (risk, confidence) not in self._lowest_safe:
            self._lowest_safe[risk, confidence] = self._find_lowest_safe(risk, confidence)
        lowest = self._lowest_safe[risk, confidence]
        if lowest == math.inf:
            warn(
                f"Nothing can be accepted at {asked}. {record.shortfall(risk, confidence, one_in)}"
            )
        # A network is often surest far from its data, of which the calibration says nothing.
        most_novelty = float(self._novelties.scores[-1]) + _BEYOND_THE_MOST_NOVEL
        if "doubt" in self.tables:
            most_novelty = math.inf
        return AcceptRule(self.axis, "margin" if by_margin else "log_odds", lowest, most_novelty)

    def p_value_rule(self) -> PValueRule:
        """Make the share of the held-back examples, and a new one, that are at least as novel."""
        _require(1, self._novelties.examples, "A p-value")
        return PValueRule(self._novelties.scores, self._novelties.p_values())

    def example_novelties(self) -> Tensor:
        """Each example's mean novelty, (n,). Version 2 knows only the labelled positions."""
        held_back = self.tables.get("example_novelty", self._table("novelty"))
        means = torch.cat([held_back.nanmean(dim=1), self._table("tuning_novelty")[:, 0]])
        return means[~means.isnan()].double()

    def saved(self) -> Saved:
        """Give what a file keeps of the guarantees.

        The header's `held_back` has the fields and the tables' names, and each table is the tensor
        `held_back.NAME`. Version 2 has only `misfit`, `novelty`, `wrong` and `doubt`.
        """
        header = {"axis": self.axis, "shape": self.shape, "classes": self.classes}
        if self.is_adapted:
            header["is_adapted"] = True
        tensors = {f"held_back.{name}": table for name, table in self.tables.items()}
        return Saved({"held_back": header | {"tables": list(self.tables)}}, tensors)

    @classmethod
    def restore(cls, saved: Saved, class_dim: int | None) -> Self:
        """Read what `saved` gave, for a fit with that class axis. A KeyError says it is damaged."""
        header = saved.header["held_back"]
        tables = saved.under("held_back.").tensors
        if set(header["tables"]) != set(tables) or (header["axis"] or None) != class_dim:
            raise KeyError("held_back")
        shape = None if header["shape"] is None else tuple(header["shape"])
        in_order = {name: tables[name] for name in header["tables"]}
        is_adapted = header.get("is_adapted", False)
        guarantees = cls(in_order, header["axis"], shape, header.get("classes"), is_adapted)
        if not (_fit_each_other(tables) and guarantees._header_fits_tables()):
            raise KeyError("held_back")
        return guarantees

    def _header_fits_tables(self) -> bool:
        if (self.classes is None) == ("class" in self.tables):
            return False
        if self.classes is not None and (self.tables["class"] >= self.classes).any():
            return False
        if not self.has_intervals:
            return self.shape is None
        misfit = self.tables["misfit"]
        if self.shape is not None:
            return math.prod(self.shape) == misfit.shape[1]
        # Outputs have no columns of their own only if they are too many, or differ in number.
        return misfit.shape[1] in (1, MOST_POSITIONS) or bool(misfit.isnan().any())

    def _bound(self, level: float, which: str = "") -> float:
        _require(fewest_to_cover(level), self._misfits.examples, f"level={level:g}", which)
        return self._misfits.bound(level)

    def _class_bounds(self, level: float) -> list[float]:
        if "doubt" in self.tables:
            raise SubnetlapError(
                "by_class needs the calibration examples' classes, which an earlier release did "
                "not save; call laplace = laplace.calibrate(validation) again."
            )
        if self.classes is None:
            raise SubnetlapError(
                "by_class cannot tell which axis of these yes-or-no outputs holds the classes; "
                "leave it out, or give each class a head of its own."
            )
        bounds = self._group_bounds(level, self.classes, "class", "every set holds them")
        return [bounds.get(label, math.inf) for label in range(self.classes)]

    def _group_bounds(self, level: float, count: int, kind: str, instead: str) -> dict[int, float]:
        """Bound each of `count` classes or outputs, and warn of those with too few examples."""
        needed = fewest_to_cover(level)
        examples = [self._groups[at].examples if at in self._groups else 0 for at in range(count)]
        rare = [at for at in range(count) if examples[at] < needed]
        if rare:
            named = [f"{kind} {at} has {examples[at]}" for at in rare[:_MOST_NAMED]]
            if len(rare) > _MOST_NAMED:
                named.append(f"and {len(rare) - _MOST_NAMED:,} more have too few")
            warn(
                f"A promise of its own at level={level:g} takes {needed} held-back examples of "
                f"each {kind}, but {', '.join(named)}. So {instead}. Calibrate on about "
                f"{ONE_IN * needed} of each or more, as one in {ONE_IN} is held back."
            )
        return {at: self._groups[at].bound(level) for at in range(count) if examples[at] >= needed}

    def _find_lowest_safe(self, risk: float, confidence: float) -> float:
        record = self._record
        if "doubt" in self.tables:
            return lowest_safe_log_odds(record.sureness[:, 0], record.wrong[:, 0], risk, confidence)
        return record.lowest_safe(risk, confidence)

    @cached_property
    def _misfits(self) -> SortedScores:
        return SortedScores.of(self._table("misfit"))

    @cached_property
    def _novelties(self) -> SortedScores:
        return SortedScores.of(self._table("novelty"))

    @cached_property
    def _groups(self) -> dict[int, SortedScores]:
        """The misfits of each class, or of each real output."""
        if self.has_classes:
            return by_group(self.tables["class_misfit"], self.tables["class"])
        misfit = self.tables["misfit"]
        return by_group(misfit, torch.arange(misfit.shape[1], device=CPU).expand_as(misfit))

    @cached_property
    def _record(self) -> Record:
        name = next(name for name in RANKINGS if name in self.tables)
        sureness = -self.tables[name] if name == "doubt" else self.tables[name]
        labelled = ~sureness[:, 0].isnan()
        wrong = self.tables["wrong"][labelled] == 1
        return Record(sureness[labelled].double().numpy(), wrong.numpy())

    def _table(self, name: str) -> Tensor:
        return self.tables.get(name, torch.empty(0, 1, device=CPU))


def check_share(name: str, value: float) -> float:
    """Return the user's option `name` as a float, if it lies strictly between 0 and 1."""
    if isinstance(value, Tensor) and value.numel() == 1:
        value = float(value)
    if not (isinstance(value, numbers.Real) and 0 < value < 1):
        raise SubnetlapError(f"{name} must lie strictly between 0 and 1; got {value!r}.")
    return float(value)


def _fit_each_other(tables: Mapping[str, Tensor]) -> bool:
    """Whether these are tables that some calibration keeps. A KeyError says that they are not."""
    if set(tables) - set(TABLES):
        return False
    if not all(table.ndim == 2 and table.dtype == torch.float32 for table in tables.values()):
        return False
    pairs = [(name, "wrong") for name in RANKINGS if name in tables]
    if len(pairs) != ("wrong" in tables):
        return False
    if "class" in tables:
        pairs.append(("class_misfit", "class"))
    for scores, counts in ((tables[first], tables[second]) for first, second in pairs):
        given = counts[~counts.isnan()]
        if not torch.equal(scores.isnan(), counts.isnan()) or (given != given.round().abs()).any():
            return False
    return len({len(tables[name]) for name in ("misfit", "class", "novelty") if name in tables}) < 2


def _require(
    needed: int, available: int, asked: str, which: str = "", one_in: int = ONE_IN
) -> None:
    """Refuse what was `asked` if too few examples back it, which `one_in` so many do."""
    if available >= needed:
        return
    cause = f"This posterior has {available}."
    if one_in > 1:
        cause = (
            f"One in {one_in} is held back for guarantees, and this posterior has {available} of "
            f"the {needed} that it takes."
        )
    cure = "Pass more examples to calibrate, or ask for less."
    if needed > MOST_EXAMPLES:
        cure = f"No more than {MOST_EXAMPLES} are kept, so ask for less."
    raise SubnetlapError(
        f"{asked} needs at least {one_in * needed} calibration examples{which}. {cause} {cure}"
    )
