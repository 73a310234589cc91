"""How unusual each layer's input is, at about the cost of the layer itself."""

import math
from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...activations.products import Product
from ...model.layout import OutputLayout
from ...structures.last_layer.kron import LayerInputs
from ...support.buffers import Constants
from ...support.devices import convert

# A Linear's inputs are whitened exactly up to this width, and else along so many random signs.
_EXACT_WIDTH = 1025
_WIDE_COLUMNS = 512
# A convolution's many positions average out the error of far fewer: half its outputs, or these.
_FEWEST_COLUMNS = 32


class Use(NamedTuple):
    """The square lengths of the inputs of one call of a layer, (examples, positions) each."""

    whitened: Tensor
    lengths: Tensor
    is_convolution: bool

    @property
    def positions(self) -> int:
        """How many results the layer gave for each example and unit."""
        return self.whitened.shape[1]

    def by_example(self, real: Tensor | None) -> Tensor:
        """Their means over the positions that are no padding, (examples, 2)."""
        return torch.stack([_mean(self.whitened, real), _mean(self.lengths, real)], dim=1)

    def lines_up_with(self, layout: OutputLayout) -> bool:
        """Whether the layer has the outputs' positions, or those with their channels left out."""
        if self.lengths.shape[1] != self.positions:
            return False
        if self.positions == layout.positions:
            return True
        grid = layout.shape[1:] if self.is_convolution else layout.shape[:-1]
        return layout.axis is None and self.positions == math.prod(grid)

    def by_position(self, layout: OutputLayout) -> Tensor:
        """Both lengths as (examples × the outputs' positions, 2), where those line up."""
        both = torch.stack([self.whitened, self.lengths], dim=2)
        if self.positions == layout.positions:
            return both.flatten(0, 1)
        if self.is_convolution:
            return both[:, None].expand(-1, layout.shape[0], -1, -1).reshape(-1, 2)
        return both[:, :, None].expand(-1, -1, layout.shape[-1], -1).reshape(-1, 2)


class LayerScorer(Constants):
    """Measures a layer's inputs against its input factor, by one more product like its own."""

    beside_float64: ClassVar[bool] = False
    kernel: Tensor
    offset: Tensor | None
    gains: Tensor

    def __init__(self, layer: LayerInputs, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        form = layer.form
        has_bias = len(layer.positions) > 1
        order = form.inputs + has_bias
        window = form.shape[2:]
        columns = order if order <= _EXACT_WIDTH else _WIDE_COLUMNS
        if window:
            wanted = max(_FEWEST_COLUMNS, form.outputs * form.groups // 2)
            columns = min(columns, math.ceil(wanted / form.groups))
        matrices, weight = layer.whitener(columns)
        matrices = convert(matrices, device, dtype).flatten(0, 1)
        kernel = matrices[:, : form.inputs]
        if window:
            kernel = kernel.unflatten(1, (*window, -1)).movedim(-1, 1)
        # The length is that of the input itself, and not of a convolution's windows.
        gains = kernel.new_tensor([weight * math.prod(window), weight * form.groups * has_bias])
        self.keep(kernel=kernel, offset=matrices[:, -1] if has_bias else None, gains=gains)

    def forward(self, product: Product, examples: int, trusts_axes: bool) -> Use | None:
        """Measure one call; None if the examples may not come first among its inputs' axes."""
        inputs = product.inputs.to(self.kernel.dtype)
        if inputs.shape[0] != examples and (inputs.shape[0] % examples or inputs.ndim == 1):
            return None
        if product.is_convolution:
            whitened = product.convolved(inputs, self.kernel, self.offset)
        elif trusts_axes or not _has_time_first(inputs, examples):
            whitened = F.linear(inputs, self.kernel, self.offset)
        else:
            return None
        axis = 1 if product.is_convolution else -1
        squares = whitened.square().sum(dim=axis).reshape(examples, -1)
        lengths = self.lengths(inputs, axis).reshape(examples, -1)
        return Use(squares, lengths, product.is_convolution)

    def lengths(self, inputs: Tensor, axis: int) -> Tensor:
        """The inputs' plain square lengths along an axis, in units of the input factor's size."""
        return inputs.to(self.kernel.dtype).square().sum(dim=axis) * self.gains[0] + self.gains[1]


def _has_time_first(inputs: Tensor, examples: int) -> bool:
    return inputs.ndim == 3 and inputs.shape[0] != examples and inputs.shape[1] == examples


def _mean(values: Tensor, real: Tensor | None) -> Tensor:
    if real is None or real.shape[1] != values.shape[1]:
        return values.mean(dim=1)
    real = real.to(values.device)
    return values.masked_fill(~real, 0).sum(dim=1) / real.to(values.dtype).sum(dim=1)
