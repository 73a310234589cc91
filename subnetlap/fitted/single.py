"""A posterior whose model has one output. Heads and preferences are made of several of these."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from ..calibration import calibrate
from ..data.batches import Batch
from ..data.graphs import Split
from ..data.replay import ReplayedStream
from ..evaluation import Report, evaluate
from ..prediction.calibration import Calibration
from ..prediction.generated import Generated, predict_generated
from ..prediction.offsets import Offsets
from ..prediction.predictor import Wanted
from ..prediction.result import Prediction
from ..prediction.sampled import Sampler, sample_functions
from ..prediction.steps import predict
from ..support.randomness import generator
from ..types import Data, Inputs
from .base import Fitted, Sampling

# A view reads what the whole posterior has read from the user.
Source = Inputs | Data | ReplayedStream


@dataclass(frozen=True, eq=False)
class SingleOutput(Fitted):
    """Opens a session and the data, and hands them to the folder that does the work."""

    calibration: Calibration | None = None

    def predict(self, x: Source, wanted: Wanted, differentiable: bool = False) -> Prediction:
        with self.session(differentiable) as session:
            groups = self.inputs(x, "Predict", keep_graph=differentiable)
            return predict(session, self.state, self.calibration, groups, wanted)

    def predict_generated(self, generated: Inputs, prompt: Inputs, wanted: Wanted) -> Prediction:
        if not self.state.likelihood.labels.are_shifted:
            return super().predict_generated(generated, prompt, wanted)
        with self.session() as session:
            text = Generated.of(session.sandbox.model, generated, prompt)
            groups = self.inputs(text.inputs, "Predict")
            return predict_generated(session, self.state, self.calibration, groups, text, wanted)

    def sample_functions(self, x: Source, how: Sampling) -> Tensor:
        rng = None
        if how.targets_seed is not None:
            rng = generator(int(generator(how.targets_seed).integers(2**62)))
        with self.session() as session:
            groups = self.inputs(x, "Sample")
            offsets = Offsets(
                self.state.covariance,
                how.count,
                how.weights_seed,
                session.dtype,
                session.memory_limit,
            )
            sampler = Sampler(session, offsets, how.linearised)
            return sample_functions(sampler, self.state, groups, rng)

    def calibrate(
        self,
        data: Source,
        shifted: Source | None,
        tolerance: float | None,
        level: float | None = None,
    ) -> Self:
        """With a `level`, the prior is not searched for: another view's calibration chose it."""
        with self.session() as session:
            groups = self.labelled(data, "Calibrate", Split.VALIDATION)
            shifted_groups = None
            if shifted is not None:
                shifted_groups = self.labelled(shifted, "Calibrate", Split.VALIDATION)
            calibration = calibrate(
                session,
                self.state,
                groups,
                shifted=shifted_groups,
                tolerance=tolerance,
                level=level,
            )
        return replace(self, state=calibration.state, calibration=calibration)

    def evaluate(self, data: Source, unfamiliar: Source | None) -> Report:
        with self.session() as session:
            groups = self.labelled(data, "Evaluate", Split.TEST)
            strange = None if unfamiliar is None else self.inputs(unfamiliar, "Evaluate")
            return evaluate(session, self.state, self.calibration, groups, unfamiliar=strange)

    def labelled(self, data: Source, caption: str, split: Split) -> Iterator[Batch]:
        if isinstance(data, ReplayedStream):
            return data.groups(caption)
        return super().labelled(data, caption, split)

    def inputs(self, x: Source, caption: str, keep_graph: bool = False) -> Iterator[Batch]:
        if isinstance(x, ReplayedStream):
            return x.groups(caption)
        return super().inputs(x, caption, keep_graph)
