"""What a rule is given, and what it gives back."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ....model.interceptor import Kwargs
from ....subnet import TensorPart
from ....support.devices import widen
from ...outer import LayerUse, OuterProducts, Term


@dataclass(frozen=True, eq=False)
class LayerCall:
    """One use of a selected tensor by a torch function."""

    arguments: Kwargs  # emptied once the rule has returned
    output: Tensor  # with the shape, dtype and device of the output, but not its values
    part: TensorPart
    examples: int
    by_layer: bool  # whether whole weights' rows are wanted as outer products
    channels_last: bool = False  # whether the output has axis 1 innermost in memory

    @property
    def wants_layer(self) -> bool:
        """Whether the rule for a layer's weight is to return a `Reducer.of_layer`."""
        return self.by_layer and self.part.entries is None

    def per_example(self, tensor: Tensor, trailing: int) -> Tensor:
        """Reshape to (examples, positions, the last `trailing` axes as one), in at least float32.

        Windows or tokens that the model folded into axis 0 become positions of their example.
        """
        self.require_examples(tensor, trailing)
        width = tensor.shape[tensor.ndim - trailing :].numel()
        return widen(tensor.reshape(self.examples, -1, width))

    def require_examples(self, tensor: Tensor, trailing: int) -> None:
        """Decline the call unless the tensor has an axis 0 of examples before `trailing` axes."""
        if self.examples > 1 and (tensor.ndim <= trailing or len(tensor) % self.examples):
            raise NoRule("axis 0 of its layer's output is not the example")

    def coordinates(self) -> list[Tensor]:
        """The selected entries' index on each axis of their tensor, (count,) each."""
        return [axis.to(self.output.device) for axis in self.part.coordinates]

    def gathering_is_cheaper(self, positions: int, activations: int) -> bool:
        """Whether to gather the selected entries' operands, in place of forming a whole gradient.

        Gathering moves count × positions numbers. A dense product does some 40 in that time.
        """
        size = self.part.size
        most = min(size * (1 + positions / 40), 4 * (size + activations))
        return self.part.entries is not None and self.part.count * positions <= most


@dataclass(frozen=True, eq=False)
class Reducer:
    """Turns the cotangent of one call's output into that call's share of a tensor's rows.

    It holds copies of what it needs of the input, which the model may later change in place.
    """

    rows: Callable[[Tensor], Tensor]  # shaped like the output -> (examples, count)
    held: int = 0  # elements kept from the forward pass
    scratch: int = 0  # elements needed during one reduction
    factor: Tensor | None = None  # a (examples, in), where the rows are exactly δ ⊗ a
    layer: LayerUse | None = None  # where the rows are wanted as outer products
    work: int = 0  # multiply-adds for one example, where the whole gradient is formed

    @classmethod
    def of_layer(cls, layer: LayerUse, held: int) -> "Reducer":
        """The reducer for a whole weight whose rows are wanted as outer products."""

        def rows(cotangent: Tensor) -> Tensor:
            return OuterProducts([Term(layer, layer.by_position(cotangent[None]))]).dense()[:, 0]

        return cls(rows, held, layer=layer)


Rule = Callable[[LayerCall], Reducer]


class NoRule(Exception):
    """The rule does not cover this call. The message is the reason that the plan shows."""


def take(tensor: Tensor, index: Tensor) -> Tensor:
    """Give tensor[..., index]. On a CPU, gather is several times quicker along the last axis."""
    return torch.gather(tensor, -1, index.expand(*tensor.shape[:-1], -1))


def sum_positions(tensor: Tensor) -> Tensor:
    """Sum (examples, positions, n) to (examples, n), with no copy for one position."""
    return tensor.squeeze(1) if tensor.shape[1] == 1 else tensor.sum(dim=1)
