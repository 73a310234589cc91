"""What posteriors share whose fit joined several outputs, and which predict through views."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self
from weakref import WeakKeyDictionary

from ..data.batches import Batch
from ..data.graphs import Split
from ..data.replay import Replay, ReplayedStream
from ..jacobians.differentiator import Differentiator
from ..prediction.views import ViewCalibrations, view_states
from ..types import Data
from .base import Fitted
from .single import SingleOutput

# A view's guards take a dozen passes of the whole model. What they found serves every posterior
# that is made from this one, as the whole model's findings do.
_VIEWS_OF: WeakKeyDictionary[Differentiator, dict[int, Differentiator]] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class Joined(Fitted):
    """A *view* is one head, or a reward model's pairs or single inputs, on the shared covariance.

    The user's data is read once, and replayed for each view.
    """

    calibration: ViewCalibrations | None = None

    def views(self) -> Sequence[SingleOutput]:
        """The views, once the model has been checked. They do not check it again."""
        with self.session():
            return self._views

    @cached_property
    def _views(self) -> Sequence[SingleOutput]:
        whole = self.differentiator
        differentiators = _VIEWS_OF.setdefault(whole, {})
        views = []
        for index, state in enumerate(view_states(self.state)):
            calibration = None if self.calibration is None else self.calibration.each[index]
            state = state if calibration is None else calibration.state
            if index not in differentiators:
                call = whole.call.for_view(state.output)
                engine = whole.findings.engine
                differentiators[index] = state.differentiator(call, engine, whole.memory_limit)
                if state.output.head is not None:
                    differentiators[index].findings.learn_from_all_outputs(whole.findings)
            differentiator = differentiators[index]
            views.append(
                SingleOutput(state, differentiator, self.progress, calibration, checks_model=False)
            )
        return views

    @abstractmethod
    def _groups_of_view(self, index: int, group: Batch) -> Iterable[Batch]:
        """The whole posterior's group, as the groups of one view."""

    def _for_view(self, index: int, replay: Replay) -> ReplayedStream:
        return ReplayedStream(replay, partial(self._groups_of_view, index), self.progress)

    @contextmanager
    def _replaying(
        self, groups: Iterable[Batch], more: Iterable[Batch] | None = None
    ) -> Iterator[tuple[Replay, Replay | None]]:
        """A replay of the `groups`, and one of any `more`. They share the room for one."""
        limit = self.differentiator.memory_limit // (1 if more is None else 2)
        with ExitStack() as stack:
            first = stack.enter_context(Replay(groups, limit))
            yield first, None if more is None else stack.enter_context(Replay(more, limit))

    def _replaying_validation(
        self, data: Data, shifted: Data | None
    ) -> AbstractContextManager[tuple[Replay, Replay | None]]:
        groups = self.calibration_groups(data)
        if shifted is None:
            return self._replaying(groups)
        return self._replaying(groups, self.labelled(shifted, "Calibrate", Split.VALIDATION))

    def _with_calibrations(self, views: Sequence[SingleOutput], level: float) -> Self:
        """This posterior at a prior's `level`, with the views' calibrations, which hold there."""
        state = self.state.rescaled(level / self.state.covariance.level, self.state.noise)
        calibrations = [view.calibration for view in views if view.calibration is not None]
        return replace(self, state=state, calibration=ViewCalibrations.of(state, calibrations))
