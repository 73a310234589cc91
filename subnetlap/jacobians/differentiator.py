"""The one front of the engines: what is known about a model, and passes of data through it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..batches import Batch
from ..devices import at_least_float32
from ..errors import check_count, warn
from ..subnet import Part, Subnet, parts_of
from .budget import Budget, Demand, Footprint, divide, functional_bytes
from .directions import Directions
from .forward import forward_rows
from .functional import functional_rows
from .guards import Reference, check_independence, pick_probe, random_direction
from .layerwise import Recording
from .loop import loop_rows
from .plan import Plan, Planner, failures_as_faults
from .rows import Block, Dense, Rows
from .sandbox import Sandbox, sandboxed
from .survey import Survey, survey

# From a chunk's outputs and its place in the group, to its directions.
Aim = Callable[[Tensor, slice], Directions]


class Differentiator:
    """Keeps the guards' findings from one call to the next. It holds no data and no weights."""

    def __init__(self, model: nn.Module, subnet: Subnet, engine: str, memory_limit: int) -> None:
        self.model, self.subnet = model, subnet
        self.memory_limit = check_count("memory_limit", memory_limit)
        self.planner = Planner(parts_of(subnet), engine)
        self.surveys: dict[Any, Survey] = {}
        self.footprints: dict[Any, Footprint] = {}
        self.independent = False
        self.last_operation = ""
        self.reached: set[int] = set()

    @property
    def plan(self) -> Plan:
        plan = self.planner.plan
        if not any(each.branches for each in self.surveys.values()):
            return plan
        note = "; one example at a time, as the model branches on its values"
        return Plan(plan.engines, {name: reason + note for name, reason in plan.reasons.items()})

    @contextmanager
    def open(self, differentiable: bool = False) -> Iterator["Session"]:
        with sandboxed(self.model) as sandbox, ExitStack() as stack:
            if differentiable:  # the fused kernels have no second derivative
                stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            yield Session(self, sandbox, differentiable)

    def warn_of_unused_tensors(self) -> None:
        if unused := [p.name for p in parts_of(self.subnet) if p.position not in self.reached]:
            warn(
                f"The outputs never depended on {', '.join(unused)}: the module is not called, or "
                "its result is unused or detached. Those Jacobian columns are zero; leave them out."
            )


@dataclass(eq=False)
class Chunk:
    """Some examples of a group, with their outputs and their rows."""

    place: slice
    outputs: Tensor
    directions: Directions
    step: int
    first: Rows
    compute: Callable[[Directions], Rows] | None = field(repr=False)

    def pieces(self) -> Iterator[Rows]:
        """The rows for consecutive ranges of directions; nearly always just one."""
        yield self.first
        for start in range(self.step, len(self.directions), self.step):
            assert self.compute is not None
            yield self.compute(self.directions.narrow(start, start + self.step))


class Session:
    """A differentiator with its model in the sandbox."""

    def __init__(self, owner: Differentiator, sandbox: Sandbox, differentiable: bool) -> None:
        self.owner, self.sandbox, self.differentiable = owner, sandbox, differentiable
        self.planner = owner.planner
        weights = sandbox.constants
        self.parts = [part.to(weights[part.position].device) for part in parts_of(owner.subnet)]
        self._placed = {part.position: part for part in self.parts}
        self.dtype = at_least_float32(weights[self.parts[0].position].dtype)
        self._shrink = 1  # doubles with each out-of-memory error

    def survey(self, group: Batch) -> Survey:
        """What one example of this form needs and gives. Refuses models that mix examples."""
        owner, selected = self.owner, set(self._placed)
        if group.form in owner.surveys and (owner.independent or len(group) == 1):
            return owner.surveys[group.form]
        probe, distinct = pick_probe(group)
        probe = probe.to(self.sandbox.device)
        found = survey(self.sandbox, probe[:1], selected)
        if not owner.independent:
            check_independence(self.sandbox, probe, found, selected)
            self.planner.forget_trials()
            owner.independent = distinct
        # Sequences of many lengths make many surveys, so keep only the outputs' shape.
        found.outputs, found.path = found.outputs.new_zeros(()).expand(found.outputs.shape), []
        owner.surveys[group.form] = found
        return found

    def output_shape(self, group: Batch) -> tuple[int, ...]:
        return tuple(self.survey(group).outputs.shape[1:])

    def reference(self, group: Batch) -> Callable[[], Reference]:
        """Plain autograd's answer on two of the group's examples, computed if a trial needs it."""

        @cache
        def compute() -> Reference:
            found = self.survey(group)
            probe = pick_probe(group)[0][: 1 if found.branches else 2].to(self.sandbox.device)
            reference = Reference(self.sandbox, probe, self.parts, found.rounding)
            self.owner.reached |= reference.gradients.keys()
            self.owner.last_operation = reference.last_operation
            return reference

        return compute

    def supports_forward_mode(self, group: Batch) -> bool:
        if self.planner.engine not in ("auto", "forward"):
            return False
        parts = self.planner.parts
        faults = self.planner.faults(self.sandbox, self.reference(group), "forward", parts)
        return not faults

    def prepare(self, group: Batch, demand: Demand) -> tuple[dict[str, list[Part]], Budget]:
        found, limit = self.survey(group), self.owner.memory_limit // self._shrink
        reference = self.reference(group)
        assigned = self.planner.assign(self.sandbox, reference, demand.directions, {})
        too_large = functional_bytes(found, assigned.get("functional", ()), self.dtype.itemsize)
        if "functional" in assigned and self.planner.engine == "auto" and too_large > limit // 8:
            obstacles = {"functional": "whole gradients for many examples need too much memory"}
            assigned = self.planner.assign(self.sandbox, reference, demand.directions, obstacles)
        assigned = {e: [self._placed[p.position] for p in parts] for e, parts in assigned.items()}
        footprint = self._footprint(group, assigned.get("layerwise", []))
        budget = divide(limit, len(group), demand, found, footprint, assigned, self.dtype.itemsize)
        return assigned, budget

    def chunks(self, group: Batch, demand: Demand, aim: Aim) -> Iterator[Chunk]:
        assigned, budget = self.prepare(group, demand)
        start = 0
        while start < len(group):
            place = slice(start, min(len(group), start + budget.examples))
            try:
                chunk = self._chunk(
                    group[place].to(self.sandbox.device), place, aim, assigned, budget
                )
            except torch.OutOfMemoryError:
                if budget.examples == 1 and budget.directions <= demand.multiple:
                    raise
                chunk, smaller = None, budget
                while (smaller.examples, smaller.directions) == (
                    budget.examples,
                    budget.directions,
                ):
                    self._shrink *= 2
                    smaller = self.prepare(group, demand)[1]
            if chunk is None:
                assigned, budget = self.prepare(group, demand)
                continue
            yield chunk
            start = place.stop

    def _footprint(self, group: Batch, parts: list[Part]) -> Footprint:
        key = group.form, tuple(part.position for part in parts)
        if parts and key not in self.owner.footprints:
            example = group[:1].map(Tensor.detach).to(self.sandbox.device)
            self.owner.footprints[key] = Footprint.of(Recording(self.sandbox, example, parts))
        return self.owner.footprints.get(key, Footprint())

    def _chunk(
        self, batch: Batch, place: slice, aim: Aim, assigned: dict[str, list[Part]], budget: Budget
    ) -> Chunk | None:
        """None if a guard failed on this batch, and the plan has to be made again."""
        recording = Recording(
            self.sandbox, batch, assigned.get("layerwise", []), self.differentiable
        )
        graph = recording.graph
        unchecked = graph.routes or graph.signature not in self.planner.attributed
        if len(batch) > 1 and recording.uses and unchecked:
            with failures_as_faults(recording.parts, recording.faults):
                recording.check_attribution(random_direction(recording.outputs))
            self.planner.attributed.add(graph.signature)
        if recording.faults:
            self.planner.reject("layerwise", recording.faults)
            return None
        outputs = recording.outputs if self.differentiable else recording.outputs.detach()
        directions = aim(outputs.detach(), place)
        budget = replace(budget, backward_width=1) if self.differentiable else budget

        def compute(some: Directions) -> Rows:
            blocks = recording.blocks(some, budget.backward_width)
            blocks |= self._fallback_blocks(batch, some, outputs, assigned, budget)
            self.owner.reached |= blocks.keys() - {
                part.position for e in ("forward", "functional") for part in assigned.get(e, ())
            }
            zero = torch.zeros((), dtype=self.dtype, device=self.sandbox.device)
            filled = [
                blocks.get(part.position) or Dense(zero.expand(len(batch), len(some), part.count))
                for part in self.parts
            ]
            return Rows(self.parts, filled, len(batch), len(some), self.sandbox.device)

        first = compute(directions.narrow(0, budget.directions))
        more = compute if len(directions) > budget.directions else None  # or the graph can go
        return Chunk(place, outputs, directions, budget.directions, first, more)

    def _fallback_blocks(
        self,
        batch: Batch,
        directions: Directions,
        outputs: Tensor,
        assigned: dict[str, list[Part]],
        budget: Budget,
    ) -> dict[int, Block]:
        sandbox, found = self.sandbox, dict[int, Tensor | None]()
        looped = list(assigned.get("loop", ()))
        for engine in assigned.keys() & {"forward", "functional"}:
            parts, faults = assigned[engine], dict[int, str]()
            with failures_as_faults(parts, faults):
                if engine == "functional":
                    rows = functional_rows(sandbox, batch, parts, directions, outputs)
                else:
                    width = budget.forward_width
                    rows = [forward_rows(sandbox, batch, part, directions, width) for part in parts]
                found |= {part.position: block for part, block in zip(parts, rows, strict=True)}
            if faults:  # this batch took a path that the trial did not
                self.planner.reject(engine, faults)
                looped += parts
        if looped:
            slow = loop_rows(sandbox, batch, looped, directions, self.differentiable)
            found |= {part.position: block for part, block in zip(looped, slow, strict=True)}
        return {position: Dense(rows) for position, rows in found.items() if rows is not None}
