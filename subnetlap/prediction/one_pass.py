"""The predictor for scoring a calibration that reads no variance. It takes no backward pass."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ..activations.passes import WatchedPasses
from ..data.batches import Batch
from ..posterior.linearisation import Linearisation, linearise, require_finite
from ..support.devices import to_float64
from ..support.forecast import pacing
from .closed_form.summary import Summary
from .exact import ExactPredictor
from .predictor import Measurement, Predicted, Wanted


class _Pass(NamedTuple):
    """A forward pass of a few examples."""

    chunk: Linearisation
    outputs: Tensor
    distances: Tensor


@dataclass(eq=False)
class OnePassPredictor(ExactPredictor):
    """Gives the calibrated link's fields and novelty, as the exact one would, but no `variance`.

    The spreads that it measures are 0, as the link takes them to be.
    """

    def predict(self, groups: Iterable[Batch], wanted: Wanted) -> Iterator[Predicted]:
        assert self.calibration is not None
        for chunk, outputs, distances in self._forward_passes(groups):
            link = chunk.likelihood.link
            summary = Summary(
                chunk.likelihood, link, self.calibration.adjustment, self.calibration.novelty
            )
            yield Predicted(chunk, summary.fields(outputs, chunk.layout, None, distances=distances))

    def measure(self, groups: Iterable[Batch], ridges: Tensor) -> Iterator[Measurement]:
        for chunk, outputs, distances in self._forward_passes(groups):
            folded = chunk.layout.fold(outputs)
            f = to_float64(folded)
            spreads = f.new_zeros(*f.shape[:2], len(ridges), 1, 1)
            yield Measurement(chunk, folded, spreads, None, f, distances, took_one_pass=True)

    def _forward_passes(self, groups: Iterable[Batch]) -> Iterator[_Pass]:
        assert self.passes is not None
        for batch in groups:
            group = linearise(self.session, self.state.spec, batch)
            done = 0
            with pacing(len(batch)) as loop:
                while done < len(batch):
                    rest = group[done:]
                    chunk = rest[: self.passes.chunk_examples(rest.batch, group.layout)]
                    loop.at(done, len(chunk.batch))
                    made = self._forward_pass(self.passes, chunk)
                    if made is not None:
                        yield made
                        done += len(chunk.batch)

    def _forward_pass(self, passes: WatchedPasses, chunk: Linearisation) -> _Pass | None:
        """None if the model turns out to branch on its values. The next chunks are then smaller."""
        assert self.reference is not None
        session = self.session
        batch = chunk.batch.to(session.device)
        outputs, activations = passes.run(batch, chunk.layout)
        is_cut = len(batch) > 1 and not batch.is_whole
        if is_cut and not session.examples_stand_alone(batch, outputs, session.profile(batch)):
            return None
        outputs = session.moved(batch, outputs)
        if batch.targets is not None:
            require_finite(outputs, batch)
        return _Pass(chunk, chunk.without_padding(outputs), self.reference(activations))
