"""What becomes of a few examples' sampled outputs, which arrive a block of samples at a time.

A reader is made from a `group` of examples and their outputs `centre`. Its `add` takes the next
samples' outputs minus the centre, (n, examples, *shape).
"""

from collections import Counter

import numpy as np
import torch
from torch import Tensor

from ..likelihoods.links.base import Fields
from ..model.layout import OutputLayout
from ..posterior.linearisation import Linearisation
from ..support.devices import convert, convert_like, to_float64

_TARGET_ELEMENTS = 2**16  # of sampled outputs for which targets are drawn at once


class Moments:
    """Sums what a prediction needs. It has a covariance within `blocks`, if they are given."""

    def __init__(
        self, group: Linearisation, centre: Tensor, linearised: bool, blocks: OutputLayout | None
    ) -> None:
        self.group = group
        self.centre = centre
        self._linearised = linearised
        self._blocks = blocks
        self._sums: Fields = {}  # of the changes' moments, and of the link's statistics
        self._counts: Counter[str] = Counter()

    def add(self, changes: Tensor) -> None:
        """Add the next samples to the sums."""
        layout = self.group.layout
        f = layout.fold(to_float64(self.centre))
        changes = layout.fold(to_float64(changes).flatten(0, 1)).unflatten(0, (-1, len(f)))
        link = self.group.likelihood.link
        self._add_terms({"change": changes, "square": changes.square()})
        self._add_terms(link.draw_statistics(f, changes, mirror=self._linearised))
        if self._blocks is not None:
            by_block = changes.reshape(len(changes), -1, self._blocks.width)
            self._add_terms({"outer": torch.einsum("nbi,nbj->bij", by_block, by_block)[None]})

    def _add_terms(self, terms: Fields) -> None:
        for name, term in terms.items():
            self._sums[name] = self._sums.get(name, 0) + term.sum(dim=0)
            self._counts[name] += len(term)

    def fields(self) -> Fields:
        """The prediction's fields, once all the samples have been added."""
        layout = self.group.layout
        means = {name: total / self._counts[name] for name, total in self._sums.items()}
        f = layout.fold(to_float64(self.centre))
        shift = torch.zeros_like(f) if self._linearised else means["change"]
        variance = (means["square"] - shift.square()).clamp(min=0)
        fields = {
            "mean": layout.unfold(f + shift).to(self.centre.dtype),
            "variance": layout.unfold(variance),
        }
        if self._blocks is not None:
            by_block = shift.reshape(-1, self._blocks.width)
            outer = self._sums["outer"] / self._counts["change"]  # its terms were sums already
            covariance = outer - by_block[:, :, None] * by_block[:, None]
            fields["covariance"] = covariance.unflatten(0, (len(f), *self._blocks.position_shape))
        link = self.group.likelihood.link
        return fields | link.from_moments(f + shift, variance, means, layout)


class Samples:
    """Keeps the samples themselves, as `outputs` (count, examples, *shape)."""

    def __init__(self, group: Linearisation, centre: Tensor, count: int) -> None:
        self.group = group
        self.centre = centre
        self.outputs = centre.new_empty(count, *centre.shape, dtype=group.session.dtype)
        self._filled = 0

    def add(self, changes: Tensor) -> None:
        """Keep the next samples."""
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
