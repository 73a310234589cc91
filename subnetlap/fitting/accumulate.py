"""One pass over labelled data: the curvature, and the sums that the evidence needs."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..data.batches import Batch
from ..errors import warn
from ..jacobians.chunk import Chunk
from ..jacobians.differentiator import Session
from ..jacobians.directions import Directions
from ..model.calling import repeats_inputs
from ..model.layout import OutputLayout
from ..posterior.curvature import CurvatureSpec, labelled_chunks, outputs_by_position
from ..posterior.state import Totals
from ..structures.base import Structure
from ..support.devices import CPU
from ..support.ranks import Ranks

_STREAM_STRIDE = 0x9E3779B97F4A7C15F39CC0605CEDC835  # streams a power of two apart are correlated


@dataclass(eq=False)
class Accumulator:
    spec: CurvatureSpec
    curvature: Structure
    totals: Totals
    arity: int
    residual_squares: Tensor | None  # as in `FitState`

    def read(
        self, session: Session, groups: Iterable[Batch], expected: int | None, rank: int = 0
    ) -> None:
        """`expected` is the number of examples if it is known. Each rank draws its own signs."""
        offset = rank * _STREAM_STRIDE % 2**127
        # These stay on the device until the end, as reading them would wait for it.
        sums = torch.zeros(4, dtype=torch.float64, device=self.curvature.device)
        if self.residual_squares is not None:
            self.residual_squares = self.residual_squares.to(self.curvature.device)
        for group in groups:
            sums += self._read_group(session, group, max(expected or 0, len(group)), offset)
            expected = (expected or 0) - len(group)
        self.totals += Totals(0, 0, *sums.tolist())
        self.curvature.finish()
        squares = self.residual_squares if self.curvature.outputs else None
        self.residual_squares = None if squares is None else squares.to(CPU)

    def merge(self, ranks: Ranks, start: Totals) -> None:
        """Become the sum over all ranks. Only rank 0 began with a curvature and `start`."""
        if ranks.group is None:
            return
        axis = self.spec.class_dim if self.totals.examples > start.examples else None
        ranks.require_same("class axes", "pass class_dim to fit", axis)
        reports = ranks.gather((self.totals, axis, self.arity, self.curvature.kept_rows))
        totals, axes, arities, rows = zip(*reports, strict=True)
        self.totals = replace(sum(totals, Totals()), drawn=max(each.drawn for each in totals))
        axis = next((each for each in axes if each is not None), self.spec.class_dim)
        likelihood, self.arity = self.spec.likelihood.agreed_by(ranks), max(arities)
        self.spec = replace(self.spec, likelihood=likelihood, class_dim=axis)
        self.curvature = ranks.together(lambda: self.curvature.for_rows(sum(rows)))
        self._merge_outputs(ranks, [each.examples > 0 for each in totals])
        self.curvature.merge(ranks)

    def _merge_outputs(self, ranks: Ranks, have_data: list[bool]) -> None:
        """The outputs stay apart only if every rank with any data has kept the same ones."""
        reports = ranks.gather(self.residual_squares if self.curvature.outputs else None)
        kept = [each for each, has in zip(reports, have_data, strict=True) if has]
        squares = [each for each in kept if each is not None]
        agree = len(squares) == len(kept) and len({each.shape for each in squares}) == 1
        self.residual_squares = torch.stack(squares).sum(dim=0) if agree else None
        count = self.spec.likelihood.noise.group_count(squares[0].shape) if agree else 0
        ranks.together(lambda: self._keep_outputs(count))

    def _keep_outputs(self, count: int) -> None:
        if self.curvature.outputs != count:
            self.curvature.keep_outputs(count)

    def _outputs(self, layout: OutputLayout) -> list[int]:
        """Each direction's output, while those can be kept apart."""
        shape = self.spec.noise_shape(layout)
        if shape and not self.totals.examples:
            self._keep_outputs(self.spec.likelihood.noise.group_count(shape))
            device = self.curvature.device
            self.residual_squares = torch.zeros(shape, dtype=torch.float64, device=device)
        if self.residual_squares is None or self.residual_squares.shape != shape:
            self._keep_outputs(0)
        if not self.curvature.outputs:
            return []
        draws = self.spec.mc_samples if self.spec.kind == "mc" else None
        shares = self.spec.likelihood.noise.groups_of_directions(draws)
        return shares or outputs_by_position(shape, layout)

    def _add(self, chunk: Chunk, outputs: list[int], coming: int) -> None:
        start = 0
        for rows in self.spec.clipped(chunk.pieces):
            self.curvature.reserve(rows, coming)
            if self.curvature.outputs:
                self.curvature.add_by_output(rows, outputs[start : start + rows.directions])
            else:
                self.curvature.add(rows)
            start += rows.directions

    def _read_group(self, session: Session, group: Batch, coming: int, offset: int) -> Tensor:
        """Adds the group's rows and counts, and returns its four sums in the order of `Totals`."""
        self.spec, layout = self.spec.for_outputs(session.output_shape(group), group.targets)
        if not self.totals.examples:
            self.arity = len(group.arguments()[0])
            if repeats_inputs(group) and not self.spec.likelihood.labels.are_shifted:
                warn(
                    "The labels equal input_ids, and are not shifted here. For a causal language "
                    'model use the likelihood "next_token", or the evidence and any tuning on data '
                    "will be off."
                )
        spec, likelihood, before = self.spec, self.spec.likelihood, self.totals

        def choose_directions(f: Tensor, y: Tensor, place: slice) -> Directions:
            if not before.examples and not place.start:
                likelihood.check_outputs(f, session.last_operation)
            drawn = offset + before.drawn + place.start * spec.draws(layout)
            return spec.directions(f, y, layout, drawn)

        each = spec.request(layout).directions
        self.curvature = self.curvature.for_rows(self.curvature.kept_rows + coming * each)
        request = spec.request(layout, self.curvature.row_bytes)
        sides = self.curvature.by_layer and spec.clip is None
        request = replace(request, keeps_sides=sides, sums_directions=sides, counts_positions=True)
        sums, targets = [], likelihood.labels.fold(group, layout)
        chunks = labelled_chunks(session, group, targets, layout, request, choose_directions)
        apart = self._outputs(layout)
        for chunk, f, y in chunks:
            self._add(chunk, apart, (coming - chunk.place.start) * each)
            if apart and (known := self.residual_squares) is not None:
                self.residual_squares = known + likelihood.noise.residual_sums(
                    f, y, layout, known.shape
                )
            squares = f.square().sum(), chunk.directions.vectors.square().sum()
            sums.append(torch.stack([*likelihood.evidence_terms(f, y), *squares]))
            del chunk
        outputs = len(group) * layout.positions * layout.width
        self.totals += Totals(len(group), outputs, drawn=len(group) * spec.draws(layout))
        return torch.stack(sums).sum(dim=0)
