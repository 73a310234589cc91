"""An open differentiator, which gives rows and Jacobian-vector products for batches."""

import math
from collections.abc import Iterator
from functools import partial

from torch import Tensor

from ..data.batches import Batch
from ..model.layout import OutputLayout
from ..model.sandbox import Sandbox
from ..subnet import parts_of
from ..support.devices import convert_like, float64_device, is_out_of_memory, send
from ..support.memory import limit_for_chunks
from .chunk import Chunk, DirectionChooser
from .directions import Directions
from .engines.forward import Substitute, forward_mode
from .guarded import guarded_chunks
from .jvp import Route, by_rows, by_two_backward_passes, split_offsets
from .outer import joined
from .planning.failures import ModelBranches
from .planning.findings import Findings
from .planning.planner import Planner
from .planning.profile import ForwardProfile
from .planning.single_example import SingleExamplePass
from .planning.sizes import RowRequest
from .whole.engine import WholeEngine


class Session:
    """A model in the sandbox, ready to be differentiated. `Differentiator.open` gives one."""

    def __init__(
        self,
        findings: Findings,
        sandbox: Sandbox,
        memory_limit: int,
        differentiable: bool,
        shift: Tensor | None,
    ) -> None:
        self.call = findings.call
        self.subnet = findings.subnet
        self.sandbox = sandbox
        self.device = sandbox.device  # of the outputs and the rows
        self.differentiable = differentiable
        self.shift = None if shift is None else send(shift, float64_device(self.device))
        self.memory_limit = memory_limit  # as the user gave it
        self.chunk_limit = limit_for_chunks(memory_limit, sandbox.devices)  # what the device allows
        weights = sandbox.constants
        self.parts = [p.to(weights[p.position].device, self.device) for p in parts_of(self.subnet)]
        self.planner = Planner(findings, sandbox, self.parts, self.chunk_limit, differentiable)
        self.dtype = self.planner.dtype  # of the rows
        self.whole = WholeEngine(self.planner, self.chunk_limit)
        self._single: SingleExamplePass | None = None  # made for a shape, and kept for `chunks`

    # What the model does with a batch

    def profile(self, group: Batch) -> ForwardProfile:
        """What one example of this form needs and gives. Refuses models that mix examples."""
        return self.planner.profile(group)

    def any_profile(self, group: Batch) -> ForwardProfile:
        """The group's `profile`; or for one example any other, as a new length takes a pass."""
        known = self.planner.findings.profiles
        if len(group) == 1 and known and group.form not in known:
            return next(iter(known.values()))
        return self.profile(group)

    def output_shape(self, group: Batch) -> tuple[int, ...]:
        """The shape of one example's outputs."""
        if not self.differentiable and not self._pass_of(group):
            findings = self.planner.findings
            self._single = SingleExamplePass.of(group, findings, self.sandbox, self.parts)
        profile = self._single.profile if self._single else self.profile(group)
        return self.call.shape_for(group, profile.outputs)

    def _pass_of(self, group: Batch) -> SingleExamplePass | None:
        return self._single if self._single and self._single.example is group else None

    @property
    def last_operation(self) -> str:
        """The name of the last autograd node that computes anything, once a trial has run."""
        return self.planner.findings.last_operation

    def chunk_examples(self, group: Batch, request: RowRequest) -> int:
        """How many of the group's examples go through the model at once."""
        return len(group) if group.is_whole else self.planner.plan(group, request).sizes.examples

    def forward_examples(self, group: Batch, example_bytes: int) -> int:
        """The same for a forward pass alone, beside which each example needs `example_bytes`."""
        if group.is_whole or len(group) == 1:
            return len(group)
        return self.planner.forward_examples(group, example_bytes)

    def supports_forward_mode(self, group: Batch) -> bool:
        """Whether forward mode is allowed, and has agreed with plain autograd in a trial."""
        return self.planner.supports_forward_mode(group)

    def examples_stand_alone(self, batch: Batch, outputs: Tensor, profile: ForwardProfile) -> bool:
        """Check a pass made outside `chunks`. False if the model must see one example at a time."""
        alone = self.planner.findings.independence.spot_check(self.sandbox, batch, outputs, profile)
        if not alone:
            self.planner.allow_for(ModelBranches(batch.form))
        return alone

    # Rows

    def chunks(
        self, group: Batch, request: RowRequest, choose_directions: DirectionChooser
    ) -> Iterator[Chunk]:
        """The group's examples in order, with their outputs at the posterior's mean."""
        if self.shift is None:
            return self._chunks(group, request, choose_directions)
        return self._shifted_chunks(group, request, choose_directions, self.shift)

    def jacobian_chunks(self, group: Batch, request: RowRequest) -> Iterator[Chunk]:
        """Chunks with a direction for each output, and with the network's unshifted outputs."""

        def identity(outputs: Tensor, _: slice) -> Directions:
            return Directions.identity(outputs, OutputLayout(tuple(outputs.shape[1:]), None))

        return self._chunks(group, request, identity)

    def _chunks(
        self, group: Batch, request: RowRequest, choose: DirectionChooser
    ) -> Iterator[Chunk]:
        if group.is_whole:
            return self.whole.chunks(group, request, choose)
        single = self._pass_of(group)
        self._single = None
        return guarded_chunks(self.planner, group, request, choose, single)

    def _shifted_chunks(
        self, group: Batch, request: RowRequest, choose: DirectionChooser, shift: Tensor
    ) -> Iterator[Chunk]:
        # For the examples whose directions were last chosen, which may make several chunks.
        start: int
        change: Tensor

        def choose_when_shifted(outputs: Tensor, place: slice) -> Directions:
            nonlocal start, change
            start = place.start
            change = convert_like(self.jvp(group[place], shift[None])[0], outputs)
            return choose(outputs + change.detach(), place)

        for chunk in self._chunks(group, request, choose_when_shifted):
            skipped = chunk.place.start - start
            chunk.outputs = chunk.outputs + change[skipped : skipped + len(chunk.outputs)]
            yield chunk
            del chunk

    # Jacobian-vector products

    def moved(self, batch: Batch, outputs: Tensor) -> Tensor:
        """Move the network's `outputs` for the batch to those at the posterior's mean."""
        if self.shift is None:
            return outputs
        return outputs + convert_like(self.jvp(batch, self.shift[None])[0], outputs)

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
                width = self.planner.tangents_at_once(batch, self.parts, self.chunk_limit)
            try:
                changes = [self.jvp(batch, v, Route.FORWARD_MODE) for v in offsets.split(width)]
                return joined(changes)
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
