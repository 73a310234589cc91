"""Layers that look like a known type, but whose rule does not apply."""

import warnings

from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune

from tests.helpers.zoo.case import Case, case, inputs, mlp, with_head


class SquashedLinear(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight.tanh(), 2 * self.bias)


@case()
def linear_subclass_with_its_own_forward():
    return with_head(inputs(5), SquashedLinear(5, 6))


@case()
def forward_replaced_on_the_instance():
    layer = nn.Linear(5, 6)
    layer.forward = SquashedLinear.forward.__get__(layer)
    return with_head(inputs(5), layer)


def _first_layer(name, change):
    def finish(model, x):
        change(model[0])
        return model

    return Case(name, lambda: (mlp(), inputs(5)), finish=finish)


def _weight_norm_by_hook(layer):
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        nn.utils.weight_norm(layer)


VARIANTS = [
    _first_layer("weight_norm_parametrisation", parametrizations.weight_norm),
    _first_layer("weight_norm_hook", _weight_norm_by_hook),
    # In train mode each forward would run a power iteration and change two buffers.
    _first_layer("spectral_norm", parametrizations.spectral_norm),
    _first_layer("pruned", lambda layer: prune.l1_unstructured(layer, "weight", 0.5)),
    _first_layer(
        "user_hook_changes_the_output",
        lambda layer: layer.register_forward_hook(lambda module, args, output: 2 * output.sin()),
    ),
    _first_layer(
        "user_hook_changes_the_input",
        lambda layer: layer.register_forward_pre_hook(lambda module, args: 2 * args[0].sin()),
    ),
]
