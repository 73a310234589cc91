"""The one front of the engines: open a differentiator, and pass groups of examples through it."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from copy import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..data.batches import Batch
from ..errors import SubnetlapError, warn
from ..model.calling import ModelCall
from ..model.inventory import LatestInventory
from ..model.layout import OutputLayout
from ..model.output_reader import OutputLike, OutputReader
from ..model.sandbox import Sandbox, sandboxed
from ..subnet import Subnet, bind, parts_of
from ..support.devices import convert_like, float64_device, is_out_of_memory, send
from ..support.lock import holding
from ..support.memory import check_limit, limit_for_chunks
from ..types import Engine, Indices
from .chunk import Chunk, DirectionChooser, GuardedPass, run_guarded
from .directions import Directions
from .engines.forward import Substitute, forward_mode
from .jvp import Route, by_rows, by_two_backward_passes, split_offsets
from .planning.knowledge import ModelKnowledge
from .planning.lone import LonePass
from .planning.plan import Plan
from .planning.planner import GroupPlan, Planner
from .planning.profile import ForwardProfile
from .planning.setbacks import ModelBranches, OutOfMemory, Setback
from .planning.sizes import RowRequest, divide_for_samples
from .rows import Rows
from .whole.engine import WholeEngine, WholeKnowledge


class Differentiator:
    """A model and a subnet, with what the guards have found. It copies no data and no weights."""

    def __init__(
        self,
        call: ModelCall,
        subnet: Subnet,
        engine: Engine,
        memory_limit: int,
        by_layer: bool = False,
    ) -> None:
        self.call, self.model, self.subnet = call, call.model, subnet
        self.memory_limit = check_limit(memory_limit)
        self.knowledge = ModelKnowledge(engine, by_layer)
        self.whole_knowledge = WholeKnowledge()
        self.inventory = LatestInventory()

    @classmethod
    def of(
        cls,
        model: nn.Module,
        subnet: Subnet | Indices,
        engine: Engine | Plan,
        memory_limit: int,
        output: OutputLike | OutputReader | None = None,
    ) -> "Differentiator":
        """A new one, or one that shares the knowledge behind a plan."""
        subnet, reader = bind(subnet, model), OutputReader.of(output)
        if not isinstance(engine, Plan):
            return cls(ModelCall(model, output=reader), subnet, engine, memory_limit)
        maker = engine._differentiator
        if not isinstance(maker, cls) or maker.model is not model or maker.subnet != subnet:
            raise SubnetlapError("The plan was made for another model or subnet; make a new one.")
        if maker.call.output != reader:
            raise SubnetlapError("The plan was made for another output=; pass the same to both.")
        maker.knowledge.allow_for_new_weights(model)
        shared = copy(maker)
        shared.memory_limit = check_limit(memory_limit)
        return shared

    def anew(self) -> "Differentiator":
        """One that knows nothing yet, as chunks' sizes and the trials hold for one device."""
        known = self.knowledge
        return type(self)(self.call, self.subnet, known.engine, self.memory_limit, known.by_layer)

    @property
    def plan(self) -> Plan:
        """As of now: a later change of plan leaves it as it is."""
        plan = self.knowledge.latest_plan
        branches = any(profile.branches for profile in self.profiles.values())
        note = "; one example at a time, as the model branches on its values" if branches else ""
        return Plan(dict(plan.engines), {n: why + note for n, why in plan.reasons.items()}, self)

    @property
    def profiles(self) -> Mapping[Any, ForwardProfile]:
        """One for each `Batch.form` that has been seen."""
        return self.knowledge.profiles

    @property
    def reached(self) -> set[int]:
        """The positions of the selected tensors that some output has depended on."""
        return self.knowledge.reached

    def assign_roles(self, batch: Batch) -> Batch:
        """For a batch that no stream has read: with its shared inputs marked as such."""
        return self.call.examiner(self.memory_limit).assign_roles(batch)

    @contextmanager
    def open(
        self, differentiable: bool = False, shift: Tensor | None = None
    ) -> Iterator["Session"]:
        """With a `shift` (S,) of the selected weights, chunks have the outputs f + J · shift."""
        with sandboxed(self.call, self.inventory) as sandbox, ExitStack() as stack:
            if differentiable:  # the fused kernels have no second derivative
                stack.enter_context(holding(partial(sdpa_kernel, SDPBackend.MATH)))
            yield Session(self, sandbox, differentiable, shift)

    def warn_of_unused_tensors(self, reached_elsewhere: Iterable[set[int]] = ()) -> None:
        reached = self.reached.union(*reached_elsewhere)
        if unused := [p.name for p in parts_of(self.subnet) if p.position not in reached]:
            warn(
                f"The outputs never depended on {', '.join(unused)}: the module is not called, or "
                "its result is unused or detached. Those Jacobian columns are zero; leave them out."
            )


class Session:
    """A differentiator with its model in the sandbox."""

    def __init__(
        self, owner: Differentiator, sandbox: Sandbox, differentiable: bool, shift: Tensor | None
    ) -> None:
        self.shift = None if shift is None else send(shift, float64_device(sandbox.device))
        self.owner, self.sandbox, self.differentiable = owner, sandbox, differentiable
        self.call = owner.call
        self.subnet = owner.subnet
        self.memory_limit = owner.memory_limit
        self.device = sandbox.device
        weights = sandbox.constants
        self.parts = [
            part.to(weights[part.position].device, sandbox.device)
            for part in parts_of(owner.subnet)
        ]
        self._knowledge = owner.knowledge
        self.chunk_limit = limit_for_chunks(owner.memory_limit, sandbox.devices)
        self.planner = Planner(
            owner.knowledge, sandbox, self.parts, self.chunk_limit, differentiable
        )
        self.dtype = self.planner.dtype
        self._lone: LonePass | None = None  # made to see its output's shape, and kept for `chunks`
        self.whole = WholeEngine(self.planner, owner.whole_knowledge, self.chunk_limit)

    def profile(self, group: Batch) -> ForwardProfile:
        """What one example of this form needs and gives. Refuses models that mix examples."""
        return self.planner.profile(group)

    def output_shape(self, group: Batch) -> tuple[int, ...]:
        if not self.differentiable and not (self._lone and self._lone.example is group):
            self._lone = LonePass.of(group, self._knowledge, self.sandbox, self.parts)
        profile = self._lone.profile if self._lone else self.profile(group)
        return self.owner.call.shape_for(group, profile.outputs)

    @property
    def last_operation(self) -> str:
        """The name of the last autograd node that computes anything, once a trial has run."""
        return self._knowledge.last_operation

    def chunk_examples(self, group: Batch, request: RowRequest) -> int:
        """How many of the group's examples go through the model at once."""
        return len(group) if group.is_whole else self.planner.plan(group, request).budget.examples

    def supports_forward_mode(self, group: Batch) -> bool:
        return self.planner.supports_forward_mode(group)

    def examples_stand_alone(self, batch: Batch, outputs: Tensor, profile: ForwardProfile) -> bool:
        """For a pass made outside `chunks`. False if the model must now see one at a time."""
        alone = self._knowledge.independence.spot_check(self.sandbox, batch, outputs, profile)
        if not alone:
            self.planner.apply(ModelBranches(batch.form))
        return alone

    def jvp_route(self, batch: Batch, count: int, *, allow_rows: bool = True) -> Route:
        """The quickest way that works to multiply the batch's Jacobian by `count` offsets.

        That is a pass for each offset or a pass for each output, whichever are fewer. Rows over a
        vocabulary are unaffordable, so such a caller does not allow them.
        """
        if allow_rows and count > 1 and count >= math.prod(self.output_shape(batch)):
            return Route.ROWS
        if self.supports_forward_mode(batch):
            return Route.FORWARD_MODE
        return Route.ROWS if allow_rows else Route.TWO_BACKWARD_PASSES

    def jvp(self, batch: Batch, offsets: Tensor, route: Route | None = None) -> Tensor:
        """J·v for each of the `offsets` (n, S), shaped (n, examples, *output shape).

        Rows give float64, and the other routes the outputs' dtype. A caller that names the `route`
        has sized the work for it: all the offsets go in one pass, and no other route stands in.
        """
        if route is None:
            return self._jvp_by_any_route(batch, offsets)
        if route is Route.FORWARD_MODE:
            changes = self.outputs_and_jvp(batch, offsets)[1]
        elif route is Route.ROWS:
            chunks = partial(self.jacobian_chunks, batch)
            shape = self.output_shape(batch)
            changes = by_rows(chunks, self.parts, offsets, shape, self.chunk_limit)
        else:
            rounding = self.profile(batch).rounding
            batch = batch.to(self.device)
            changes = by_two_backward_passes(self.sandbox, batch, self.parts, offsets, rounding)
        return changes if self.differentiable else changes.detach()

    def _jvp_by_any_route(self, batch: Batch, offsets: Tensor) -> Tensor:
        if self.jvp_route(batch, len(offsets)) is Route.FORWARD_MODE:
            width = 1
            if len(offsets) > 1:
                sizes = self.chunk_limit, self.profile(batch), self.parts, self.dtype.itemsize
                width = divide_for_samples(*sizes)[1]
            try:
                blocks = offsets.split(width)
                return torch.cat([self.jvp(batch, block, Route.FORWARD_MODE) for block in blocks])
            except RuntimeError as error:  # this batch takes a path that cannot be traced
                if is_out_of_memory(error):
                    raise
        return self.jvp(batch, offsets, Route.ROWS)

    def outputs_and_jvp(
        self, batch: Batch, offsets: Tensor, substitute: Substitute | None = None
    ) -> tuple[Tensor, Tensor]:
        """The outputs (examples, ...) and `jvp`, from one pass in forward mode.

        `substitute(func, args, kwargs)` names the function to run in place of each torch function,
        such as a narrower last layer. Ask `supports_forward_mode` first.
        """
        tangents = split_offsets(self.sandbox, self.parts, offsets)
        return forward_mode(self.sandbox, batch.to(self.device), self.parts, tangents, substitute)

    def change(self, batch: Batch, step: Tensor) -> Tensor:  # SHIM
        return self.jvp(batch, step[None])[0]

    def jacobian_chunks(self, group: Batch, request: RowRequest) -> Iterator[Chunk]:
        """Chunks with a direction for each output, and with the network's unshifted outputs."""

        def identity(outputs: Tensor, _: slice) -> Directions:
            return Directions.identity(outputs, OutputLayout(tuple(outputs.shape[1:]), None))

        return self._chunks(group, request, identity)

    def moved(self, batch: Batch, outputs: Tensor) -> Tensor:
        """The network's `outputs` for the batch, at the posterior's mean."""
        if self.shift is None:
            return outputs
        return outputs + convert_like(self.jvp(batch, self.shift[None])[0], outputs)

    def chunks(
        self, group: Batch, request: RowRequest, choose_directions: DirectionChooser
    ) -> Iterator[Chunk]:
        """The group's examples in order, with their outputs at the posterior's mean."""
        if self.shift is None:
            yield from self._chunks(group, request, choose_directions)
            return
        shift = self.shift
        changes: list[tuple[int, Tensor]] = []  # the latest, which may serve several chunks

        def choose(outputs: Tensor, place: slice) -> Directions:
            change = convert_like(self.jvp(group[place], shift[None])[0], outputs)
            changes[:] = [(place.start, change)]
            return choose_directions(outputs + change.detach(), place)

        for chunk in self._chunks(group, request, choose):
            ((start, change),) = changes
            chunk.outputs = (
                chunk.outputs + change[chunk.place.start - start :][: len(chunk.outputs)]
            )
            yield chunk
            del chunk

    def _chunks(
        self, group: Batch, request: RowRequest, choose_directions: DirectionChooser
    ) -> Iterator[Chunk]:
        """The group's examples in order. After a setback, the same ones run under a new plan."""
        if group.is_whole:
            yield from self.whole.chunks(group, request, choose_directions)
            return
        lone, self._lone = self._lone if self._lone and self._lone.example is group else None, None
        plan, start = self.planner.plan(group, request, lone), 0
        while start < len(group):
            place = slice(start, min(len(group), start + plan.budget.examples))
            try:
                result = self._run(plan, group[place], place, choose_directions, lone)
            except RuntimeError as error:
                size = place.stop - start, plan.budget.directions
                if not is_out_of_memory(error) or size <= (1, request.multiple):
                    raise
                result = OutOfMemory(*size)
            lone = None
            if isinstance(result, Chunk):
                yield result
                start = place.stop
            else:
                plan = self.planner.plan_again(group, request, result)
            del result  # before the next chunk's rows are made

    def _run(
        self,
        plan: GroupPlan,
        batch: Batch,
        place: slice,
        choose_directions: DirectionChooser,
        lone: LonePass | None,
    ) -> Chunk | Setback:
        guards = self._knowledge.attribution, self._knowledge.independence
        batch, made = batch.to(self.sandbox.device), lone.recording if lone else None
        forward = run_guarded(plan, self.sandbox, batch, *guards, made)
        if not isinstance(forward, GuardedPass):
            return forward
        directions = choose_directions(forward.outputs.detach(), place)
        compute = partial(self._rows, forward)
        first = compute(directions.narrow(0, plan.budget.directions))
        more = compute if len(directions) > first.directions else None  # or the graph can go
        return Chunk(place, forward.outputs, directions, first, more)

    def _rows(self, forward: GuardedPass, directions: Directions) -> Rows:
        report = forward.rows(directions)
        self.planner.note_reached(report.reached)
        for setback in report.setbacks:
            self.planner.apply(setback)
        return report.rows
