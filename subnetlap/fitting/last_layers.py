"""Which layers give a model's outputs, found by watching it run on two examples.

Tensors go by their positions in `model.parameters()`.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from torch import Tensor

from ..activations.products import name_of, product_of
from ..data.batches import Batch
from ..jacobians.guards.graph import leaves_behind
from ..model.calling import ModelCall
from ..model.interceptor import Args, Kwargs, TorchFunction
from ..model.pairs import singles
from ..model.sandbox import Sandbox, sandboxed
from ..prediction.closed_form.tail import NotLastLayer, Tail
from ..select.structural import observed_order
from ..subnet import is_plain_float

_TRIED_LAYERS = 3  # from the output back, as a table of offsets may be added after the last


@dataclass(frozen=True)
class LastLayers:
    """The last layer of a model, or of each of its heads."""

    positions: frozenset[int]  # empty if no wanted tensor reaches the outputs
    has_closed_form: bool  # for every head
    follows_adapters: bool  # whether the wanted tensors lie among more that are frozen
    forward_work: int  # of the model's products, in multiply-adds for one example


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
        forward_work=max(head.forward_work for head in heads),
    )


def _of_one_output(sandbox: Sandbox, batch: Batch, wanted: Collection[int]) -> LastLayers:
    """The last layer that has a closed form; or else the last with a matrix, and all after it."""
    order = observed_order(sandbox, batch)
    last_use = {position: turn for turn, position in enumerate(order)}
    reaching = sorted(_reaching(sandbox, batch, wanted), key=lambda at: last_use.get(at, -1))
    matrices = [position for position in reaching if sandbox.constants[position].ndim > 1]
    work = 0
    for matrix in matrices[::-1][:_TRIED_LAYERS]:
        layer = _layer_of(matrix, reaching, sandbox)
        has_closed_form, work = _trial(sandbox, batch, layer)
        if has_closed_form:
            break
    else:
        has_closed_form = False
        layer = set(reaching)
        if matrices:
            layer = _layer_of(matrices[-1], reaching, sandbox)
            layer.update(reaching[reaching.index(matrices[-1]) :])
    follows_adapters = _are_adapters(order, set(reaching) - layer, wanted, sandbox.constants)
    return LastLayers(frozenset(layer), has_closed_form, follows_adapters, work)


def _reaching(sandbox: Sandbox, batch: Batch, wanted: Collection[int]) -> list[int]:
    """The wanted tensors that the outputs have a derivative in."""
    leaves = {
        position: weight.detach().requires_grad_()
        for position, weight in enumerate(sandbox.constants)
        if position in wanted and is_plain_float(weight)
    }
    with sandbox.weights(leaves):
        reached = set(leaves_behind(sandbox.run(batch)))
    return [position for position, leaf in leaves.items() if id(leaf) in reached]


def _layer_of(matrix: int, reaching: Sequence[int], sandbox: Sandbox) -> set[int]:
    """A matrix, with its module's vectors that are used just before or after it, as a bias is."""
    modules = [name.rpartition(".")[0] for name, _ in sandbox.model.named_parameters()]
    turn = reaching.index(matrix)
    beside = reaching[max(turn - 1, 0) : turn + 2]
    vectors = [at for at in beside if sandbox.constants[at].ndim == 1]
    return {matrix, *[at for at in vectors if modules[at] == modules[matrix]][-1:]}


def _trial(sandbox: Sandbox, batch: Batch, layer: Collection[int]) -> tuple[bool, int]:
    """Whether the outputs have a closed form in the layer; and one example's multiply-adds."""
    tail = Tail([sandbox.constants[position] for position in sorted(layer)])
    work = 0

    def watch(func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
        nonlocal work
        result = func(*args, **kwargs)
        product = product_of(name_of(func), args, kwargs)
        if product is not None and isinstance(result, Tensor):
            work += result.numel() * product.form.inputs
        tail.see(name_of(func), args, kwargs, result, product)
        return result

    outputs = sandbox.run(batch, watch)
    try:
        tail.finish(outputs)
    except NotLastLayer:
        return False, work // len(batch)
    return True, work // len(batch)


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
