"""A posterior over a reward model: it learns from pairs, and scores single inputs."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from ..calibration import check_tolerance
from ..data.batches import Batch
from ..errors import SubnetlapError
from ..evaluation import Report
from ..laplace import Laplace
from ..model.pairs import paired, sides_of, singles
from ..prediction.result import Prediction
from ..support.modes import own_modes
from ..support.randomness import Seed
from ..types import Data, Inputs
from .base import CompositeLaplace, ViewLaplace

_PAIRS, _SINGLES = 0, 1  # the views


@dataclass(frozen=True, eq=False, repr=False)
class _Singles(ViewLaplace):
    def _inputs(self, x: Inputs | Data, task: str, keep_graph: bool = False) -> Iterator[Batch]:
        if isinstance(x, tuple) and len(x) == 2 != self._state.arity:
            _refuse_pairs()
        return map(self._checked, super()._inputs(x, task, keep_graph))

    def _checked(self, group: Batch) -> Batch:
        """A model with an optional second argument would take a pair without a word."""
        args, _ = group.arguments()
        nested = any(isinstance(each, dict | tuple | list) for each in args[:1])
        if len(args) == 2 and (self._state.arity != 2 or nested):
            _refuse_pairs()
        return group


@dataclass(frozen=True, eq=False, repr=False)
class PreferenceLaplace(CompositeLaplace):
    def predict(self, x: Inputs | Data, link: str = "auto", **options: Any) -> Prediction:
        return self._singles().predict(x, link, **options)

    def compare(
        self, first: Inputs | Data, second: Inputs | None = None, link: str = "auto"
    ) -> Prediction:
        if second is None:
            mistaken = isinstance(first, Tensor | np.ndarray | Mapping | tuple)
        else:
            mistaken = any(isinstance(x, DataLoader | Dataset | Iterator) for x in (first, second))
        if mistaken:
            raise SubnetlapError(
                "compare takes two inputs, or a list or loader of batches of pairs."
            )
        pairs = first if second is None else paired(first, second)
        return self._checked_views()[_PAIRS].predict(pairs, link)

    def calibrate(
        self, data: Data, *, shifted: Data | None = None, tolerance: float | None = None
    ) -> Laplace:
        """The pairs set the prior. Their sides then show what is usual for a single input."""
        tolerance = None if tolerance is None else check_tolerance(tolerance)
        sources = self._labelled(data, "Calibrate"), self._labelled(shifted, "Calibrate")
        with own_modes(), self._replayed(*sources) as (own, others):
            views = self._checked_views()
            streams = (self._for_view(_PAIRS, replay) for replay in (own, others))
            pairs = views[_PAIRS]._calibrated(next(streams), next(streams), tolerance)
            level = pairs.state.covariance.level
            alone = views[_SINGLES]._calibrated(self._for_view(_SINGLES, own), None, None, level)
            return self._with_calibrations([pairs, alone])

    def evaluate(self, data: Data, *, unfamiliar: Inputs | Data | None = None) -> Report:
        return self._checked_views()[_PAIRS].evaluate(data, unfamiliar=unfamiliar)

    def to_module(self, *, backward: bool = True, example: Inputs | None = None) -> nn.Module:
        if example is None and (pair := self._made_up_call()) is not None:
            args, kwargs = sides_of(*pair)[0]
            example = kwargs or args
        return self._singles().to_module(backward=backward, example=example)

    def _turn(self, index: int, group: Batch) -> Iterable[Batch]:
        if index == _PAIRS:
            return [group]
        return map(self._views[_SINGLES]._differentiator.assign_roles, singles(group))

    def _draw(self, x: Inputs | Data, n: int, linearised: bool, seed: Seed, targets: bool) -> Any:
        return self._singles()._draw(x, n, linearised, seed, targets)

    def _singles(self) -> Laplace:
        view = self._checked_views()[_SINGLES]
        return _Singles(view._state, view._differentiator, view._progress, view._calibration, False)


def _refuse_pairs() -> None:
    raise SubnetlapError(
        "This looks like a pair, but predict scores single inputs, shaped like either side of the "
        "fit's pairs. For the chance that one is preferred, call compare(first, second)."
    )
