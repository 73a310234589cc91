"""Every private or undocumented part of torch that the package relies on.

tests/support/test_torch_internals.py checks each against the installed torch, and that no other
module touches one.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from inspect import currentframe
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import TreeSpec as TreeSpec
from torch.utils._pytree import tree_flatten as tree_flatten
from torch.utils._pytree import tree_flatten_with_path as tree_flatten_with_path
from torch.utils._pytree import tree_map as tree_map
from torch.utils._pytree import tree_unflatten as tree_unflatten
from torch.utils.checkpoint import CheckpointFunction

# Modules

COMPILED_CHILD = "_orig_mod"  # the name under which torch.compile's wrapper holds the model
MODULE_BOOKKEEPING = frozenset(vars(nn.Module()))  # the attributes that every module has
PACK_SEQUENCE = torch._pack_padded_sequence  # what `pack_padded_sequence` calls, lengths second


class Convertible(nn.Module):
    """A module that has a say in how `.to()`, `.half()` and their like convert its tensors.

    Those reach a module inside another only through `_apply`.
    """

    def conversion(self, function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        """The function to apply to this module's and its children's tensors, for torch's one."""
        return function

    def converted(self) -> None:
        """A hook that runs after every conversion."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        nn.Module._apply(self, self.conversion(fn), recurse)
        self.converted()
        return self


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """A module's live table of parameters, which unlike `setattr` takes any tensor, or None."""
    return module._parameters


def own_children(module: nn.Module) -> dict[str, Any]:
    """The live table, which is several times as quick to read as an attribute."""
    return module._modules


def own_buffers(module: nn.Module) -> dict[str, Any]:
    """A module's live table of buffers. An absent buffer is None."""
    return module._buffers


def non_persistent_buffers(module: nn.Module) -> set[str]:
    """The names of a module's own buffers that its state dict leaves out."""
    return module._non_persistent_buffers_set


def is_batch_norm(module: nn.Module) -> bool:
    """Whether a module is a batch norm of any kind."""
    return isinstance(module, _BatchNorm)


def is_quantised(module: nn.Module) -> bool:
    """Whether a module is one of torch's quantised layers."""
    return "quantized" in type(module).__module__


def is_dynamically_quantised(module: nn.Module) -> bool:
    """Whether a module is one of the layers that `quantize_dynamic` makes."""
    return ".quantized.dynamic." in type(module).__module__


def script_reads_values(module: torch.jit.ScriptModule) -> bool:
    """Whether its forward turns a tensor into a Python value, as an `if` on one does."""
    code = str(getattr(module, "graph", "")) if hasattr(module, "forward") else ""
    return any(f"aten::{read}(" in code for read in ("Bool", "item", "Float"))


def script_is_recurrent(module: torch.jit.ScriptModule) -> bool:
    """Whether its forward, or anything that this calls, runs a recurrent layer."""
    code = str(getattr(module, "inlined_graph", "")) if hasattr(module, "forward") else ""
    return any(f"aten::{name}(" in code for name in ("lstm", "gru", "rnn_tanh", "rnn_relu"))


def script_argument_counts(module: nn.Module) -> tuple[int, int]:
    """How many arguments a TorchScript forward needs, and how many it takes; else (0, 0)."""
    schema = getattr(module.forward, "schema", None)
    arguments = schema.arguments[1:] if schema else []
    return sum(not argument.has_default_value() for argument in arguments), len(arguments)


def version_of(tensor: Tensor) -> int:
    """How often a tensor has been changed in place. Inference tensors do not count that."""
    return 0 if tensor.is_inference() else tensor._version


def base_of(view: Tensor) -> Tensor | None:
    """The tensor that `view` is a view of, or None if it is no view."""
    return view._base


def onednn_linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` on a CPU, with no derivative."""
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")


# The state of the process


def compiler_is_loaded() -> bool:
    """Whether torch.compile has been imported, which is slow. If not, nothing was compiled."""
    return "torch._dynamo" in sys.modules


def function_modes() -> list[TorchFunctionMode]:
    """This thread's torch function modes, the outermost first."""
    depth = torch._C._len_torch_function_stack()
    return [torch._C._get_function_stack_at(level) for level in range(depth)]


def set_function_modes(modes: Sequence[TorchFunctionMode]) -> None:
    """Replace this thread's stack of torch function modes."""
    while torch._C._len_torch_function_stack():
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


def float32_precision(backend: str, operation: str) -> str:
    """Read a flag of float32 precision. The public properties miss some, in some releases."""
    return torch._C._get_fp32_precision_getter(backend, operation)


def set_float32_precision(backend: str, operation: str, precision: str) -> None:
    """Set a flag that `float32_precision` reads."""
    torch._C._set_fp32_precision_setter(backend, operation, precision)


def in_function_transform() -> bool:
    """Whether this runs inside `torch.func.grad`, `vmap` or their like."""
    return torch._C._are_functorch_transforms_active()


def in_forward_mode() -> bool:
    """Whether forward-mode differentiation is on."""
    return forward_ad._current_level >= 0


def in_custom_function() -> bool:
    """Whether this runs inside the `forward` of an `autograd.Function`, or in inference mode."""
    return not torch._C._is_fwd_grad_enabled()


def in_reentrant_checkpoint() -> bool:
    """Whether this runs inside the forward pass of a checkpoint with `use_reentrant=True`."""
    frame = currentframe()
    while frame is not None and frame.f_code is not CheckpointFunction.forward.__code__:
        frame = frame.f_back
    return frame is not None


# The wording of errors and warnings

UNHELPFUL_WARNINGS = (".*performance drop.*", ".*torch.jit.script.*")  # both from torch.func


def is_mixed_tf32_flags(error: RuntimeError) -> bool:
    """Whether an error is from reading the older `allow_tf32` when the newer flags differ."""
    return "allow_tf32" in str(error) and "cuDNN" in str(error)


def is_failed_view(error: RuntimeError) -> bool:
    """Whether an error is from `.view` on a tensor whose strides do not allow it."""
    return "view" in str(error)


# Autograd nodes, by how the names of their classes begin

LEAF_NODE = "AccumulateGrad"
REENTRANT_CHECKPOINT_NODE = "CheckpointFunctionBackward"
SIGMOID_NODE = "Sigmoid"
SOFTMAX_NODE = "Softmax"
NORMALISING_NODES = (SOFTMAX_NODE, "Div", "Exp")  # what a softmax ends in, also one written out
MASKED_FILL_NODE = "MaskedFill"
MISBATCHED_NODES = ("Cdist", "AsStridedScatter")  # under vmap they are wrong, with no error
INDEXING_NODES = (
    *("Index", "Gather", "Scatter", "Sort", "Topk"),
    *("Take", "Put", "Masked", "Pack", "Embedding"),
)
CUTTING_NODES = ("Select", "Slice", "Unbind", "Split", "Narrow", "Roll", "Flip")
# These only rearrange, convert or bound their input.
PASSING_NODES = (
    *("Select", "Slice", "Permute", "Transpose", "View", "UnsafeView", "Reshape"),
    *("Squeeze", "Unsqueeze", "ToCopy", "Clone", "Clamp", "Hardtanh"),
)
# These stop a gradient by their input's value alone.
GATE_NODES = ("Relu", "Threshold", "Hardtanh", "Hardswish", "Hardsigmoid", "Clamp")
MAX_POOL_NODES = ("MaxPool2D", "MaxPool3D", "AdaptiveMaxPool2D", "AdaptiveMaxPool3D")
# With these, the gates and the poolings, no position can be masked.
UNMASKING_NODES = (
    *(LEAF_NODE, "Convolution", "Addmm", "MmB", "AddB", "Addcmul", "NativeBatchNorm", "Mean"),
    *("AvgPool", "AdaptiveAvgPool", "Tanh", "Sigmoid", "Gelu", "Silu", "LeakyRelu", "Elu"),
    *("LogSoftmax", "View", "UnsafeView", "Reshape", "Permute", "Clone", "Squeeze", "Unsqueeze"),
)


def nodes_behind(outputs: Tensor) -> Iterator[tuple[str, Node]]:
    """Each node of the graph once, with its class's name, starting from the last.

    That of an `autograd.Function` begins with the function's own name.
    """
    stack = [] if outputs.grad_fn is None else [outputs.grad_fn]
    seen = set(stack)
    while stack:
        node = stack.pop()
        yield type(node).__name__, node
        for parent, _ in node.next_functions:
            if parent is not None and parent not in seen:
                seen.add(parent)
                stack.append(parent)


def asks_for_node(func: object) -> bool:
    """Whether a function mode was handed a read of `.grad_fn`."""
    return getattr(func, "__self__", None) is Tensor.grad_fn


def asks_for_data(func: object) -> bool:
    """Whether a function mode was handed a read of `.data`."""
    return func == Tensor.data.__get__  # type: ignore[attr-defined]


def leaf_of(node: Any) -> Tensor:
    """The tensor that a LEAF_NODE stands for."""
    return node.variable


def custom_function_of(node: Node) -> type | None:
    """The `autograd.Function` that made the node, if one did."""
    return vars(type(node))["_forward_cls"] if isinstance(node, BackwardCFunction) else None


def lacks_derivative(node: Node) -> bool:
    """Whether the node's operation has no derivative in torch."""
    return "NotImplemented" in node.name()


def may_cut_first_axis(node: Node) -> bool:
    """Whether one of CUTTING_NODES may work on axis 0. One on several axes records none."""
    return getattr(node, "_saved_dim", 0) == 0


def pooling_windows(node: Any) -> tuple[Any, ...] | None:
    """A max pooling's (kernel, stride, padding, ceil_mode), or None if it is dilated."""
    if set(node._saved_dilation) != {1}:
        return None
    return node._saved_kernel_size, node._saved_stride, node._saved_padding, node._saved_ceil_mode


def pooled_input(node: Any) -> Tensor:
    """The input that a max pooling's node has saved."""
    return node._saved_self.detach()
