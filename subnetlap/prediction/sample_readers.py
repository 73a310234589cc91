"""What becomes of a chunk's sampled outputs, which arrive a block of samples at a time."""

from abc import ABC, abstractmethod
from collections import Counter

import numpy as np
import torch
from torch import Tensor

from ..likelihoods.base import FoldedLikelihood
from ..likelihoods.links.base import Fields
from ..model.layout import TOGETHER, OutputLayout
from ..support.devices import convert, convert_like, to_float64

_TARGET_ELEMENTS = 2**16  # of sampled outputs for which targets are drawn at once


class Reader(ABC):
    @abstractmethod
    def add(self, changes: Tensor) -> None:
        """Sampled outputs minus the network's, (n, examples, *shape)."""

    @abstractmethod
    def fields(self) -> Fields:
        """With the examples on axis 0, once all samples have been added."""


class Moments(Reader):
    """A prediction."""

    def __init__(
        self,
        outputs: Tensor,
        layout: OutputLayout,
        likelihood: FoldedLikelihood,
        linearised: bool,
        keeps_covariance: bool,
    ) -> None:
        self.outputs, self.layout, self.likelihood = outputs, layout, likelihood
        self.linearised, self.keeps_covariance = linearised, keeps_covariance
        self.sums, self.statistics, self.count = _Sums(), _Sums(), 0

    def add(self, changes: Tensor) -> None:
        f, self.count = self.layout.fold(to_float64(self.outputs)), self.count + len(changes)
        change = self.layout.fold(to_float64(changes).flatten(0, 1)).unflatten(0, (-1, len(f)))
        self.sums.add(change=change, square=change.square())
        if self.keeps_covariance:
            grouped = change.reshape(len(change), -1, covariance_layout(self.layout).width)
            self.sums.add(outer=torch.einsum("nbi,nbj->bij", grouped, grouped)[None])
        self.statistics.add(**self.likelihood.link.draw_statistics(f, change, self.linearised))

    def fields(self) -> Fields:
        layout, sums, f = self.layout, self.sums, self.layout.fold(to_float64(self.outputs))
        shift = torch.zeros_like(f) if self.linearised else sums.mean("change")
        variance = (sums.mean("square") - shift.square()).clamp(min=0)
        fields = {
            "mean": layout.unfold(f + shift).to(self.outputs.dtype),
            "variance": layout.unfold(variance),
        }
        if self.keeps_covariance:
            blocks = covariance_layout(layout)
            centre = shift.reshape(-1, blocks.width)
            covariance = sums.totals["outer"] / self.count - centre[:, :, None] * centre[:, None]
            fields["covariance"] = covariance.unflatten(0, (len(f), *blocks.position_shape))
        means = {name: self.statistics.mean(name) for name in self.statistics.totals}
        return fields | self.likelihood.link.from_moments(f + shift, variance, means, layout)


class Outputs(Reader):
    """The samples themselves, as "draws" (examples, count, *shape)."""

    def __init__(self, outputs: Tensor, count: int, dtype: torch.dtype) -> None:
        self.outputs, self.filled = outputs, 0
        self.draws = outputs.new_empty(count, *outputs.shape, dtype=dtype)

    def add(self, changes: Tensor) -> None:
        place = slice(self.filled, self.filled + len(changes))
        self.draws[place], self.filled = (
            self.outputs + convert_like(changes, self.draws),
            place.stop,
        )

    def fields(self) -> Fields:
        return {"draws": self.draws.transpose(0, 1)}


class Targets(Reader):
    """A target for each sample. They are drawn example by example, so no chunking changes them."""

    def __init__(
        self,
        outputs: Outputs,
        layout: OutputLayout,
        likelihood: FoldedLikelihood,
        rng: np.random.Generator,
    ) -> None:
        self.outputs, self.layout, self.likelihood, self.rng = outputs, layout, likelihood, rng

    def add(self, changes: Tensor) -> None:
        self.outputs.add(changes)

    def fields(self) -> Fields:
        draws, layout = self.outputs.fields()["draws"], self.layout
        step = max(1, _TARGET_ELEMENTS // (layout.positions * layout.width))
        pieces = [
            self.likelihood.sample(layout.fold(to_float64(some)), layout, self.rng)
            for example in draws
            for some in example.split(step)
        ]
        dtype = draws.dtype if pieces[0].is_floating_point() else pieces[0].dtype
        return {
            "draws": convert(torch.cat(pieces), draws.device, dtype).unflatten(0, draws.shape[:2])
        }


def covariance_layout(layout: OutputLayout) -> OutputLayout:
    """Which outputs share a covariance."""
    return OutputLayout(layout.shape, layout.axis or TOGETHER)


class _Sums:
    def __init__(self) -> None:
        self.totals: Fields = {}
        self.counts: Counter[str] = Counter()

    def add(self, **terms: Tensor) -> None:
        """Add up each term over its axis 0."""
        for name, term in terms.items():
            self.totals[name] = self.totals.get(name, 0) + term.sum(dim=0)
            self.counts[name] += len(term)

    def mean(self, name: str) -> Tensor:
        return self.totals[name] / self.counts[name]
