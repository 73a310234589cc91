"""Predicting from samples of the weights, at a cost that does not grow with the outputs' number.

Samples that do not all fit in memory are drawn again, from the seed, for each span of examples.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from ..data.batches import Batch
from ..errors import warn
from ..jacobians.differentiator import Session
from ..jacobians.engines.functional import run_with, selected_values
from ..jacobians.jvp import Route
from ..jacobians.planning.sizes import divide_for_samples
from ..likelihoods.links.adjustment import Adjustment
from ..model.layout import TOGETHER, OutputLayout
from ..posterior.linearisation import Linearisation, linearise
from ..posterior.state import FitState
from ..support import budget
from ..support.devices import is_out_of_memory, to_float64
from ..support.forecast import paced, pacing
from ..support.randomness import generator
from .collect import filled
from .offsets import Offsets
from .predictor import CovarianceRoom, Predicted, Wanted
from .sample_readers import Moments, Samples

_DEFAULT_SAMPLES = 100
_BYTES_PER_DRAWN_OUTPUT = 128  # in float64, mirrored, and through a softmax
_UNLIKE_NOISES = 4.0  # the ratio of two outputs' variances, from which one noise misleads

R = TypeVar("R", Moments, Samples)  # a reader of samples


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How functions are drawn from the posterior."""

    count: int
    linearised: bool
    weights_seed: int
    targets_seed: int | None = None  # None leaves the outputs as they are
    differentiable: bool = False  # in the inputs


def predict_from_samples(
    session: Session, state: FitState, groups: Iterable[Batch], wanted: Wanted
) -> Iterator[Predicted]:
    """The links `"sampled"` and `"network"`, for a few examples at a time."""
    count = wanted.samples or _DEFAULT_SAMPLES
    how = Sampling(count=count, linearised=wanted.link == "sampled", weights_seed=wanted.seed)
    sampler = _Sampler(session, state, how)
    room = CovarianceRoom(wanted.covariance, session.dtype)
    for batch in groups:
        group = linearise(session, state.spec, batch)
        layout = group.layout
        reader_bytes = 48 * math.prod(layout.shape)
        blocks = OutputLayout(layout.shape, layout.axis or TOGETHER)
        keeps = (len(layout.shape) <= 1 or bool(layout.axis)) and room.takes(len(batch), blocks)
        if keeps:
            reader_bytes += 24 * blocks.positions * blocks.width**2
        new = partial(Moments, linearised=sampler.linearised, blocks=blocks if keeps else None)
        for moments in sampler.read(group, new, reader_bytes):
            yield Predicted(moments.group, moments.fields())
            del moments  # before the next span's sums are made


def sample_functions(
    session: Session, state: FitState, groups: Iterable[Batch], how: Sampling
) -> Tensor:
    """(samples, examples, ...): each sample's outputs, or a target for each."""
    rng = None
    if how.targets_seed is not None:
        rng = generator(int(generator(how.targets_seed).integers(2**62)))
    sampler = _Sampler(session, state, how)
    new = partial(Samples, count=how.count)
    pieces = []
    for batch in groups:
        group = linearise(session, state.spec, batch)
        reader_bytes = 1  # outputs that are themselves the result cost nothing more
        if rng is not None:
            reader_bytes = how.count * session.dtype.itemsize * math.prod(group.layout.shape)
        for samples in sampler.read(group, new, reader_bytes):
            pieces.append(samples.outputs if rng is None else samples.targets(rng))
            del samples  # before the next span's samples are made
    if len({piece.shape[2:] for piece in pieces}) == 1:
        return torch.cat(pieces, dim=1)
    return filled([piece.transpose(0, 1) for piece in pieces]).transpose(0, 1)


def warn_of_plain_targets(calibrated: Adjustment) -> None:
    """Warn if sampled targets, which know no calibrated link, are far from its predictions."""
    factors = calibrated.by_output
    if calibrated.bias is not None:
        warn(
            "sample_targets draws from the network's own logits, without the bias that calibrate "
            "or adapt fitted. For calibrated labels, draw from predict(x).probs."
        )
    elif factors is not None and factors[1].max() > _UNLIKE_NOISES * factors[1].min():
        warn(
            "sample_targets draws without the outputs' own widths, which calibrate found to differ "
            "much. Draw from predict(x).target_mean and .total_variance, or give fit a noise_std "
            "for each output."
        )


class _Sampler:
    """Sends examples through the model, or through its linearisation, under each of the offsets."""

    def __init__(self, session: Session, state: FitState, how: Sampling) -> None:
        self.session = session
        self.linearised = how.linearised
        limit = session.memory_limit
        self.offsets = Offsets(state.covariance, how.count, how.weights_seed, session.dtype, limit)

    def read(
        self, group: Linearisation, new: Callable[[Linearisation, Tensor], R], reader_bytes: int
    ) -> Iterator[R]:
        """Readers that have seen all the samples, for a few of the group's examples each.

        `new` makes one from those examples and their outputs. It holds `reader_bytes` for each.
        """
        session = self.session
        route = session.jvp_route(group.batch, self.offsets.block) if self.linearised else None
        step, width = self._sizes(group, route)
        most = max(1, budget.SAMPLED_SUMS.of(session.chunk_limit) // reader_bytes)
        start = 0
        with pacing(len(group.batch)) as loop:
            while start < len(group.batch):
                length = min(step, most) if self.offsets.are_kept else most
                span = group[start : start + length]
                loop.at(start, len(span.batch))
                try:
                    readers = self._read_span(span, new, route, step, width)
                except RuntimeError as error:
                    step = min(step, len(span.batch))
                    if not is_out_of_memory(error) or step == width == 1:
                        raise
                    step = max(1, step // 2)
                    width = max(1, width // 2)
                    continue
                if readers is None:
                    step = 1
                    continue
                while readers:
                    yield readers.pop(0)
                start += length

    def _sizes(self, group: Linearisation, route: Route | None) -> tuple[int, int]:
        """How many examples go through the model at once, and with how many samples."""
        session = self.session
        profile = session.profile(group.batch)
        limit = session.chunk_limit
        step, width = divide_for_samples(limit, profile, session.parts, session.dtype.itemsize)
        if group.batch.is_whole:  # any part of it costs as much
            step = len(group.batch)
        if route is Route.ROWS:  # a block's samples then come at once
            outputs = self.offsets.block * math.prod(group.layout.shape)
            example_bytes = _BYTES_PER_DRAWN_OUTPUT * outputs
            step = min(step, max(1, budget.SAMPLED_OUTPUTS.of(limit) // example_bytes))
        return step, width

    def _read_span(
        self,
        span: Linearisation,
        new: Callable[[Linearisation, Tensor], R],
        route: Route | None,
        step: int,
        width: int,
    ) -> list[R] | None:
        """A reader for each `step` examples, or None if the model must now see one at a time."""
        session = self.session
        chunks = []
        for start in range(0, len(span.batch), step):
            examples = span[start : start + step]
            batch = examples.batch.to(session.device)
            f = session.sandbox.run(batch)
            if not session.examples_stand_alone(batch, f, session.profile(span.batch)):
                return None
            centre = session.moved(batch, f) if self.linearised else f
            chunks.append((batch, f, new(examples, examples.without_padding(centre))))
        for offsets in self.offsets:
            if session.differentiable and not self.offsets.are_kept:
                offsets = offsets.clone()  # the graph outlasts the block
            for batch, f, reader in paced(chunks):
                for changes in self._changes(batch, f, offsets, route, width):
                    reader.add(changes)
        return [reader for _, _, reader in chunks]

    def _changes(
        self, batch: Batch, f: Tensor, offsets: Tensor, route: Route | None, width: int
    ) -> Iterator[Tensor]:
        """The sampled outputs minus `f`, a few samples at a time. No `route` means the network."""
        session = self.session
        if route is not None:
            for block in paced(offsets.split(len(offsets) if route is Route.ROWS else width)):
                yield session.jvp(batch, block, route)
            return
        if session.shift is not None:
            offsets = offsets + session.shift.to(offsets.dtype)
        fitted = selected_values(session.sandbox, session.parts)
        for offset in paced(offsets.to(session.device).unbind()):
            pairs = zip(fitted, session.parts, strict=True)
            values = [value + offset[part.columns].to(value.device) for value, part in pairs]
            outputs = run_with(session.sandbox, batch, session.parts, values)
            yield (to_float64(outputs) - to_float64(f)).unsqueeze(0)
