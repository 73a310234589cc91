"""Layer-wise rules, by torch function.

Rules attach to the function that a weight is passed to, not to the module that owns it. So they
hold for subclasses, hooks, shared weights and `F.linear(x, self.other.weight)` alike.

To add one, write a function from a `LayerCall` to a `Reducer` (see `reducer.py`), and list it here.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ....model.interceptor import Args, Kwargs, TorchFunction
from . import conv, elementwise, embedding, linear, norm
from .elementwise import channelwise, trailing
from .reducer import Rule

_OPERANDS = {"other": "right", "mat1": "left", "mat2": "right"}


class Signature(NamedTuple):
    """A torch function's parameters, and the rules for those that may be a selected tensor."""

    parameters: Sequence[str]
    rules: Mapping[str, Rule]

    def bind(self, args: Args, kwargs: Kwargs) -> Kwargs:
        """A call's arguments, by our names for the parameters."""
        named = {self._name_of(keyword): value for keyword, value in kwargs.items()}
        return dict(zip(self.parameters, args, strict=False)) | named

    def unbind(self, arguments: Kwargs, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        """Bound `arguments`, by position and by keyword as `args` and `kwargs` were passed."""
        positional = tuple(arguments[name] for name in self.parameters[: len(args)])
        return positional, {keyword: arguments[self._name_of(keyword)] for keyword in kwargs}

    def _name_of(self, keyword: str) -> str:
        if keyword in self.parameters or "right" not in self.parameters:
            return keyword
        return {"input": self.parameters[0], **_OPERANDS}.get(keyword, keyword)


SIGNATURES: dict[TorchFunction, Signature] = {}


def _add(functions: Sequence[TorchFunction], parameters: str, **rules: Rule) -> None:
    SIGNATURES.update(dict.fromkeys(functions, Signature(parameters.split(), rules)))


_add([F.linear], "input weight bias", weight=linear.linear_weight, bias=trailing)
_add([torch.addmm], "bias left right", right=linear.right_operand, bias=elementwise.addmm_bias)
_add([torch.matmul, Tensor.matmul, Tensor.__matmul__], "left right", right=linear.right_operand)
_add(
    [F.conv1d, F.conv2d, F.conv3d],
    "input weight bias stride padding dilation groups",
    weight=conv.conv_weight,
    bias=conv.conv_bias,
)
_add(
    [F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d],
    "input weight bias stride padding output_padding groups dilation",
    weight=conv.transposed_conv_weight,
    bias=conv.conv_bias,
)
_add(
    [F.embedding],
    "input weight padding_idx max_norm norm_type scale_grad_by_freq sparse",
    weight=embedding.embedding_weight,
)

_BATCH_NORM = "input running_mean running_var weight bias training momentum eps"
_INSTANCE_NORM = "input running_mean running_var weight bias use_input_stats momentum eps"
_add([F.layer_norm], "input shape weight bias eps", weight=norm.layer_gain, bias=trailing)
_add([F.rms_norm], "input shape weight eps", weight=norm.rms_gain)
_add([F.group_norm], "input num_groups weight bias eps", weight=norm.group_gain, bias=channelwise)
_add([F.batch_norm], _BATCH_NORM, weight=norm.batch_gain, bias=channelwise)
_add([F.instance_norm], _INSTANCE_NORM, weight=norm.instance_gain, bias=channelwise)

_SUMS: list[TorchFunction] = [torch.add, Tensor.add, Tensor.__add__, Tensor.__radd__]
_PRODUCTS: list[TorchFunction] = [torch.mul, Tensor.mul, Tensor.__mul__, Tensor.__rmul__]
_add(_SUMS, "left right", left=elementwise.summand, right=elementwise.summand)
_add(_PRODUCTS, "left right", left=elementwise.times_right, right=elementwise.times_left)
