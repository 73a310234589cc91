"""What `fit` takes when it is given no subnet: the weights, the structure and the curvature."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ..data.batches import Batch
from ..jacobians.differentiator import Differentiator
from ..model.calling import ModelCall
from ..posterior.curvature import CurvatureSpec
from ..select.structural import trainable_positions
from ..structures.registry import STRUCTURES
from ..subnet import Subnet, is_plain_float, of_tensors
from .layer_costs import LayerCost, layer_costs, likely_bytes

_EXACT_WEIGHTS = 3000
_MANY_DIRECTIONS = 20  # backward passes for one example's exact GGN
_FORWARD_PASSES = 6  # that a fit may cost
_CHEAP_WORK = 10**9  # multiply-adds for one example, which any fit may take
_DRAWN_WEIGHTS = 2**23
_CHEAP_BYTES = 2**27  # of factors; a model more than twice as large may have half its own size


@dataclass(frozen=True, eq=False)
class Choice:
    subnet: Subnet
    structure: str
    curvature: str
    reasons: tuple[str, ...]


def choose_defaults(
    call: ModelCall,
    batch: Batch,
    spec: CurvatureSpec,
    structure: str,
    curvature: str | None,
    memory_limit: int,
) -> Choice:
    """A `structure` other than "auto", and a `curvature`, are the user's, and are kept."""
    model, weights = call.model, list(call.model.parameters())
    floats = [i for i, weight in enumerate(weights) if is_plain_float(weight)]
    trainable = [position for position in trainable_positions(model) if position in floats]
    candidates = of_tensors(model, trainable or floats or range(len(weights)))
    which = "trainable weights" if 0 < len(trainable) < len(floats) else "weights"
    is_small = len(candidates) <= _EXACT_WEIGHTS
    in_layers = not is_small if structure == "auto" else STRUCTURES[structure].by_layer
    everything = of_tensors(model, floats)
    with Differentiator(call, everything, "auto", memory_limit, by_layer=True).open() as session:
        spec, layout = spec.for_outputs(session.output_shape(batch), batch.targets)
        costs, masks = layer_costs(session, batch) if in_layers else ([], False)

    reasons, directions = [], layout.positions * spec.likelihood.rank(layout.width)
    if curvature is None:
        cheap = is_small and directions * _EXACT_WEIGHTS * len(candidates) <= _CHEAP_WORK
        curvature = "ggn" if directions <= _MANY_DIRECTIONS or cheap else "mc"
        if curvature == "mc":
            reasons.append(
                f'curvature="mc", as the exact GGN would take {directions:,} backward passes for '
                "each example"
            )
    directions = {"ggn": directions, "mc": spec.mc_samples, "ef": 1}[curvature]
    wanted = set(trainable or floats)
    if not any(part.position in wanted for cost in costs for part in cost.parts):
        why = f"that is exact, and cheap up to {_EXACT_WEIGHTS:,}"
        why = why if structure == "auto" and is_small else "no subnet was given"
        first = f"all {len(candidates):,} {which}, as {why}"
        return Choice(candidates, "kron" if in_layers else structure, curvature, (first, *reasons))

    most_bytes = max(_CHEAP_BYTES, sum(w.numel() * w.element_size() for w in weights) // 2)
    if spec.likelihood.link.needs_draws(layout):
        wanted = _drawable(costs, wanted, reasons)
    taken, limits, size = _affordable(costs, wanted, directions, masks, most_bytes)
    # Other examples may take other branches, or go to other experts.
    seen = {part.position for cost in costs for part in cost.parts}
    unseen = [position for position in wanted - seen if weights[position].numel()]
    if not limits and size + sum(likely_bytes(weights[p].shape) for p in unseen) <= most_bytes:
        taken += unseen
    elif unseen:
        limits.append(f"to leave out {len(unseen):,} tensors that the first examples did not use")
    subnet = of_tensors(model, sorted(taken))
    first = f"whole layers with {len(subnet):,} of the {len(candidates):,} {which}"
    if structure == "auto":
        first += f", as more than {_EXACT_WEIGHTS:,} are too many to take exactly"
    return Choice(subnet, "kron", curvature, (first, *limits, *reasons))


def _drawable(costs: Sequence[LayerCost], wanted: set[int], reasons: list[str]) -> set[int]:
    """From the output back, as many as a prediction can keep its draws of. It adds the reason."""
    sizes = [sum(part.count for part in cost.parts if part.position in wanted) for cost in costs]
    if sum(sizes) <= _DRAWN_WEIGHTS:
        return wanted
    most = max(_DRAWN_WEIGHTS, min(size for size in sizes if size))
    room, kept = most, set()
    for cost, size in zip(costs, sizes, strict=True):
        if size > most:  # such as the vocabulary's own layer
            continue
        if (room := room - size) < 0:
            break
        kept |= {part.position for part in cost.parts}
    reasons.append(f"at most {most:,} weights, as predictions over this vocabulary draw them all")
    return wanted & kept


def _affordable(
    costs: Sequence[LayerCost],
    wanted: Collection[int],
    directions: int,
    masks: bool,
    most_bytes: int,
) -> tuple[list[int], list[str], int]:
    """The tensors' positions, what held the others back, and bytes. One layer is always taken."""
    forward = sum(cost.forward for cost in costs)
    most_work = max(_CHEAP_WORK, _FORWARD_PASSES * forward)
    # A model that masks takes one more backward pass, to find its padding.
    work, size, passes = forward, 0, directions + masks
    slow_work = 2 * forward * (1 + directions)  # unbatched, and paid once for all such layers
    taken: list[int] = []
    skipped: list[str] = []
    limits: list[str] = []
    for cost in costs:
        own = [part for part in cost.parts if part.position in wanted]
        if own and cost.is_slow and taken and work + slow_work > most_work:
            skipped.append(own[0].module or own[0].name)
        elif own:
            work += cost.inputs + directions * cost.cotangents + slow_work * cost.is_slow
            size, slow_work = size + cost.bytes, 0 if cost.is_slow else slow_work
            if taken and (work > most_work or size > most_bytes):
                limit = (
                    f"the factors would pass {most_bytes / 1e6:,.0f} MB"
                    if size > most_bytes
                    else f"the fit would cost over {most_work // max(forward, 1)} forward passes"
                )
                limits.append(f"layers from the output back; with {own[0].name}, {limit}")
                break
            taken += [part.position for part in own]
        work += passes * cost.forward
    if skipped:
        names = ", ".join(skipped[:3]) + (f" and {len(skipped) - 3} more" if skipped[3:] else "")
        limits.append(f"to leave out {names}, which would need passes of their own")
    return taken, limits, size
