"""Checks on two examples that a model has per-example Jacobians, and that an engine finds them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..batches import Batch
from ..devices import CPU, widen
from ..errors import UnsupportedModelError
from ..likelihoods.layout import TOGETHER, Layout
from ..subnet import Part
from .directions import Directions
from .graph import read_graph
from .loop import tapped_weights
from .rows import Block, Factored
from .sandbox import Sandbox
from .survey import Survey, survey
from .taps import pull

_SEARCH = 64  # examples to look through for two that differ


@dataclass(frozen=True)
class Tolerance:
    outputs: float  # rounding stays below this in most models
    outputs_at_most: float  # and below this in all
    gradients: float  # one ReLU that rounding flips gives about 1e-3; real faults give 0.2 or more

    @classmethod
    def at(cls, rounding: float) -> "Tolerance":
        if rounding < 1e-10:
            return cls(1e-11, 1e-6, 1e-6)
        return cls(1e-5, 1e-2, 1e-2) if rounding < 1e-5 else cls(1e-3, 0.2, 0.15)


def pick_probe(batch: Batch) -> tuple[Batch, bool]:
    """Two examples free of NaN, or all there are; and whether they are two that differ."""
    flat = [t[:_SEARCH].detach().reshape(min(len(t), _SEARCH), -1) for t in batch.tensors]
    clean = torch.stack([(t == t).all(dim=1) & (t != torch.inf).all(dim=1) for t in flat]).all(
        dim=0
    )
    rows = clean.nonzero().flatten().tolist()
    if len(rows) < 2 and len(batch) > _SEARCH:
        return pick_probe(batch[_SEARCH:])
    first = rows[0] if rows else 0
    differ = torch.stack([(t != t[first]).any(dim=1) for t in flat]).any(dim=0).tolist()
    second = next((row for row in rows if differ[row]), None)
    chosen = [first, second] if second is not None else list(range(len(batch))[first : first + 2])
    return batch[chosen].map(Tensor.detach), second is not None


def check_independence(sandbox: Sandbox, probe: Batch, first: Survey, selected: set[int]) -> None:
    """Refuse a model whose output for one example is random or depends on the other examples."""
    tolerance = Tolerance.at(first.rounding)
    alone = [first.outputs, *([sandbox.run(probe[1:])] if len(probe) > 1 else [])]
    together = sandbox.run(probe)
    if together.shape[1:] != first.outputs.shape[1:] and not first.branches:
        raise _mixing_error()
    gap = _gap(together, torch.cat(alone)) if alone[-1].shape == alone[0].shape else math.inf
    if _gap(_run_with_other_draws(sandbox, probe[:1]), first.outputs) > tolerance.outputs:
        raise UnsupportedModelError(
            "The model gives different outputs for the same input in eval mode: dropout or other "
            "random noise stays on, or it keeps state between calls. Turn that off for eval()."
        )
    if gap <= tolerance.outputs:
        return
    if gap <= tolerance.outputs_at_most:
        # Kernels round differently at another batch size, but not beside another neighbour.
        twins = torch.stack([sandbox.run(probe[[row, row]])[row] for row in range(len(probe))])
        if _gap(together, twins) <= tolerance.outputs:
            return
    if first.branches:
        paths = [first.path, survey(sandbox, probe[1:], selected).path]
        if first.opaque_branches or paths != [survey(sandbox, probe, selected).path] * 2:
            return  # an `if` went another way; such models are run one example at a time
    raise _mixing_error()


class Reference:
    """Autograd's gradient of Σ weight × v·f over the probe, for engines to reproduce.

    The examples' weights differ, so an engine that credits the wrong example cannot pass.
    """

    def __init__(
        self, sandbox: Sandbox, probe: Batch, parts: Sequence[Part], rounding: float
    ) -> None:
        self.probe = probe
        self.tolerance = Tolerance.at(rounding).gradients
        replacements, slots = tapped_weights(sandbox, parts)
        with sandbox.weights(replacements):
            outputs = sandbox.run(probe)
            self.last_operation = read_graph(outputs).last_operation
            self.outputs = outputs.detach()
            self.direction = random_direction(outputs)
            self.weights = outputs.new_tensor([1.0, -2.0][: len(probe)])
            vectors = self.direction.vectors * self.weights[:, None, None, None]
            weighted = Directions(vectors, self.direction.layout)
            readings = pull(outputs, slots, weighted, 1, False)
        self.gradients = {
            part.position: _clean(reading[0])
            for part, reading in zip(parts, readings, strict=True)
            if reading is not None
        }
        self._norms = {position: float(g.norm()) for position, g in self.gradients.items()}
        # A gradient that is zero in theory, such as a key bias's, is nothing but rounding.
        typical = math.hypot(*self._norms.values()) / math.sqrt(sum(part.count for part in parts))
        self._floor = max(self.tolerance * typical / 20, 4 * rounding * max(typical, 0.1))

    def agrees(self, part: Part, block: Block | None) -> bool:
        """`block` is an engine's rows for `self.direction`; None stands for zero."""
        wanted = self.gradients.get(part.position)
        if block is None:
            return self._norms.get(part.position, 0) <= self._allowance(part)
        if isinstance(block, Factored):
            weighted = self.weights.to(block.inputs)[:, None] * block.inputs
            found = _clean(block.cotangents[:, 0].T @ weighted).flatten()
        else:
            rows = block.dense()[:, 0]
            found = _clean(self.weights.to(rows) @ rows)
        return float((found if wanted is None else found.sub_(wanted)).norm()) <= self._allowance(
            part
        )

    def agrees_along(
        self, parts: Sequence[Part], tangents: Sequence[Tensor], change: Tensor
    ) -> bool:
        """`change` (1, examples, ...) is forward mode's J t, for a (1, count) tangent per part."""
        rows = self.direction.project(change).flatten()
        gap = float(_clean(self.weights.to(rows) @ rows))
        for part, tangent in zip(parts, tangents, strict=True):
            if (gradient := self.gradients.get(part.position)) is not None:
                gap -= float(gradient @ tangent[0].to(gradient))
        return abs(gap) <= math.hypot(*map(self._allowance, parts))

    def _allowance(self, part: Part) -> float:
        return self.tolerance * self._norms.get(part.position, 0) + self._floor * part.count**0.5


def _clean(tensor: Tensor) -> Tensor:
    return widen(tensor.detach()).nan_to_num(0, 0, 0)


def random_direction(outputs: Tensor) -> Directions:
    layout = Layout(tuple(outputs.shape[1:]), TOGETHER)
    draws = np.random.default_rng(0).standard_normal((len(outputs), 1, 1, layout.width))
    return Directions(torch.from_numpy(draws).to(outputs.dtype).to(outputs.device), layout)


def _run_with_other_draws(sandbox: Sandbox, batch: Batch) -> Tensor:
    """Every run restores the generators, so a random model would repeat itself."""
    with torch.random.fork_rng([sandbox.device] if sandbox.device.type == "cuda" else []):
        for device in {CPU, sandbox.device}:
            torch.rand(1024, device=device)
        return sandbox.run(batch)


def _gap(first: Tensor, second: Tensor) -> float:
    """The largest difference, relative to the largest value."""
    if first.shape != second.shape:
        return math.inf
    first, second = (t.detach().to(CPU).double().nan_to_num(0, 0, 0) for t in (first, second))
    return float((first - second).abs().max() / first.abs().max().clamp(min=1e-300))


def _mixing_error() -> UnsupportedModelError:
    return UnsupportedModelError(
        "The model mixes examples: its output for one changes with the other examples, so it has "
        "no per-example Jacobian. Look for attention across the batch or a recurrent layer without "
        "batch_first=True, BatchNorm without running statistics, or a sum over axis 0."
    )
