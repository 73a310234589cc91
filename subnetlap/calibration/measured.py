"""What calibration keeps of its examples under all priors, and what the search reads of that."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ..likelihoods.base import FoldedLikelihood
from ..likelihoods.links.classes import biased
from ..model.layout import TOGETHER, OutputLayout
from ..novelty.features import NoveltyFeatures, is_flat
from ..prediction.drawn.examples import NOTE
from ..support.devices import send, to_float64
from ..support.reservoir import Table
from .positions import Observations, Positions
from .strategy import REFERENCE, WEAK

# The search takes at most this many positions, and fewer of many classes, to bound its time.
_MOST_POSITIONS = 20_000
_FEWEST_POSITIONS = 500
_MOST_OUTPUTS = 2**21


@dataclass(frozen=True, eq=False)
class Measured(Table):
    """What was measured of examples with outputs of one shape.

    The `columns` are the folded targets "y", "real" from `real_rows`, and a `Measurement`'s
    "outputs", "spreads", "layers" and "distances". The last two may be empty.
    """

    likelihood: FoldedLikelihood
    layout: OutputLayout
    notes: np.ndarray
    token_axes: tuple[int, ...]  # of the outputs, which follow the length of padded inputs
    has_variances: bool = True
    has_distances: bool = False  # from the training data, or from a stand-in that is in use

    def __getitem__(self, rows: list[int]) -> "Measured":
        return replace(self, notes=self.notes[rows], columns=super().__getitem__(rows).columns)

    @property
    def example_bytes(self) -> int:
        """What one example takes of the sample's memory."""
        return NOTE.itemsize + self.row_bytes

    @property
    def f(self) -> Tensor:
        """The folded outputs in float64."""
        return to_float64(self.columns["outputs"])

    @property
    def y(self) -> Tensor:
        """The folded targets."""
        return self.columns["y"]

    @property
    def observed(self) -> Tensor:
        """The targets without their weights or noise."""
        return self.likelihood.labels.observed(self.y)

    def features(self) -> NoveltyFeatures:
        """Gather what novelty reads of the examples."""
        priors = [WEAK, REFERENCE] if self.has_variances else []
        spreads = self.columns["spreads"][:, :, priors].movedim(2, 0)
        layers = self.columns["layers"].flatten(0, -3)
        distances = self.columns["distances"] if self.has_distances else None
        return NoveltyFeatures.of(self.likelihood, self.layout, self.f, spreads, layers, distances)

    def without_variance(self) -> "Measured":
        """What a forward pass alone shows: the distances, and spreads of zero under one prior."""
        spreads = torch.zeros_like(self.columns["spreads"][:, :, :1])
        columns = {**self.columns, "spreads": spreads}
        return replace(self, columns=columns, has_variances=False, has_distances=True)


def observe(parts: list[Measured], searched: slice, bias: Tensor | None = None) -> Observations:
    """The features of all the examples, and some of their positions under the `searched` ridges.

    Any `bias` is added to the positions' outputs. Novelty reads the network's own.
    """
    most = min(_MOST_POSITIONS, max(_FEWEST_POSITIONS, _MOST_OUTPUTS // parts[0].layout.width))
    share = most / sum(int(part.notes["targets"].sum()) for part in parts)
    features = []
    numbers: list[Tensor] = []
    alike: dict[object, list[Positions]] = {}
    for part in joined(parts):
        counted = part.likelihood.labels.counted(part.y, part.layout)
        has_novelty = counted.any(dim=1, keepdim=True) if is_flat(part.layout) else counted
        feature_rows = has_novelty.flatten().cumsum(dim=0) - 1 + sum(map(len, numbers))
        features.append(part.features().rows(has_novelty.flatten()))
        part_numbers = send(torch.from_numpy(part.notes["number"].astype(int)), counted.device)
        numbers.append(part_numbers[has_novelty.nonzero()[:, 0]])

        chosen = counted & send(_lottery(part) < share, counted.device)
        is_whole = part.layout.axis == TOGETHER  # targets of any form, one for each example
        outputs = part.columns["outputs"] if bias is None else biased(part.f, bias, part.layout)
        positions = Positions(
            part.likelihood,
            f=to_float64(outputs[chosen].unsqueeze(1)),
            y=part.y[chosen[:, 0]] if is_whole else part.y[chosen].unsqueeze(1),
            spreads=part.columns["spreads"][:, :, searched][chosen].unsqueeze(1),
            feature_rows=feature_rows.view_as(has_novelty).expand_as(chosen)[chosen],
        )
        if len(positions.y):
            form = is_whole and part.layout, part.layout.width, positions.y.shape[1:]
            alike.setdefault((form, part.y.dtype), []).append(positions)
    joined_features = NoveltyFeatures.joined(features)
    joined_positions = [Positions.joined(pieces) for pieces in alike.values()]
    return Observations(joined_positions, joined_features, torch.cat(numbers))


def joined(parts: list[Measured]) -> Iterator[Measured]:
    """As few parts as the shapes allow."""
    alike: dict[object, list[Measured]] = {}
    for part in parts:
        alike.setdefault((part.layout, part.y.shape[1:], part.y.dtype), []).append(part)
    for pieces in alike.values():
        notes = np.concatenate([piece.notes for piece in pieces])
        yield replace(pieces[0], notes=notes, columns=Table.joined(pieces, fills={}).columns)


def _lottery(part: Measured) -> Tensor:
    """(examples, positions) in [0, 1) on the CPU, spread evenly, and the same in any batches."""
    steps = np.arange(part.layout.positions) * (math.sqrt(5) - 1) / 2
    return torch.from_numpy(1e6 * part.notes["key"][:, None] + steps).frac()
