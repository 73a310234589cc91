"""What becomes of a few examples' sampled outputs, which arrive a block of samples at a time."""

from abc import ABC, abstractmethod
from collections import Counter

import numpy as np
import torch
from torch import Tensor

from ..likelihoods.links.base import Fields
from ..model.layout import OutputLayout
from ..posterior.linearisation import Linearisation
from ..support.devices import convert, convert_like, to_float64

_TARGET_ELEMENTS = 2**16  # of sampled outputs for which targets are drawn at once


class Reader(ABC):
    """Takes in the sampled outputs of a `group` of examples, around the outputs `centre`."""

    def __init__(self, group: Linearisation, centre: Tensor) -> None:
        self.group = group
        self.centre = centre

    @abstractmethod
    def add(self, changes: Tensor) -> None:
        """Take the next samples' outputs minus the centre, (n, examples, *shape)."""


class Moments(Reader):
    """Sums what a prediction needs. It has a covariance within `blocks`, if they are given."""

    def __init__(
        self, group: Linearisation, centre: Tensor, linearised: bool, blocks: OutputLayout | None
    ) -> None:
        super().__init__(group, centre)
        self._linearised = linearised
        self._blocks = blocks
        self._moments = _Means()
        self._statistics = _Means()

    def add(self, changes: Tensor) -> None:
        layout = self.group.layout
        f = layout.fold(to_float64(self.centre))
        changes = layout.fold(to_float64(changes).flatten(0, 1)).unflatten(0, (-1, len(f)))
        self._moments.add({"change": changes, "square": changes.square()})
        if self._blocks is not None:
            by_block = changes.reshape(len(changes), -1, self._blocks.width)
            outer = torch.einsum("nbi,nbj->bij", by_block, by_block)
            self._moments.add_sum("outer", outer, len(changes))
        link = self.group.likelihood.link
        self._statistics.add(link.draw_statistics(f, changes, mirror=self._linearised))

    def fields(self) -> Fields:
        """The prediction's fields, once all the samples have been added."""
        layout = self.group.layout
        moments = self._moments.means()
        f = layout.fold(to_float64(self.centre))
        shift = torch.zeros_like(f) if self._linearised else moments["change"]
        variance = (moments["square"] - shift.square()).clamp(min=0)
        fields = {
            "mean": layout.unfold(f + shift).to(self.centre.dtype),
            "variance": layout.unfold(variance),
        }
        if self._blocks is not None:
            by_block = shift.reshape(-1, self._blocks.width)
            covariance = moments["outer"] - by_block[:, :, None] * by_block[:, None]
            fields["covariance"] = covariance.unflatten(0, (len(f), *self._blocks.position_shape))
        link = self.group.likelihood.link
        return fields | link.from_moments(f + shift, variance, self._statistics.means(), layout)


class Samples(Reader):
    """Keeps the samples themselves, as `outputs` (count, examples, *shape)."""

    def __init__(self, group: Linearisation, centre: Tensor, count: int) -> None:
        super().__init__(group, centre)
        self.outputs = centre.new_empty(count, *centre.shape, dtype=group.session.dtype)
        self._filled = 0

    def add(self, changes: Tensor) -> None:
        place = slice(self._filled, self._filled + len(changes))
        self.outputs[place] = self.centre + convert_like(changes, self.outputs)
        self._filled = place.stop

    def targets(self, rng: np.random.Generator) -> Tensor:
        """A target for each sample. They are drawn example by example, whatever the chunks."""
        layout = self.group.layout
        step = max(1, _TARGET_ELEMENTS // (layout.positions * layout.width))
        pieces = [
            self.group.likelihood.sample(layout.fold(to_float64(outputs)), layout, rng)
            for example in self.outputs.unbind(dim=1)
            for outputs in example.split(step)
        ]
        dtype = self.outputs.dtype if pieces[0].is_floating_point() else pieces[0].dtype
        targets = convert(torch.cat(pieces), self.outputs.device, dtype)
        return targets.unflatten(0, (len(self.centre), -1)).transpose(0, 1)


class _Means:
    """Running means of named terms."""

    def __init__(self) -> None:
        self._sums: Fields = {}
        self._counts: Counter[str] = Counter()

    def add(self, terms: Fields) -> None:
        """Add each of the terms along its axis 0."""
        for name, term in terms.items():
            self.add_sum(name, term.sum(dim=0), len(term))

    def add_sum(self, name: str, total: Tensor, count: int) -> None:
        """Add `count` terms that have been summed already."""
        self._sums[name] = self._sums.get(name, 0) + total
        self._counts[name] += count

    def means(self) -> Fields:
        """The mean of each name's terms."""
        return {name: total / self._counts[name] for name, total in self._sums.items()}
