"""A posterior over a model with several heads. Its results have the likelihood's form."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Self, TypeVar

import torch
from torch import Tensor

from ..data.batches import Batch
from ..data.graphs import Split
from ..data.labelling import with_part
from ..data.replay import Replay
from ..errors import warn
from ..evaluation import Report
from ..likelihoods.heads import HeadsLikelihood
from ..likelihoods.joined import naming_head
from ..model.heads import HeadForm
from ..posterior.state import FitState
from ..prediction.predictor import Wanted
from ..prediction.result import Prediction
from ..support.devices import CPU
from ..support.modes import own_modes
from ..tuning import common, head_noise
from ..tuning import separately as apart
from ..types import Data, Inputs, Numbers
from .base import PerHead, Sampling, number_or_tensor
from .joined import Joined
from .single import SingleOutput

_FAR_OFF = 3  # a factor on a head's noise, beyond which its weight in the posterior is wrong

T = TypeVar("T")


class Heads(Joined):
    """Has a view for each head."""

    @property
    def likelihood(self) -> HeadsLikelihood:
        """The likelihood of all the heads together."""
        assert isinstance(self.state.likelihood, HeadsLikelihood)
        return self.state.likelihood

    @property
    def form(self) -> HeadForm:
        """The tuple or dict that the user's likelihoods came in."""
        return self.likelihood.form

    def each_head(self, work: Callable[[int, SingleOutput], T]) -> list[T]:
        """Do `work` with each head's number and view. An error names its head."""
        results = []
        for index, view in enumerate(self.views()):
            with naming_head(self.form, index):
                results.append(work(index, view))
        return results

    def predict(self, x: Inputs | Data, wanted: Wanted, differentiable: bool = False) -> PerHead:
        has_classes = [head.link.is_softmax for head in self.likelihood.heads]

        def predict(index: int, view: SingleOutput) -> Prediction:
            ignores_top_k = any(has_classes) and not has_classes[index]
            for_head = replace(wanted, top_k=None) if ignores_top_k else wanted
            return view.predict(self._for_view(index, replay), for_head, differentiable)

        with own_modes(), self._replaying(self.inputs(x, "Predict", differentiable)) as (replay, _):
            return self.form.build(self.each_head(predict))

    def sample_functions(self, x: Inputs | Data, how: Sampling) -> PerHead:
        def sample(index: int, view: SingleOutput) -> Tensor:
            for_head = how
            if how.targets_seed is not None:  # heads share their weights, but not their noise
                for_head = replace(how, targets_seed=how.targets_seed + (index << 64))
            return view.sample_functions(self._for_view(index, replay), for_head)

        with own_modes(), self._replaying(self.inputs(x, "Sample")) as (replay, _):
            return self.form.build(self.each_head(sample))

    def calibrate(self, data: Data, shifted: Data | None, tolerance: float | None) -> Self:
        """Each head finds the widest prior that it can afford, and all take the narrowest."""

        def calibrate(index: int, view: SingleOutput, level: float | None = None) -> SingleOutput:
            for_head = None if shifted_replay is None else self._for_view(index, shifted_replay)
            return view.calibrate(self._for_view(index, replay), for_head, tolerance, level)

        def at_narrowest(index: int, view: SingleOutput) -> SingleOutput:
            if math.isclose(widest[index].state.covariance.level, level):
                return widest[index]
            return calibrate(index, view, level)

        with own_modes(), self._replaying_validation(data, shifted) as (replay, shifted_replay):
            start = self._with_noise_of(replay, plain=True)
            widest = start.each_head(calibrate)
            level = max(view.state.covariance.level for view in widest)
            return start._with_calibrations(start.each_head(at_narrowest))

    def evaluate(self, data: Data, unfamiliar: Inputs | Data | None) -> PerHead:
        def evaluate(index: int, view: SingleOutput) -> Report:
            for_head = None if strange_replay is None else self._for_view(index, strange_replay)
            return view.evaluate(self._for_view(index, replay), for_head)

        groups = self.labelled(data, "Evaluate", Split.TEST)
        strange = None if unfamiliar is None else self.inputs(unfamiliar, "Evaluate")
        with own_modes(), self._replaying(groups, strange) as (replay, strange_replay):
            reports = self.form.build(self.each_head(evaluate))
        return _ReportsByName(reports) if isinstance(reports, dict) else _Reports(reports)

    def tune(
        self, data: Data | None, *, separately: bool, noise: bool, bounds: tuple[float, float]
    ) -> Self:
        reweights = self.state.residual_squares is not None
        if noise and head_noise.has_noisy_heads(self.state) and not reweights:
            warn(f"{head_noise.NOT_KEPT}, so only the prior is tuned. Pass noise_std to fit.")
        if not (noise and reweights):
            return super().tune(data, separately=separately, noise=False, bounds=bounds)
        with own_modes():
            if data is None:
                self.state.require_evidence()
                return self.with_state(head_noise.by_evidence(self.state, bounds, separately))
            with self._replaying(self.labelled(data, "Tune", Split.VALIDATION)) as (replay, _):
                start = self._with_noise_of(replay, plain=True)
                with start.session() as session:
                    state = common.by_validation(start.state, session, replay, bounds, False, True)
                start = replace(start, state=state)._with_noise_of(replay, plain=False)
                with start.session() as session:
                    tuner = apart if separately else common
                    state = tuner.by_validation(start.state, session, replay, bounds, False)
        return self.with_state(state)

    def noise_std(self) -> PerHead:
        """In the likelihood's form, with None for a head that has no noise."""
        noises = self.likelihood.noise.heads
        return self.form.build([number_or_tensor(n.std) if n.is_free else None for n in noises])

    def state_with_noise(self, noise_std: Numbers) -> FitState:
        return head_noise.with_head_noise(self.state, self.likelihood.noise.factors_to(noise_std))

    def _groups_of_view(self, index: int, group: Batch) -> Iterable[Batch]:
        return [with_part(group, index)]

    def _with_noise_of(self, replay: Replay, plain: bool) -> Self:
        """With the likeliest noises on this data: of the network alone, or beside the variance."""

        def best_factor(index: int, view: SingleOutput) -> float:
            if not self.likelihood.heads[index].noise.is_free:
                return 1.0
            groups = view.labelled(self._for_view(index, replay), "Tune", Split.VALIDATION)
            with view.session() as session:
                return head_noise.best_factor(view.state, session, groups, plain)

        start = replace(self, calibration=None)
        factors = start.each_head(best_factor)
        if self.state.residual_squares is not None:
            as_tensor = torch.tensor(factors, dtype=torch.float64, device=CPU)
            return replace(start, state=head_noise.with_head_noise(self.state, as_tensor))
        for key, factor in zip(self.form.keys, factors, strict=True):
            if not 1 / _FAR_OFF < factor < _FAR_OFF:
                warn(
                    f"The residuals of the head {key!r} are {factor:.3g} times its noise_std, so "
                    f"it has the wrong weight in the posterior. {head_noise.NOT_KEPT}, so fit "
                    "again with a better noise_std."
                )
        return self


class _ReportsByName(dict[str, Report]):
    """A dict of reports that prints each under its head's name."""

    def __repr__(self) -> str:
        return _listed(self.items())


class _Reports(tuple[Report | None, ...]):
    """A tuple of reports that prints each under its head's number."""

    def __repr__(self) -> str:
        return _listed(enumerate(self))


def _listed(reports: Iterable[tuple[str | int, Report | None]]) -> str:
    return "\n\n".join(f"Head {key!r}: {report}" for key, report in reports if report is not None)
