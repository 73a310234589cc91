"""What is asked of a model that may be Hugging Face's, whose package is never imported."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor, nn

from ..data.padding import DECODER_MASK, has_decoder_inputs
from ..data.reading import DECODED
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
    Without a mask for the decoder, the result also says where that is padded.
    """
    is_pair = has_items(item, 2)
    inputs = item[0] if is_pair else item
    if is_pair and arity != 2 and isinstance(inputs, Tensor) and hasattr(model, "main_input_name"):
        inputs = {model.main_input_name: inputs}
    if not isinstance(inputs, Mapping):
        return item
    labels = item[1] if is_pair else inputs.get("labels")
    prepare = _decoder_input_maker(model)
    if prepare is None:
        return item
    labels = _as_tokens(labels)
    added = {}
    if labels is not None and not has_decoder_inputs(inputs):
        added["decoder_input_ids"] = prepare(labels)
    ids = _as_tokens(added.get("decoder_input_ids", inputs.get("decoder_input_ids")))
    if ids is not None and ids.ndim == 2 and inputs.get(DECODER_MASK) is None:
        added[DECODED] = _before_padding(model, ids, labels)
    if not added:
        return item
    return ({**inputs, **added}, item[1]) if is_pair else {**inputs, **added}


def _as_tokens(values: UserValue) -> Tensor | None:
    """None for all else, such as the shares of a few answers."""
    if axes_of(values) < 2:
        return None
    tokens = values if isinstance(values, Tensor) else torch.tensor(values, device=CPU)
    return None if tokens.is_floating_point() else tokens


def _before_padding(model: nn.Module, ids: Tensor, labels: Tensor | None) -> Tensor:
    """(batch, positions) on the CPU: up to the last label, or else the last input that is real."""
    if labels is not None and labels.shape == ids.shape:
        is_real = labels.to(CPU) != IGNORED_LABEL
    else:
        pad = special_token(model, "pad")
        is_real = ids.to(CPU) != (IGNORED_LABEL if pad is None else pad)
    is_real[:, :1] = True  # the start token may be the one that pads
    return is_real.flip(1).cumsum(dim=1).flip(1) > 0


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
