"""A posterior over a model with several heads. Its results have the likelihood's form."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Self, TypeVar

from torch import Tensor

from .. import tuning
from ..calibration import Options, takes_bias
from ..data.batches import Batch
from ..data.graphs import Split
from ..data.labelling import with_part
from ..data.replay import Replay
from ..evaluation import Report
from ..jacobians.differentiator import Session
from ..likelihoods.heads import HeadsLikelihood
from ..likelihoods.joined import naming_head
from ..model.heads import HeadForm
from ..posterior.state import FitState
from ..prediction.predictor import Wanted
from ..prediction.result import Prediction
from ..prediction.sampled import Sampling
from ..support.forecast import paced
from ..support.modes import own_modes
from ..types import Data, Inputs, Numbers
from .base import PerHead, number_or_tensor
from .joined import Joined
from .single import SingleOutput

T = TypeVar("T")
_Views = Sequence[SingleOutput]


class Heads(Joined):
    """Has a view for each head. Asking for the views checks the model, so it precedes any data."""

    @property
    def likelihood(self) -> HeadsLikelihood:
        """The likelihood of all the heads together."""
        assert isinstance(self.state.likelihood, HeadsLikelihood)
        return self.state.likelihood

    @property
    def form(self) -> HeadForm:
        """The tuple or dict that the user's likelihoods came in."""
        return self.likelihood.form

    def _each_head(self, views: _Views, work: Callable[[int, SingleOutput], T]) -> list[T]:
        """Do `work` with each head's number and view. An error names its head."""
        results = []
        for index, view in enumerate(paced(views, "heads")):
            with naming_head(self.form, index):
                results.append(work(index, view))
        return results

    def predict(self, x: Inputs | Data, wanted: Wanted, differentiable: bool = False) -> PerHead:
        has_classes = [head.link.is_softmax for head in self.likelihood.heads]

        def predict(index: int, view: SingleOutput) -> Prediction:
            ignores_top_k = any(has_classes) and not has_classes[index]
            for_head = replace(wanted, top_k=None) if ignores_top_k else wanted
            return view.predict(self._for_view(index, replay), for_head, differentiable)

        views = self.views()
        with own_modes(), self._replaying(self.inputs(x, "Predict", differentiable)) as (replay, _):
            return self.form.build(self._each_head(views, predict))

    def sample_functions(self, x: Inputs | Data, how: Sampling) -> PerHead:
        def sample(index: int, view: SingleOutput) -> Tensor:
            for_head = how
            if how.targets_seed is not None:  # heads share their weights, but not their noise
                for_head = replace(how, targets_seed=how.targets_seed + (index << 64))
            return view.sample_functions(self._for_view(index, replay), for_head)

        views = self.views()
        groups = self.inputs(x, "Sample", how.differentiable)
        with own_modes(), self._replaying(groups) as (replay, _):
            return self.form.build(self._each_head(views, sample))

    def calibrate(self, data: Data, shifted: Data | None, options: Options) -> Self:
        """Each head finds the widest prior that it can afford, and all take the narrowest."""

        def calibrate(index: int, view: SingleOutput, level: float | None = None) -> SingleOutput:
            for_head = None if shifted_replay is None else self._for_view(index, shifted_replay)
            ignores_bias = any(has_classes) and not has_classes[index]
            own_options = replace(options, bias=False) if ignores_bias else options
            return view.calibrate(self._for_view(index, replay), for_head, own_options, level)

        def at_narrowest(index: int, view: SingleOutput) -> SingleOutput:
            found = widest[index].calibration
            assert found is not None
            # A link that reads no variance is the same under any prior.
            if not found.reads_variance or math.isclose(found.state.covariance.level, level):
                return widest[index]
            return calibrate(index, view, level)

        views = self.views()
        has_classes = [takes_bias(view.state.likelihood) for view in views]
        with own_modes(), self._replaying_validation(data, shifted) as (replay, shifted_replay):
            read = partial(self._replayed_pass, views, replay)
            state = tuning.with_likeliest_head_noise(self.state, read, plain=True)
            start = replace(self, state=state, calibration=None)
            views = start.views()
            widest = self._each_head(views, calibrate)
            level = max(view.state.covariance.level for view in widest)
            return start._with_calibrations(self._each_head(views, at_narrowest), level)

    def evaluate(self, data: Data, unfamiliar: Inputs | Data | None) -> PerHead:
        def evaluate(index: int, view: SingleOutput) -> Report:
            for_head = None if strange_replay is None else self._for_view(index, strange_replay)
            return view.evaluate(self._for_view(index, replay), for_head)

        views = self.views()
        groups = self.labelled(data, "Evaluate", Split.TEST)
        strange = None if unfamiliar is None else self.inputs(unfamiliar, "Evaluate")
        with own_modes(), self._replaying(groups, strange) as (replay, strange_replay):
            reports = self.form.build(self._each_head(views, evaluate))
        return _ReportsByName(reports) if isinstance(reports, dict) else _Reports(reports)

    def tune(self, data: Data | None, options: tuning.Options) -> Self:
        if data is None or not options.tunes_heads(self.state):
            return super().tune(data, options)
        views = self.views()
        groups = self.labelled(data, "Tune", Split.VALIDATION)
        with own_modes(), self._replaying(groups) as (replay, _):
            read = partial(self._replayed_pass, views, replay)
            return self.with_state(tuning.by_validation(self.state, read, options))

    def noise_std(self) -> PerHead:
        """In the likelihood's form, with None for a head that has no noise."""
        noises = self.likelihood.noise.heads
        return self.form.build([number_or_tensor(n.std) if n.is_free else None for n in noises])

    def state_with_noise(self, noise_std: Numbers) -> FitState:
        return self.state.with_more_noise(self.likelihood.noise.factors_to(noise_std))

    def _groups_of_view(self, index: int, group: Batch) -> Iterable[Batch]:
        return [with_part(group, index)]

    @contextmanager
    def _replayed_pass(
        self, views: _Views, replay: Replay, head: int | None
    ) -> Iterator[tuple[Session, Iterable[Batch]]]:
        """One pass for tuning, of the whole model or of one head's view."""
        if head is None:
            with self.session() as session:
                yield session, replay
        else:
            with views[head].session() as session:
                yield session, self._for_view(head, replay).groups("Tune")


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
