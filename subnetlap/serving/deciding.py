"""Giving a module the decisions that `to_module` was asked for."""

from contextlib import nullcontext
from dataclasses import dataclass

from torch import nn

from ..decisions.guarantees import Guarantees, check_share
from ..errors import SubnetlapError
from ..fitted import Fitted, Heads
from ..likelihoods.joined import naming_head
from ..prediction.calibration import Calibration
from ..prediction.views import ViewCalibrations
from .base import HeadsModule, ServedModule


@dataclass(frozen=True)
class Promises:
    """The arguments of `Laplace.to_module` that ask for decisions."""

    level: float | None = None
    risk: float | None = None
    by_class: bool = False
    allow_empty: bool = True

    def check(self, fitted: Fitted) -> None:
        """Refuse what none of the posterior's heads can give, before a module is built."""
        if self._has_set_options and self.level is None:
            raise SubnetlapError("by_class and allow_empty are options of sets; pass a level too.")
        if self.level is None and self.risk is None:
            return
        for name, value in ("level", self.level), ("risk", self.risk):
            if value is not None:
                check_share(name, value)
        heads = [calibration.guarantees for calibration in _calibrations(fitted)]
        if not heads:
            raise SubnetlapError(
                "level and risk need calibration examples: call laplace = "
                "laplace.calibrate(validation) first."
            )
        for head in filter(None, heads):
            head.require_labels()
        if any(head and head.has_classes for head in heads):
            return
        if not any(head and head.has_intervals for head in heads):
            raise SubnetlapError(
                "A reward, or a likelihood of your own, has no sets, intervals or abstention; "
                "leave out level and risk."
            )
        if self.risk is not None or self._has_set_options:
            raise SubnetlapError(
                "risk, by_class and allow_empty are for classes; for real targets, level alone "
                "gives intervals."
            )

    def rules(self, guarantees: Guarantees | None) -> list[nn.Module]:
        """Make one head's rules, in the order of their keys in an answer."""
        if guarantees is None:
            if self.level is None and self.risk is None:
                return []
            raise SubnetlapError(
                "This calibration is of an earlier release, which kept no guarantees for "
                "backward=False; call laplace = laplace.calibrate(validation) again."
            )
        rules: list[nn.Module] = [guarantees.p_value_rule()]
        if self.level is not None and guarantees.has_classes:
            rules.append(guarantees.set_rule(float(self.level), self.by_class, self.allow_empty))
        if self.level is not None and guarantees.has_intervals:
            rules.append(guarantees.interval_rule(float(self.level)))
        if self.risk is not None and guarantees.has_classes:
            rules.append(guarantees.accept_rule(float(self.risk)))
        return rules

    @property
    def _has_set_options(self) -> bool:
        return self.by_class or not self.allow_empty


def add_decisions(module: ServedModule, fitted: Fitted, promises: Promises) -> None:
    """Give each head the rules that were calibrated on the numbers that this module serves."""
    for index, calibration in enumerate(_calibrations(fitted)):
        part = module.heads[index] if isinstance(module, HeadsModule) else module
        assert isinstance(part, ServedModule)
        link = calibration.without_backward if part.has_own_link else calibration
        assert link is not None
        with naming_head(fitted.form, index) if isinstance(fitted, Heads) else nullcontext():
            rules = nn.ModuleList(promises.rules(link.guarantees))
        part.decisions.append(rules.to(fitted.state.covariance.device).eval())


def _calibrations(fitted: Fitted) -> list[Calibration]:
    """One for each head, or none."""
    calibration = fitted.calibration
    if isinstance(calibration, ViewCalibrations):
        return list(calibration.each)
    return [] if calibration is None else [calibration]
