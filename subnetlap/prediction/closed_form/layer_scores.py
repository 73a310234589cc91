"""How unusual each layer's input is, at about the cost of the layer itself."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...model.layout import OutputLayout
from ...structures.last_layer import LayerInputs
from ...support.buffers import Constants
from ...support.devices import convert
from .products import Product

# A Linear's inputs are whitened exactly up to this width, and else along so many random signs.
_EXACT_WIDTH, _WIDE_COLUMNS = 1025, 512
# A convolution's many positions average out the error of far fewer: half its outputs, or these.
_FEWEST_COLUMNS = 32


class Use(NamedTuple):
    """The square lengths of the inputs of one call of a layer, (examples, positions) each."""

    whitened: Tensor
    lengths: Tensor
    is_convolution: bool

    def by_example(self, real: Tensor | None) -> Tensor:
        """(examples, 2): their means over the positions that are no padding."""
        return torch.stack([_mean(self.whitened, real), _mean(self.lengths, real)], dim=1)

    def by_position(self, layout: OutputLayout) -> Tensor | None:
        """(examples × the outputs' positions, 2); None if the layer has other positions."""
        count, shape = self.whitened.shape[1], layout.shape
        if self.lengths.shape[1] != count:
            return None
        both = torch.stack([self.whitened, self.lengths], dim=2)
        if count == layout.positions:
            return both.flatten(0, 1)
        grid = shape[1:] if self.is_convolution else shape[:-1]
        if layout.axis is not None or count != math.prod(grid):
            return None
        if self.is_convolution:
            return both[:, None].expand(-1, shape[0], -1, -1).reshape(-1, 2)
        return both[:, :, None].expand(-1, -1, shape[-1], -1).reshape(-1, 2)


class LayerScorer(Constants):
    beside_float64: ClassVar[bool] = False
    kernel: Tensor
    offset: Tensor | None
    gains: Tensor

    def __init__(self, layer: LayerInputs, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        form, has_bias = layer.form, len(layer.positions) > 1
        order, window = form.inputs + has_bias, form.shape[2:]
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

    def forward(self, product: Product, examples: int, vetted: bool) -> Use | None:
        """None if the examples may not come first among its inputs' axes; `vetted`, they do."""
        inputs, axis = product.inputs.to(self.kernel.dtype), 1 if product.is_convolution else -1
        if inputs.shape[0] != examples and (inputs.shape[0] % examples or inputs.ndim == 1):
            return None
        if product.is_convolution:
            whitened = product.convolved(inputs, self.kernel, self.offset)
        elif not vetted and inputs.ndim == 3 and inputs.shape[0] != examples == inputs.shape[1]:
            return None  # time comes first
        else:
            whitened = F.linear(inputs, self.kernel, self.offset)
        return Use(
            _squares(whitened, axis).reshape(examples, -1),
            self.lengths(inputs, axis).reshape(examples, -1),
            product.is_convolution,
        )

    def lengths(self, inputs: Tensor, axis: int) -> Tensor:
        return _squares(inputs.to(self.kernel.dtype), axis) * self.gains[0] + self.gains[1]


def mask_among(inputs: Mapping[str, Any], examples: int, others: Sequence[str]) -> Tensor | None:
    """(examples, T), true at real positions, from an input named as a mask and not among `others`.

    Calibration compares this guess with what a backward pass shows.
    """
    for name, value in inputs.items():
        if name not in others and _is_mask(name, value) and value.shape[0] == examples:
            return value == 0 if "pad" in name else value != 0
    return None


def other_masks(inputs: Mapping[str, Any], batched: Sequence[Tensor]) -> list[str]:
    """The names of all but the first that has a row for each example.

    Lengths cannot tell, as a causal mask over T positions may come with T examples.
    """
    names = [name for name, value in inputs.items() if _is_mask(name, value)]
    own = [name for name in names if any(inputs[name] is each for each in batched)]
    return [name for name in names if name not in own[:1]]


def _is_mask(name: str, value: Any) -> bool:
    return "mask" in name and isinstance(value, Tensor) and value.ndim == 2


def fitting(real: Tensor | None, positions: int) -> Tensor | None:
    return real if real is not None and real.shape[1] == positions else None


def _mean(values: Tensor, real: Tensor | None) -> Tensor:
    if (real := fitting(real, values.shape[1])) is None:
        return values.mean(dim=1)
    real = real.to(values.device)
    return values.masked_fill(~real, 0).sum(dim=1) / real.to(values.dtype).sum(dim=1)


def _squares(values: Tensor, axis: int) -> Tensor:
    return values.square().sum(dim=axis)
