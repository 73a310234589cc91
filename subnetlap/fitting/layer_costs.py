"""What Kronecker factors would cost for each layer of a model, from a look at two examples."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ..data.batches import Batch
from ..jacobians.differentiator import Session
from ..jacobians.engines.layerwise import Recording
from ..jacobians.engines.padding import may_mask
from ..jacobians.guards.attribution import AttributionGuard
from ..jacobians.guards.independence import pick_pair
from ..jacobians.outer import LayerUse, leading_form
from ..select.structural import observed_order
from ..structures.kron.sizes import FactorSize, block_size, side_sizes
from ..subnet import TensorPart


@dataclass
class LayerCost:
    """What one module's tensors would cost. Work is in multiply-adds for one example."""

    parts: list[TensorPart] = field(default_factory=list)
    forward: int = 0  # the layer's own work; a backward pass through it takes as much
    inputs: int = 0  # the work of summing the factor of its inputs
    cotangents: int = 0  # and that of summing the other factor, for each direction
    variance: int = 0  # the work of one output's variance, once its cotangents are known
    bytes: int = 0  # of the factors
    is_slow: bool = False  # the layer-wise engine cannot take it, so it needs passes of its own

    def add_factors(self, uses: Sequence[LayerUse]) -> None:
        """Count the Kronecker factors of a weight that the pass has used in these ways."""
        form = leading_form(uses)
        left, right = side_sizes(form.outputs, form.inputs)
        if all(use.is_lookup for use in uses):
            right = FactorSize("diagonal", form.inputs, 1)
        vectors = form.groups * sum(use.positions for use in uses)
        products = form.groups * sum(use.positions for use in uses if not use.is_lookup)
        self.forward += products * form.outputs * form.inputs
        self.inputs += vectors * _work(right)
        self.cotangents += vectors * _work(left)
        self.variance += 2 * vectors * _work(left) + products * form.outputs * form.inputs
        self.bytes += form.groups * (left.bytes + right.bytes)


@dataclass(frozen=True)
class ModelCosts:
    """The costs of the modules that a pass uses, from the output backwards."""

    layers: Sequence[LayerCost]
    may_mask: bool  # if so, a fit takes one more backward pass, to find the padding
    row_sizes: Mapping[int, int]  # of the weights whose stored rows are an input and a cotangent

    @property
    def forward(self) -> int:
        """The work of the whole forward pass."""
        return sum(layer.forward for layer in self.layers)

    @property
    def positions(self) -> set[int]:
        """The positions in `model.parameters()` of the tensors that the pass used."""
        return {part.position for layer in self.layers for part in layer.parts}


def measure_costs(session: Session, batch: Batch) -> ModelCosts:
    """Run one or two of the batch's examples, and work out each of the session's layers' cost."""
    examples = 1 if session.profile(batch).branches else 2
    probe = pick_pair(batch)[0][:examples].to(session.device)
    # The work of forming a whole gradient for each direction, as for a weight that is normalised.
    gradient_work: defaultdict[int, int] = defaultdict(int)
    if batch.is_whole:
        uses, slow = session.whole.layer_uses(batch)
        masks = True
    else:
        outlines = session.profile(batch).outlines
        recording = Recording(
            session.sandbox, probe, session.parts, by_layer=True, outlines=outlines
        )
        slow = recording.uncovered | AttributionGuard().check(recording)
        masks = may_mask(recording.outputs)
        uses = {use.part.position: [] for use in recording.uses}
        for use in recording.uses:
            if use.reducer.layer:
                uses[use.part.position].append(use.reducer.layer)
        for derived in recording.derived_uses:
            largest = max((use.part for use in derived.uses), key=lambda part: part.size)
            gradient_work[largest.position] += derived.reducer.work

    # A layer costs a backward pass down to its first use.
    order = dict.fromkeys([*observed_order(session.sandbox, probe), *uses])
    first_use = {position: turn for turn, position in enumerate(order)}
    used = [part for part in session.parts if part.position in uses or part.position in slow]
    layers: defaultdict[str, LayerCost] = defaultdict(LayerCost)
    for part in sorted(used, key=lambda part: first_use.get(part.position, -1)):
        layer = layers[part.module or part.name]
        layer.parts.append(part)
        if part.position in slow:
            layer.is_slow = True
        else:
            layer.forward += gradient_work[part.position]
            layer.cotangents += gradient_work[part.position]
            layer.variance += gradient_work[part.position]
        if uses.get(part.position):
            layer.add_factors(uses[part.position])
        elif part.position in slow and len(part.shape) > 1:
            layer.forward += _likely_uses(probe) * part.size
    for layer in layers.values():
        layer.bytes = layer.bytes or block_size(sum(part.count for part in layer.parts)).bytes
    factored = [
        part for part in used if part.position not in slow and _is_flat(uses[part.position])
    ]
    row_sizes = {part.position: sum(part.shape) for part in factored}
    return ModelCosts(list(layers.values())[::-1], masks, row_sizes)


def _is_flat(uses: Sequence[LayerUse]) -> bool:
    """Whether these are the uses of a Linear layer that sees one vector for each example."""
    if len(uses) != 1 or uses[0].positions != 1 or uses[0].is_lookup:
        return False
    return len(uses[0].form.shape) == 2 and not uses[0].form.inputs_first


def likely_bytes(shape: Sequence[int]) -> int:
    """Guess the size of the factors of a tensor whose use is not known."""
    size = math.prod(shape)
    if len(shape) < 2 or not size:
        return block_size(size).bytes
    return sum(side.bytes for side in side_sizes(shape[0], size // shape[0]))


def _likely_uses(batch: Batch) -> int:
    """Guess how often a weight that no rule sees is applied: once a pixel, or once a token."""
    x = batch.tensors[0]
    if x.ndim > 3:
        return x.shape[2:].numel()
    is_sequence = x.ndim == 3 or (x.ndim == 2 and not x.is_floating_point())
    return x.shape[1] if is_sequence else 1


def _work(factor: FactorSize) -> int:
    """The work of adding one vector to a factor: a triangle, or two products with a sketch."""
    entries = factor.order * factor.columns
    return entries // 2 if factor.kind == "whole" else 2 * entries
