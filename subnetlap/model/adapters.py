"""What is known of peft's adapters by their names, as its package is never imported."""

from collections.abc import Iterable, Mapping

from torch import nn

from ..errors import warn
from .unwrapping import innermost


def is_in_prompt_encoder(name: str) -> bool:
    """Whether a tensor's name is of a prompt encoder, which peft reloads as the prompt it gave."""
    return "prompt_encoder" in name.split(".")


def as_unwrapped(name: str) -> str:
    """A tensor's name from before any adapter wrapped its layer."""
    return ".".join(word for word in name.split(".") if word != "base_layer")


def warn_of_other_adapters(
    model: nn.Module, keywords: Mapping[str, object], selected: Iterable[str]
) -> None:
    """Warn of a call's `adapter_names` that a posterior over the `selected` tensors is not for."""
    requested = keywords.get("adapter_names")
    if not isinstance(requested, list | tuple):
        return
    model = innermost(model)
    words = {word for name in selected for word in name.split(".")}
    own = words.intersection(getattr(model, "peft_config", ()))
    if not own:
        active = getattr(model, "active_adapters", requested)
        own = set(active() if callable(active) else active)
    others = sorted(set(requested) - own)
    if others:
        warn(
            f"adapter_names asks for {others}, but the posterior is for {sorted(own)}. The "
            "variance of those examples is not valid, and is zero if they use none of the subnet's "
            "weights. Fit a posterior for each adapter."
        )
