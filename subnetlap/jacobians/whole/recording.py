"""The one forward pass over a whole batch, whose rules wait until the examples' rows are known."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...data.batches import Batch
from ...model.interceptor import Args, Kwargs, TorchFunction
from ...subnet import TensorPart
from ...support.devices import send
from ...support.torch_internals import in_function_transform
from ..engines.loop import tapped_weights
from ..engines.rules import SIGNATURES
from ..engines.rules.reducer import LayerCall, NoRule, Reducer, Rule
from ..engines.taps import new_slot, tap
from ..guards.coverage import CoverageGuard
from ..guards.faults import Faults, failures_as_faults, faults_for
from ..guards.graph import read_graph
from ..planning.assignment import PartsByEngine
from ..planning.planner import Planner


@dataclass(frozen=True, eq=False)
class TappedCall:
    """A call of a function with a rule. Each row of its output comes from that of its input."""

    rules: Sequence[tuple[TensorPart, Rule]]
    arguments: Kwargs
    by_row: Sequence[str]  # the arguments that share the output's axis 0
    slot: Tensor  # shaped like the output, whose cotangent it reads

    @property
    def row_sizes(self) -> tuple[int, int]:
        """The elements in one row of the inputs, and in one of the output."""
        inputs = sum(self.arguments[name].shape[1:].numel() for name in self.by_row)
        return inputs, self.slot.shape[1:].numel()

    def reducers(self, rows: Tensor, by_layer: bool) -> list[tuple[TensorPart, Reducer]]:
        """Apply the rules to examples that have these `rows` (examples, T), folded into axis 0."""
        flat = send(rows.flatten(), self.slot.device)
        picked = {name: self.arguments[name].index_select(0, flat) for name in self.by_row}
        output = self.slot.new_empty(()).expand(len(flat), *self.slot.shape[1:])
        return [
            (part, rule(LayerCall(self.arguments | picked, output, part, len(rows), by_layer)))
            for part, rule in self.rules
        ]

    def objection(self) -> str | None:
        """Why the rules would not take two examples of one row each, if they would not."""
        if not self.by_row:  # as in `1 + eps`, whose one row would be in every example's field
            return "it is combined with something that has no example axis"
        rows = torch.zeros(2, 1, dtype=torch.long, device=self.slot.device)
        faults: Faults = {}
        try:
            with failures_as_faults([part for part, _ in self.rules], faults), torch.no_grad():
                self.reducers(rows, by_layer=False)
        except NoRule as reason:
            return str(reason)
        return next(iter(faults.values()), None)


class WholeRecording:
    """A whole batch's forward pass. Making one runs it.

    The layer-wise tensors go through rules where they can, and the loop's get plain autograd's
    gradient. All the calls' rows are numbered in one run.
    """

    def __init__(
        self, planner: Planner, batch: Batch, assigned: PartsByEngine, rounding: float
    ) -> None:
        self.batch = batch
        self.by_layer = planner.findings.by_layer
        self.differentiable = planner.differentiable
        self.rounding = rounding
        self.forward = assigned["forward"]  # the parts that are left to forward mode
        self._sandbox = sandbox = planner.sandbox
        self._coverage = CoverageGuard(sandbox, assigned["layerwise"])
        self.calls: list[TappedCall] = []
        plain = assigned["loop"]
        self._plain_weights, slots = tapped_weights(sandbox, plain)
        with sandbox.weights(self._coverage.sentinels | self._plain_weights):
            self.outputs = sandbox.run(batch.with_every_row(), self._handle)
        # The row of the outputs that each example is.
        self.rows = send(torch.from_numpy(batch.origin[:, 1].copy()), sandbox.device)
        self.graph = read_graph(self.outputs)
        leaves = self.graph.leaves
        self.uncovered = self._coverage.faults(leaves)
        self.calls = [call for call in self.calls if id(call.slot) in leaves]
        self.plain = {p.position: s for p, s in zip(plain, slots, strict=True) if id(s) in leaves}
        self.starts = np.cumsum([0, *(len(call.slot) for call in self.calls)])  # of each one's rows

    def row_counts(self, field: np.ndarray) -> np.ndarray:
        """How many rows of each call are in a receptive field."""
        return np.diff(np.searchsorted(field, self.starts))

    def pull_back(
        self, rows: Tensor, cotangents: Tensor, slots: Sequence[Tensor], create_graph: bool = False
    ) -> Sequence[Tensor]:
        """The slots' readings, for cotangents (examples, ...) at these rows of the outputs."""
        everywhere = torch.zeros_like(self.outputs).index_add(0, rows, cotangents)
        with self._sandbox.weights(self._plain_weights):  # a checkpoint runs again
            return torch.autograd.grad(
                self.outputs,
                slots,
                everywhere,
                retain_graph=True,
                create_graph=create_graph,
                materialize_grads=True,
            )

    def _handle(self, func: TorchFunction, args: Args, kwargs: Kwargs) -> Any:
        signature = SIGNATURES.get(func)
        if signature is None or not torch.is_grad_enabled() or in_function_transform():
            return func(*args, **kwargs)
        arguments = signature.bind(args, kwargs)
        selected = self._coverage.parts_by_id
        names = [name for name in signature.rules if id(arguments.get(name)) in selected]
        if not names:
            return func(*args, **kwargs)
        parts = {name: selected[id(arguments[name])] for name in names}
        arguments |= {name: self._sandbox.constants[part.position] for name, part in parts.items()}
        positional, keywords = signature.unbind(arguments, args, kwargs)
        output = func(*positional, **keywords)
        if not isinstance(output, Tensor) or not output.is_floating_point() or not output.ndim:
            return func(*args, **kwargs)
        if not output.numel():  # as in a graph with no edges
            return output
        call = TappedCall(
            [(part, signature.rules[name]) for name, part in parts.items()],
            {name: self._kept(value) for name, value in arguments.items()},
            [n for n, value in arguments.items() if n not in parts and _by_row(n, value, output)],
            new_slot(output.shape, output.dtype, output.device),
        )
        reason = call.objection()
        if reason:
            self._coverage.declined |= faults_for(parts.values(), reason)
            return func(*args, **kwargs)
        self.calls.append(call)
        return tap(output, lambda cotangent: [cotangent], [call.slot])

    def _kept(self, value: object) -> object:
        """The model may change an activation in place later on."""
        if not isinstance(value, Tensor) or isinstance(value, nn.Parameter):
            return value
        return (value if self.differentiable else value.detach()).clone()


def _by_row(name: str, value: object, output: Tensor) -> bool:
    """Whether an argument shares the output's axis 0, and is not broadcast along it."""
    if not isinstance(value, Tensor) or value.shape[:1] != output.shape[:1]:
        return False
    return name == "input" or (name in ("left", "right") and value.ndim == output.ndim)
