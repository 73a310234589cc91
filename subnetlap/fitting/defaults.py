"""What `fit` takes when it is given no subnet: the weights, the structure and the curvature.

A small model is taken whole and exactly. A larger one gets Kronecker factors, for as many layers
from the output back as `_affordable` allows. Tensors go by their positions in `model.parameters()`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from ..data.batches import Batch, check_finite
from ..jacobians.differentiator import Differentiator
from ..posterior.linearisation import Linearisation, linearise
from ..select.structural import trainable_positions
from ..structures.registry import STRUCTURES
from ..subnet import Subnet, is_plain_float, of_tensors
from .arguments import FitArguments
from .layer_costs import LayerCost, ModelCosts, likely_bytes, measure_costs

_EXACT_WEIGHTS = 3000
_MANY_DIRECTIONS = 20  # backward passes for one example's exact GGN
_FORWARD_PASSES = 6  # that a fit may cost
_CHEAP_WORK = 10**9  # multiply-adds for one example, which any fit may take
_DRAWN_WEIGHTS = 2**23
_CHEAP_BYTES = 2**27  # of factors; a model more than twice as large may have half its own size


@dataclass(frozen=True, eq=False)
class Choice:
    """What a fit will use, with the reasons for what the user left open, as phrases to print."""

    subnet: Subnet
    structure: str
    curvature: str
    reasons: tuple[str, ...]


def choose_defaults(arguments: FitArguments, batch: Batch) -> Choice:
    """Choose from the data's first batch. A structure or curvature that was given stays."""
    check_finite(batch)
    model = arguments.call.model
    weights = list(model.parameters())
    floats = [position for position, weight in enumerate(weights) if is_plain_float(weight)]
    trainable = [position for position in trainable_positions(model) if position in floats]
    wanted = set(trainable or floats)
    candidates = of_tensors(model, trainable or floats or range(len(weights)))
    noun = "trainable weights" if 0 < len(trainable) < len(floats) else "weights"

    structure = arguments.structure
    if structure == "auto" and len(candidates) > _EXACT_WEIGHTS:
        structure = "kron"
    costs = ModelCosts(layers=[], may_mask=False)
    limit = arguments.stream.memory_limit
    whole = Differentiator(arguments.call, of_tensors(model, floats), "auto", limit, by_layer=True)
    with whole.open() as session:
        group = linearise(session, arguments.spec, batch)
        if structure != "auto" and STRUCTURES[structure].by_layer:
            costs = measure_costs(session, batch)
    curvature, directions, reasons = _curvature(arguments.curvature, group, len(candidates))

    if not wanted & costs.positions:
        why = "no subnet was given"
        if structure == "auto":
            why = f"that is exact, and cheap up to {_EXACT_WEIGHTS:,}"
        summary = f"all {len(candidates):,} {noun}, as {why}"
        return Choice(candidates, structure, curvature, (summary, *reasons))

    if group.likelihood.link.needs_draws(group.layout):
        wanted, limits = _drawable(costs.layers, wanted)
        reasons += limits
    taken, limits = _affordable(costs, wanted, directions, weights)
    subnet = of_tensors(model, sorted(taken))
    summary = f"whole layers with {len(subnet):,} of the {len(candidates):,} {noun}"
    if arguments.structure == "auto":
        summary += f", as more than {_EXACT_WEIGHTS:,} are too many to take exactly"
    return Choice(subnet, structure, curvature, (summary, *limits, *reasons))


def _curvature(asked: str, group: Linearisation, size: int) -> tuple[str, int, list[str]]:
    """The kind of curvature for `size` weights, its backward passes an example, and any reason."""
    exact = group.layout.positions * group.likelihood.rank(group.layout.width)
    directions = {"ggn": exact, "mc": group.spec.mc_samples, "ef": 1}
    if asked != "auto":
        return asked, directions[asked], []
    is_cheap = size <= _EXACT_WEIGHTS and exact * _EXACT_WEIGHTS * size <= _CHEAP_WORK
    if exact <= _MANY_DIRECTIONS or is_cheap:
        return "ggn", exact, []
    why = f'curvature="mc", as the exact GGN would take {exact:,} backward passes for each example'
    return "mc", directions["mc"], [why]


def _drawable(layers: Sequence[LayerCost], wanted: set[int]) -> tuple[set[int], list[str]]:
    """From the output back, the tensors that a prediction can keep its draws of; and any reason."""
    sizes = [sum(part.count for part in layer.parts if part.position in wanted) for layer in layers]
    if sum(sizes) <= _DRAWN_WEIGHTS:
        return wanted, []
    most = max(_DRAWN_WEIGHTS, min(size for size in sizes if size))
    total = 0
    kept = set()
    for layer, size in zip(layers, sizes, strict=True):
        if size > most:  # such as the vocabulary's own layer
            continue
        total += size
        if total > most:
            break
        kept |= {part.position for part in layer.parts}
    why = f"at most {most:,} weights, as predictions over this vocabulary draw them all"
    return wanted & kept, [why]


def _affordable(
    costs: ModelCosts, wanted: set[int], directions: int, weights: Sequence[Tensor]
) -> tuple[list[int], list[str]]:
    """From the output back, the tensors that a fit can afford; and what held the others back.

    One layer is always taken. Work is in multiply-adds for one example.
    """
    forward = sum(layer.forward for layer in costs.layers)
    most_work = max(_CHEAP_WORK, _FORWARD_PASSES * forward)
    most_bytes = max(_CHEAP_BYTES, sum(w.numel() * w.element_size() for w in weights) // 2)
    backward_passes = directions + costs.may_mask
    slow_work = 2 * forward * (1 + directions)  # unbatched, and paid once for all slow layers
    work = forward
    size = 0
    taken: list[int] = []
    skipped: list[str] = []
    limits: list[str] = []
    for layer in costs.layers:
        parts = [part for part in layer.parts if part.position in wanted]
        if parts and layer.is_slow and taken and work + slow_work > most_work:
            skipped.append(parts[0].module or parts[0].name)
        elif parts:
            work += layer.inputs + directions * layer.cotangents
            size += layer.bytes
            if layer.is_slow:
                work += slow_work
                slow_work = 0
            if taken and (work > most_work or size > most_bytes):
                why = f"the fit would cost over {most_work // max(forward, 1)} forward passes"
                if size > most_bytes:
                    why = f"the factors would pass {most_bytes / 1e6:,.0f} MB"
                limits.append(f"layers from the output back; with {parts[0].name}, {why}")
                break
            taken += [part.position for part in parts]
        work += backward_passes * layer.forward  # to reach the layers before this one
    if skipped:
        names = ", ".join(skipped[:3]) + (f" and {len(skipped) - 3} more" if skipped[3:] else "")
        limits.append(f"to leave out {names}, which would need passes of their own")

    # Other examples may take other branches, or go to other experts.
    unseen = [position for position in wanted - costs.positions if weights[position].numel()]
    if not limits and size + sum(likely_bytes(weights[p].shape) for p in unseen) <= most_bytes:
        taken += unseen
    elif unseen:
        limits.append(f"to leave out {len(unseen):,} tensors that the first examples did not use")
    return taken, limits
