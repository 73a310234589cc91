"""Predictives from samples of the weights, whose cost does not grow with the number of outputs.

Samples that do not all fit in memory are drawn again, from the seed, for each span of examples.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from ..data.batches import Batch
from ..jacobians.differentiator import Session
from ..jacobians.directions import Directions
from ..jacobians.engines.forward import jacobian_vector_products
from ..jacobians.engines.functional import run_with, selected_values
from ..jacobians.planning.sizes import RowRequest, divide_for_samples
from ..jacobians.products import times
from ..jacobians.rows import Rows
from ..likelihoods.links.base import Fields
from ..model.layout import OutputLayout
from ..posterior.state import FitState
from ..support.devices import is_out_of_memory, to_float64
from ..support.randomness import generator
from .collect import Collector
from .offsets import Offsets
from .sample_readers import Moments, Outputs, Reader, Targets, covariance_layout

_BYTES_PER_DRAWN_OUTPUT = 128  # in float64, mirrored, and through a softmax
_READERS_SHARE = 6  # one in this many bytes of the memory limit holds a span's sums
_FLOAT64_SHARE = 12  # the same for samples in float64, to multiply with rows

# For a chunk, from its outputs.
_NewReader = Callable[[Tensor], Reader]


@dataclass(eq=False)
class Sampler:
    session: Session
    state: FitState
    offsets: Offsets
    linearised: bool

    def predict(self, groups: Iterable[Batch], collector: Collector) -> Fields:
        for group in groups:
            spec, layout = self.state.spec.for_outputs(self.session.output_shape(group))
            blocks = covariance_layout(layout)
            elements = blocks.positions * blocks.width**2
            has_covariance = len(layout.shape) <= 1 or bool(layout.axis)
            keep = has_covariance and collector.wants_covariance(len(group), elements)
            new = partial(
                Moments,
                layout=layout,
                likelihood=spec.likelihood,
                linearised=self.linearised,
                keeps_covariance=keep,
            )
            self._read(group, collector, new, 48 * math.prod(layout.shape) + 24 * keep * elements)
        return collector.joined()

    def draw(
        self, groups: Iterable[Batch], collector: Collector, target_seed: int | None
    ) -> Tensor:
        """(n, examples, ...) outputs, or with a seed, one target for each of those outputs."""
        count, dtype, rng = self.offsets.count, self.session.dtype, generator(target_seed)

        def new(outputs: Tensor) -> Reader:
            spec, layout = self.state.spec.for_outputs(tuple(outputs.shape[1:]))
            reader = Outputs(outputs, count, dtype)
            return reader if target_seed is None else Targets(reader, layout, spec.likelihood, rng)

        for group in groups:
            # Outputs that are themselves the result cost nothing more.
            each = count * dtype.itemsize * math.prod(self.session.output_shape(group))
            self._read(group, collector, new, 1 if target_seed is None else each)
        return torch.cat([each.transpose(0, 1) for each in collector.pieces.pop("draws")], dim=1)

    def _read(self, group: Batch, collector: Collector, new: _NewReader, reader_bytes: int) -> None:
        """`reader_bytes` is what a reader holds for each example."""
        session, limit = self.session, self.session.chunk_limit
        profile, outputs = session.profile(group), math.prod(session.output_shape(group))
        step, width = divide_for_samples(limit, profile, session.parts, session.dtype.itemsize)
        step = len(group) if group.is_whole else step  # as any part of it costs as much
        # A pass for each sample or a pass for each output, whichever are fewer.
        block = self.offsets.block
        by_forward_mode = (
            self.linearised and block < outputs and session.supports_forward_mode(group)
        )
        if self.linearised and not by_forward_mode:  # a block's draws then come at once
            step = min(step, max(1, limit // (2 * _BYTES_PER_DRAWN_OUTPUT * block * outputs)))
        start, span = 0, max(1, limit // (_READERS_SHARE * reader_bytes))
        while start < len(group):
            examples = group[start : start + (step if block == self.offsets.count else span)][:span]
            try:
                readers = self._read_span(examples, new, step, by_forward_mode, width)
            except RuntimeError as error:
                if not is_out_of_memory(error) or min(step, len(examples)) == width == 1:
                    raise
                step, width = max(1, min(step, len(examples)) // 2), max(1, width // 2)
                continue
            if readers is None:
                step = 1
                continue
            while readers:
                collector.add(readers.pop(0).fields())
            start += len(examples)

    def _read_span(
        self, examples: Batch, new: _NewReader, step: int, by_forward_mode: bool, width: int
    ) -> list[Reader] | None:
        """A reader for each chunk, or None if the model must now see one example at a time."""
        session, chunks = self.session, []
        for start in range(0, len(examples), step):
            batch = examples[start : start + step].to(session.sandbox.device)
            f = session.sandbox.run(batch)
            if not session.examples_stand_alone(batch, f, session.profile(examples)):
                return None
            chunks.append((batch, f, new(session.moved(batch, f) if self.linearised else f)))
        for offsets in self.offsets:
            for batch, f, reader in chunks:
                if by_forward_mode:
                    changes = self._by_forward_mode(batch, offsets, width)
                else:
                    changes = (self._by_rows if self.linearised else self._evaluated)(
                        batch, f, offsets
                    )
                for each in changes:
                    reader.add(each)
        return [reader for _, _, reader in chunks]

    def _split(self, offsets: Tensor) -> list[Tensor]:
        offsets = offsets.to(self.session.sandbox.device)
        return [offsets[..., part.columns] for part in self.session.parts]

    def _by_forward_mode(self, batch: Batch, offsets: Tensor, width: int) -> Iterator[Tensor]:
        for block in offsets.split(width):
            yield jacobian_vector_products(
                self.session.sandbox, batch, self.session.parts, self._split(block)
            )

    def _by_rows(self, batch: Batch, f: Tensor, offsets: Tensor) -> Iterator[Tensor]:
        layout, limit = OutputLayout(tuple(f.shape[1:]), None), self.session.chunk_limit
        blocks = offsets.split(max(1, limit // (_FLOAT64_SHARE * 8 * offsets.shape[1])))
        # Rows of a whole Linear weight first give each of its units' response to each sample.
        whole = (p for p in self.session.parts if p.count == math.prod(p.shape))
        units = max((part.shape[0] for part in whole if len(part.shape) == 2), default=0)
        request = RowRequest(layout.positions, 1, 24 * len(offsets), 16 * len(blocks[0]) * units)
        changes = []
        for chunk in self.session.chunks(
            batch, request, lambda f, _: Directions.identity(f, layout)
        ):
            pieces = [_times(rows, blocks) for rows in chunk.pieces()]
            changes.append(torch.cat(pieces, dim=2))
            del chunk
        yield torch.cat(changes, dim=1).reshape(-1, *f.shape)

    def _evaluated(self, batch: Batch, f: Tensor, offsets: Tensor) -> Iterator[Tensor]:
        sandbox, parts = self.session.sandbox, self.session.parts
        state = selected_values(sandbox, parts)
        shift = self.session.shift
        for offset in offsets if shift is None else offsets + shift.to(offsets.dtype):
            values = [a + b.to(a.device) for a, b in zip(state, self._split(offset), strict=True)]
            yield (to_float64(run_with(sandbox, batch, parts, values)) - to_float64(f)).unsqueeze(0)


def _times(rows: Rows, blocks: Sequence[Tensor]) -> Tensor:
    """(samples, examples, directions), one tensor's rows and one block of samples at a time."""
    total = None
    for index, part in enumerate(rows.parts):
        own = replace(part, columns=slice(0, part.count))
        single = replace(rows.of_tensor(index).materialised(), parts=[own])
        columns = part.to(blocks[0].device).columns
        product = torch.cat([times(single, to_float64(block[:, columns])) for block in blocks])
        total = product if total is None else total + product
    assert total is not None
    return total.unflatten(1, (rows.examples, -1))
