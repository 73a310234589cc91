"""Choosing the layers to watch, from a look at a few examples.

An example's novelty must not change with its batch or its padding. So a layer is watched only if
its rows follow the examples when their order changes, and pooled only if any padding is known.
"""

from collections import Counter
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..data.batches import Batch
from ..data.padding import has_decoder_inputs
from ..jacobians.differentiator import Session
from ..model.layout import OutputLayout
from ..support.devices import is_out_of_memory, widen
from .products import Product, showing_products
from .watched import WatchedLayer, WatchedLayers
from .watcher import token_count

_MOST_LAYERS = 12
_SUMMARY_WIDTH = 128
_EMBEDDING_WIDTH = 256
_EXAMPLES = 2
_EXAMPLES_OF_HIDDEN_LENGTHS = 16  # so that a model which sorts them by length is seen to
_BESIDE_TOKENS = ("attention_mask", "token_type_ids", "position_ids")


class _Padding(Enum):
    """What a call's inputs say of its padding."""

    NONE = auto()  # real numbers in tables or images
    MASKED = auto()  # one sequence, with its mask
    UNLIKELY = auto()  # one sequence of real numbers, whose zeros a model may take for padding
    HIDDEN = auto()  # tokens without a mask, lengths, other masks, or several sequences


class _Call(NamedTuple):
    """What one pass showed of a layer's input."""

    position: int  # of the weight
    is_convolution: bool
    shape: torch.Size  # with the channels last
    marks: Tensor  # one number for each of its vectors, in order


def choose_layers(session: Session, batch: Batch, layout: OutputLayout) -> WatchedLayers | None:
    """Pick up to twelve layers at even steps, ending with the last; None if none can be watched."""
    batch = batch.map(Tensor.detach)
    if batch.is_whole:
        layers = _of_whole_batch(session, batch)
    else:
        layers = _of_examples(session, batch, layout)
    if not layers:
        return None
    steps = np.linspace(len(layers) - 1, 0, min(len(layers), _MOST_LAYERS)).round()
    layers = [layers[int(step)] for step in reversed(steps)]
    return WatchedLayers(
        tuple(layers),
        summary_width=min(_SUMMARY_WIDTH, max(layer.width for layer in layers)),
        embedding_width=min(_EMBEDDING_WIDTH, layers[-1].width),
    )


def _of_whole_batch(session: Session, batch: Batch) -> list[WatchedLayer]:
    """The layers with a row for each row of the output, such as a graph's nodes."""
    calls = _survey(session, batch.with_every_row())
    return [_by_row(call) for call in calls if call.shape[:-1] == (batch.output_rows,)]


def _of_examples(session: Session, batch: Batch, layout: OutputLayout) -> list[WatchedLayer]:
    padding = _padding_of(batch)
    calls, examples = _calls_of_some_examples(session, batch, padding)
    tokens = token_count(layout)
    by_token = [call for call in calls if _has_tokens(call, examples * tokens, layout)]
    if tokens > 1 and by_token and by_token[-1] is calls[-1]:
        if has_decoder_inputs(batch.named_inputs()):  # the encoder may be as long by chance
            by_token = by_token[-1:]
        return [_by_row(call) for call in by_token]
    layers = []
    for call in calls:
        if call.shape[:-1] == (examples,):
            layers.append(_by_row(call))
        elif call.shape[0] == examples and _can_be_pooled(call, padding, batch):
            layers.append(_pooled(call))
    if not layers and any(tensor.ndim > 3 for tensor in batch.tensors):
        # Images beside other inputs, as with a time step, are taken to have no padding.
        layers = [_pooled(call) for call in calls if call.is_convolution]
    return layers


def _has_tokens(call: _Call, count: int, layout: OutputLayout) -> bool:
    """Whether a layer has a vector for each of the outputs' `count` tokens."""
    return len(call.marks) == count and (layout.axis is not None or not call.is_convolution)


def _pooled(call: _Call) -> WatchedLayer:
    width = call.shape[-1] * (2 if call.is_convolution else 1)
    return WatchedLayer(call.position, width, is_pooled=True)


def _by_row(call: _Call) -> WatchedLayer:
    return WatchedLayer(call.position, call.shape[-1], is_pooled=False)


def _can_be_pooled(call: _Call, padding: _Padding, batch: Batch) -> bool:
    if padding is _Padding.MASKED:
        assert batch.real is not None
        return call.shape[1:-1] == batch.real.shape[1:]
    if padding is _Padding.UNLIKELY:
        return call.is_convolution
    return padding is _Padding.NONE


def _padding_of(batch: Batch) -> _Padding:
    inputs = batch.named_inputs()
    tensors = batch.tensors
    if batch.lists:
        return _Padding.HIDDEN
    if batch.real is not None:
        beside = [inputs.get(name) for name in _BESIDE_TOKENS]
        sequences = [x for x in tensors if x.ndim > 1 and not any(x is other for other in beside)]
        return _Padding.MASKED if len(sequences) == 1 else _Padding.HIDDEN
    has_mask = any("mask" in name and value is not None for name, value in inputs.items())
    if has_mask or not all(x.is_floating_point() for x in tensors):
        return _Padding.HIDDEN
    if not any(x.ndim == 3 for x in tensors):
        return _Padding.NONE
    return _Padding.UNLIKELY if len(tensors) == 1 else _Padding.HIDDEN


def _calls_of_some_examples(
    session: Session, batch: Batch, padding: _Padding
) -> tuple[list[_Call], int]:
    """The calls that follow the examples, and for how many examples; fewer if memory runs out."""
    most = _EXAMPLES if padding in (_Padding.NONE, _Padding.MASKED) else _EXAMPLES_OF_HIDDEN_LENGTHS
    count = 1 if session.profile(batch).branches else min(most, len(batch))
    while count:
        try:
            return _calls_that_follow_examples(session, batch, count), count
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        count //= 2
    return [], 1


def _calls_that_follow_examples(session: Session, batch: Batch, count: int) -> list[_Call]:
    """The calls whose rows are the examples' own and in their order, for `count` examples."""
    probe = batch[np.linspace(0, len(batch) - 1, count).astype(int).tolist()]
    order = [*reversed(range(count)), 0]  # with one more, so that no other axis keeps up by chance
    reordered = {call.position: call for call in _survey(session, probe[order])}
    tolerance = max(1e-3, 32 * session.profile(batch).rounding)

    calls = []
    verdicts = []
    for call in _survey(session, probe):
        other = reordered.get(call.position)
        if other is None or len(call.marks) % count or not len(call.marks):
            continue
        marks = call.marks.view(count, -1)
        expected = torch.cat([marks.flip(0), marks[:1]]).flatten()
        if other.marks.shape == expected.shape:
            calls.append(call)
            verdicts.append((other.marks - expected).abs().max() <= tolerance * marks.abs().max())
    follows = torch.stack(verdicts).tolist() if verdicts else []
    return [call for call, verdict in zip(calls, follows, strict=True) if verdict]


def _survey(session: Session, batch: Batch) -> list[_Call]:
    """The layers that one pass calls once, in order. Of those that share an input, the last."""
    positions = {id(weight): at for at, weight in enumerate(session.sandbox.constants)}
    calls: list[_Call] = []
    inputs: list[Tensor] = []  # kept, so that no other takes the identity of one

    def see(product: Product, _: object) -> None:
        if id(product.weight) not in positions or product.inputs.ndim < 2:
            return
        vectors = widen(product.inputs.detach())
        if product.is_convolution:
            vectors = vectors.movedim(1, -1)
        ramp = torch.arange(vectors.shape[-1], dtype=vectors.dtype, device=vectors.device).cos()
        marks = (vectors @ ramp).flatten().nan_to_num(0, 0, 0).to(session.device)
        position = positions[id(product.weight)]
        calls.append(_Call(position, product.is_convolution, vectors.shape, marks))
        inputs.append(product.inputs)

    restarts = session.sandbox.restarts
    session.sandbox.run(batch.to(session.device), showing_products(see))
    if session.sandbox.restarts != restarts:  # some layers were seen twice
        return _survey(session, batch)
    counts = Counter(call.position for call in calls)
    last_reader = {id(tensor): index for index, tensor in enumerate(inputs)}
    chosen = [calls[index] for index in sorted(last_reader.values())]
    return [call for call in chosen if counts[call.position] == 1]
