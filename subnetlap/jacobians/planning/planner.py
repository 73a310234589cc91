"""Making the plan for a group of examples, and making it again after a setback."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import assert_never

import torch
from torch import Tensor

from ...data.batches import Batch
from ...model.sandbox import Handler, Sandbox
from ...subnet import TensorPart
from ...support.devices import at_least_float32
from ...support.pages import reuse_freed_memory
from ..engines.layerwise import Recording
from ..engines.shortcuts import Shortcuts
from ..guards.agreement import AutogradReference
from ..guards.faults import Faults
from ..guards.independence import pick_probe
from .assignment import Assignment, assign_engines
from .knowledge import ModelKnowledge
from .lone import LonePass
from .profile import ForwardProfile, profile_first_example
from .setbacks import EngineFailed, ModelBranches, OutOfMemory, Setback, ShortcutsFailed
from .sizes import ChunkSizes, Footprint, RowRequest, divide, functional_bytes
from .trials import LazyReference

_TOO_LARGE = "whole gradients for many examples need too much memory"


@dataclass(frozen=True, eq=False)
class GroupPlan:
    """How the chunks of one group are to be computed."""

    parts: Sequence[TensorPart]
    parts_by_engine: Mapping[str, Sequence[TensorPart]]
    profile: ForwardProfile
    budget: ChunkSizes
    dtype: torch.dtype  # of the rows
    differentiable: bool
    shortcuts: Handler | None
    by_layer: bool
    counts_positions: bool


class Planner:
    """Plans for as long as one sandbox is open. Only it changes what later plans rest on."""

    def __init__(
        self,
        knowledge: ModelKnowledge,
        sandbox: Sandbox,
        parts: Sequence[TensorPart],
        memory_limit: int,
        differentiable: bool,
    ) -> None:
        self.knowledge, self.sandbox, self.parts = knowledge, sandbox, parts
        self.differentiable = differentiable
        self.dtype = at_least_float32(sandbox.constants[parts[0].position].dtype)
        self._memory_limit = memory_limit  # halves when the device runs out all the same
        self._shortcuts = Shortcuts(sandbox, memory_limit // 8)
        if knowledge.by_layer:
            reuse_freed_memory()

    def plan(self, group: Batch, request: RowRequest, lone: LonePass | None = None) -> GroupPlan:
        profile = lone.profile if lone else self.profile(group)
        reference = self._lazy_reference(group)
        self.knowledge.trials.note_plan()
        if self.knowledge.engine == "loop" and not self.knowledge.last_operation:
            reference()  # no trial will ask for it, and it shows outputs that are probabilities
        assignment = self._assign(request, profile, reference)
        self.knowledge.latest_plan = assignment.plan
        by_engine, itemsize = assignment.parts, self.dtype.itemsize
        layerwise = by_engine.get("layerwise", ())
        footprint = lone.footprint if lone else self._footprint(group, layerwise)
        limit = self._memory_limit
        budget = divide(limit, len(group), request, profile, footprint, by_engine, itemsize)
        if self.differentiable:
            budget = replace(budget, backward_width=1)
        work = len(group) * (1 + request.directions) * profile.activation_bytes
        shortcuts = self._shortcuts_for(layerwise, work, reference)
        return GroupPlan(
            self.parts,
            by_engine,
            profile,
            budget,
            self.dtype,
            self.differentiable,
            shortcuts,
            self.knowledge.by_layer,
            request.counts_positions,
        )

    def plan_again(self, group: Batch, request: RowRequest, setback: Setback) -> GroupPlan:
        """A plan that does not meet the same setback."""
        while True:
            self.apply(setback)
            plan = self.plan(group, request)
            if not isinstance(setback, OutOfMemory):
                return plan
            budget = plan.budget  # half the memory may still give a chunk of the same size
            if (budget.examples, budget.directions) < (setback.examples, setback.directions):
                return plan

    def apply(self, setback: Setback) -> None:
        """Make every later plan allow for it."""
        match setback:
            case EngineFailed(engine, faults):
                self.knowledge.trials.reject(engine, faults)
            case ShortcutsFailed():
                self.knowledge.trials.reject_shortcuts()
            case ModelBranches(form):
                profiles = self.knowledge.profiles
                profiles[form] = replace(profiles[form], branches=True)
            case OutOfMemory():
                self._memory_limit //= 2
            case _:
                assert_never(setback)

    def note_reached(self, positions: Iterable[int]) -> None:
        self.knowledge.reached.update(positions)

    def profile(self, group: Batch) -> ForwardProfile:
        """What one example of this form needs and gives. Refuses models that mix examples."""
        profiles, independence = self.knowledge.profiles, self.knowledge.independence
        if group.form in profiles and (independence.probed or len(group) == 1):
            return profiles[group.form]
        probe, distinct = pick_probe(group)
        probe, selected = probe.to(self.sandbox.device), {part.position for part in self.parts}
        profile = profile_first_example(self.sandbox, probe, selected)
        if not independence.probed:
            if not independence.probe(self.sandbox, probe, distinct, profile, selected):
                profile = replace(profile, branches=True)
            self.knowledge.trials.forget_passes()
        profiles[group.form] = profile.without_values()
        return profiles[group.form]

    def supports_forward_mode(self, group: Batch) -> bool:
        if self.knowledge.engine not in ("auto", "forward"):
            return False
        return not self._faults(self._lazy_reference(group), "forward", self.parts)

    def _assign(
        self, request: RowRequest, profile: ForwardProfile, reference: LazyReference
    ) -> Assignment:
        def without_functional(engine: str, parts: Sequence[TensorPart]) -> Faults:
            if engine == "functional":
                return {part.position: _TOO_LARGE for part in parts}
            return self._faults(reference, engine, parts)

        # Only the layer-wise engine gives a layer's two sides, however many the directions.
        directions = 0 if self.knowledge.by_layer else request.directions
        assign = partial(assign_engines, self.parts, self.knowledge.engine, directions)
        assignment = assign(partial(self._faults, reference))
        if "functional" in assignment.parts and self.knowledge.engine == "auto":
            needed = functional_bytes(profile, assignment.parts["functional"], self.dtype.itemsize)
            if needed > self._memory_limit // 8:
                return assign(without_functional)
        return assignment

    def _faults(self, reference: LazyReference, engine: str, parts: Sequence[TensorPart]) -> Faults:
        return self.knowledge.trials.faults(engine, self.sandbox, reference, parts)

    def _lazy_reference(self, group: Batch) -> LazyReference:
        @cache
        def compute() -> AutogradReference:
            profile = self.profile(group)
            probe = pick_probe(group)[0][: 1 if profile.branches else 2].to(self.sandbox.device)
            if self.knowledge.by_layer and len(probe) == 1 and not profile.branches:
                probe = self._doubled(probe)
            reference = AutogradReference(
                self.sandbox, probe, self.parts, profile.rounding, profile.outlines
            )
            self.note_reached(reference.gradients)
            self.knowledge.last_operation = reference.last_operation
            return reference

        return compute

    def _doubled(self, example: Batch) -> Batch:
        """One example passes every trial, and its layers' form must not change with the next."""
        try:
            self.sandbox.run(pair := example[[0, 0]])
        except (RuntimeError, ValueError, AssertionError, IndexError):  # it takes only one
            return example
        return pair

    def _shortcuts_for(
        self, parts: Sequence[TensorPart], work: int, reference: LazyReference
    ) -> Handler | None:
        shortcuts, trials = self._shortcuts, self.knowledge.trials
        if not parts or self.differentiable or not shortcuts.repaid_by(work):
            return None
        return (
            shortcuts if trials.shortcuts_pass(shortcuts, self.sandbox, reference, parts) else None
        )

    def _footprint(self, group: Batch, parts: Sequence[TensorPart]) -> Footprint:
        footprints = self.knowledge.trials.footprints
        key = group.form, tuple(part.position for part in parts)
        if parts and key not in footprints:
            example = group[:1].map(Tensor.detach).to(self.sandbox.device)
            footprints[key] = Footprint.of(
                Recording(self.sandbox, example, parts, by_layer=self.knowledge.by_layer)
            )
        return footprints.get(key, Footprint())
