"""From a whole batch to its chunks: an engine for each tensor, its trial, and the rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from ...data.batches import Batch
from ...subnet import TensorPart
from ...support import budget
from ...support.forecast import pacing
from ..chunk import Chunk, DirectionChooser
from ..directions import Directions
from ..engines.forward import forward_rows
from ..guards.agreement import MISMATCH, AutogradReference, random_direction
from ..guards.faults import Faults, failures_as_faults
from ..outer import LayerUse
from ..planning.assignment import REASONS, PartsByEngine, wrong_engine
from ..planning.planner import Planner
from ..planning.sizes import RowRequest
from ..planning.trials import LazyReference
from ..rows import Dense, Rows
from .cotangents import FieldCotangents
from .fields import receptive_fields
from .recording import WholeRecording
from .sizes import Sizes

_FORWARD_COST = 8  # of one weight in forward mode, which runs the model again, in backward passes
_TRIALS = 8  # batches on which a tensor is tried, for as long as it gets no gradient to judge by
_TYPICAL_EXAMPLES = 4
_REASONS = REASONS | {"forward": "its weights cost less than a backward pass for each example"}


@dataclass(frozen=True, eq=False)
class WholeEngine:
    """Plans and computes the rows of batches that cannot be cut."""

    planner: Planner
    memory_limit: int

    def chunks(
        self, group: Batch, request: RowRequest, choose: DirectionChooser
    ) -> Iterator[Chunk]:
        """The group's examples in order, all from one forward pass."""
        planner = self.planner
        recording = self.record(group, request.directions)
        outputs = recording.outputs[recording.rows]
        outputs = outputs if planner.differentiable else outputs.detach()
        independence = planner.findings.independence
        independence.spot_check(planner.sandbox, recording.batch, outputs, planner.profile(group))
        sizes = Sizes(recording, planner.parts, request, self.memory_limit, planner.dtype.itemsize)
        maker = _ChunkMaker(self, recording, request, sizes, outputs)
        with pacing(len(group)) as loop:
            for start in range(0, len(group), sizes.chosen_together):
                place = slice(start, min(len(group), start + sizes.chosen_together))
                directions = choose(outputs[place].detach(), place)
                all_fields = receptive_fields(recording, recording.rows[place], directions)
                done = 0
                for fields in sizes.pulled_back_together(all_fields):
                    loop.at(start + done, len(fields))
                    within = slice(done, done + len(fields))
                    in_group = _shifted(within, start)
                    yield from maker.chunks(in_group, fields, directions.examples(within))
                    done = within.stop

    def record(self, group: Batch, directions: int) -> WholeRecording:
        """Make the forward pass, with each tensor on an engine that is right for it."""
        planner = self.planner
        findings = planner.findings
        batch = group.to(planner.sandbox.device)
        pair = batch[:2].map(Tensor.detach)
        profile = planner.profile(group)
        reference = cache(partial(AutogradReference, planner.sandbox, pair, planner.parts, profile))
        if not findings.whole_batches:
            reference()  # it refuses what even plain autograd gets wrong
        while True:
            assigned = self._assign(len(group) * directions, reference)
            recording = WholeRecording(planner, batch, assigned, profile.rounding)
            untried = [p for p in assigned["layerwise"] if p.position not in findings.whole_passed]
            faults = recording.uncovered
            if untried and not faults:
                faults = self._trial(recording, reference(), untried)
            if not faults:
                break
            findings.whole_faults |= faults
        findings.whole_batches += 1
        findings.last_operation = recording.graph.last_operation
        self._report(assigned)
        return recording

    def layer_uses(self, group: Batch) -> tuple[dict[int, list[LayerUse]], Faults]:
        """Each layer's uses by a typical example, by position; and the tensors no rule takes."""
        sample = np.linspace(0, len(group) - 1, _TYPICAL_EXAMPLES).round().astype(int).tolist()
        recording = self.record(group[sample], directions=0)
        directions = random_direction(recording.outputs[recording.rows].detach())
        fields = sorted(receptive_fields(recording, recording.rows, directions), key=len)
        counts = recording.row_counts(fields[len(fields) // 2])
        uses: dict[int, list[LayerUse]] = {}
        for call, count in zip(recording.calls, counts, strict=True):
            rows = recording.rows.new_zeros(1, max(1, count))
            for part, reducer in call.reducers(rows, by_layer=True):
                uses.setdefault(part.position, []).extend(filter(None, [reducer.layer]))
        return uses, dict(self.planner.findings.whole_faults)

    def _assign(self, backward_passes: int, reference: LazyReference) -> PartsByEngine:
        """Rules take what they can. Forward mode gets the rest if that is few, or else the loop."""
        findings = self.planner.findings
        asked = findings.engine
        faults = findings.whole_faults
        left = list(self.planner.parts)
        ruled: list[TensorPart] = []
        forward: list[TensorPart] = []
        if asked in ("auto", "layerwise"):
            ruled = [part for part in left if part.position not in faults]
            left = [part for part in left if part.position in faults]
        is_cheap = _FORWARD_COST * sum(part.count for part in left) < backward_passes
        if asked == "forward" or (asked == "auto" and is_cheap):
            untraceable = findings.trials.faults(reference, "forward", left)
            forward = [part for part in left if part.position not in untraceable]
            left = [part for part in left if part.position in untraceable]
            faults = faults | untraceable
        if left and asked not in ("auto", "loop"):
            why = faults.get(left[0].position, "the batch cannot be cut")
            raise wrong_engine(asked, left[0], why)
        return {"layerwise": ruled, "forward": forward, "loop": left}

    def _trial(
        self, recording: WholeRecording, reference: AutogradReference, parts: Sequence[TensorPart]
    ) -> Faults:
        findings = self.planner.findings
        rows = recording.rows[:2]
        faults: Faults = {}
        with failures_as_faults(parts, faults):
            fields = list(receptive_fields(recording, rows, reference.direction))
            cotangents = FieldCotangents(recording, rows, fields, reference.direction)
            blocks = cotangents.blocks(slice(0, len(rows)))
            for part in parts:
                with torch.no_grad():
                    agrees = reference.agrees(part, blocks.get(part.position))
                if not agrees:
                    faults[part.position] = MISMATCH
                elif reference.can_judge(part) or findings.whole_batches >= _TRIALS:
                    findings.whole_passed.add(part.position)
        return faults

    def _report(self, assigned: PartsByEngine) -> None:
        findings = self.planner.findings
        findings.note_engines(self.planner.parts, assigned)
        for part in self.planner.parts:
            engine = findings.engines[part.name]
            reason = _REASONS[engine] if findings.engine == "auto" else "asked for"
            if part.position in findings.whole_faults:
                reason = f"not layerwise: {findings.whole_faults[part.position]}; {reason}"
            findings.reasons[part.name] = f"{reason}; the batch is taken whole"


@dataclass(frozen=True, eq=False)
class _ChunkMaker:
    """Makes the chunks of one recorded batch."""

    engine: WholeEngine
    recording: WholeRecording
    request: RowRequest
    sizes: Sizes
    outputs: Tensor  # of the examples

    def chunks(
        self, place: slice, fields: Sequence[np.ndarray], directions: Directions
    ) -> Iterator[Chunk]:
        """The chunks of examples that are pulled back together."""
        step = self.sizes.directions(fields[0])
        if step < self.request.directions:  # so there is one example

            def compute(piece: Directions) -> Rows:
                return self._pull_back(place, fields, piece)(slice(0, 1))

            first = compute(directions.narrow(0, step))
            yield Chunk(place, self.outputs[place], directions, first, compute)
            return
        rows_of = self._pull_back(place, fields, directions)
        for within in self.sizes.chunks(fields):
            chunk = _shifted(within, place.start)
            yield Chunk(chunk, self.outputs[chunk], directions.examples(within), rows_of(within))

    def _pull_back(
        self, place: slice, fields: Sequence[np.ndarray], directions: Directions
    ) -> Callable[[slice], Rows]:
        """Run the passes, and return a function that makes the rows of some of those examples."""
        planner = self.engine.planner
        cotangents = FieldCotangents(self.recording, self.recording.rows[place], fields, directions)
        batch = self.recording.batch[place]
        limit = budget.WHOLE_BATCH_RECORDING.of(self.engine.memory_limit)
        parts = self.recording.forward
        width = planner.tangents_at_once(batch, parts, limit) if parts else 1
        traced = forward_rows(planner.sandbox, batch, parts, directions, width)

        def rows_of(within: slice) -> Rows:
            blocks = cotangents.blocks(within, self.request.counts_positions)
            blocks |= {at: Dense(block.values[within]) for at, block in traced.items()}
            planner.findings.reached.update(blocks)
            return planner.rows_of(blocks, within.stop - within.start, len(directions))

        return rows_of


def _shifted(place: slice, offset: int) -> slice:
    return slice(place.start + offset, place.stop + offset)
