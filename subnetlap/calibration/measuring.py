"""One pass over labelled data, which keeps what the search needs of a bounded sample of it."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy.optimize import brentq
from torch import Tensor

from ..data.batches import Batch
from ..jacobians.differentiator import Session
from ..jacobians.directions import Directions
from ..jacobians.planning.sizes import RowRequest
from ..likelihoods.base import FoldedLikelihood
from ..model.layout import OutputLayout
from ..novelty.scores import NoveltyFeatures, is_flat
from ..posterior.curvature import labelled_chunks
from ..posterior.state import FitState
from ..support.devices import CPU, send, to_float64
from ..support.randomness import generator
from .forward_only import ForwardMeasurer

# Powers of ten on the reference ridge, from narrow to wide. The narrowest leave no variance.
_DECADES = np.concatenate([np.arange(10, 4, -1), np.arange(4, -6.1, -0.25)])
_WEAK, _REFERENCE = (int(np.flatnonzero(decade == _DECADES)[0]) for decade in (-5, 0))
NOVELTY_RIDGES = [_WEAK, _REFERENCE]
_REFERENCE_SHARE = 0.3
_MOST_EXAMPLES = 30_000
_PER_EXAMPLE: tuple[str, ...] = ("numbers", "keys", "outputs", "y", "spreads", "layers")
_PER_EXAMPLE += ("forward_spreads", "forward_layers")


def candidate_ridges(state: FitState) -> Tensor:
    """(R,), around the ridge at which training examples keep 30% of the prior's variance."""
    values, counts = (each.to(CPU).numpy() for each in state.covariance.eigenvalues())
    values, masses = values[values > 0], (values * counts)[values > 0]

    def excess(log_ridge: float) -> float:
        shares = 1 / (1 + values / math.exp(log_ridge))
        return float(np.average(shares, weights=masses)) - _REFERENCE_SHARE

    reference = state.covariance.ridge
    if len(values) and values.max() > 1e-100:
        top = math.log(values.max())
        reference = math.exp(brentq(excess, top - 50, top + 1))
    return send(torch.from_numpy(reference * 10.0**_DECADES), state.covariance.device)


@dataclass(frozen=True, eq=False)
class Measured:
    """Examples with outputs of one shape."""

    likelihood: FoldedLikelihood
    layout: OutputLayout
    numbers: Tensor  # their places in the data, on the CPU
    keys: Tensor  # random, on the CPU; the sample is the examples with the lowest
    outputs: Tensor  # folded, in the model's precision
    y: Tensor
    spreads: Tensor  # (examples, positions, ridges, g, g), at scale 1
    layers: Tensor  # (examples, layers, 2), or with an axis for the positions after the first
    forward_spreads: Tensor  # these two are `ForwardFeatures`
    forward_layers: Tensor

    @classmethod
    def joined(cls, pieces: Sequence["Measured"]) -> "Measured":
        own: Any = {name: torch.cat([getattr(p, name) for p in pieces]) for name in _PER_EXAMPLE}
        return replace(pieces[0], **own)

    @property
    def f(self) -> Tensor:
        return to_float64(self.outputs)

    @property
    def example_bytes(self) -> int:
        return sum(getattr(self, name)[:1].nbytes for name in _PER_EXAMPLE)

    def signs(self) -> NoveltyFeatures:
        spreads = self.spreads[:, :, NOVELTY_RIDGES].movedim(2, 0)
        return NoveltyFeatures.of(
            self.likelihood, self.layout, self.f, spreads, self.layers.flatten(0, -3)
        )

    def without_backward(self, layers: list[int], with_spreads: bool) -> "Measured":
        """As a forward pass alone sees the examples, through these of its layers."""
        spreads = self.forward_spreads if with_spreads else torch.zeros_like(self.forward_spreads)
        return replace(self, spreads=spreads, layers=self.forward_layers[:, :, layers, :2])

    def where(self, kept: Tensor) -> "Measured":
        own = {name: getattr(self, name) for name in _PER_EXAMPLE}
        return replace(self, **{name: v[kept.to(v.device)] for name, v in own.items()})


def measure(
    state: FitState,
    session: Session,
    groups: Iterable[Batch],
    ridges: Tensor,
    most_bytes: int,
    forward: ForwardMeasurer,
) -> list[Measured]:
    """A uniform sample of the examples that no split into batches changes."""
    sample: list[Measured] = []
    rng, seen, bar, size, count = generator(0), 0, math.inf, 0, 0
    for group in groups:
        numbers, keys = torch.arange(len(group), device=CPU) + seen, rng.random(len(group))
        seen += len(group)
        for new in _read(state, session, group, ridges, numbers, torch.from_numpy(keys), forward):
            if len((new := new.where(new.keys < bar)).keys):
                sample.append(new)
                size, count = size + len(new.keys) * new.example_bytes, count + len(new.keys)
            if size > 1.25 * most_bytes or count > 1.25 * _MOST_EXAMPLES:
                sample, bar = _thinned(sample, most_bytes, bar)
                size = sum(len(each.keys) * each.example_bytes for each in sample)
                count = sum(len(each.keys) for each in sample)
    return _thinned(sample, most_bytes, bar)[0] if sample else []


def _thinned(sample: list[Measured], most_bytes: int, bar: float) -> tuple[list[Measured], float]:
    """The examples with the lowest keys that fit, and the lowest key that is turned away."""
    keys, order = torch.cat([each.keys for each in sample]).sort()
    sizes = torch.cat([torch.full_like(each.keys, each.example_bytes) for each in sample])
    fitting = min(_MOST_EXAMPLES, max(1, int((sizes[order].cumsum(dim=0) <= most_bytes).sum())))
    bar = float(keys[fitting]) if fitting < len(keys) else bar
    kept = (each.where(each.keys < bar) for each in sample)
    return [each for each in kept if len(each.keys)], bar


def _read(
    state: FitState,
    session: Session,
    group: Batch,
    ridges: Tensor,
    numbers: Tensor,
    keys: Tensor,
    forward: ForwardMeasurer,
) -> Iterator[Measured]:
    spec, layout = state.spec.for_outputs(session.output_shape(group), group.targets)
    likelihood, covariance = spec.likelihood, state.covariance
    probes = likelihood.link.contrast_count(layout.width)
    count, size = (probes, 1) if probes else (layout.width, layout.width)
    request = RowRequest(
        layout.positions * count,
        size,
        covariance.row_bytes,
        8 * layout.positions * count * (4 * len(ridges) * size + 4 * layout.width),
        keeps_sides=True,
        counts_positions=is_flat(layout),
    )

    def choose_directions(f: Tensor, y: Tensor, place: slice) -> Directions:
        vectors = likelihood.link.contrasts(f)
        return Directions.identity(f, layout) if vectors is None else Directions(vectors, layout)

    targets = likelihood.labels.fold(group, layout)
    for chunk, f, y in labelled_chunks(session, group, targets, layout, request, choose_directions):
        pieces = [covariance.sweep(rows, size, ridges) for rows in chunk.pieces()]
        swept = torch.cat([piece.unflatten(1, (len(f), -1)) for piece in pieces], dim=2)
        spreads = swept.unflatten(2, (layout.positions, -1)).sum(dim=3).movedim(0, 2)
        layers = covariance.input_scores(chunk.first) if is_flat(layout) else None
        layers = f.new_zeros(len(f), 0, 2) if layers is None else layers
        outputs, place = layout.fold(chunk.outputs), chunk.place
        alone = forward.measure(group[place], chunk.first, f, likelihood, layout)
        found = outputs, y, spreads, layers, *alone
        yield Measured(likelihood, layout, numbers[place], keys[place], *found)
        del chunk
