"""A posterior over a reward model: it learns from pairs, and scores single inputs."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NoReturn, Self

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from ..calibration import Options
from ..data.batches import Batch
from ..errors import SubnetlapError
from ..evaluation import Report
from ..model.pairs import paired, singles
from ..prediction.predictor import Wanted
from ..prediction.result import Prediction
from ..prediction.sampled import Sampling
from ..support.modes import own_modes
from ..types import Data, Inputs
from .base import Source
from .joined import Joined
from .single import SingleOutput

_PAIRS = 0  # the views' numbers
_SINGLES = 1
_ONE_INPUT = Tensor | np.ndarray | Mapping | tuple


class Preference(Joined):
    """Has a view of pairs, as a choice between two classes, and one of single inputs' rewards."""

    def rewards(self) -> SingleOutput:
        """The view of single inputs, which refuses anything that looks like a pair."""
        return _Rewards(**vars(self.views()[_SINGLES]))

    def predict(self, x: Inputs | Data, wanted: Wanted, differentiable: bool = False) -> Prediction:
        return self.rewards().predict(x, wanted, differentiable)

    def sample_functions(self, x: Inputs | Data, how: Sampling) -> Tensor:
        return self.rewards().sample_functions(x, how)

    def compare(self, first: Inputs | Data, second: Inputs | None, wanted: Wanted) -> Prediction:
        if second is None:
            mistaken = isinstance(first, _ONE_INPUT)
        else:
            mistaken = any(isinstance(x, DataLoader | Dataset | Iterator) for x in (first, second))
        if mistaken:
            raise SubnetlapError(
                "compare takes two inputs, or a list or loader of batches of pairs."
            )
        pairs = first if second is None else paired(first, second)
        return self.views()[_PAIRS].predict(pairs, wanted)

    def choose(self, pool: Inputs | Data, count: int, targets: Inputs | Data | None) -> Tensor:
        """A label belongs to a pair, so the pool and the targets are pairs."""
        if isinstance(pool, _ONE_INPUT) or isinstance(targets, _ONE_INPUT):
            raise SubnetlapError(
                "Preferences are labelled in pairs, so choose takes a list or loader of batches "
                "of pairs, as in [(first, second)]."
            )
        return self.views()[_PAIRS].choose(pool, count, targets)

    def calibrate(self, data: Data, shifted: Data | None, options: Options) -> Self:
        """The pairs set the prior. Their sides then show what is usual for a single input."""
        with own_modes(), self._replaying_validation(data, shifted) as (replay, shifted_replay):
            pairs, rewards = self.views()
            for_pairs = None if shifted_replay is None else self._for_view(_PAIRS, shifted_replay)
            pairs = pairs.calibrate(self._for_view(_PAIRS, replay), for_pairs, options)
            sides = self._for_view(_SINGLES, replay)
            level = pairs.state.covariance.level
            rewards = rewards.calibrate(sides, shifted=None, options=Options(), level=level)
            return self._with_calibrations([pairs, rewards], level)

    def evaluate(self, data: Data, unfamiliar: Inputs | Data | None) -> Report:
        return self.views()[_PAIRS].evaluate(data, unfamiliar)

    def _groups_of_view(self, index: int, group: Batch) -> Iterable[Batch]:
        if index == _PAIRS:
            return [group]
        return map(self._views[_SINGLES].differentiator.assign_roles, singles(group))


class _Rewards(SingleOutput):
    """A model with an optional second argument would take a pair without a word."""

    def inputs(self, x: Source, caption: str, keep_graph: bool = False) -> Iterator[Batch]:
        if isinstance(x, tuple) and len(x) == 2 and self.state.arity != 2:
            _refuse_pairs()
        return map(self._checked, super().inputs(x, caption, keep_graph))

    def _checked(self, group: Batch) -> Batch:
        args, _ = group.arguments()
        if len(args) == 2 and (self.state.arity != 2 or isinstance(args[0], dict | tuple | list)):
            _refuse_pairs()
        return group


def _refuse_pairs() -> NoReturn:
    raise SubnetlapError(
        "This looks like a pair, but predict scores single inputs, shaped like either side of the "
        "fit's pairs. For the chance that one is preferred, call compare(first, second)."
    )
