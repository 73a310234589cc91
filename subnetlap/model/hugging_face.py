"""What is asked of a model that may be Hugging Face's, whose package is never imported."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor, nn

from ..data.padding import has_decoder_inputs
from ..data.values import UserValue, axes_of, has_items
from ..errors import SubnetlapError
from ..support.devices import CPU

IGNORED_LABEL = -100


def is_encoder_decoder(model: nn.Module) -> bool:
    """Whether the model's config says that it is one."""
    return getattr(getattr(model, "config", None), "is_encoder_decoder", False)


def special_token(model: nn.Module, name: str) -> int | None:
    """The id of a token such as "pad". A multimodal model keeps it in its text model's config."""
    config = getattr(model, "config", None)
    for home in config, getattr(config, "text_config", None):
        token = getattr(home, f"{name}_token_id", None)
        if isinstance(token, int):
            return token
    return None


def vocabulary_layer(model: nn.Module) -> nn.Linear | None:
    """The layer that makes a language model's logits, if the model names a Linear as that."""
    layer = getattr(model, "get_output_embeddings", lambda: None)()
    return layer if isinstance(layer, nn.Linear) else None


def with_decoder_inputs(model: nn.Module, item: UserValue, arity: int) -> UserValue:
    """Add what an encoder-decoder would make from `labels`, which it is never given here.

    `item` is a mapping with `labels`, or `(inputs, labels)`. `arity` is that of the fit's batches.
    """
    is_pair = has_items(item, 2)
    inputs = item[0] if is_pair else item
    if is_pair and arity != 2 and isinstance(inputs, Tensor) and hasattr(model, "main_input_name"):
        inputs = {model.main_input_name: inputs}
    if not isinstance(inputs, Mapping):
        return item
    labels = item[1] if is_pair else inputs.get("labels")
    prepare = _decoder_input_maker(model)
    if prepare is None or axes_of(labels) < 2 or has_decoder_inputs(inputs):
        return item
    if not isinstance(labels, Tensor):
        labels = torch.tensor(labels, device=CPU)
    if labels.is_floating_point():  # shares of a few answers, and no tokens
        return item
    inputs = {**inputs, "decoder_input_ids": prepare(labels)}
    return (inputs, item[1]) if is_pair else inputs


def _decoder_input_maker(model: nn.Module) -> Callable[[Tensor], Tensor] | None:
    prepare = getattr(model, "prepare_decoder_input_ids_from_labels", None)
    # An encoder-decoder's classifier has labels too, and makes its decoder's inputs itself.
    if prepare is None and is_encoder_decoder(model) and getattr(model, "can_generate", bool)():
        return getattr(model, "_shift_right", None) or partial(_shifted, model)
    return prepare


def _shifted(model: nn.Module, labels: Tensor) -> Tensor:
    """The start token, and then each label but the last."""
    start = special_token(model, "decoder_start")
    pad = special_token(model, "pad")
    if start is None or pad is None or labels.ndim != 2:
        raise SubnetlapError(
            "The decoder's inputs cannot be made from these labels; add decoder_input_ids to each "
            "batch, or set decoder_start_token_id and pad_token_id in the model's config."
        )
    ids = torch.cat([labels.new_full((len(labels), 1), start), labels[:, :-1]], dim=1)
    return ids.masked_fill(ids == IGNORED_LABEL, pad)
