"""Trying an engine on two examples, under the guards, before it is trusted with a tensor."""

from collections.abc import Callable, Hashable, Sequence

import numpy as np
import torch
from torch import Tensor

from ...model.sandbox import Handler, Sandbox
from ...subnet import TensorPart
from ..directions import Directions
from ..engines.forward import jacobian_vector_products
from ..engines.functional import functional_rows
from ..engines.layerwise import Recording
from ..engines.sites import Site
from ..guards.agreement import AutogradReference
from ..guards.attribution import AttributionGuard
from ..guards.faults import Faults, failures_as_faults
from ..rows import Dense
from .plan import ENGINES
from .sizes import Footprint

LazyReference = Callable[[], AutogradReference]  # computed only if a trial needs it

_REPEAT_FACTOR = 8
_MISMATCH = "its result differed from plain autograd's"


class EngineTrials:
    """Tries each engine on a tensor when it is first considered, and remembers the verdict."""

    def __init__(self, attribution: AttributionGuard, forced: bool, by_layer: bool) -> None:
        self._attribution, self._by_layer = attribution, by_layer
        self._forced = forced  # whether the user named the engine
        # By engine and position: why the engine would be wrong, or None if it passed its trial.
        self._verdicts: dict[str, dict[int, str | None]] = {name: {} for name in ENGINES}
        self._shortcuts_pass: bool | None = None
        # By the inputs' form and the layer-wise tensors' positions. A trial shows one for free.
        self.footprints: dict[Hashable, Footprint] = {}
        self.unproven: set[int] = set()  # positions whose trials met no gradient to judge by
        self._plans, self._next_repeat = 0, _REPEAT_FACTOR

    def faults(
        self, engine: str, sandbox: Sandbox, reference: LazyReference, parts: Sequence[TensorPart]
    ) -> Faults:
        if engine == "loop":  # which is plain autograd
            return {}
        verdicts = self._verdicts[engine]
        if untried := [part for part in parts if part.position not in verdicts]:
            faults = self._try(engine, sandbox, reference(), untried)
            verdicts |= {part.position: faults.get(part.position) for part in untried}
            passed = (part for part in untried if part.position not in faults)
            self.unproven |= {part.position for part in passed if not reference().can_judge(part)}
        return {part.position: why for part in parts if (why := verdicts[part.position])}

    def shortcuts_pass(
        self,
        shortcuts: Handler,
        sandbox: Sandbox,
        reference: LazyReference,
        parts: Sequence[TensorPart],
    ) -> bool:
        if self._shortcuts_pass is None:
            faults: Faults = {}
            with failures_as_faults(parts, faults):
                recording = self._record(sandbox, reference(), parts, shortcuts)
                faults |= self._try_layerwise(recording, reference())
            self._shortcuts_pass = not faults
        return self._shortcuts_pass

    def reject(self, engine: str, faults: Faults) -> None:
        self._verdicts[engine] |= faults

    def reject_shortcuts(self) -> None:
        self._shortcuts_pass = False

    def forget_passes(self) -> None:
        """Trials on one example say nothing about telling examples apart."""
        for engine, verdicts in self._verdicts.items():
            self._verdicts[engine] = {position: why for position, why in verdicts.items() if why}

    def repeat_unproven(self) -> None:
        for verdicts in self._verdicts.values():
            for position in self.unproven:
                if not verdicts.get(position):
                    verdicts.pop(position, None)
        self.unproven.clear()

    def note_plan(self) -> None:
        """Other examples may have a gradient. Those of a dead unit never will, so ask ever less."""
        self._plans += 1
        if self._plans == self._next_repeat:
            self._next_repeat *= _REPEAT_FACTOR
            self.repeat_unproven()

    def forget_shortcuts_pass(self) -> None:
        if self._shortcuts_pass:
            self._shortcuts_pass = None

    def _try(
        self,
        engine: str,
        sandbox: Sandbox,
        reference: AutogradReference,
        parts: Sequence[TensorPart],
    ) -> Faults:
        if engine == "layerwise":
            recording = self._record(sandbox, reference, parts)
            key = reference.probe.form, tuple(part.position for part in parts)
            self.footprints.setdefault(key, Footprint.of(recording))
            return self._try_layerwise(recording, reference)
        faults: Faults = {}
        if not self._forced:
            # An engine that cannot see which tensors go unused must not hide that they do.
            unused = [part.position for part in parts if part.position not in reference.gradients]
            faults = dict.fromkeys(unused, "the outputs do not depend on it so far")
            parts = [part for part in parts if part.position not in faults]
        if parts:
            trial = _try_functional if engine == "functional" else _try_forward
            with failures_as_faults(parts, faults):
                faults |= trial(sandbox, reference, parts)
        return faults

    def _record(
        self,
        sandbox: Sandbox,
        reference: AutogradReference,
        parts: Sequence[TensorPart],
        shortcuts: Handler | None = None,
    ) -> Recording:
        probe, outlines = reference.probe, reference.outlines
        return Recording(sandbox, probe, parts, False, shortcuts, self._by_layer, outlines)

    def _try_layerwise(self, recording: Recording, reference: AutogradReference) -> Faults:
        faults: Faults = {}
        misplaced: Faults = {}
        with failures_as_faults(recording.parts, faults):
            norms: dict[Site, Tensor] = {}
            blocks = recording.blocks(reference.direction, norms=norms)
            if len(recording.batch) > 1:
                misplaced = self._attribution.check(
                    recording, None if recording.uncovered else norms
                )
            for part in recording.parts:
                if part.position not in misplaced and not reference.agrees(
                    part, blocks.get(part.position)
                ):
                    faults[part.position] = _MISMATCH
        return faults | recording.uncovered | misplaced  # the most specific reason last


def _try_functional(
    sandbox: Sandbox, reference: AutogradReference, parts: Sequence[TensorPart]
) -> Faults:
    """With two directions, as several go through other code of torch's than one does."""
    vectors, layout = reference.direction.vectors, reference.direction.layout
    opposite = Directions(torch.cat([vectors, -vectors], dim=2), layout)
    rows = functional_rows(sandbox, reference.probe, parts, opposite, reference.outputs)
    return {
        part.position: _MISMATCH
        for part, own in zip(parts, rows, strict=True)
        if not all(reference.agrees(part, Dense(each)) for each in (own[:, :1], -own[:, 1:]))
    }


def _try_forward(
    sandbox: Sandbox, reference: AutogradReference, parts: Sequence[TensorPart]
) -> Faults:
    """One tangent goes through all the parts, so they pass or fail together."""
    rng = np.random.default_rng(0)
    tangents = [torch.from_numpy(rng.standard_normal((1, part.count))) for part in parts]
    change = jacobian_vector_products(sandbox, reference.probe, parts, tangents)
    agrees = reference.agrees_along(parts, tangents, change)
    return {} if agrees else {part.position: _MISMATCH for part in parts}
