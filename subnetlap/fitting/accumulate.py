"""One rank's pass over labelled data: the curvature, and the sums that the evidence needs."""

import math
from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from ..data.batches import Batch
from ..errors import warn
from ..jacobians.differentiator import Session
from ..jacobians.directions import Directions
from ..model.calling import repeats_inputs
from ..model.output_probe import Sketch, sketch_of
from ..posterior.curvature import outputs_by_position
from ..posterior.linearisation import LinearChunk, Linearisation, Outputs, linearise
from ..posterior.state import FitState, Totals
from ..structures.noise_groups import by_noise_group
from ..support.devices import CPU
from .watching import TrainingWatch

_STREAM_STRIDE = 0x9E3779B97F4A7C15F39CC0605CEDC835  # streams a power of two apart are correlated


class Accumulator:
    """The fields of a `FitState` that data changes, while one rank's data is added to them.

    Only rank 0 begins with the state's sums, so that they are counted once when the ranks merge.
    The state stays as it is, except that a curvature which has seen no data is reused.
    """

    def __init__(self, state: FitState, rank: int) -> None:
        self.spec = state.spec
        self.arity = state.arity
        self.residual_squares = state.residual_squares
        self.totals = state.totals if rank == 0 else Totals(drawn=state.totals.drawn)
        self.curvature = state.curvature
        if state.totals.examples:
            self.curvature = state.curvature.copy() if rank == 0 else state.curvature.empty()
        self.sketch: Sketch | None = None  # of the first example read, for the output probe
        self.watch = TrainingWatch(state, rank)
        self._first_sign = rank * _STREAM_STRIDE % 2**127  # each rank draws its own signs

    def read(self, session: Session, batches: Iterable[Batch], expected: int) -> None:
        """Add labelled batches. `expected` is their number of examples, or 0 if that is unknown."""
        # These stay on the device until the end, as reading them would wait for it.
        sums = torch.zeros(4, dtype=torch.float64, device=self.curvature.device)
        if self.residual_squares is not None:
            self.residual_squares = self.residual_squares.to(self.curvature.device)
        for batch in batches:
            self.sketch = self.sketch or sketch_of(batch)
            group = linearise(session, self.spec, batch)
            self.spec = group.spec
            if not self.totals.examples:
                self.arity = len(batch.arguments()[0])
                _warn_of_unshifted_labels(group)
            sums += self._add_group(group, examples_left=max(expected, len(batch)))
            expected -= len(batch)
        self.totals += Totals(0, 0, *sums.tolist())
        self.curvature.finish()
        squares = self.residual_squares if self.curvature.noise_groups else None
        self.residual_squares = None if squares is None else squares.to(CPU)

    def keep_noise_groups(self, count: int) -> None:
        """Have the curvature keep the shares of `count` noise groups apart, or of none."""
        if self.curvature.noise_groups != count:
            self.curvature.keep_noise_groups(count)

    def _add_group(self, group: Linearisation, examples_left: int) -> Tensor:
        """Add the group's rows and counts, and return its four sums in the order of `Totals`."""
        spec = group.spec
        layout = group.layout
        signs = spec.draws(layout)  # that one example takes

        def directions(outputs: Outputs) -> Directions:
            if not self.totals.examples and not outputs.place.start:
                spec.likelihood.check_outputs(outputs.f, group.session.last_operation)
            drawn = self._first_sign + self.totals.drawn + outputs.place.start * signs
            return spec.directions(outputs.f, outputs.targets, layout, drawn)

        rows = spec.request(layout).directions  # that one example gives
        self.curvature = self.curvature.for_rows(self.curvature.kept_rows + examples_left * rows)
        request = replace(spec.request(layout, self.curvature.row_bytes), counts_positions=True)
        if self.curvature.by_layer and spec.clip is None:
            request = replace(request, keeps_outer_products=True, sums_directions=True)
        noise_groups = self._noise_groups(group)
        request = self.watch.begin(group, self.totals.examples, request)
        sums = []
        for chunk in group.chunks(request, directions):
            self.watch.add(chunk)
            self._add_chunk(chunk, noise_groups, (examples_left - chunk.place.start) * rows)
            squares = chunk.f.square().sum(), chunk.directions.vectors.square().sum()
            sums.append(torch.stack([*spec.likelihood.evidence_terms(chunk.f, chunk.y), *squares]))
            del chunk
        self.watch.finish(group)
        count = len(group.batch)
        outputs = count * layout.positions * layout.width - spec.likelihood.noise.missing(group.y)
        self.totals += Totals(count, outputs, drawn=count * signs)
        return torch.stack(sums).sum(dim=0)

    def _noise_groups(self, group: Linearisation) -> list[int]:
        """Each direction's noise group; empty once their shares are no longer kept apart."""
        noise = self.spec.likelihood.noise
        shape = self.spec.noise_shape(group.layout)
        if shape and not self.totals.examples:
            self.keep_noise_groups(math.prod(shape))
            device = self.curvature.device
            self.residual_squares = torch.zeros(*shape, 2, dtype=torch.float64, device=device)
        if self.residual_squares is None or self.residual_squares.shape[:-1] != shape:
            self.keep_noise_groups(0)
        if not self.curvature.noise_groups:
            return []
        draws = self.spec.mc_samples if self.spec.kind == "mc" else None
        return noise.groups_of_directions(draws) or outputs_by_position(shape, group.layout)

    def _add_chunk(self, chunk: LinearChunk, noise_groups: list[int], rows_left: int) -> None:
        start = 0
        for rows in self.spec.clipped(chunk.pieces):
            self.curvature.reserve(rows, rows_left)
            if self.curvature.noise_groups:
                groups = noise_groups[start : start + rows.directions]
                by_noise_group(self.curvature).add_by_noise_group(rows, groups)
            else:
                self.curvature.add(rows)
            start += rows.directions
        earlier = self.residual_squares
        if noise_groups and earlier is not None:
            noise = self.spec.likelihood.noise
            sums = noise.residual_sums(chunk.f, chunk.y, chunk.group.layout, earlier.shape[:-1])
            self.residual_squares = earlier + sums


def _warn_of_unshifted_labels(group: Linearisation) -> None:
    if repeats_inputs(group.batch) and not group.likelihood.labels.are_shifted:
        warn(
            "The labels equal input_ids, and are not shifted here. For a causal language model use "
            'the likelihood "next_token", or the evidence and any tuning on data will be off.'
        )
