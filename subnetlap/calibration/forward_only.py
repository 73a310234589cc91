"""Measuring what a forward pass alone shows of the calibration data, with the served module's code.

The results take the places of the spreads and the layers' scores, so one search tunes both links.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..data.batches import Batch
from ..jacobians.differentiator import Session
from ..jacobians.outer import OuterProducts
from ..jacobians.rows import Block, Rows
from ..likelihoods.base import FoldedLikelihood
from ..model.layout import OutputLayout
from ..novelty.features import is_flat
from ..posterior.state import FitState
from ..prediction.closed_form.finding import last_among
from ..prediction.closed_form.last_layer import LastLayerReader, Moments
from ..prediction.closed_form.layer_scores import LayerScorer, Use, fitting, mask_among, other_masks
from ..prediction.closed_form.reading import Reading, argument_names, by_name
from ..structures.last_layer import layers_with_inputs, log_sizes
from ..subnet import parts_of
from ..support.devices import CPU, to_float64

# A layer is left out if, in more than this share of the examples, the padding that a forward pass
# can see differs in an unusual way from what the backward pass finds.
_MOST_MISREAD = 0.1


class ForwardFeatures(NamedTuple):
    spreads: Tensor  # as `Measured.spreads`, of the last layer alone; NaN where it was not last
    layers: Tensor  # (examples, 1 or positions, layers, 3): two scores, and misread positions

    @classmethod
    def none(cls, f: Tensor) -> "ForwardFeatures":
        return cls(f.new_zeros(len(f), 0), f.new_zeros(len(f), 0, 0, 3))


class ForwardMeasurer:
    def __init__(self, state: FitState, session: Session, ridges: Tensor) -> None:
        self.state, self.session, self.ridges = state, session, ridges
        self.layers = layers_with_inputs(state.covariance)
        self.last_positions: tuple[int, ...] = ()
        self._last: LastLayerReader | None = None
        self._scorers: list[LayerScorer] = []

    def measure(
        self,
        batch: Batch,
        rows: Rows,
        f: Tensor,
        likelihood: FoldedLikelihood,
        layout: OutputLayout,
    ) -> ForwardFeatures:
        sandbox = self.session.sandbox
        batch, weights = batch.to(sandbox.device), sandbox.constants
        if self.layers and not self._scorers:
            self._prepare(batch)
        if not self.layers:
            return ForwardFeatures.none(f)
        inputs = by_name(argument_names(sandbox.model), *batch.arguments())
        pairs = zip(self.layers, self._scorers, strict=True)
        layers = [(weights[each.positions[0]], scorer) for each, scorer in pairs]
        last = [weights[at] for at in self.last_positions]
        real = mask_among(inputs, len(batch), other_masks(inputs, batch.tensors))
        real = self.state.output.mask_as_run(sandbox.model, real)
        reading = Reading(last, layers, len(batch), real)
        outputs = sandbox.run(batch, reading)
        spreads = self._spreads(reading, outputs, f, likelihood, layout)
        return ForwardFeatures(spreads.movedim(0, 2), self._scores(reading, rows, f, layout))

    def _prepare(self, batch: Batch) -> None:
        sandbox, dtype = self.session.sandbox, self.session.dtype
        found = last_among(self.state, sandbox, batch[:2], self.layers)
        if found and len(found.layer.parts) == len(parts_of(self.state.subnet)):
            self.layers = []  # a last layer alone needs no backward pass as it is
        elif found:
            self.last_positions = tuple(part.position for part in found.layer.parts)
            priors = [(ridge, 1.0) for ridge in self.ridges.tolist()]
            self._last = found.reader(self.state, priors, dtype)
        devices = (sandbox.constants[each.positions[0]].device for each in self.layers)
        self._scorers = [
            LayerScorer(e, dtype, d) for e, d in zip(self.layers, devices, strict=True)
        ]

    def _spreads(
        self,
        reading: Reading,
        outputs: Tensor,
        f: Tensor,
        likelihood: FoldedLikelihood,
        layout: OutputLayout,
    ) -> Tensor:
        certain = Moments.of_certain(f, len(self.ridges)).spreads(likelihood)
        if self._last is None or reading.tail is None:
            return certain
        if (trace := reading.tail.trace_of(outputs)) is None:
            return certain + torch.nan
        return self._last(reading.tail.rows, trace, f, layout, likelihood).spreads(likelihood)

    def _scores(self, reading: Reading, rows: Rows, f: Tensor, layout: OutputLayout) -> Tensor:
        count = 1 if is_flat(layout) else layout.positions
        absent, sums = f.new_full((len(f) * count, 2), torch.nan), []
        every = zip(self.layers, self._scorers, reading.uses, reading.lengths(layout), strict=True)
        for layer, scorer, uses, own in every:
            known = _has_same_inputs(rows.by_position[layer.positions[0]], scorer, uses)
            sums.append(to_float64(own).to(f.device) if known and own is not None else absent)
        scores = log_sizes(torch.stack(sums, dim=1)).unflatten(0, (len(f), count))
        misread = self._misread(reading, rows, f) if is_flat(layout) else scores[..., 0] * 0
        return torch.cat([scores, misread.reshape(*scores.shape[:3], 1)], dim=3)

    def _misread(self, reading: Reading, rows: Rows, f: Tensor) -> Tensor:
        """(examples, layers): positions that we took for padding and are none, or the reverse.

        A position is real if the outputs depend on it in any layer of the same length.
        """
        blocks = (each for each in rows.blocks if isinstance(each, OuterProducts))
        counted: dict[int, Tensor] = {}
        for term in (term for block in blocks for term in block.terms):
            size, own = term.use.positions, term.counted
            if not isinstance(own, Tensor):
                own = torch.full((len(f), size), own, device=f.device)
            counted[size] = own.to(f.device) | counted.get(size, False)
        counts = {}
        for size, real in counted.items():
            guess = fitting(reading.real, size)
            counts[size] = (~real if guess is None else real != guess.to(f.device)).sum(dim=1)
        zero = f.new_zeros(len(f))
        sizes = ([use.whitened.shape[1] for use in uses] for uses in reading.uses)
        return torch.stack([sum((counts.get(n, zero) for n in own), zero) for own in sizes], dim=1)


def _has_same_inputs(block: Block, scorer: LayerScorer, uses: Sequence[Use]) -> bool:
    """Whether we gave each example the inputs that the engine, under its guards, gave it."""
    if not isinstance(block, OuterProducts) or not uses:
        return False
    if uses[0].is_convolution:
        return all(use.is_convolution for use in uses)
    layers = (term.use for term in block.terms if not term.use.is_lookup)
    theirs = [scorer.lengths(each.inputs(slice(None), None)[:, 0], -1) for each in layers]
    close = partial(torch.allclose, rtol=0.05, equal_nan=True)
    return all(
        any(own.shape == each.shape and close(own, each.to(own.device)) for each in theirs)
        for own in (use.lengths for use in uses)
    )


def usable_layers(tables: Sequence[Tensor]) -> list[int]:
    """Of `ForwardFeatures.layers`: those that every example reached, and whose padding was seen."""
    table = torch.cat([each.flatten(0, 1) for each in tables]).to(CPU)
    if not table.numel():
        return []
    misread = table[..., 2]
    unusual = (misread != misread.median(dim=0).values).double().mean(dim=0)
    return (
        (table.isfinite().all(dim=2).all(dim=0) & (unusual <= _MOST_MISREAD))
        .nonzero()[:, 0]
        .tolist()
    )
