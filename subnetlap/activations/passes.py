"""Forward passes in a session that are made only to watch the layers."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from ..data.batches import Batch
from ..jacobians.differentiator import Session
from ..model.layout import OutputLayout
from ..support.devices import is_out_of_memory, send
from .products import showing_products
from .statistics import ActivationStatistics
from .watched import Projections
from .watcher import Activations, Watcher, token_count

_GOLDEN = (5**0.5 - 1) / 2  # steps of it fill [0, 1) evenly


class WatchedPasses:
    """Runs examples through a session's model, and gives their activations."""

    def __init__(self, session: Session, projections: Projections) -> None:
        self.session = session
        self.watched = projections.watched
        self._projections = projections

    def watcher(self, batch: Batch) -> Watcher:
        """A watcher for one pass of the batch, which the caller makes."""
        sandbox = self.session.sandbox
        weights = [sandbox.present_weight(layer.position) for layer in self.watched.layers]
        real = self.session.call.output.mask_as_run(sandbox.model, batch.real)
        return Watcher(self._projections, weights, real)

    def example_bytes(self, layout: OutputLayout) -> int:
        """The working memory for one example's activations, with their copies on the way."""
        numbers = len(self.watched.layers) * self.watched.summary_width
        return 32 * token_count(layout) * (numbers + self.watched.embedding_width)

    def chunk_examples(self, batch: Batch, layout: OutputLayout) -> int:
        """How many of the batch's examples may go into one `run`."""
        return self.session.forward_examples(batch, self.example_bytes(layout))

    def run(self, batch: Batch, layout: OutputLayout) -> tuple[Tensor, Activations]:
        """The network's outputs and activations for a chunk, in halves if memory runs out."""
        try:
            return self._run(batch, layout)
        except RuntimeError as error:
            if not is_out_of_memory(error) or len(batch) == 1 or batch.is_whole:
                raise
        middle = len(batch) // 2
        first, second = (self.run(half, layout) for half in (batch[:middle], batch[middle:]))
        activations = Activations(*map(torch.cat, zip(first[1], second[1], strict=True)))
        return torch.cat([first[0], second[0]]), activations

    def statistics(
        self,
        batch: Batch,
        layout: OutputLayout,
        counted: np.ndarray,
        weights: np.ndarray,
        keys: np.ndarray,
    ) -> Iterator[ActivationStatistics]:
        """Those of a few examples at a time, at their `counted` positions (examples, positions).

        Each example has a weight in the sums, which is 0 to skip it, and a key in [0, 1).
        """
        chosen = np.flatnonzero((weights > 0) & counted.any(axis=1))
        step = self.chunk_examples(batch, layout) if len(chosen) else 1
        for start in range(0, len(chosen), step):
            rows = chosen[start : start + step]
            _, activations = self.run(batch[rows.tolist()], layout)
            yield self.statistics_of(activations, counted[rows], weights[rows], keys[rows])

    def statistics_of(
        self, activations: Activations, counted: np.ndarray, weights: np.ndarray, keys: np.ndarray
    ) -> ActivationStatistics:
        """The same for examples whose activations are at hand."""
        tokens = activations.embeddings.shape[1]
        is_kept = counted.reshape(len(counted), tokens, -1).any(axis=2) & (weights > 0)[:, None]
        index = send(torch.from_numpy(np.flatnonzero(is_kept)), activations.embeddings.device)
        return ActivationStatistics.of(
            self.watched,
            activations.flat().rows(index),
            weights=np.repeat(weights, is_kept.sum(axis=1)),
            keys=_token_keys(keys, is_kept),
        )

    def _run(self, batch: Batch, layout: OutputLayout) -> tuple[Tensor, Activations]:
        if not self.session.differentiable:
            batch = batch.map(Tensor.detach)
        batch = batch.to(self.session.device)
        watcher = self.watcher(batch)
        handler = showing_products(lambda product, _: watcher.see(product))
        if not batch.is_whole:
            outputs = self.session.sandbox.run(batch, handler)
            return self._detached(outputs, watcher.finish(outputs, layout))
        outputs = self.session.sandbox.run(batch.with_every_row(), handler)
        rows = torch.from_numpy(batch.origin[:, 1]).to(outputs.device)
        return self._detached(outputs[rows], watcher.finish(outputs, layout).rows(rows))

    def _detached(self, outputs: Tensor, activations: Activations) -> tuple[Tensor, Activations]:
        """A model may make a graph of its own, as one that gives forces does."""
        if self.session.differentiable:
            return outputs, activations
        return outputs.detach(), Activations(*map(Tensor.detach, activations))


def _token_keys(keys: np.ndarray, is_kept: np.ndarray) -> np.ndarray:
    """A key for each kept token (examples, tokens), which is the same at any padding.

    None is below its example's key, so an example with a high one need not be watched at all.
    """
    ranks = is_kept.cumsum(axis=1)
    shuffled = (1e6 * keys[:, None] + _GOLDEN * ranks) % 1
    return (keys[:, None] * (1 + (ranks[:, -1:] - 1) * shuffled))[is_kept]
