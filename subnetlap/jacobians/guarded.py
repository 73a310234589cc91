"""Running a group chunk by chunk, through the engines that its plan names and under the guards."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from ..data.batches import Batch
from ..support.devices import is_out_of_memory
from ..support.forecast import pacing
from ..support.torch_internals import is_failed_view
from .chunk import Chunk, DirectionChooser
from .directions import Directions
from .engines.forward import forward_rows
from .engines.functional import functional_rows
from .engines.layerwise import Recording
from .engines.loop import loop_rows
from .guards.faults import Faults, failures_as_faults
from .planning.failures import EngineFailed, Failure, ModelBranches, OutOfMemory, ShortcutsFailed
from .planning.planner import GroupPlan, Planner
from .planning.single_example import SingleExamplePass
from .planning.sizes import RowRequest
from .rows import Block, Rows


def guarded_chunks(
    planner: Planner,
    group: Batch,
    request: RowRequest,
    choose_directions: DirectionChooser,
    single: SingleExamplePass | None,
) -> Iterator[Chunk]:
    """The group's examples in order. After a failure, the same ones run under a new plan."""
    plan = planner.plan(group, request, single)
    start = 0
    with pacing(len(group)) as loop:
        while start < len(group):
            place = slice(start, min(len(group), start + plan.sizes.examples))
            loop.at(start, place.stop - start)
            result = _chunk_or_failure(planner, plan, group, place, choose_directions, single)
            single = None
            if isinstance(result, Chunk):
                yield result
                start = place.stop
            else:
                plan = planner.plan_again(group, request, result)
            del result  # before the next chunk's rows are made


def _chunk_or_failure(
    planner: Planner,
    plan: GroupPlan,
    group: Batch,
    place: slice,
    choose_directions: DirectionChooser,
    single: SingleExamplePass | None,
) -> Chunk | Failure:
    try:
        result = run_guarded(planner, plan, group[place], single)
        return result.chunk(place, choose_directions) if isinstance(result, GuardedPass) else result
    except RuntimeError as error:
        size = (place.stop - place.start, plan.sizes.directions)
        if not is_out_of_memory(error) or size <= (1, plan.request.multiple):
            raise
        return OutOfMemory(*size)


@dataclass(frozen=True, eq=False)
class GuardedPass:
    """A chunk's forward pass that the guards have let through."""

    planner: Planner
    plan: GroupPlan
    recording: Recording
    outputs: Tensor

    def chunk(self, place: slice, choose_directions: DirectionChooser) -> Chunk:
        """The chunk, with its first piece of rows. It holds the graph only if more are to come."""
        directions = choose_directions(self.outputs.detach(), place)
        first = self._rows(directions.narrow(0, self.plan.sizes.directions))
        compute = self._rows if len(directions) > first.directions else None
        return Chunk(place, self.outputs, directions, first, compute)

    def _rows(self, directions: Directions) -> Rows:
        plan = self.plan
        sandbox = self.planner.sandbox
        batch = self.recording.batch
        blocks = self.recording.blocks(
            directions, plan.sizes.backward_width, count_positions=plan.request.counts_positions
        )
        # The engines built on torch.func give zeros for an unused tensor, so they show no use.
        traced: dict[int, Block] = {}
        looped = list(plan.parts_by_engine.get("loop", ()))
        for engine in plan.parts_by_engine.keys() & {"forward", "functional"}:
            parts = plan.parts_by_engine[engine]
            faults: Faults = {}
            with failures_as_faults(parts, faults):
                if engine == "functional":
                    traced |= functional_rows(sandbox, batch, parts, directions, self.outputs)
                else:
                    width = plan.sizes.forward_width
                    traced |= forward_rows(sandbox, batch, parts, directions, width)
            if faults:  # the loop stands in, so these rows are right all the same
                self.planner.allow_for(EngineFailed(engine, faults))
                looped += parts
        if looped:
            blocks |= loop_rows(sandbox, batch, looped, directions, self.planner.differentiable)
        self.planner.findings.reached.update(blocks)
        return self.planner.rows_of(blocks | traced, len(batch), len(directions))


def run_guarded(
    planner: Planner, plan: GroupPlan, batch: Batch, single: SingleExamplePass | None = None
) -> GuardedPass | Failure:
    """Make a chunk's forward pass, or tell why the plan does not hold for it.

    A `single` example's pass has been made already. It serves if it recorded the right tensors.
    """
    batch = batch.to(planner.sandbox.device)
    parts = plan.parts_by_engine.get("layerwise", ())
    try:
        if single and tuple(single.recording.parts) == tuple(parts):
            recording = single.recording
        else:
            recording = planner.record(plan, batch)
    except RuntimeError as error:
        if plan.shortcuts is None or not is_failed_view(error):
            raise
        return ShortcutsFailed()
    faults = recording.uncovered | planner.findings.attribution.check_if_new(recording)
    if faults:
        return EngineFailed("layerwise", faults)
    outputs = recording.outputs if planner.differentiable else recording.outputs.detach()
    if not planner.findings.independence.spot_check(planner.sandbox, batch, outputs, plan.profile):
        return ModelBranches(batch.form)
    return GuardedPass(planner, plan, recording, outputs)
