"""Making the plan for a group of examples, and making it again after a failure."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import torch
from torch import Tensor

from ...cpu.convolutions import Shortcuts
from ...cpu.pages import reuse_freed_memory
from ...data.batches import Batch
from ...model.sandbox import Sandbox
from ...subnet import TensorPart
from ...support import budget
from ...support.devices import at_least_float32
from ...support.forecast import setting_up
from ..engines.layerwise import Recording
from ..guards.agreement import AutogradReference
from ..guards.faults import Faults, faults_for
from ..guards.independence import pick_pair
from ..rows import Block, Dense, Rows, moved
from .assignment import PartsByEngine, assign_engines
from .failures import EngineFailed, Failure, ModelBranches, OutOfMemory, ShortcutsFailed
from .findings import Findings
from .profile import ForwardProfile, profile_first_example
from .single_example import SingleExamplePass
from .sizes import ChunkSizes, Footprint, RowRequest, divide, divide_for_samples, functional_bytes
from .trials import LazyReference


@dataclass(frozen=True, eq=False)
class GroupPlan:
    """How the chunks of one group are to be computed."""

    request: RowRequest
    parts_by_engine: PartsByEngine
    profile: ForwardProfile
    sizes: ChunkSizes
    shortcuts: Shortcuts | None


class Planner:
    """Plans for as long as one sandbox is open, and keeps what it learns in `findings`."""

    def __init__(
        self,
        findings: Findings,
        sandbox: Sandbox,
        parts: Sequence[TensorPart],
        memory_limit: int,
        differentiable: bool,
    ) -> None:
        self.findings = findings
        self.sandbox = sandbox
        self.parts = parts
        self.differentiable = differentiable
        self.dtype = at_least_float32(sandbox.constants[parts[0].position].dtype)  # of the rows
        self._limit = memory_limit  # halves when the device runs out all the same
        self._shortcuts = Shortcuts(sandbox, budget.WEIGHT_COPIES.of(memory_limit))
        if findings.by_layer:
            reuse_freed_memory(sandbox.device)

    @setting_up()
    def plan(
        self, group: Batch, request: RowRequest, single: SingleExamplePass | None = None
    ) -> GroupPlan:
        """Choose the engines and the chunks' sizes for a group, with any trials that are due."""
        profile = single.profile if single else self.profile(group)
        reference = cache(partial(self._reference, group))
        trials = self.findings.trials
        trials.note_plan()
        if self.findings.engine == "loop" and not self.findings.last_operation:
            reference()  # no trial will ask for it, and it shows outputs that are probabilities
        assigned = self._assign(request, profile, reference)
        layerwise = assigned.get("layerwise", [])
        footprint = Footprint.of(single.recording) if single else self._footprint(group, layerwise)
        itemsize = self.dtype.itemsize
        sizes = divide(self._limit, len(group), request, profile, footprint, assigned, itemsize)
        if self.differentiable:
            sizes = replace(sizes, backward_width=1)
        work = len(group) * (1 + request.directions) * profile.activation_bytes
        worthwhile = layerwise and not self.differentiable and self._shortcuts.repaid_by(work)
        usable = worthwhile and trials.try_shortcuts(self._shortcuts, reference, layerwise)
        return GroupPlan(request, assigned, profile, sizes, self._shortcuts if usable else None)

    def forward_examples(self, group: Batch, example_bytes: int) -> int:
        """How many examples go into a pass that no engine follows, if each needs so many more."""
        request = RowRequest(1, example_bytes=example_bytes)
        profile = self.profile(group)
        itemsize = self.dtype.itemsize
        return divide(self._limit, len(group), request, profile, Footprint(), {}, itemsize).examples

    def plan_again(self, group: Batch, request: RowRequest, failure: Failure) -> GroupPlan:
        """Make a plan that does not meet the same failure."""
        while True:
            self.allow_for(failure)
            plan = self.plan(group, request)
            if not isinstance(failure, OutOfMemory):
                return plan
            # Half the memory may still give a chunk of the same size.
            size = (plan.sizes.examples, plan.sizes.directions)
            if size < (failure.examples, failure.directions):
                return plan

    def allow_for(self, failure: Failure) -> None:
        """Make every later plan avoid a failure."""
        match failure:
            case EngineFailed(engine, faults):
                self.findings.trials.reject(engine, faults)
            case ShortcutsFailed():
                self.findings.trials.shortcuts_work = False
            case ModelBranches(form):
                self.findings.profiles[form] = replace(self.findings.profiles[form], branches=True)
            case OutOfMemory():
                self._limit //= 2

    @setting_up()
    def profile(self, group: Batch) -> ForwardProfile:
        """What one example of this form needs and gives. Refuses models that mix examples."""
        profiles = self.findings.profiles
        independence = self.findings.independence
        if group.form in profiles and (independence.has_seen_pair or len(group) == 1):
            return profiles[group.form]
        pair, distinct = pick_pair(group)
        pair = pair.to(self.sandbox.device)
        selected = {part.position for part in self.parts}
        profile = profile_first_example(self.sandbox, pair, selected)
        if not independence.has_seen_pair:
            if not independence.check_pair(self.sandbox, pair, profile, selected):
                profile = replace(profile, branches=True)
            independence.has_seen_pair = distinct
            self.findings.trials.forget_passes()
        profiles[group.form] = profile.without_values()
        return profiles[group.form]

    def supports_forward_mode(self, group: Batch) -> bool:
        """Whether forward mode is allowed, and has agreed with plain autograd in a trial."""
        if self.findings.engine not in ("auto", "forward"):
            return False
        reference = partial(self._reference, group)
        return not self.findings.trials.faults(reference, "forward", self.parts)

    def tangents_at_once(self, batch: Batch, parts: Sequence[TensorPart], limit: int) -> int:
        """How many tangents of these parts go through one pass in forward mode."""
        return divide_for_samples(limit, self.profile(batch), parts, self.dtype.itemsize)[1]

    def record(self, plan: GroupPlan, batch: Batch) -> Recording:
        """Make a chunk's forward pass, with the uses of the plan's layer-wise tensors tapped."""
        return Recording(
            self.sandbox,
            batch,
            plan.parts_by_engine.get("layerwise", ()),
            differentiable=self.differentiable,
            shortcuts=plan.shortcuts,
            by_layer=self.findings.by_layer,
            outlines=plan.profile.outlines,
            observe=plan.request.observe,
        )

    def rows_of(self, blocks: Mapping[int, Block], examples: int, directions: int) -> Rows:
        """Gather blocks, by position, on the first device. A part without one gets zeros."""
        device = self.sandbox.device
        parts = self.parts
        zeros = torch.zeros((), dtype=self.dtype, device=device).expand(examples, directions, 1)
        filled = [blocks.get(p.position) or Dense(zeros.expand(-1, -1, p.count)) for p in parts]
        unreached = frozenset(part.position for part in parts) - blocks.keys()
        if len(self.sandbox.devices) > 1:
            parts = [part.to(device) for part in parts]
            filled = [moved(block, device) for block in filled]
        return Rows(parts, filled, examples, directions, device, unreached)

    def _assign(
        self, request: RowRequest, profile: ForwardProfile, reference: LazyReference
    ) -> PartsByEngine:
        findings = self.findings
        find_faults = partial(findings.trials.faults, reference)

        def without_functional(engine: str, parts: Sequence[TensorPart]) -> Faults:
            if engine == "functional":
                return faults_for(parts, "whole gradients for many examples need too much memory")
            return find_faults(engine, parts)

        # Only the layer-wise engine gives outer products, however many the directions.
        directions = 0 if findings.by_layer else request.directions
        assign = partial(assign_engines, self.parts, findings.engine, directions)
        assigned, reasons = assign(find_faults)
        if "functional" in assigned and findings.engine == "auto":
            needed = functional_bytes(profile, assigned["functional"], self.dtype.itemsize)
            if needed > budget.WEIGHT_COPIES.of(self._limit):
                assigned, reasons = assign(without_functional)
        findings.note_engines(self.parts, assigned)
        findings.reasons = reasons
        return assigned

    def _reference(self, group: Batch) -> AutogradReference:
        profile = self.profile(group)
        pair = pick_pair(group)[0][: 1 if profile.branches else 2].to(self.sandbox.device)
        if self.findings.by_layer and len(pair) == 1 and not profile.branches:
            pair = self._doubled(pair)
        reference = AutogradReference(self.sandbox, pair, self.parts, profile)
        self.findings.reached.update(reference.gradients)
        self.findings.last_operation = reference.last_operation
        return reference

    def _doubled(self, example: Batch) -> Batch:
        """One example passes every trial, and its layers' form must not change with the next."""
        try:
            self.sandbox.run(example[[0, 0]])
        except (RuntimeError, ValueError, AssertionError, IndexError):  # it takes only one
            return example
        return example[[0, 0]]

    def _footprint(self, group: Batch, parts: Sequence[TensorPart]) -> Footprint:
        footprints = self.findings.trials.footprints
        key = (group.form, tuple(part.position for part in parts))
        if parts and key not in footprints:
            example = group[:1].map(Tensor.detach).to(self.sandbox.device)
            recording = Recording(self.sandbox, example, parts, by_layer=self.findings.by_layer)
            footprints[key] = Footprint.of(recording)
        return footprints.get(key, Footprint())
