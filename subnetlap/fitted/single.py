"""A posterior whose model has one output. Heads and preferences are made of several of these."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from torch import Tensor

from .. import acquisition
from ..calibration import Options, adapt, calibrate
from ..data.graphs import Split
from ..data.replay import Replay, ReplayedStream
from ..errors import SubnetlapError
from ..evaluation import Report, evaluate
from ..prediction.calibration import Calibration
from ..prediction.generated import Generated, predict_generated
from ..prediction.predictor import Wanted
from ..prediction.result import Prediction
from ..prediction.sampled import Sampling, sample_functions, warn_of_plain_targets
from ..prediction.steps import predict
from ..types import Data, Inputs
from .base import Fitted, Source, shuffles


@dataclass(frozen=True, eq=False)
class SingleOutput(Fitted):
    """Opens a session and the data, and hands them to the folder that does the work."""

    calibration: Calibration | None = None

    def predict(self, x: Source, wanted: Wanted, differentiable: bool = False) -> Prediction:
        with self.session(differentiable) as session:
            groups = self.inputs(x, "Predict", keep_graph=differentiable)
            examples = len(x) if isinstance(x, Tensor) and x.ndim else 0
            return predict(session, self.state, self.calibration, groups, wanted, examples)

    def predict_generated(self, generated: Inputs, prompt: Inputs, wanted: Wanted) -> Prediction:
        if not self.state.likelihood.labels.are_shifted:
            return super().predict_generated(generated, prompt, wanted)
        with self.session() as session:
            text = Generated.of(session.sandbox.model, generated, prompt)
            groups = self.inputs(text.inputs, "Predict")
            return predict_generated(session, self.state, self.calibration, groups, text, wanted)

    def sample_functions(self, x: Source, how: Sampling) -> Tensor:
        if how.targets_seed is not None and self.calibration is not None:
            warn_of_plain_targets(self.calibration.adjustment)
        with self.session(how.differentiable) as session:
            groups = self.inputs(x, "Sample", keep_graph=how.differentiable)
            return sample_functions(session, self.state, groups, how)

    def choose(self, pool: Source, count: int, targets: Source | None) -> Tensor:
        if shuffles(pool):
            raise SubnetlapError(
                "The pool's loader shuffles, so no index could be matched to an example. Pass its "
                "dataset, or shuffle=False."
            )
        with self.session() as session, ExitStack() as stack:
            read_pool = self._rereadable(pool, stack)
            read_targets = None if targets is None else self._rereadable(targets, stack)
            return acquisition.choose(session, self.state, read_pool, count, read_targets)

    def _rereadable(self, x: Source, stack: ExitStack) -> acquisition.Reader:
        """What reads the inputs in the same order each time, if need be from a copy."""
        if not isinstance(x, Iterator) and not shuffles(x):
            return partial(self.inputs, x)
        limit = self.differentiator.memory_limit // acquisition.REPLAYS
        replay = stack.enter_context(Replay(self.inputs(x, "Choose"), limit))
        return ReplayedStream(replay, lambda group: [group], self.progress).groups

    def calibrate(
        self,
        data: Source,
        shifted: Source | None,
        options: Options,
        level: float | None = None,
    ) -> Self:
        """With a `level`, the prior is not searched for: another view's calibration chose it."""
        with self.session() as session:
            groups = self.calibration_groups(data)
            shifted_groups = None
            if shifted is not None:
                shifted_groups = self.labelled(shifted, "Calibrate", Split.VALIDATION)
            calibration = calibrate(
                session, self.state, groups, options, shifted=shifted_groups, level=level
            )
        return replace(self, state=calibration.state, calibration=calibration)

    def adapt(self, inputs: Inputs | Data, class_shares: object) -> Self:
        with self.session() as session:
            groups = self.inputs(inputs, "Adapt")
            calibration = adapt(session, self.state, self.calibration, groups, class_shares)
        return replace(self, calibration=calibration)

    def evaluate(self, data: Source, unfamiliar: Source | None) -> Report:
        with self.session() as session:
            groups = self.labelled(data, "Evaluate", Split.TEST)
            strange = None if unfamiliar is None else self.inputs(unfamiliar, "Evaluate")
            return evaluate(session, self.state, self.calibration, groups, unfamiliar=strange)
