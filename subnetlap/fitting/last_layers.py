"""Which layers give a model's outputs, found by watching it run on two examples.

Tensors go by their positions in `model.parameters()`.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from torch import Tensor

from ..activations.products import Product, showing_products
from ..data.batches import Batch
from ..model.calling import ModelCall
from ..model.pairs import singles
from ..model.sandbox import Sandbox, sandboxed
from ..prediction.closed_form.checking import checked_pass, reaching
from ..prediction.closed_form.tail import NotLastLayer
from ..select.structural import observed_order
from ..subnet import is_plain_float

_TRIED_LAYERS = 3  # from the output back, as a table of offsets may be added after the last


@dataclass(frozen=True)
class LastLayers:
    """The last layer of a model, or of each of its heads."""

    positions: frozenset[int]  # empty if no wanted tensor reaches the outputs
    has_closed_form: bool  # for every head
    follows_adapters: bool  # whether the wanted tensors lie among more that are frozen


def find_last_layers(call: ModelCall, batch: Batch, wanted: Collection[int]) -> LastLayers:
    """Look among the `wanted` tensors. Those that no output depends on never count."""
    views = call.output.views() or [call.output]
    batch = batch[:2]
    if call.output.pairs:
        views = views[1:]
        batch = singles(batch)[0]
    heads = []
    for view in views:
        with sandboxed(call.for_view(view)) as sandbox:
            heads.append(_of_one_output(sandbox, batch.to(sandbox.device), wanted))
    return LastLayers(
        positions=frozenset().union(*(head.positions for head in heads)),
        has_closed_form=all(head.has_closed_form for head in heads),
        follows_adapters=any(head.follows_adapters for head in heads),
    )


def forward_work(call: ModelCall, batch: Batch) -> int:
    """The multiply-adds of the model's Linear layers and convolutions, for the first example."""
    work = 0

    def count(product: Product, result: object) -> None:
        nonlocal work
        if isinstance(result, Tensor):
            work += result.numel() * product.form.inputs

    with sandboxed(call) as sandbox:
        sandbox.run(batch[:1].to(sandbox.device), showing_products(count))
    return work


def _of_one_output(sandbox: Sandbox, batch: Batch, wanted: Collection[int]) -> LastLayers:
    """The last layer that has a closed form; or else the last with a matrix, and all after it."""
    order = observed_order(sandbox, batch)
    last_use = {position: turn for turn, position in enumerate(order)}
    floats = [position for position in wanted if is_plain_float(sandbox.constants[position])]
    reached = sorted(reaching(sandbox, batch, floats), key=lambda at: (last_use.get(at, -1), at))
    matrices = [position for position in reached if sandbox.constants[position].ndim > 1]
    layers = [_layer_of(matrix, reached, sandbox) for matrix in matrices[::-1][:_TRIED_LAYERS]]
    closed = next((layer for layer in layers if _has_closed_form(sandbox, batch, layer)), None)
    if closed is not None:
        layer = closed
    elif matrices:
        layer = {*layers[0], *reached[reached.index(matrices[-1]) :]}
    else:
        layer = set(reached)
    follows_adapters = _are_adapters(order, set(reached) - layer, wanted, sandbox.constants)
    return LastLayers(frozenset(layer), closed is not None, follows_adapters)


def _layer_of(matrix: int, reached: Sequence[int], sandbox: Sandbox) -> set[int]:
    """A matrix, with its module's vectors that are used just before or after it, as a bias is."""
    modules = [name.rpartition(".")[0] for name, _ in sandbox.model.named_parameters()]
    turn = reached.index(matrix)
    beside = reached[max(turn - 1, 0) : turn + 2]
    vectors = [at for at in beside if sandbox.constants[at].ndim == 1]
    return {matrix, *[at for at in vectors if modules[at] == modules[matrix]][-1:]}


def _has_closed_form(sandbox: Sandbox, batch: Batch, layer: Collection[int]) -> bool:
    try:
        checked_pass(sandbox, batch, sorted(layer))
    except NotLastLayer:
        return False
    return True


def _are_adapters(
    order: Sequence[int], inner: Collection[int], wanted: Collection[int], weights: Sequence[Tensor]
) -> bool:
    """Whether frozen layers follow some of the `inner` tensors, and outweigh them all.

    That tells adapters from a model whose top layers train, or which has a few frozen ones.
    """
    first = next((turn for turn, position in enumerate(order) if position in inner), len(order))
    frozen = {position for position in order if position not in wanted}
    if not any(position in frozen and weights[position].ndim > 1 for position in order[first:]):
        return False
    return sum(weights[at].numel() for at in inner) < sum(weights[at].numel() for at in frozen)
