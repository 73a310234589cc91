"""Noticing outputs that depend on a weight in a way that autograd is told to ignore.

DoRA divides by a norm of its weights, and detaches it. That suits training, but the Jacobian is
then not the derivative of the model's outputs.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ...support.torch_internals import asks_for_data, in_custom_function
from ..engines.provenance import Call

_NONE: frozenset[int] = frozenset()


class _Sources(NamedTuple):
    """The positions of the weights that a tensor's values come from."""

    attached: frozenset[int]  # followed only until they meet the examples
    detached: frozenset[int]


class DetachedWeights:
    """Follows one pass. `weights` has the parameters' positions, by their ids.

    Only functions of weights alone count. A detached activation, as in a softmax's maximum or a
    straight-through estimator, is the model's own business.
    """

    def __init__(self, weights: Mapping[int, int]) -> None:
        self._weights = weights
        self._sources = WeakIdKeyDictionary()
        self._began_with_gradients = torch.is_grad_enabled()

    def see(self, call: Call, result: object, on_examples: bool) -> None:
        """Note a call that has run. `on_examples` says that some argument comes from the input."""
        sources = list(map(self._sources_of, call.tensors))
        detached = _NONE.union(*(source.detached for source in sources))
        attached = _NONE if on_examples else _NONE.union(*(source.attached for source in sources))
        if attached and self._detaches(call):
            detached |= attached
            attached = _NONE
        if not attached and not detached:
            return
        for tensor in call.made(result):
            if tensor.is_floating_point() and id(tensor) not in self._weights:
                self._sources[tensor] = _Sources(attached, detached)

    def behind(self, outputs: Tensor) -> frozenset[int]:
        """The positions of the weights that reach these outputs after being detached."""
        return self._sources_of(outputs).detached

    def _sources_of(self, tensor: Tensor) -> _Sources:
        if id(tensor) in self._weights:
            return _Sources(frozenset([self._weights[id(tensor)]]), _NONE)
        sources: _Sources = self._sources.get(tensor, _Sources(_NONE, _NONE))
        return sources

    def _detaches(self, call: Call) -> bool:
        if in_custom_function():  # whose backward pass gives the derivative
            return False
        under_no_grad = self._began_with_gradients and not torch.is_grad_enabled()
        return under_no_grad or call.name in ("detach", "detach_") or asks_for_data(call.func)
