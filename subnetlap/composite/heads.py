"""A posterior over a model with several heads. Its results have the likelihood's form."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import nn

from ..calibration import check_tolerance
from ..data.batches import Batch
from ..data.labelling import with_part
from ..data.replay import Replay
from ..errors import warn
from ..laplace import Laplace
from ..likelihoods.heads import HeadsLikelihood
from ..likelihoods.joined import naming_head
from ..model.heads import HeadForm
from ..posterior.state import FitState
from ..serving import to_module
from ..serving.heads import HeadsModule
from ..support.devices import CPU
from ..support.modes import own_modes
from ..support.randomness import Seed, resolve_seed
from ..tuning import common as tuning
from ..tuning import head_noise
from ..tuning import separately as tuning_separately
from ..types import Data, Inputs
from .base import CompositeLaplace, ViewLaplace

_FAR_OFF = 3


@dataclass(frozen=True, eq=False, repr=False)
class HeadsLaplace(CompositeLaplace):
    @property
    def noise_std(self) -> Any:
        """In the likelihood's form, with None for a head that has no noise."""
        noises = [head.noise.std if head.noise.is_free else None for head in self._heads.heads]
        return self._form.build([n if n is None or n.ndim else float(n) for n in noises])

    def predict(self, x: Inputs | Data, link: str = "auto", **options: Any) -> Any:
        options["seed"] = resolve_seed(options.get("seed", 0))
        softmax = any(head.link.is_softmax for head in self._heads.heads)

        def predict(index: int, view: ViewLaplace, inputs: Any) -> Any:
            takes_top_k = self._heads.heads[index].link.is_softmax or not softmax
            own = {name: value for name, value in options.items() if takes_top_k or name != "top_k"}
            return view.predict(inputs, link, **own)

        return self._for_each_head(x, "Predict", predict, options.get("differentiable", False))

    def tune(
        self,
        data: Data | None = None,
        *,
        separately: bool = False,
        noise: bool = True,
        bounds: tuple[float, float] = tuning.DEFAULT_BOUNDS,
    ) -> Laplace:
        bounds = tuning.check_bounds(bounds)
        if noise and head_noise.has_noisy_heads(self._state) and not self._reweights:
            warn(f"{head_noise.NOT_KEPT}, so only the prior is tuned. Pass noise_std to fit.")
        if not (noise and self._reweights):
            return super().tune(data, separately=separately, noise=False, bounds=bounds)
        with own_modes():
            if data is None:
                self._state.require_evidence()
                return replace(self, _state=head_noise.by_evidence(self._state, bounds, separately))
            with self._replayed(self._labelled(data, "Tune")) as (replay,):
                start = self._with_noise_of(replay, plain=True)
                with start._session() as session:
                    state = tuning.by_validation(start._state, session, replay, bounds, False, True)
                start = start._with_state(state)._with_noise_of(replay, plain=False)
                with start._session() as session:
                    tuner = tuning_separately if separately else tuning
                    state = tuner.by_validation(start._state, session, replay, bounds, False)
        return replace(self, _state=state)

    def calibrate(
        self, data: Data, *, shifted: Data | None = None, tolerance: float | None = None
    ) -> Laplace:
        """Each head finds the widest prior that it can afford, and all take the narrowest."""
        tolerance = None if tolerance is None else check_tolerance(tolerance)
        sources = self._labelled(data, "Calibrate"), self._labelled(shifted, "Calibrate")
        with own_modes(), self._replayed(*sources) as replays:
            start = self._with_noise_of(replays[0], plain=True)
            views = start._checked_views()

            def calibrated(index: int, level: float | None = None) -> Any:
                own, others = (self._for_view(index, replay) for replay in replays)
                with naming_head(self._form, index):
                    return views[index]._calibrated(own, others, tolerance, level)

            each = [calibrated(index) for index in range(len(views))]
            levels = [calibration.state.covariance.level for calibration in each]
            for index, level in enumerate(levels):
                if not math.isclose(level, max(levels)):
                    each[index] = calibrated(index, max(levels))
            return start._with_calibrations(each)

    def evaluate(self, data: Data, *, unfamiliar: Inputs | Data | None = None) -> Any:
        with own_modes():
            views, reports = self._checked_views(), []
            others = None if unfamiliar is None else self._inputs(unfamiliar, "Evaluate")
            with self._replayed(self._labelled(data, "Evaluate"), others) as replays:
                for index, view in enumerate(views):
                    own, strange = (self._for_view(index, replay) for replay in replays)
                    with naming_head(self._form, index):
                        reports.append(view.evaluate(own, unfamiliar=strange))
        built = self._form.build(reports)
        return _ReportsByName(built) if isinstance(built, dict) else _Reports(built)

    def replace(self, *, noise_std: Any = None, **others: Any) -> Laplace:
        if noise_std is None:
            return super().replace(**others)
        with torch.inference_mode(False):
            state = head_noise.with_head_noise(self._state, self._heads.noise.factors_to(noise_std))
        return replace(self, _state=state).replace(**others)

    def to_module(self, *, backward: bool = True, example: Inputs | None = None) -> nn.Module:
        own = example
        if example is None and (call := self._made_up_call()) is not None:
            own = call[1] or call[0]
        heads = []
        for index, view in enumerate(self._checked_views()):
            with naming_head(self._form, index):
                heads.append(to_module(view, backward, own))
            if not heads[-1].exportable:
                heads.clear()
                return super().to_module(example=example)
        return HeadsModule(self._form, heads)

    @property
    def _heads(self) -> HeadsLikelihood:
        return cast(HeadsLikelihood, self._state.likelihood)

    @property
    def _form(self) -> HeadForm:
        return self._heads.form

    @property
    def _reweights(self) -> bool:
        """Whether a head has a noise, and the curvature can follow a change of it."""
        return self._state.residual_squares is not None

    def _turn(self, index: int, group: Batch) -> Iterable[Batch]:
        return [with_part(group, index)]

    def _draw(self, x: Inputs | Data, n: int, linearised: bool, seed: Seed, targets: bool) -> Any:
        first = resolve_seed(seed)

        def draw(index: int, view: ViewLaplace, inputs: Any) -> Any:
            view = replace(view, _weights_seed=first)
            return view._draw(inputs, n, linearised, first + (index << 64), targets)

        return self._for_each_head(x, "Sample", draw)

    def _for_each_head(
        self, x: Any, task: str, work: Callable[[int, ViewLaplace, Any], Any], graph: bool = False
    ) -> Any:
        with own_modes():
            views, results = self._checked_views(), []
            with self._replayed(self._inputs(x, task, graph)) as (replay,):
                for index, view in enumerate(views):
                    with naming_head(self._form, index):
                        results.append(work(index, view, self._for_view(index, replay)))
        return self._form.build(results)

    def _with_state(self, state: FitState) -> "HeadsLaplace":
        return replace(self, _state=state, _calibration=None)

    def _with_noise_of(self, replay: Replay, plain: bool) -> "HeadsLaplace":
        """With the likeliest noises on this data: of the network alone, or beside the variance."""
        factors = torch.ones(len(self._heads.heads), dtype=torch.float64, device=CPU)
        for index, view in enumerate(self._with_state(self._state)._checked_views()):
            if self._heads.heads[index].noise.is_free:
                groups = self._for_view(index, replay).labelled("Tune")
                with naming_head(self._form, index), view._session() as session:
                    factors[index] = head_noise.best_factor(view._state, session, groups, plain)
        if self._reweights:
            return self._with_state(head_noise.with_head_noise(self._state, factors))
        for key, factor in zip(self._form.keys, factors.tolist(), strict=True):
            if not 1 / _FAR_OFF < factor < _FAR_OFF:
                warn(
                    f"The residuals of the head {key!r} are {factor:.3g} times its noise_std, so "
                    f"it has the wrong weight in the posterior. {head_noise.NOT_KEPT}, so fit "
                    "again with a better noise_std."
                )
        return self


def _listed(reports: Iterable[tuple[Any, Any]]) -> str:
    return "\n\n".join(f"Head {key!r}: {report}" for key, report in reports if report is not None)


class _ReportsByName(dict[str, Any]):
    def __repr__(self) -> str:
        return _listed(self.items())


class _Reports(tuple[Any, ...]):
    def __repr__(self) -> str:
        return _listed(enumerate(self))
