"""How many whole layers a fit can afford, from the output back.

Tensors go by their positions in `model.parameters()`, and work is in multiply-adds for one example.
"""

from collections.abc import Sequence

from torch import Tensor

from ..errors import in_brief
from .layer_costs import LayerCost, ModelCosts, likely_bytes

_FIT_PASSES = 6  # forward passes that a fit may cost
_CHEAP_FIT = 10**9  # which any fit may take
_PREDICTION_PASSES = 12  # that a prediction may cost, or a calibration
_CHEAP_PREDICTION = 2 * 10**8
_CHEAP_BYTES = 2**27  # of factors; a model more than twice as large may have half its own size
_DRAWN_WEIGHTS = 2**23


def most_prediction_work(forward: int) -> int:
    """What a prediction may take, for a model whose `forward` pass takes so much."""
    return max(_CHEAP_PREDICTION, _PREDICTION_PASSES * forward)


def drawable(layers: Sequence[LayerCost], wanted: set[int]) -> tuple[set[int], list[str]]:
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


def affordable(
    costs: ModelCosts, wanted: set[int], weights: Sequence[Tensor], directions: int, outputs: int
) -> tuple[list[int], list[str]]:
    """From the output back, the tensors that are affordable; and what held the others back.

    A fit takes a backward pass for each of the `directions`, and a prediction one for each of the
    `outputs`, which are 0 to leave predictions out of account. One layer is always taken.
    """
    forward = costs.forward
    most_work = max(_CHEAP_FIT, _FIT_PASSES * forward)
    most_bytes = max(_CHEAP_BYTES, sum(w.numel() * w.element_size() for w in weights) // 2)
    backward_passes = directions + costs.may_mask
    slow_passes = 2 * forward  # unbatched, and paid once for all slow layers
    work = forward
    output_work = 0  # of a prediction, for each output
    size = 0
    taken: list[int] = []
    skipped: list[str] = []
    limits: list[str] = []

    def excess(work: int, output_work: int) -> str:
        if size > most_bytes:
            return f"the factors would pass {most_bytes / 1e6:,.0f} MB"
        if work > most_work:
            return f"the fit would cost over {most_work // max(forward, 1)} forward passes"
        if outputs * output_work > most_prediction_work(forward):
            passes = most_prediction_work(forward) // max(forward, 1)
            return f"predicting {outputs:,} outputs would cost over {passes:,} forward passes"
        return ""

    for layer in costs.layers:
        parts = [part for part in layer.parts if part.position in wanted]
        slow = slow_passes if layer.is_slow else 0
        slow_work = slow * (1 + directions)
        if parts and layer.is_slow and taken and excess(work + slow_work, output_work + slow):
            skipped.append(parts[0].module or parts[0].name)
        elif parts:
            work += layer.inputs + directions * layer.cotangents + slow_work
            output_work += layer.variance + slow
            size += layer.bytes
            slow_passes -= slow
            why = excess(work, output_work)
            if taken and why:
                limits.append(f"layers from the output back; with {parts[0].name}, {why}")
                break
            taken += [part.position for part in parts]
        work += backward_passes * layer.forward  # to reach the layers before this one
        output_work += layer.forward
    if skipped:
        limits.append(f"to leave out {in_brief(skipped)}, which would need passes of their own")

    # Other examples may take other branches, or go to other experts.
    unseen = [position for position in wanted - costs.positions if weights[position].numel()]
    if not limits and size + sum(likely_bytes(weights[p].shape) for p in unseen) <= most_bytes:
        taken += unseen
    elif unseen:
        limits.append(f"to leave out {len(unseen):,} tensors that the first examples did not use")
    return taken, limits
