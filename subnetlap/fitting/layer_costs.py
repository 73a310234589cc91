"""What Kronecker factors would cost for each layer of a model, from a look at two examples."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from ..data.batches import Batch
from ..jacobians.differentiator import Session
from ..jacobians.engines.layerwise import Recording
from ..jacobians.engines.padding import may_mask
from ..jacobians.guards.attribution import AttributionGuard
from ..jacobians.guards.independence import pick_probe
from ..jacobians.outer import LayerUse, leading_form
from ..select.structural import observed_order
from ..structures.kron.sizes import FactorSize, block_size, side_sizes
from ..subnet import TensorPart


@dataclass(frozen=True)
class LayerCost:
    """Of one module's tensors. Work is in multiply-adds for one example."""

    parts: Sequence[TensorPart]
    forward: int = 0  # of the layer itself; a backward pass through it takes as many
    inputs: int = 0  # to sum its input factor
    cotangents: int = 0  # to sum the other one, for each direction
    bytes: int = 0
    is_slow: bool = False  # the layer-wise engine cannot take it, so it needs passes of its own


def layer_costs(session: Session, batch: Batch) -> tuple[list[LayerCost], bool]:
    """The modules that the pass uses, from the output backwards; and whether it may mask."""
    probe = pick_probe(batch)[0][: 1 if session.profile(batch).branches else 2]
    probe = probe.to(session.sandbox.device)
    uses: defaultdict[int, list[LayerUse]] = defaultdict(list)
    whole: defaultdict[int, int] = defaultdict(int)
    if batch.is_whole:
        typical, slow = session.whole.layer_uses(batch)
        uses, masks = uses | typical, True
    else:
        outlines = session.profile(batch).outlines
        recording = Recording(session.sandbox, probe, session.parts, by_layer=True, single=outlines)
        slow = recording.uncovered | (AttributionGuard().check(recording) if len(probe) > 1 else {})
        masks = may_mask(recording.outputs)
        for use in recording.uses:
            uses[use.part.position] += [use.reducer.layer] if use.reducer.layer else []
        # A weight that is normalised, say, has its whole gradient formed for each direction.
        for feed in recording.feeds:
            largest = max((use.part for use in feed.uses), key=lambda p: p.size)
            whole[largest.position] += feed.reducer.work
    # A layer costs a backward pass down to its first use.
    order = [*observed_order(session.sandbox, probe), *uses]
    first = {position: rank for rank, position in reversed(list(enumerate(order)))}
    modules: defaultdict[str, list[TensorPart]] = defaultdict(list)
    used = (part for part in session.parts if part.position in uses or part.position in slow)
    for part in sorted(used, key=lambda part: first.get(part.position, -1)):
        modules[part.module or part.name].append(part)
    steps = _steps(probe)
    costs = [
        _cost(
            parts,
            [uses[p.position] for p in parts],
            [p for p in parts if p.position in slow],
            steps,
            sum(whole[p.position] for p in parts if p.position not in slow),
        )
        for parts in modules.values()
    ]
    return costs[::-1], masks


def _cost(
    parts: Sequence[TensorPart],
    uses: Sequence[Sequence[LayerUse]],
    slow: Sequence[TensorPart],
    steps: int,
    whole_gradients: int,
) -> LayerCost:
    forward, inputs, cotangents, size = whole_gradients, 0, whole_gradients, 0
    for own in filter(None, uses):
        form, positions = leading_form(own), sum(use.positions for use in own)
        left, right = side_sizes(form.outputs, form.inputs)
        if all(use.is_lookup for use in own):
            right = FactorSize("diagonal", form.inputs, 1)
        multiplied = sum(use.positions for use in own if not use.is_lookup)
        forward += multiplied * form.groups * form.outputs * form.inputs
        inputs += positions * form.groups * _work(right)
        cotangents += positions * form.groups * _work(left)
        size += form.groups * (left.bytes + right.bytes)
    unseen = (part for part, own in zip(parts, uses, strict=True) if part in slow and not own)
    forward += steps * sum(part.size for part in unseen if len(part.shape) > 1)
    size = size or block_size(sum(part.count for part in parts)).bytes
    return LayerCost(parts, forward, inputs, cotangents, size, bool(slow))


def _steps(batch: Batch) -> int:
    """A guess at how often a weight that no rule sees is applied: once a token, or once a pixel."""
    x = batch.tensors[0]
    if x.ndim > 3:
        return x.shape[2:].numel()
    return x.shape[1] if x.ndim == 3 or (x.ndim == 2 and not x.is_floating_point()) else 1


def likely_bytes(shape: Sequence[int]) -> int:
    """Of the factors of a tensor whose use is not known."""
    size = math.prod(shape)
    sides = side_sizes(shape[0], size // shape[0]) if shape[1:] and size else [block_size(size)]
    return sum(side.bytes for side in sides)


def _work(factor: FactorSize) -> int:
    """To add one vector: a triangle, or two products with a sketch."""
    return factor.order * factor.columns * (1 if factor.kind == "whole" else 4) // 2
