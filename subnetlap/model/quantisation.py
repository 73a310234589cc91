"""Quantised layers whose rounding of one example depends on the others in its batch."""

from torch import nn

from ..support.torch_internals import is_dynamically_quantised


def quantisation_across_examples(model: nn.Module) -> str | None:
    """Name such a layer and its cure in a few sentences, if the model has one."""
    for path, module in model.named_modules():
        if is_dynamically_quantised(module):
            return (
                f"Its layer {path!r} has dynamic quantisation, which rounds each input by the "
                "range of the whole batch. Use the float model, or quantise only the weights."
            )
        threshold = getattr(getattr(module, "state", None), "threshold", 0)
        if "8bit" in type(module).__name__ and threshold:
            return (
                f"Its layer {path!r} has 8-bit quantisation with an outlier threshold, which picks "
                "the features to round from the whole batch. Load it with "
                "BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=0), or in 4 bits."
            )
    return None
