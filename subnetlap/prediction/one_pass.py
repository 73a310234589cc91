"""The predictor for scoring a calibration that reads no variance. It takes no backward pass."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ..activations.passes import WatchedPasses
from ..data.batches import Batch
from ..posterior.linearisation import Linearisation, linearise, require_finite
from ..support.forecast import pacing
from .closed_form.summary import Summary
from .exact import ExactPredictor
from .predictor import Predicted, Wanted


@dataclass(eq=False)
class OnePassPredictor(ExactPredictor):
    """Gives the calibrated link's fields and novelty, as the exact one would, but no `variance`."""

    def predict(self, groups: Iterable[Batch], wanted: Wanted) -> Iterator[Predicted]:
        assert self.passes is not None
        for batch in groups:
            group = linearise(self.session, self.state.spec, batch)
            done = 0
            with pacing(len(batch)) as loop:
                while done < len(batch):
                    rest = group[done:]
                    chunk = rest[: self.passes.chunk_examples(rest.batch, group.layout)]
                    loop.at(done, len(chunk.batch))
                    predicted = self._predicted(self.passes, chunk)
                    if predicted is not None:
                        yield predicted
                        done += len(chunk.batch)

    def _predicted(self, passes: WatchedPasses, chunk: Linearisation) -> Predicted | None:
        """None if the model turns out to branch on its values. The next chunks are then smaller."""
        assert self.calibration is not None and self.reference is not None
        session = self.session
        batch = chunk.batch.to(session.device)
        outputs, activations = passes.run(batch, chunk.layout)
        is_cut = len(batch) > 1 and not batch.is_whole
        if is_cut and not session.examples_stand_alone(batch, outputs, session.profile(batch)):
            return None
        outputs = session.moved(batch, outputs)
        if batch.targets is not None:
            require_finite(outputs, batch)
        outputs = chunk.without_padding(outputs)
        link = chunk.likelihood.link
        summary = Summary(
            chunk.likelihood, link, self.calibration.adjustment, self.calibration.novelty
        )
        distances = self.reference(activations)
        return Predicted(chunk, summary.fields(outputs, chunk.layout, None, distances=distances))
