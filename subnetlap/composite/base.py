"""What posteriors with several views share. Each view is an ordinary `Laplace`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch

from ..calibration.routing import calibrate
from ..data.batches import Batch
from ..data.replay import Replay, ReplayedStream, replaying
from ..fitting.steps import differentiator_for
from ..laplace import Laplace
from ..prediction.calibration import Calibration
from ..prediction.offsets import Offsets
from ..prediction.views import ViewCalibrations, view_states
from ..support.randomness import Seed
from ..types import Data, Inputs


@dataclass(frozen=True, eq=False, repr=False)
class ViewLaplace(Laplace):
    _weights_seed: int | None = None  # so that heads share their weights, but not their noise

    def _stream(self, data: Any, stop_after: int | None = None) -> Any:
        return data if isinstance(data, ReplayedStream) else super()._stream(data, stop_after)

    def _offsets(self, n: int, seed: Seed, dtype: torch.dtype) -> Offsets:
        return super()._offsets(
            n, seed if self._weights_seed is None else self._weights_seed, dtype
        )

    def _calibrated(
        self, data: Any, shifted: Any, tolerance: float | None, level: float | None = None
    ) -> Calibration:
        with self._session() as session:
            others = None if shifted is None else shifted.labelled("Calibrate")
            groups = data.labelled("Calibrate")
            return calibrate(self._state, session, groups, others, tolerance, level)


@dataclass(frozen=True, eq=False, repr=False)
class CompositeLaplace(Laplace):
    @cached_property
    def _views(self) -> Sequence[ViewLaplace]:
        own, each = self._differentiator, getattr(self._calibration, "each", None)
        states = view_states(self._state) if each is None else [one.state for one in each]
        return [
            ViewLaplace(
                state,
                differentiator_for(
                    state, own.call.for_view(state.output), own.knowledge.engine, own.memory_limit
                ),
                self._progress,
                None if each is None else each[index],
                _checks_model=False,  # the whole posterior does
            )
            for index, state in enumerate(states)
        ]

    def _checked_views(self) -> Sequence[ViewLaplace]:
        with self._session():
            return self._views

    def _made_up_call(self) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        """An example to check a served view on, which has no witness of its own."""
        output_probe = self._state.output_probe
        return None if output_probe is None else output_probe.made_up_call()

    def _turn(self, index: int, group: Batch) -> Iterable[Batch]:
        """The whole posterior's group, as the groups of one view."""
        raise NotImplementedError

    @contextmanager
    def _replayed(self, *sources: Iterable[Batch] | None) -> Iterator[list[Any]]:
        """For each of the sources a `Replay`, or None."""
        limit = self._differentiator.memory_limit // len(sources)
        with ExitStack() as stack:
            yield [None if s is None else stack.enter_context(replaying(s, limit)) for s in sources]

    def _for_view(self, index: int, replay: Replay | None) -> Any:
        turn: Callable[[Batch], Iterable[Batch]] = partial(self._turn, index)
        return None if replay is None else ReplayedStream(replay, turn, self._progress)

    def _labelled(self, data: Inputs | Data | None, task: str) -> Iterator[Batch] | None:
        return None if data is None else self._stream(data).labelled(task)

    def _with_calibrations(self, each: Sequence[Calibration]) -> Laplace:
        factor = each[0].state.covariance.level / self._state.covariance.level
        state = self._state.rescaled(factor, self._state.noise)
        calibrations: Any = ViewCalibrations.of(state, each)
        return replace(self, _state=state, _calibration=calibrations)
