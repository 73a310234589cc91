"""What a served module checks of a request, and of the way in which it is being run."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from ..data.batches import Batch
from ..data.values import Arguments
from ..errors import SubnetlapError, UnsupportedModelError
from ..support.torch_internals import tree_flatten, tree_map


@dataclass(frozen=True)
class ExampleShapes:
    """The shapes, without the batch axis, of the example that a module was made on."""

    axes: int | None  # of its first tensor, with the batch axis; None if a batch cannot be cut
    inputs: tuple[tuple[int, ...], ...]
    output: tuple[int, ...]

    @classmethod
    def of(cls, example: Batch, output: tuple[int, ...]) -> Self:
        """Read them from a batch, whose outputs have this shape for each example."""
        args, kwargs = example.arguments()
        first = first_tensor((*args, *kwargs.values()))
        if example.is_whole or first is None:
            return cls(None, (), output)
        return cls(first.ndim, tuple(tuple(x.shape[1:]) for x in example.tensors), output)

    def with_batch_axis(self, call: Arguments) -> Arguments | None:
        """The call as a batch of one, if each of its tensors is shaped like one example."""
        tensors = [leaf for leaf in tree_flatten(call)[0] if isinstance(leaf, Tensor)]
        if not tensors or any(tuple(tensor.shape) not in self.inputs for tensor in tensors):
            return None
        batch: Arguments = tree_map(lambda x: x[None] if isinstance(x, Tensor) else x, call)
        return batch

    def axes_error(self, first: Tensor) -> SubnetlapError:
        """Make the error for a request whose `first` tensor has more or fewer axes."""
        cure = "put the examples on axis 0, each shaped as in the fit"
        if first.ndim + 1 == self.axes:
            cure = "if it is one example without a batch axis, pass x[None]"
        return SubnetlapError(
            f"The input has shape {tuple(first.shape)}, but the module was made for inputs with "
            f"{self.axes} axes; {cure}."
        )


def require_examples(first: Tensor | None) -> None:
    """Refuse a request whose first tensor has no rows. A compiled program cannot ask that."""
    if first is not None and not torch.compiler.is_compiling() and not first.shape[0]:
        raise SubnetlapError("The batch is empty; pass at least one example.")


def refuse_older_exporter() -> None:
    """Refuse ONNX's exporter by TorchScript, which lacks several of the posterior's operations."""
    if torch.jit.is_tracing() and torch.onnx.is_in_onnx_export():
        raise SubnetlapError(
            "The older ONNX exporter cannot write this module. Use the one built on torch.export: "
            "torch.onnx.export(module, inputs, path, dynamo=True)."
        )


def replaced_layers_error() -> UnsupportedModelError:
    """Make the error for a module whose model has lost weights that the posterior reads."""
    return UnsupportedModelError(
        "Layers of the module's model were replaced, as quantize_dynamic does, and the posterior "
        "needs their float weights. Make the module again with to_module. To shrink it, use "
        "module.bfloat16(), or fit on a model whose frozen weights are quantised already."
    )


def first_tensor(values: Iterable[object]) -> Tensor | None:
    """The first tensor with a batch axis, in sequences, mappings, graphs and other objects too."""
    for value in values:
        if isinstance(value, Tensor):
            tensor = value if value.ndim else None
        elif isinstance(value, (tuple, list)):
            tensor = first_tensor(value)
        elif callable(getattr(value, "values", None)):
            tensor = first_tensor(value.values())  # type: ignore[attr-defined]
        else:
            attributes = getattr(value, "__dict__", {}).values()
            tensor = first_tensor([item for item in attributes if isinstance(item, Tensor)])
        if tensor is not None:
            return tensor
    return None
