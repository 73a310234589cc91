"""Gathering the statistics of the training data's activations, at a bounded cost.

Example number i is watched with the chance min(1, K / i), and weighted by the inverse of that, so
that the examples' order does not bias the sums. Which are watched depends on their numbers alone,
and so not on their batches. While most are, the fit's own forward passes show their activations.
Any others take a pass of their own.
"""

from dataclasses import replace
from functools import reduce
from operator import add

import numpy as np

from ..activations.choosing import choose_layers
from ..activations.passes import WatchedPasses
from ..activations.products import name_of, product_of
from ..activations.statistics import MOST_EMBEDDINGS, ActivationStatistics
from ..activations.watched import Projections
from ..activations.watcher import Watcher
from ..data.batches import Batch
from ..jacobians.engines.layerwise import Observer
from ..jacobians.planning.sizes import RowRequest
from ..model.interceptor import Args, Kwargs, TorchFunction
from ..posterior.linearisation import LinearChunk, Linearisation
from ..posterior.state import FitState
from ..support.devices import CPU
from ..support.forecast import setting_up
from ..support.ranks import Ranks

_LEAST_SHARED_CHANCE = 0.2  # below it, watching every example costs more than running a few again


class TrainingWatch:
    """Watches a sample of one rank's examples, while they are added to the fit `state`."""

    def __init__(self, state: FitState, rank: int) -> None:
        self._earlier = state.activations
        self._rank = rank
        self._passes: WatchedPasses | None = None
        self._statistics: ActivationStatistics | None = None
        self._watcher: Watcher | None = None  # of the fit's latest pass
        # For each example of the present group, as `WatchedPasses.statistics` takes them.
        self._counted = self._weights = self._keys = np.empty(0)
        # With a bound on what each example adds, nothing of single examples is kept.
        is_first = not state.totals.examples and state.spec.clip is None and not state.output.pairs
        self._may_begin = is_first or self._earlier is not None

    def begin(self, group: Linearisation, first_number: int, request: RowRequest) -> RowRequest:
        """Draw the group's sample, by numbers from `first_number`. Returns the request to make."""
        if self._may_begin:
            with setting_up():
                self._choose_layers(group)
        if self._passes is None:
            return request
        bits = np.random.PCG64(self._rank).advance(first_number)
        self._keys = np.random.Generator(bits).random(len(group.batch))
        chances = np.minimum(1, MOST_EMBEDDINGS / (first_number + 1 + np.arange(len(self._keys))))
        self._counted = group.likelihood.labels.counted(group.y, group.layout).to(CPU).numpy()
        self._weights = (self._keys < chances) * self._counted.any(axis=1) / chances
        if chances[0] < _LEAST_SHARED_CHANCE or group.batch.is_whole:
            return request
        example_bytes = request.example_bytes + self._passes.example_bytes(group.layout)
        return replace(request, example_bytes=example_bytes, observe=self._observe)

    def add(self, chunk: LinearChunk) -> None:
        """Take the chunk's activations, if its own pass has shown them all."""
        watcher = self._watcher
        self._watcher = None
        if self._passes is None or watcher is None or not watcher.has_seen_all:
            return
        place = chunk.place
        if self._weights[place].any():
            activations = watcher.finish(chunk.outputs, chunk.group.layout)
            sample = self._counted[place], self._weights[place], self._keys[place]
            self._keep(self._passes.statistics_of(activations, *sample))
            self._weights[place] = 0

    def finish(self, group: Linearisation) -> None:
        """Run those of the group's sample that are still to be watched."""
        if self._passes is not None:
            sample = self._counted, self._weights, self._keys
            for new in self._passes.statistics(group.batch, group.layout, *sample):
                self._keep(new)

    def merged(self, ranks: Ranks) -> ActivationStatistics | None:
        """The statistics of the earlier data, and of all ranks that watched the same layers."""
        own = None if self._statistics is None else self._statistics.on_host()
        parts = [part for part in (self._earlier, *ranks.gather(own)) if part is not None]
        if not parts:
            return None
        return reduce(add, [part for part in parts if part.watched == parts[0].watched])

    def _observe(self, batch: Batch) -> Observer:
        assert self._passes is not None
        watcher = self._watcher = self._passes.watcher(batch)

        def observer(func: TorchFunction, args: Args, kwargs: Kwargs) -> None:
            product = product_of(name_of(func), args, kwargs)
            if product is not None:
                watcher.see(product._replace(inputs=product.inputs.detach()))

        return observer

    def _keep(self, new: ActivationStatistics) -> None:
        self._statistics = new if self._statistics is None else self._statistics + new

    def _choose_layers(self, group: Linearisation) -> None:
        self._may_begin = False
        watched = None
        if self._earlier is not None:
            watched = self._earlier.watched
        elif not group.likelihood.link.needs_draws(group.layout):
            watched = choose_layers(group.session, group.batch, group.layout)
        if watched is not None:
            self._passes = WatchedPasses(group.session, Projections(watched, group.session.device))
