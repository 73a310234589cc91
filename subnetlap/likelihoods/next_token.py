"""A causal language model's next token, with labels as Hugging Face takes them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TypeGuard

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ..data.batches import Batch
from ..data.forms import were_split
from ..data.labelling import Labelling
from ..data.padding import has_decoder_inputs
from ..data.values import UserValue, has_items, is_sequence
from ..errors import SubnetlapError, warn
from ..model.calling import ModelCall
from ..model.layout import OutputLayout
from ..support.devices import CPU
from ..types import Array
from .categorical import SHIFTED_LABELS, CategoricalLikelihood, ClassLabels
from .labels import Labels, targets_of
from .links.base import Link
from .links.classes import SoftmaxLink

_EXACT_VOCABULARY = 512
_TELLING_LABELS = 8  # fewer may equal the following inputs by chance


@dataclass(frozen=True)
class NextTokenLikelihood(CategoricalLikelihood):
    """A softmax over the vocabulary at each position, which predicts the label after it."""

    format_version = 2

    @property
    def labels(self) -> Labels:
        return _NextLabels(self.weight, self.ignore_index)

    @property
    def link(self) -> Link:
        return SoftmaxLink(self.log_prob, most_exact_classes=_EXACT_VOCABULARY)

    def layout(
        self, shape: tuple[int, ...], targets: Tensor | None, class_dim: int | None
    ) -> OutputLayout:
        if len(shape) != 2:
            raise SubnetlapError(
                f'"next_token" needs logits shaped (batch, positions, vocabulary), but the model '
                f'gives {("batch", *shape)}. For one answer to each prompt, use "classification".'
            )
        if class_dim not in (None, 2, -1):
            raise SubnetlapError(
                '"next_token" needs the vocabulary on the last axis; leave out class_dim, and pass '
                "output=lambda logits: logits.transpose(1, 2)."
            )
        return super().layout(shape, None, 2)


class _NextLabels(ClassLabels):
    """Takes labels that line up with the input tokens, and moves each to the position before."""

    are_shifted = True

    def configure(self, call: ModelCall) -> ModelCall:
        return replace(call, labelling=_OwnLabels())

    def fold(self, batch: Batch, layout: OutputLayout) -> Tensor:
        labels = targets_of(batch)
        _, kwargs = batch.arguments()
        if has_decoder_inputs(kwargs):
            raise SubnetlapError(
                "An encoder-decoder's labels already line up with its logits, so they must not be "
                'shifted; use the likelihood "classification".'
            )
        tokens = kwargs.get("input_ids", batch.tensors[0])
        extra = layout.positions - labels.shape[-1]
        if _are_tokens(tokens) and labels.shape == tokens.shape and extra > 0:
            raise SubnetlapError(
                f"The model gives logits for {extra} more positions than it has tokens. If those "
                f"come first, as in prompt tuning, pass output=lambda out: out.logits[:, {extra}:]."
            )
        if labels.shape[1:] != (layout.positions,):
            raise SubnetlapError(
                f'"next_token" needs one label for each input token, shaped '
                f"{(len(labels), layout.positions)} and not shifted; got {tuple(labels.shape)}. "
                'For labels that you have shifted, use "classification".'
            )
        shifted = kwargs.get(SHIFTED_LABELS)
        if isinstance(shifted, Tensor):
            return super().fold(
                replace(batch, targets=self._unless_padding(shifted, batch)), layout
            )
        labels = labels if labels.is_floating_point() else labels.long()
        followed = is_followed(batch, layout.positions).to(labels.device)
        following = labels.roll(-1, dims=1).masked_fill(~followed, self.ignore_index)
        _warn_if_shifted(tokens, labels, labels != self.ignore_index)
        return super().fold(replace(batch, targets=following), layout)

    def _unless_padding(self, shifted: Tensor, batch: Batch) -> Tensor:
        """A batch's `shift_labels`, which the model's own loss takes in place of its labels."""
        labels = targets_of(batch)
        if shifted.shape != labels.shape:
            raise SubnetlapError(
                f"{SHIFTED_LABELS} must have one label for each input token, shaped "
                f"{tuple(labels.shape)}; got {tuple(shifted.shape)}."
            )
        real = _real_tokens(batch, labels.shape[1]).to(shifted.device)
        return shifted.long().masked_fill(~real, self.ignore_index).to(labels.device)


class _OwnLabels(Labelling):
    """Tokens that come without labels are their own."""

    def adapt(self, item: UserValue, arity: int) -> UserValue:
        """Tokens and their mask are two arguments, though they look like inputs and labels."""
        is_pair = arity == 2 and has_items(item, 2) and all(map(_are_tokens, item))
        return (item,) if is_pair and _is_mask(item[1]) else item

    def are_own_targets(self, item: UserValue) -> bool:
        return _tokens_of(_inputs_of(item)) is not None

    def is_one_batch(self, data: object) -> bool:
        return _are_tokens(data)

    def are_two_batches(self, data: object) -> bool:
        """A loader's batch is a list too, but its labels repeat the tokens, or ignore some."""
        if not isinstance(data, tuple | list) or len(data) != 2 or not all(map(_are_tokens, data)):
            return False
        if isinstance(data, tuple):
            return were_split(data)
        first, second = (torch.as_tensor(each).to(CPU) for each in data)
        return not (torch.equal(first, second) or bool((second < 0).any()))

    def labelled(self, item: object, number: int) -> Batch:
        inputs = _inputs_of(item)
        if isinstance(inputs, Mapping) and inputs.get("labels") is not None:
            item = inputs
        elif self.are_own_targets(item):
            item = inputs, _tokens_of(inputs)
        return super().labelled(item, number)


def _inputs_of(item: UserValue) -> UserValue:
    """Those of a batch that has nothing else, as from a TensorDataset; None if it has more."""
    if not is_sequence(item):
        return item
    return item[0] if len(item) == 1 else None


def _tokens_of(inputs: UserValue) -> UserValue:
    """The token ids among one call's inputs, or None."""
    if isinstance(inputs, Mapping):
        return inputs.get("input_ids")
    first = inputs[0] if is_sequence(inputs) and inputs else inputs
    return first if _are_tokens(first) else None


def _is_mask(values: Array) -> bool:
    return bool(((values == 0) | (values == 1)).all())


def _are_tokens(item: object) -> TypeGuard[Array]:
    return isinstance(item, Tensor | np.ndarray) and item.ndim == 2


def is_followed(batch: Batch, positions: int) -> Tensor:
    """(examples, positions): whether a real token has another after it.

    The last padding on the left does precede a token, but what a model says there means nothing.
    """
    real = _real_tokens(batch, positions)
    return pad(real[:, :-1] & real[:, 1:], (0, 1))


def _real_tokens(batch: Batch, positions: int) -> Tensor:
    real = batch.real
    if real is None or real.shape[1] < positions:
        real = torch.ones(1, positions, dtype=torch.bool, device=batch.tensors[0].device)
    return real[:, -positions:].expand(len(batch), -1)  # the mask also covers any cached past


def _warn_if_shifted(tokens: object, labels: Tensor, counted: Tensor) -> None:
    if not isinstance(tokens, Tensor) or tokens.shape != labels.shape:
        return
    tokens = tokens.to(labels.device)
    counted = counted[:, :-1]
    are_next = (labels[:, :-1] == tokens[:, 1:])[counted].all()
    are_own = (labels[:, :-1] == tokens[:, :-1])[counted].all()
    if bool(are_next & ~are_own & (counted.sum() >= _TELLING_LABELS)):
        warn(
            'The labels look shifted already, and "next_token" shifts them again. Pass the input '
            'tokens as labels, or use the likelihood "classification".'
        )
