"""The `layerwise` engine: one batched forward pass, then one backward pass per direction.

No gradient of a weight is ever formed. Each use of a selected tensor runs on a constant, and a tap
on its output hands the cotangent to the rule for that function.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import InitVar, dataclass, replace
from functools import partial

import torch
from torch import Tensor

from ...cpu.wide_linear import with_wide_linear
from ...data.batches import Batch
from ...model.interceptor import Args, Handler, Kwargs, TorchFunction
from ...model.sandbox import Sandbox
from ...subnet import TensorPart
from ...support.devices import widen
from ..directions import Directions
from ..guards.coverage import CoverageGuard
from ..guards.graph import may_batch_behind, read_graph
from ..rows import Block
from . import padding
from .provenance import Provenance
from .recorder import Recorder, TappedOutput, Visit
from .taps import read_slots
from .uses import CountedPositions, Use, UseReadings, blocks_of

Observer = Callable[[TorchFunction, Args, Kwargs], None]  # sees each torch function of one pass
Observe = Callable[[Batch], Observer]  # makes one, once the pass's own weights are in place


@dataclass(eq=False)
class Recording:
    """One forward pass, ready to be pulled back along any directions. Making one runs it."""

    sandbox: Sandbox
    batch: Batch
    parts: Sequence[TensorPart]
    differentiable: bool = False
    shortcuts: Handler | None = None  # a CPU's quicker ways to run the functions
    by_layer: bool = False  # whole weights' rows come as `OuterProducts`
    outlines: Collection[int] = ()  # the `ForwardProfile.outlines` of a single example
    observe: InitVar[Observe | None] = None  # which a guard's copy of the pass does not inherit

    def __post_init__(self, observe: Observe | None) -> None:
        sandbox = self.sandbox
        coverage = CoverageGuard(sandbox, self.parts)
        provenance = Provenance(
            len(self.batch), self.outlines, sandbox.constants, coverage.sentinels
        )
        execute = self.shortcuts or with_wide_linear
        if self.differentiable:
            execute = lambda func, args, kwargs: func(*args, **kwargs)  # noqa: E731
        recorder = Recorder(
            sandbox, coverage, provenance, execute, self.differentiable, self.by_layer
        )
        with sandbox.weights(coverage.sentinels), recorder.registered_layers():
            handler: Handler | None = recorder if self.parts else None
            if observe is not None:
                handler = partial(_observed, observe(self.batch), handler)
            self.outputs = sandbox.run(self.batch, handler, provenance.note_input)
        self.graph = read_graph(self.outputs)
        leaves = self.graph.leaves
        self.uses = [use for use in recorder.uses if id(use.slot) in leaves]
        self.derived_uses = recorder.derived_uses
        self.largest_derived = provenance.largest_derived
        self._visitor = recorder.visitor
        # A derived weight may reach the outputs past every tap. With one example that does no
        # harm, as the plain gradient is that example's.
        untapped = [origin for key, origin in recorder.origins.items() if key in leaves]
        is_single = len(self.batch) == 1
        if is_single:
            self.uses += [replace(o.use, slot=o.leaf, keeps_cotangent=True) for o in untapped]
        positions = {origin.use.part.position for origin in untapped}
        self.uncovered = coverage.faults(leaves, positions, excused=is_single)  # they get no block

    def blocks(
        self,
        directions: Directions,
        width: int = 1,
        count_positions: bool = False,
        norms: dict[TappedOutput, Tensor] | None = None,
    ) -> dict[int, Block]:
        """The blocks, by position, of the tensors that the outputs depend on.

        `width` directions go through a backward pass at once. For one direction, the same pass can
        fill `norms` with its `cotangent_norms`.
        """

        def visit(tapped: TappedOutput, cotangent: Tensor) -> list[Tensor | None]:
            if norms is not None:
                norms[tapped] = self._norms(cotangent)
            direct = [use.reading(cotangent) for use in tapped.direct]
            return [*direct, *tapped.derived_readings(cotangent)]

        uses = [use for use in self.uses if use.part.position not in self.uncovered]
        readings = self._read(visit, uses, directions, width, self.differentiable)
        is_counting = count_positions and not directions.start
        return blocks_of(readings, self._real_positions(directions) if is_counting else {})

    def cotangent_norms(self, direction: Directions) -> dict[TappedOutput, Tensor]:
        """Each example's norm (examples,) of every cotangent of one direction. No rule runs."""
        norms = {}

        def visit(tapped: TappedOutput, cotangent: Tensor) -> None:
            norms[tapped] = self._norms(cotangent)

        self._read(visit, self.uses, direction)
        return norms

    def _norms(self, cotangent: Tensor) -> Tensor:
        return widen(cotangent).reshape(len(self.batch), -1).abs().sum(dim=1)

    def _real_positions(self, directions: Directions) -> CountedPositions:
        """For each whole layer's use, the positions (examples, T) that some target depends on."""
        layers = {use: use.reducer.layer for use in self.uses if use.reducer.layer is not None}
        if not layers:
            return {}
        masks = any(layer.is_lookup for layer in layers.values()) or padding.may_mask(self.outputs)
        if not masks and self.outputs.ndim <= 2:  # so an example counts whole, or not at all
            observed = padding.observed(directions).flatten(1).any(dim=1, keepdim=True)
            if observed.all():  # one wait for a device, where a mask costs two for each layer
                return dict.fromkeys(layers, True)
            return {use: observed.expand(-1, layer.positions) for use, layer in layers.items()}

        def reached(use: Use, cotangents: Tensor) -> Tensor:
            sizes = layers[use].by_position(cotangents)[0].abs().sum(dim=(1, 3))
            # Some cotangents are zero but for rounding, as that of a query with one key.
            rounding = min(32 * torch.finfo(cotangents.dtype).eps, 1e-4)
            return ~(sizes <= rounding * sizes.amax(dim=1, keepdim=True))

        real: dict[Use, Tensor] = {}

        def visit(tapped: TappedOutput, cotangent: Tensor) -> list[Tensor | None] | None:
            real.update({u: reached(u, cotangent[None]) for u in tapped.direct if u in layers})
            if not any(use in layers for derived in tapped.derived for use in derived.uses):
                return None
            return [*(None for _ in tapped.direct), *tapped.derived_readings(cotangent)]

        with padding.gates_open(self.outputs):
            readings = self._read(visit, list(layers), padding.through_observed(directions))
        return real | {use: reached(use, summed) for use, summed in readings.items()}

    def _read(
        self,
        visit: Visit,
        uses: Sequence[Use],
        directions: Directions,
        width: int = 1,
        create_graph: bool = False,
    ) -> UseReadings:
        """Run the backward passes, with `visit` called at every tap."""
        slots = [use.slot for use in uses]
        axes = {i: use.reducer.layer.unit_axis for i, use in enumerate(uses) if use.reducer.layer}
        derived_may_batch = all(use.may_batch for use in self.derived_uses)
        if width > 1 and not (derived_may_batch and may_batch_behind(self.outputs)):
            width = 1
        self._visitor.visit = visit
        try:
            readings = read_slots(self.outputs, slots, directions, width, create_graph, axes)
        finally:
            self._visitor.visit = None
        return {uses[index]: readings[index] for index in sorted(readings)}


def _observed(
    observer: Observer, handler: Handler | None, func: TorchFunction, args: Args, kwargs: Kwargs
) -> object:
    result = handler(func, args, kwargs) if handler else func(*args, **kwargs)
    observer(func, args, kwargs)
    return result
