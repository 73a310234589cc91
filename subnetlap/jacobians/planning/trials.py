"""Trying an engine on two examples, under the guards, before it is trusted with a tensor."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import torch
from torch import Tensor

from ...model.interceptor import Handler
from ...subnet import TensorPart
from ..directions import Directions
from ..engines.forward import forward_mode
from ..engines.functional import functional_rows
from ..engines.layerwise import Recording
from ..engines.recorder import TappedOutput
from ..guards.agreement import MISMATCH, AutogradReference
from ..guards.attribution import AttributionGuard
from ..guards.faults import Faults, failures_as_faults, faults_for
from ..rows import Dense
from .sizes import Footprint

LazyReference = Callable[[], AutogradReference]  # computed only if a trial needs it

_REPEAT_FACTOR = 8


class EngineTrials:
    """Tries each engine on a tensor when it is first considered, and remembers the verdict."""

    def __init__(self, attribution: AttributionGuard, *, forced: bool, by_layer: bool) -> None:
        self._attribution = attribution
        self._forced = forced  # whether the user named the engine
        self._by_layer = by_layer
        # By engine: the tensors that it would be wrong for, and the positions of those that passed.
        self._faults: defaultdict[str, Faults] = defaultdict(dict)
        self._passed: defaultdict[str, set[int]] = defaultdict(set)
        self.unproven: set[int] = set()  # positions whose trials met no gradient to judge by
        self.shortcuts_work: bool | None = None  # None until they have been tried
        # By the inputs' form and the layer-wise tensors' positions. A trial shows one for free.
        self.footprints: dict[Hashable, Footprint] = {}
        self._plans = 0
        self._next_repeat = _REPEAT_FACTOR

    def faults(self, lazy: LazyReference, engine: str, parts: Sequence[TensorPart]) -> Faults:
        """Those of the parts that the engine would be wrong for. It tries any that it has not."""
        if engine == "loop":  # which is plain autograd
            return {}
        faults = self._faults[engine]
        tried = faults.keys() | self._passed[engine]
        untried = [part for part in parts if part.position not in tried]
        if untried:
            reference = lazy()
            new = self._try(engine, reference, untried)
            faults |= {p.position: new[p.position] for p in untried if p.position in new}
            passed = [part for part in untried if part.position not in faults]
            self._passed[engine].update(part.position for part in passed)
            self.unproven.update(part.position for part in passed if not reference.can_judge(part))
        return {part.position: faults[part.position] for part in parts if part.position in faults}

    def try_shortcuts(
        self, shortcuts: Handler, lazy: LazyReference, parts: Sequence[TensorPart]
    ) -> bool:
        """Whether the layer-wise engine is still right with the CPU's shortcuts."""
        if self.shortcuts_work is None:
            faults: Faults = {}
            with failures_as_faults(parts, faults):
                faults |= self._try_layerwise(self._record(lazy(), parts, shortcuts), lazy())
            self.shortcuts_work = not faults
        return self.shortcuts_work

    def reject(self, engine: str, faults: Faults) -> None:
        """Take tensors away from an engine for good."""
        self._faults[engine] |= faults

    def forget_passes(self) -> None:
        """Repeat the trials that passed: one example says nothing about telling examples apart."""
        self._passed.clear()

    def repeat_unproven(self) -> None:
        """Repeat the trials that passed with no gradient to judge by."""
        for passed in self._passed.values():
            passed -= self.unproven
        self.unproven.clear()

    def note_plan(self) -> None:
        """Repeat the unproven trials now and then, as other examples may have a gradient.

        Those of a dead unit never will, so it happens ever more rarely.
        """
        self._plans += 1
        if self._plans == self._next_repeat:
            self._next_repeat *= _REPEAT_FACTOR
            self.repeat_unproven()

    def _try(self, engine: str, reference: AutogradReference, parts: list[TensorPart]) -> Faults:
        if engine == "layerwise":
            recording = self._record(reference, parts)
            key = (reference.pair.form, tuple(part.position for part in parts))
            self.footprints.setdefault(key, Footprint.of(recording))
            return self._try_layerwise(recording, reference)
        faults: Faults = {}
        if not self._forced:
            # An engine that cannot see which tensors go unused must not hide that they do.
            unused = [part for part in parts if part.position not in reference.gradients]
            faults = faults_for(unused, "the outputs do not depend on it so far")
            parts = [part for part in parts if part.position not in faults]
        if parts:
            trial = _try_functional if engine == "functional" else _try_forward
            with failures_as_faults(parts, faults):
                faults |= trial(reference, parts)
        return faults

    def _record(
        self,
        reference: AutogradReference,
        parts: Sequence[TensorPart],
        shortcuts: Handler | None = None,
    ) -> Recording:
        return Recording(
            reference.sandbox,
            reference.pair,
            parts,
            shortcuts=shortcuts,
            by_layer=self._by_layer,
            outlines=reference.profile.outlines,
        )

    def _try_layerwise(self, recording: Recording, reference: AutogradReference) -> Faults:
        faults: Faults = {}
        misplaced: Faults = {}
        with failures_as_faults(recording.parts, faults):
            norms: dict[TappedOutput, Tensor] = {}
            blocks = recording.blocks(reference.direction, norms=norms)
            misplaced = self._attribution.check(recording, None if recording.uncovered else norms)
            for part in recording.parts:
                block = blocks.get(part.position)
                if part.position not in misplaced and not reference.agrees(part, block):
                    faults[part.position] = MISMATCH
        return faults | recording.uncovered | misplaced  # the most specific reason last


def _try_functional(reference: AutogradReference, parts: Sequence[TensorPart]) -> Faults:
    """With two directions, as several go through other code of torch's than one does."""
    vectors = reference.direction.vectors
    opposite = Directions(torch.cat([vectors, -vectors], dim=2), reference.direction.layout)
    blocks = functional_rows(reference.sandbox, reference.pair, parts, opposite, reference.outputs)
    wrong = []
    for part in parts:
        along, against = blocks[part.position].values.chunk(2, dim=1)
        if not all(reference.agrees(part, Dense(rows)) for rows in (along, -against)):
            wrong.append(part)
    return faults_for(wrong, MISMATCH)


def _try_forward(reference: AutogradReference, parts: Sequence[TensorPart]) -> Faults:
    """One tangent goes through all the parts, so they pass or fail together."""
    rng = np.random.default_rng(0)
    tangents = [torch.from_numpy(rng.standard_normal((1, part.count))) for part in parts]
    _, change = forward_mode(reference.sandbox, reference.pair, parts, tangents)
    return {} if reference.agrees_along(parts, tangents, change) else faults_for(parts, MISMATCH)
