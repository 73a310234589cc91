"""The parameters of a model's forward."""

import inspect
import math
from collections.abc import Sequence
from inspect import Parameter

from torch import nn

from ..support.torch_internals import script_argument_counts
from .unwrapping import innermost


def parameters_of(model: nn.Module) -> list[Parameter] | None:
    """All the parameters of the model's forward; None if it hides them, as TorchScript may."""
    try:
        return list(inspect.signature(innermost(model).forward).parameters.values())
    except (TypeError, ValueError):
        return None


def named_parameters(model: nn.Module) -> list[Parameter]:
    """The parameters of the model's forward, without *args and **kwargs."""
    variadic = Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD
    return [p for p in parameters_of(model) or [] if p.kind not in variadic]


def positional_names(parameters: Sequence[Parameter] | None) -> tuple[str, ...]:
    """The names of those of a forward's parameters that can be passed by position."""
    return tuple(p.name for p in parameters or [] if p.kind <= p.POSITIONAL_OR_KEYWORD)


def argument_counts(model: nn.Module) -> tuple[int, float]:
    """The least and the most positional arguments that the model takes. The least is never 0."""
    parameters = parameters_of(model)
    if parameters is None:
        least, most = script_argument_counts(innermost(model))
        return max(1, least), most or math.inf
    positional = [p for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    least = max(1, sum(p.default is p.empty for p in positional))
    is_endless = any(p.kind == p.VAR_POSITIONAL for p in parameters)
    return least, math.inf if is_endless else len(positional)
