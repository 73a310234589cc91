"""From a whole batch to its chunks: an engine for each tensor, its trial, and the spans."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from ...data.batches import Batch
from ...errors import UnsupportedModelError
from ...subnet import TensorPart
from ...support.devices import send
from ..chunk import Chunk, DirectionChooser, filled_rows
from ..directions import Directions
from ..engines.forward import forward_rows
from ..guards.agreement import AutogradReference, random_direction
from ..guards.faults import Faults, failures_as_faults
from ..outer import LayerUse
from ..planning.plan import Plan
from ..planning.planner import Planner
from ..planning.sizes import RowRequest, divide_for_samples
from ..rows import Block, Dense, Rows
from .reach import reaches
from .recording import WholeRecording
from .sizes import Sizes
from .span import Span, row_counts

_FORWARD_COST = 8  # of one weight in forward mode, which runs the model again, in backward passes
_TRIALS = 8  # batches on which a tensor is tried, for as long as it gets no gradient to judge by
_TYPICAL_EXAMPLES = 4
_REASONS = {
    "layerwise": "a rule covers every use",
    "forward": "its weights cost less than a backward pass for each example",
    "loop": "plain autograd works",
}


@dataclass(eq=False)
class WholeKnowledge:
    """What has been learned about a model's rules on whole batches. It holds no data."""

    faults: Faults = field(default_factory=dict)
    passed: set[int] = field(default_factory=set)  # by position
    trials: int = 0


@dataclass(frozen=True, eq=False)
class _Pass:
    recording: WholeRecording
    by_forward_mode: Sequence[TensorPart]
    batch: Batch  # on the model's device
    rows: Tensor  # of the recording's outputs, one for each example


@dataclass(frozen=True, eq=False)
class WholeEngine:
    planner: Planner
    knowledge: WholeKnowledge
    memory_limit: int

    def chunks(
        self, group: Batch, request: RowRequest, choose_directions: DirectionChooser
    ) -> Iterator[Chunk]:
        run, planner = self.record(group, request.directions), self.planner
        outputs = run.recording.outputs[run.rows]
        outputs = outputs if planner.differentiable else outputs.detach()
        independence = planner.knowledge.independence
        independence.spot_check(planner.sandbox, run.batch, outputs, planner.profile(group))
        itemsize = planner.dtype.itemsize
        sizes = Sizes(run.recording, planner.parts, request, self.memory_limit, itemsize)
        for start in range(0, len(group), sizes.directed_examples):
            block = slice(start, min(len(group), start + sizes.directed_examples))
            directions, done = choose_directions(outputs[block].detach(), block), 0
            for reached in sizes.spans(reaches(run.recording, run.rows[block], directions)):
                own = directions.examples(slice(done, done + len(reached)))
                span = slice(start + done, start + done + len(reached))
                yield from self._span_chunks(run, request, sizes, span, reached, own, outputs)
                done += len(reached)

    def record(self, group: Batch, directions: int) -> _Pass:
        """The forward pass, with each tensor on an engine that is right for it."""
        planner, known = self.planner, self.knowledge
        sandbox, asked = planner.sandbox, planner.knowledge.engine
        batch, rounding = group.to(sandbox.device), planner.profile(group).rounding
        probe = batch[:2].map(Tensor.detach)
        reference = cache(partial(AutogradReference, sandbox, probe, planner.parts, rounding))
        if not known.trials:
            reference()  # it refuses what even plain autograd gets wrong
        while True:
            ruled = [p for p in planner.parts if p.position not in known.faults]
            ruled = ruled if asked in ("auto", "layerwise") else []
            others = [part for part in planner.parts if not any(part is each for each in ruled)]
            cheap = _FORWARD_COST * sum(part.count for part in others) < len(group) * directions
            forward, faults = [], Faults()
            if asked == "forward" or (asked == "auto" and cheap and others):
                faults = planner.knowledge.trials.faults("forward", sandbox, reference, others)
                forward = [part for part in others if part.position not in faults]
            plain = [part for part in others if not any(part is each for each in forward)]
            if plain and asked not in ("auto", "loop"):
                why = (known.faults | faults).get(plain[0].position, "the batch cannot be cut")
                raise UnsupportedModelError(
                    f'engine="{asked}" would be wrong for {plain[0].name} ({why}); '
                    'use engine="auto".'
                )
            options = planner.knowledge.by_layer, planner.differentiable, rounding
            recording = WholeRecording(sandbox, batch, ruled, plain, *options)
            rows = send(torch.from_numpy(batch.origin[:, 1].copy()), sandbox.device)
            untried = [part for part in ruled if part.position not in known.passed]
            faults = recording.uncovered
            if untried and not faults:
                faults = self._trial(recording, rows[:2], reference(), untried)
            if not faults:
                break
            known.faults |= faults
        known.trials += 1
        self._report(recording, ruled, forward)
        return _Pass(recording, forward, batch, rows)

    def layer_uses(self, group: Batch) -> tuple[dict[int, list[LayerUse]], Faults]:
        """By position, for a typical example; and the tensors that no rule takes."""
        some = np.linspace(0, len(group) - 1, _TYPICAL_EXAMPLES).round().astype(int).tolist()
        run = self.record(group[some], 0)
        recording = run.recording
        directions = random_direction(recording.outputs[run.rows].detach())
        reached = sorted(reaches(recording, run.rows, directions), key=len)[len(some) // 2]
        uses: dict[int, list[LayerUse]] = {}
        for call, count in zip(recording.calls, row_counts(recording, reached), strict=True):
            rows = run.rows.new_zeros(1, max(1, count))
            for part, reducer in call.reducers(rows, by_layer=True):
                uses.setdefault(part.position, []).extend(filter(None, [reducer.layer]))
        return uses, dict(self.knowledge.faults)

    def _span_chunks(
        self,
        run: _Pass,
        request: RowRequest,
        sizes: Sizes,
        span: slice,
        reached: Sequence[np.ndarray],
        directions: Directions,
        outputs: Tensor,
    ) -> Iterator[Chunk]:
        planner = self.planner

        def pulled_back(piece: Directions) -> Callable[[slice], Rows]:
            pulled = Span(run.recording, run.rows[span], reached, piece)
            pushed = self._by_forward_mode(run, span, piece)

            def rows(place: slice) -> Rows:
                blocks: dict[int, Block] = {at: Dense(own[place]) for at, own in pushed.items()}
                blocks |= pulled.blocks(place, request.counts_positions)
                planner.note_reached(blocks)
                shape = place.stop - place.start, len(piece)
                return filled_rows(planner.sandbox, planner.parts, blocks, shape, planner.dtype)

            return rows

        step = sizes.directions(reached[0])
        if step < request.directions:

            def compute(piece: Directions) -> Rows:
                return pulled_back(piece)(slice(0, 1))

            first = compute(directions.narrow(0, step))
            yield Chunk(span, outputs[span], directions, first, compute)
            return
        rows_of = pulled_back(directions)
        for own in sizes.chunks(reached):
            place = slice(span.start + own.start, span.start + own.stop)
            yield Chunk(place, outputs[place], directions.examples(own), rows_of(own), None)

    def _by_forward_mode(
        self, run: _Pass, span: slice, directions: Directions
    ) -> dict[int, Tensor]:
        planner, parts, batch = self.planner, run.by_forward_mode, run.batch[span]
        if not parts:
            return {}
        limit, itemsize = self.memory_limit // 2, planner.dtype.itemsize
        width = divide_for_samples(limit, planner.profile(batch), parts, itemsize)[1]
        return {
            p.position: forward_rows(planner.sandbox, batch, p, directions, width) for p in parts
        }

    def _trial(
        self,
        recording: WholeRecording,
        rows: Tensor,
        reference: AutogradReference,
        parts: Sequence[TensorPart],
    ) -> Faults:
        faults: Faults = {}
        with failures_as_faults(parts, faults):
            reached = list(reaches(recording, rows, reference.direction))
            span = Span(recording, rows, reached, reference.direction)
            blocks = span.blocks(slice(0, len(rows)))
            for part in parts:
                with torch.no_grad():
                    agrees = reference.agrees(part, blocks.get(part.position))
                if not agrees:
                    faults[part.position] = "its result differed from plain autograd's"
                elif reference.can_judge(part) or self.knowledge.trials >= _TRIALS:
                    self.knowledge.passed.add(part.position)
        return faults

    def _report(
        self, recording: WholeRecording, ruled: Sequence[TensorPart], forward: Sequence[TensorPart]
    ) -> None:
        knowledge, engines, reasons = self.planner.knowledge, {}, {}
        taken = {p.position: "layerwise" for p in ruled} | {p.position: "forward" for p in forward}
        for part in self.planner.parts:
            engine = engines[part.name] = taken.get(part.position, "loop")
            fault = self.knowledge.faults.get(part.position)
            reason = _REASONS[engine] if knowledge.engine == "auto" else "asked for"
            reasons[part.name] = f"not layerwise: {fault}; " * bool(fault) + reason
            reasons[part.name] += "; the batch is taken whole"
        knowledge.latest_plan = Plan(engines, reasons)
        knowledge.last_operation = recording.graph.last_operation
