"""The agreement guard: plain autograd's answer on two examples, for the engines to reproduce."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ...data.batches import Batch
from ...errors import UnsupportedModelError
from ...model.layout import TOGETHER, OutputLayout
from ...model.sandbox import Sandbox
from ...subnet import TensorPart
from ...support.devices import convert_like, widen
from ..directions import Directions
from ..engines.loop import sparse_lookups, tapped_weights
from ..engines.taps import read_slots
from ..outer import OuterProducts
from ..planning.profile import ForwardProfile
from ..rows import Block, Factored, materialise
from .graph import Graph, read_graph

MISMATCH = "its result differed from plain autograd's"

# Relative tolerances, by the rounding that a pass stays under. One ReLU that rounding flips gives
# about 1e-3; real faults give 0.2 or more.
_TOLERANCES = {1e-10: 1e-6, 1e-5: 1e-2, math.inf: 0.15}
_PIECE = 2**18  # elements


class AutogradReference:
    """Autograd's gradient of Σ weight × v·f over a pair of examples, for a random direction v.

    The examples' weights differ, so an engine that credits the wrong example cannot pass.
    """

    def __init__(
        self, sandbox: Sandbox, pair: Batch, parts: Sequence[TensorPart], profile: ForwardProfile
    ) -> None:
        self.sandbox = sandbox
        self.pair = pair
        self.profile = profile
        replacements, slots = tapped_weights(sandbox, parts)
        with sandbox.weights(replacements):
            outputs = sandbox.run(pair, sparse_lookups(replacements.values()))
            graph = read_graph(outputs)
            _refuse_stored_views(sandbox, parts, graph)
            self.direction = random_direction(outputs)
            self._weights = outputs.new_tensor([1.0, -2.0][: len(pair)])
            readings = read_slots(outputs, slots, self.direction.scaled(self._weights))
        self.last_operation = graph.last_operation
        self.outputs = outputs.detach()
        # By position, for the tensors that the outputs depend on.
        self.gradients = {parts[i].position: _finite(readings.pop(i)[0]) for i in sorted(readings)}
        self._norms = {position: float(g.norm()) for position, g in self.gradients.items()}
        self._tolerance = min(t for bound, t in _TOLERANCES.items() if profile.rounding < bound)
        # A gradient that is zero in theory, such as a key bias's, is nothing but rounding.
        typical = math.hypot(*self._norms.values()) / math.sqrt(sum(part.count for part in parts))
        self._floor = max(self._tolerance * typical / 20, 4 * profile.rounding * max(typical, 0.1))

    def can_judge(self, part: TensorPart) -> bool:
        """False where the gradient is about zero, as before a zero last layer: anything agrees."""
        return self._norms.get(part.position, 0) > self._allowance(part)

    def agrees(self, part: TensorPart, block: Block | None) -> bool:
        """Whether an engine's rows for `self.direction` are right. None stands for zeros."""
        if block is None:
            return self._norms.get(part.position, 0) <= self._allowance(part)
        gradient = _finite(self._weighted_sum(block))
        if part.position not in self.gradients:
            return float(gradient.norm()) <= self._allowance(part)
        return _distance(gradient, self.gradients[part.position]) <= self._allowance(part)

    def agrees_along(
        self, parts: Sequence[TensorPart], tangents: Sequence[Tensor], change: Tensor
    ) -> bool:
        """Whether forward mode's J·t (1, examples, ...) is right, for tangents (1, count)."""
        rows = self.direction.project(change).flatten()
        gap = float(_finite(convert_like(self._weights, rows) @ rows))
        for part, tangent in zip(parts, tangents, strict=True):
            if part.position in self.gradients:
                gradient = self.gradients[part.position]
                gap -= float(gradient @ convert_like(tangent[0], gradient))
        return abs(gap) <= math.hypot(*map(self._allowance, parts))

    def _weighted_sum(self, block: Block) -> Tensor:
        """(count,), without forming each example's gradient of a large matrix."""
        if isinstance(block, OuterProducts) and len(block.form.shape) == 2:
            return block.scaled(self._weights).summed().dense()[0, 0]
        block = materialise(block)
        if isinstance(block, Factored):
            return (block.cotangents[:, 0].T @ block.scaled(self._weights).inputs).flatten()
        return convert_like(self._weights, block.values) @ block.values[:, 0]

    def _allowance(self, part: TensorPart) -> float:
        return self._tolerance * self._norms.get(part.position, 0) + self._floor * part.count**0.5


def random_direction(outputs: Tensor) -> Directions:
    """One direction for each example, with the same normal draws at every call."""
    layout = OutputLayout(tuple(outputs.shape[1:]), TOGETHER)
    draws = np.random.default_rng(0).standard_normal((len(outputs), 1, 1, layout.width))
    return Directions(torch.from_numpy(draws).to(outputs.dtype).to(outputs.device), layout)


def _finite(tensor: Tensor) -> Tensor:
    """Zeros for NaN and infinity. On a CPU it looks first, as a copy would fill a sparse table."""
    tensor = widen(tensor.detach())
    return tensor if tensor.is_cpu and tensor.sum().isfinite() else tensor.nan_to_num(0, 0, 0)


def _distance(first: Tensor, second: Tensor) -> float:
    """On a CPU in pieces, as a large table's whole difference would take real memory."""
    step = _PIECE if first.is_cpu else len(first)
    pairs = zip(first.split(step), second.split(step), strict=True)
    return math.hypot(*(float(torch.dist(a, b)) for a, b in pairs))


def _refuse_stored_views(sandbox: Sandbox, parts: Sequence[TensorPart], graph: Graph) -> None:
    """The model's own tensor is swapped out, so only something made earlier can lead to it."""
    for part in parts:
        if id(sandbox.originals[part.position]) in graph.leaves:
            raise UnsupportedModelError(
                f"The model keeps a tensor made from {part.name} outside forward, such as its "
                "transpose, which no engine can follow; make that tensor inside forward."
            )
