"""Users' rules for their own layer types."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor, nn

from ....errors import SubnetlapError
from ....model.interceptor import Args
from ....support.devices import widen
from .reducer import LayerCall, Reducer

# (layer, name, inputs, cotangent, indices). Each rule names its own type of layer.
LayerRule = Callable[[Any, str, Args, Tensor, Tensor], Tensor]
_R = TypeVar("_R", bound=LayerRule)

LAYER_RULES: dict[type[nn.Module], LayerRule] = {}


def register_rule(layer_type: type[nn.Module]) -> Callable[[_R], _R]:
    """Decorate `rule(layer, name, inputs, cotangent, indices)` to make a layer type layer-wise.

    The rule returns, shaped (batch, n), each example's gradient of `(cotangent * output).sum()`
    in n entries of one parameter. It is checked against autograd before it is trusted. It gets:

    - `layer`: the module.
    - `name`: one of the layer's own parameters.
    - `inputs`: the positional arguments of one call.
    - `cotangent`: shaped like that call's output, (batch, ...).
    - `indices`: (n,), flat indices into the parameter.

    A rule serves this exact type, not its subclasses, and only calls without keywords.

    >>> class Power(nn.Module):
    ...     def __init__(self, width):
    ...         super().__init__()
    ...         self.exponent = nn.Parameter(torch.ones(width))
    ...
    ...     def forward(self, x):
    ...         return x**self.exponent
    >>> @sl.register_rule(Power)
    ... def rule(layer, name, inputs, cotangent, indices):
    ...     x = inputs[0][:, indices]
    ...     return cotangent[:, indices] * x ** layer.exponent[indices] * x.log()
    >>> sl.plan(Power(3), [0, 2], 1 + torch.rand(4, 3)).engines
    {'exponent': 'layerwise'}
    """
    if not (isinstance(layer_type, type) and issubclass(layer_type, nn.Module)):
        raise SubnetlapError(f"register_rule takes a subclass of nn.Module, not {layer_type!r}.")

    def register(rule: _R) -> _R:
        LAYER_RULES[layer_type] = rule
        return rule

    return register


def layer_reducer(layer: nn.Module, name: str, inputs: Args, call: LayerCall) -> Reducer:
    """Wrap the user's rule for the parameter `name` of a layer that was called on `inputs`."""
    call.require_examples(call.output, 0)
    rule = LAYER_RULES[type(layer)]
    part = call.part
    indices = part.flat_indices(call.output.device)

    def rows(cotangent: Tensor) -> Tensor:
        gradients = rule(layer, name, inputs, cotangent, indices)
        if gradients.shape != (len(cotangent), part.count):
            raise SubnetlapError(
                f"The rule for {type(layer).__name__} returned shape {tuple(gradients.shape)} for "
                f"{name}; it must be {(len(cotangent), part.count)}, examples by indices."
            )
        return widen(gradients).reshape(call.examples, -1, part.count).sum(dim=1)

    held = sum(item.numel() for item in inputs if isinstance(item, Tensor))
    return Reducer(rows, held, scratch=3 * call.examples * part.size)
