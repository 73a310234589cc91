"""From each example's gradient in a derived weight, back to the weights that it was made from.

A derived weight is computed once, in an autograd graph of its own. That graph's backward pass is
then mapped over the examples.

It may be any differentiable code on weights, constants and shared inputs. It meets the batch as a
layer's weight, by broadcasting, by being repeated to the batch's size, or as a table that the
examples index. A size counts as the batch's if it differs from that in a pass on one example, so
four examples are not taken for four heads.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from ..guards.graph import may_batch_behind
from .rules.reducer import Reducer
from .taps import Readings, try_vmap
from .uses import Use


class Origin(NamedTuple):
    """A leaf of the derived weights' graph: a selected tensor, or a layer's output on constants."""

    leaf: Tensor
    use: Use  # takes the examples' gradients in the leaf as its cotangent
    shape: torch.Size  # in which it takes them


class DerivedUse:
    """A call on the batch that took a derived weight. The reducer gives the gradients in that."""

    def __init__(self, reducer: Reducer, weight: Tensor, origins: list[Origin]) -> None:
        self.reducer = reducer
        self.uses = [origin.use for origin in origins]
        self.may_batch = may_batch_behind(weight)  # also inside a batch of directions
        self._batches = self.may_batch  # until some backward formula turns out not to
        self._origins = origins
        self._shape = weight.shape
        self._dtype = weight.dtype
        # The tensor itself would not do: the model may still change it in place.
        self._edge = None if weight.is_leaf else get_gradient_edge(weight)

    def readings(self, cotangent: Tensor) -> list[Tensor | None]:
        """What the slots of `uses` get, for the cotangent of the call's output."""
        gradients = self.reducer.rows(cotangent)
        pulled = {0: gradients} if self._edge is None else self._pull_back(gradients)
        return [
            origin.use.reading(pulled[index].reshape(origin.shape)) if index in pulled else None
            for index, origin in enumerate(self._origins)
        ]

    def _pull_back(self, gradients: Tensor) -> Readings:
        gradients = gradients.reshape(len(gradients), *self._shape).to(self._dtype)
        if self._batches and len(gradients) > 1:
            pulled = try_vmap(self._backward, gradients)
            if pulled is not None:
                return pulled
            self._batches = False
        by_example = [self._backward(gradient) for gradient in gradients]
        return {index: torch.stack([one[index] for one in by_example]) for index in by_example[0]}

    def _backward(self, gradient: Tensor) -> Readings:
        assert self._edge is not None
        pulled = torch.autograd.grad(
            [self._edge],
            [origin.leaf for origin in self._origins],
            [gradient],
            retain_graph=True,
            create_graph=torch.is_grad_enabled(),
            allow_unused=True,
        )
        return {
            i: g.to_dense() if g.is_sparse else g for i, g in enumerate(pulled) if g is not None
        }
