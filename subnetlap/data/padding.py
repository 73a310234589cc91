"""Which of a call's named inputs marks padding. This is plain tensor code, which can be traced."""

from collections.abc import Mapping

from torch import Tensor

# Hugging Face's names. Its masks are (examples, positions), with 0 at padding.
MASK = "attention_mask"
DECODER_MASK = "decoder_attention_mask"


def has_decoder_inputs(inputs: Mapping[str, object]) -> bool:
    """Whether the call gives a decoder its tokens, whose positions are then the outputs'."""
    names = "decoder_input_ids", "decoder_inputs_embeds"
    return any(inputs.get(name) is not None for name in names)


def padding_mask(inputs: Mapping[str, object]) -> Tensor | None:
    """The input with two axes that is 0 where the outputs' positions are padding, if any."""
    mask = inputs.get(DECODER_MASK if has_decoder_inputs(inputs) else MASK)
    return mask if isinstance(mask, Tensor) and mask.ndim == 2 else None
