"""Recognising the torch functions that multiply an input by a layer's weight."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..jacobians.outer import MatrixForm
from ..model.interceptor import Args, Handler, Kwargs, TorchFunction

_ATTENTION = "multi_head_attention_forward"
_CONVOLUTIONS = {"conv1d": F.conv1d, "conv2d": F.conv2d, "conv3d": F.conv3d}
_USUAL_OPTIONS = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1}
_MATRIX_PRODUCTS = ("matmul", "__matmul__", "mm")
_PARAMETERS = {
    "linear": ("input", "weight", "bias"),
    "addmm": ("bias", "input", "weight"),
    _ATTENTION: ("query", "key", "value", "width", "heads", "weight"),
    **dict.fromkeys(_MATRIX_PRODUCTS, ("input", "weight")),
    **dict.fromkeys(_CONVOLUTIONS, ("input", "weight", "bias", *_USUAL_OPTIONS)),
}


class Product(NamedTuple):
    """One call of a layer."""

    name: str  # of the function
    inputs: Tensor
    weight: Tensor
    bias: Tensor | None
    options: Kwargs  # a convolution's, where they are not the usual ones

    @property
    def is_convolution(self) -> bool:
        """Whether the inputs' and results' channels are on axis 1, and not on the last."""
        return self.name in _CONVOLUTIONS

    @property
    def can_be_last(self) -> bool:
        """Whether the function returns this product, and every unit reads all of the inputs."""
        return self.name != _ATTENTION and "groups" not in self.options

    @property
    def form(self) -> MatrixForm:
        """How the weight is laid out as a matrix."""
        inputs_first = self.name == "addmm" or self.name in _MATRIX_PRODUCTS
        return MatrixForm(tuple(self.weight.shape), inputs_first, self.options.get("groups", 1))

    def convolved(self, inputs: Tensor, kernel: Tensor, bias: Tensor | None) -> Tensor:
        """The same convolution, with other tensors."""
        convolve: Callable[..., Tensor] = _CONVOLUTIONS[self.name]
        return convolve(inputs, kernel, bias, **self.options)

    def by_position(self) -> Tensor:
        """The inputs as (..., inputs), with the last axis in the order of `MatrixForm`."""
        if not self.is_convolution:
            return self.inputs
        channels, *kernel = self.weight.shape[1:]
        width = self.weight.numel() // self.weight.shape[0]
        patches = self.inputs
        if width > channels or self.options:
            eye = torch.eye(width, dtype=patches.dtype, device=patches.device)
            picks = eye.view(width, *kernel, channels).movedim(-1, 1)
            patches = self.convolved(patches, picks, bias=None)
        return patches.movedim(1, -1)


def name_of(func: TorchFunction) -> str:
    """A torch function's name, which not every callable has."""
    return getattr(func, "__name__", "")


def product_of(name: str, args: Args, kwargs: Kwargs) -> Product | None:
    """The product that this call of a torch function makes, if it makes one."""
    if name not in _PARAMETERS:
        return None
    named = {**dict(zip(_PARAMETERS[name], args, strict=False)), **kwargs}
    weight = named.get("weight")
    if not isinstance(weight, Tensor):
        return None
    if name == _ATTENTION:
        return Product(name, named["query"].transpose(0, 1), weight, bias=None, options={})
    if name in _CONVOLUTIONS:
        is_plain = named["input"].ndim == weight.ndim  # and so has a batch axis
    else:
        is_plain = weight.ndim == 2 and "alpha" not in named and "beta" not in named
    options = {key: named[key] for key in _USUAL_OPTIONS if not _is_usual(key, named.get(key))}
    return Product(name, named["input"], weight, named.get("bias"), options) if is_plain else None


def showing_products(see: Callable[[Product, object], None]) -> Handler:
    """A handler for a sandbox's pass, which hands each layer's call and its result to `see`."""

    def handle(func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
        result = func(*args, **kwargs)
        product = product_of(name_of(func), args, kwargs)
        if product is not None:
            see(product, result)
        return result

    return handle


def _is_usual(option: str, value: object) -> bool:
    values = value if isinstance(value, (tuple, list)) else [value]
    return value is None or all(entry == _USUAL_OPTIONS[option] for entry in values)
