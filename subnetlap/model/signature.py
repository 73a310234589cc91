"""The parameters of a model's forward."""

import inspect
import math
import sys
from collections.abc import Callable
from typing import NamedTuple

from torch import nn

from ..support.torch_internals import script_argument_counts
from .unwrapping import innermost


class Signature(NamedTuple):
    """What a model's forward takes. TorchScript may tell only the counts."""

    named: list[inspect.Parameter]  # all but *args and **kwargs
    positional: tuple[str, ...]  # the names of those that can be passed by position
    least: int  # positional arguments; never 0
    most: float


def signature_of(model: nn.Module) -> Signature:
    """Read the signature of the model's forward, inside any wrappers."""
    model = innermost(model)
    try:
        parameters = parameters_of(model.forward)
    except (TypeError, ValueError):
        least, most = script_argument_counts(model)
        return Signature([], (), max(1, least), most or math.inf)
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    positional = tuple(p.name for p in named if p.kind != p.KEYWORD_ONLY)
    least = max(1, sum(p.default is p.empty for p in named[: len(positional)]))
    is_endless = any(p.kind == p.VAR_POSITIONAL for p in parameters)
    return Signature(named, positional, least, math.inf if is_endless else len(positional))


def parameters_of(function: Callable[..., object]) -> list[inspect.Parameter]:
    """A function's parameters without their annotations, which are never evaluated.

    From Python 3.14, an annotation may name what is imported only for type checking.
    """
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        signature = inspect.signature(function, annotation_format=Format.STRING)
    else:
        signature = inspect.signature(function)
    return [each.replace(annotation=each.empty) for each in signature.parameters.values()]
