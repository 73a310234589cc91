"""Which of a call's named inputs marks padding. This is plain tensor code, which can be traced."""

from collections.abc import Mapping, Sequence
from typing import TypeGuard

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


def guess_real(
    inputs: Mapping[str, object], examples: int, ignored: Sequence[str]
) -> Tensor | None:
    """(examples, positions) booleans, false at padding, from the first input named as a mask.

    This rule is wider than `padding_mask`, and may be wrong. It serves `backward=False`, whose
    calibration compares it with what a backward pass shows. `ignored` comes from `ignored_masks`.
    """
    for name, value in inputs.items():
        if name not in ignored and _is_mask(value, name) and value.shape[0] == examples:
            return value == 0 if "pad" in name else value != 0
    return None


def ignored_masks(inputs: Mapping[str, object], batched: Sequence[Tensor]) -> list[str]:
    """The names of all masks but the first that is among the `batched` inputs.

    Lengths cannot tell, as a causal mask over T positions may come with T examples.
    """
    names = [name for name, value in inputs.items() if _is_mask(value, name)]
    per_example = [name for name in names if any(inputs[name] is tensor for tensor in batched)]
    return [name for name in names if name not in per_example[:1]]


def _is_mask(value: object, name: str) -> TypeGuard[Tensor]:
    return "mask" in name and isinstance(value, Tensor) and value.ndim == 2
