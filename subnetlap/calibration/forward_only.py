"""Measuring what a forward pass alone shows of the calibration data, with the served module's code.

The results take the places of the spreads and the layers' scores, so one search tunes both links.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..data.batches import Batch
from ..data.padding import guess_real, ignored_masks
from ..jacobians.differentiator import Session
from ..jacobians.outer import OuterProducts
from ..jacobians.rows import Block, Rows
from ..model.layout import OutputLayout
from ..model.signature import signature_of
from ..novelty.features import is_flat
from ..posterior.state import FitState
from ..prediction.closed_form.finding import last_among
from ..prediction.closed_form.last_layer import LastLayerReader, Moments
from ..prediction.closed_form.layer_scores import LayerScorer, Use
from ..prediction.closed_form.reading import Reading, by_name
from ..prediction.closed_form.tail import NotLastLayer
from ..prediction.predictor import Measurement
from ..structures.kron.inputs import log_sizes
from ..structures.last_layer.base import FormSpec
from ..structures.last_layer.forms import closed_form_of
from ..structures.last_layer.kron import layers_with_inputs
from ..support.devices import CPU, to_float64

# A layer is left out if, in more than this share of the examples, the padding that a forward pass
# can see differs in an unusual way from what the backward pass finds.
_MOST_MISREAD = 0.1


class ForwardFeatures(NamedTuple):
    """What a forward pass alone shows of some examples."""

    spreads: Tensor  # as `Measurement.spreads`, of the last layer alone; NaN where it was not last
    layers: Tensor  # (examples, 1 or positions, layers, 3): two scores, and misread positions


class ForwardMeasurer:
    """Runs the examples once more, and compares what it sees with their rows."""

    def __init__(self, state: FitState, session: Session, ridges: Tensor) -> None:
        self.state = state
        self.session = session
        self.ridges = ridges
        self.layers = layers_with_inputs(state.covariance)
        self.last_positions: tuple[int, ...] = ()  # of the last layer's tensors, if it has any
        self._reader: LastLayerReader | None = None
        self._scorers: list[tuple[Tensor, LayerScorer]] = []  # with their layers' weights

    def measure(self, measurement: Measurement) -> ForwardFeatures:
        """Measure the same examples. Where they have no rows, nothing could be checked."""
        group = measurement.group
        rows = measurement.rows
        f = to_float64(measurement.outputs)
        if rows is None:
            self.layers = []  # for later examples too, so that all have features of one shape
        if self.layers and not self._scorers:
            self._prepare(group.batch[:2].to(self.session.device))
        if rows is None or not self.layers:
            return ForwardFeatures(f.new_zeros(len(f), 0), f.new_zeros(len(f), 0, 0, 3))
        sandbox = self.session.sandbox
        batch = group.batch.to(sandbox.device)
        inputs = by_name(signature_of(sandbox.model).positional, *batch.arguments())
        real = guess_real(inputs, len(batch), ignored_masks(inputs, batch.tensors))
        real = self.state.output.mask_as_run(sandbox.model, real)
        last = [sandbox.constants[position] for position in self.last_positions]
        reading = Reading(last, self._scorers, examples=len(batch), real=real)
        outputs = sandbox.run(batch, reading.handle)
        link = group.likelihood.link
        layout = group.layout
        spreads = Moments.of_certain(f, len(self.ridges)).spreads(link)
        if self._reader is not None:
            try:
                spreads = self._reader(reading.tail.finish(outputs), layout, link).spreads(link)
            except NotLastLayer:
                spreads = spreads + torch.nan
        return ForwardFeatures(spreads.movedim(0, 2), self._scores(reading, rows, f, layout))

    def _prepare(self, batch: Batch) -> None:
        session = self.session
        found = last_among(self.state, session.sandbox, batch, self.layers)
        if found is not None and len(found.layer.parts) == len(session.parts):
            self.layers = []  # a last layer alone needs no backward pass as it is
        elif found is not None:
            self.last_positions = tuple(part.position for part in found.layer.parts)
            priors = tuple((ridge, 1.0) for ridge in self.ridges.tolist())
            spec = FormSpec(priors=priors, dtype=session.dtype)
            self._reader = found.reader(closed_form_of(self.state.covariance, found.layer, spec))
        for layer in self.layers:
            weight = session.sandbox.constants[layer.positions[0]]
            self._scorers.append((weight, LayerScorer(layer, session.dtype, weight.device)))

    def _scores(self, reading: Reading, rows: Rows, f: Tensor, layout: OutputLayout) -> Tensor:
        count = 1 if is_flat(layout) else layout.positions
        lengths = f.new_full((len(f) * count, len(self.layers), 2), torch.nan)
        for index, measured in enumerate(reading.lengths(layout)):
            block = rows.by_position[self.layers[index].positions[0]]
            _, scorer = self._scorers[index]
            if measured is not None and _has_same_inputs(block, scorer, reading.uses[index]):
                lengths[:, index] = to_float64(measured).to(f.device)
        scores = log_sizes(lengths).unflatten(0, (len(f), count))
        misread = _misread(reading, rows, f) if is_flat(layout) else scores[..., 0] * 0
        return torch.cat([scores, misread.reshape(*scores.shape[:3], 1)], dim=3)


def usable_layers(tables: Sequence[Tensor]) -> list[int]:
    """The layers of `ForwardFeatures.layers` that every example reached, with its padding seen."""
    table = torch.cat([scores.flatten(0, 1) for scores in tables]).to(CPU)
    if not table.numel():
        return []
    misread = table[..., 2]
    unusual = (misread != misread.median(dim=0).values).double().mean(dim=0)
    is_usable = table.isfinite().all(dim=2).all(dim=0) & (unusual <= _MOST_MISREAD)
    return is_usable.nonzero()[:, 0].tolist()


def _misread(reading: Reading, rows: Rows, f: Tensor) -> Tensor:
    """(examples, layers): the positions that we took for padding and are none, or the reverse.

    A position is real if the outputs depend on it in any layer of the same length.
    """
    blocks = [block for block in rows.blocks if isinstance(block, OuterProducts)]
    real_by_length: dict[int, Tensor] = {}
    for term in (term for block in blocks for term in block.terms):
        length = term.use.positions
        real = term.counted
        if not isinstance(real, Tensor):
            real = torch.full((len(f), length), real, device=f.device)
        real_by_length[length] = real.to(f.device) | real_by_length.get(length, False)
    counts = f.new_zeros(len(f), len(reading.uses))
    for length, real in real_by_length.items():
        wrong = ~real
        if reading.real is not None and reading.real.shape[1] == length:
            wrong = real != reading.real.to(f.device)
        for index, uses in enumerate(reading.uses):
            counts[:, index] += sum(use.positions == length for use in uses) * wrong.sum(dim=1)
    return counts


def _has_same_inputs(block: Block, scorer: LayerScorer, uses: Sequence[Use]) -> bool:
    """Whether we gave each example the inputs that the engine, under its guards, gave it."""
    if not isinstance(block, OuterProducts) or not uses:
        return False
    if uses[0].is_convolution:
        return all(use.is_convolution for use in uses)
    calls = [term.use for term in block.terms if not term.use.is_lookup]
    engines = [scorer.lengths(call.inputs(slice(None), None)[:, 0], axis=-1) for call in calls]
    return all(_is_among(use.lengths, engines) for use in uses)


def _is_among(lengths: Tensor, candidates: Sequence[Tensor]) -> bool:
    alike = [other.to(lengths.device) for other in candidates if other.shape == lengths.shape]
    return any(lengths.allclose(other, rtol=0.05, equal_nan=True) for other in alike)
