"""Recognising the torch functions that multiply an input by a layer's weight."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...jacobians.outer import MatrixForm

_CONVOLUTIONS = {"conv1d": F.conv1d, "conv2d": F.conv2d, "conv3d": F.conv3d}
_CONVOLVED = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
_PARAMETERS = {
    "linear": ("input", "weight", "bias"),
    "addmm": ("bias", "input", "weight"),
    "matmul": ("input", "weight"),
    "__matmul__": ("input", "weight"),
    "mm": ("input", "weight"),
    "multi_head_attention_forward": ("query", "key", "value", "width", "heads", "weight"),
    **dict.fromkeys(_CONVOLUTIONS, _CONVOLVED),
}


class Product(NamedTuple):
    """One call of a layer."""

    name: str  # of the function
    inputs: Tensor
    weight: Tensor
    bias: Tensor | None
    options: dict[str, Any]  # a convolution's

    @property
    def is_convolution(self) -> bool:
        return self.name in _CONVOLUTIONS

    @property
    def gives_result(self) -> bool:
        """Whether the function returns this product, and does not go on with it."""
        return self.name != "multi_head_attention_forward"

    @property
    def form(self) -> MatrixForm:
        inputs_first = self.name in ("addmm", "matmul", "__matmul__", "mm")
        return MatrixForm(tuple(self.weight.shape), inputs_first, self.options.get("groups", 1))

    def convolved(self, inputs: Tensor, kernel: Tensor, bias: Tensor | None) -> Tensor:
        """The same convolution, with other tensors."""
        convolve: Callable[..., Tensor] = _CONVOLUTIONS[self.name]
        return convolve(inputs, kernel, bias, **self.options)

    def rows(self) -> Tensor:
        """(positions of all examples, inputs), in the order of `MatrixForm`."""
        if not self.is_convolution:
            inputs = self.inputs
            return inputs if inputs.ndim == 2 else inputs.reshape(-1, inputs.shape[-1])
        channels, *kernel = self.weight.shape[1:]
        width = self.weight.numel() // self.weight.shape[0]
        eye = torch.eye(width, dtype=self.inputs.dtype, device=self.inputs.device)
        patches = self.inputs
        if width > channels or self.options:
            picks = eye.view(width, *kernel, channels).movedim(-1, 1)
            patches = self.convolved(patches, picks, None)
        return patches.movedim(1, -1).reshape(-1, width)


def product_of(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Product | None:
    if name not in _PARAMETERS:
        return None
    given = {**dict(zip(_PARAMETERS[name], args, strict=False)), **kwargs}
    weight = given.get("weight")
    if not isinstance(weight, Tensor):
        return None
    if name == "multi_head_attention_forward":
        return Product(name, given["query"].transpose(0, 1), weight, None, {})
    if name in _CONVOLUTIONS:
        options = {key: given[key] for key in _CONVOLVED[3:] if not _is_usual(key, given.get(key))}
        batched = given["input"].ndim == weight.ndim
        return (
            Product(name, given["input"], weight, given.get("bias"), options) if batched else None
        )
    if weight.ndim != 2 or "alpha" in given or "beta" in given:
        return None
    return Product(name, given["input"], weight, given.get("bias"), {})


def _is_usual(option: str, value: Any) -> bool:
    usual = 0 if option == "padding" else 1
    values = value if isinstance(value, (tuple, list)) else [value]
    return value is None or all(each == usual for each in values)
