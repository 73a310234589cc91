"""The rule for embedding tables."""

from torch import Tensor

from ....support.devices import widen
from ...outer import LayerUse, MatrixForm
from .reducer import LayerCall, NoRule, Reducer, take


def embedding_weight(call: LayerCall) -> Reducer:
    """The rule for `F.embedding`'s table. A token's row gets the cotangents of its positions."""
    if call.arguments.get("scale_grad_by_freq") or call.arguments.get("max_norm") is not None:
        raise NoRule("its Embedding has scale_grad_by_freq or max_norm")
    call.require_examples(call.output, 1)
    if call.wants_layer:
        return lookup_layer(call)
    part = call.part
    vocabulary, width = part.shape
    tokens = call.arguments["input"].reshape(call.examples, -1, 1).long()
    padding = call.arguments.get("padding_idx")
    if padding is not None:
        tokens = tokens.masked_fill(tokens == padding % vocabulary, vocabulary)  # a spare row

    if part.count * tokens.shape[1] <= part.size:
        words, features = call.coordinates()
        hits = tokens == words

        def gather_first(cotangent: Tensor) -> Tensor:
            return (take(call.per_example(cotangent, 1), features) * hits).sum(dim=1)

        return Reducer(gather_first, held=hits.numel(), scratch=2 * hits.numel())

    index = tokens.clone().expand(-1, -1, width)

    def scatter_first(cotangent: Tensor) -> Tensor:
        delta = call.per_example(cotangent, 1)
        table = delta.new_zeros(call.examples, vocabulary + 1, width).scatter_add_(1, index, delta)
        return part.pick(table.flatten(1)[:, : part.size])

    return Reducer(scatter_first, scratch=call.examples * part.size)


def lookup_layer(call: LayerCall) -> Reducer:
    """A whole table's rows as outer products, whose inputs are the tokens."""
    vocabulary, width = call.part.shape
    padding = call.arguments.get("padding_idx")
    tokens = call.arguments["input"].reshape(call.examples, 1, -1).long().clone()

    def by_position(delta: Tensor) -> Tensor:
        delta = widen(delta).reshape(len(delta), *tokens.shape, width)
        return delta if padding is None else delta * (tokens != padding % vocabulary).unsqueeze(3)

    form = MatrixForm(call.part.shape, inputs_first=True)
    use = LayerUse(form, tokens.shape[2], lambda rows, _: tokens[rows], by_position, is_lookup=True)
    return Reducer.of_layer(use, tokens.numel())
