"""Tensors that stand for a model's own, and answer to its code as those would.

A `forward` may read an attribute of a parameter, or call a method of its class. Neither outlasts
`detach`, `clone`, `copy.deepcopy` or any arithmetic.
"""

from torch import Tensor, nn

from ..errors import warn
from ..subnet import is_plain_float


def disguised(tensor: Tensor, original: Tensor) -> Tensor:
    """Give a tensor of ours the class of the `original`, and let the two share their attributes."""
    if tensor is not original:
        set_class(tensor, type(original))
        tensor.__dict__ = vars(original)
    return tensor


def set_class(tensor: Tensor, kind: type[Tensor]) -> None:
    """Change a tensor's class in place, so that it keeps its identity and its place in a graph."""
    try:
        tensor.__class__ = kind
    except TypeError:
        warn(
            f"The model's tensors of class {kind.__name__} are plain ones in our passes, without "
            "its methods and slots. If forward reads those, remove __slots__ from the class."
        )


def alias_of(weight: Tensor, copy: bool) -> Tensor:
    """A stand-in with no gradient, on the weight's memory or on a copy of it."""
    if not is_plain_float(weight):
        return weight
    data = weight.detach().clone() if copy or weight.is_inference() else weight.data
    return disguised(nn.Parameter(data, requires_grad=False), weight)


def copy_of(tensor: Tensor) -> Tensor:
    """A stand-in with no gradient and its own memory, for a buffer or any other tensor."""
    copy = tensor.detach().clone()
    return disguised(copy, tensor) if type(copy) is Tensor else copy  # a subclass copies itself
