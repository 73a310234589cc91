"""`shared`: the mark on an input that is never cut."""

import numpy as np
import torch
from torch import Tensor

from ..errors import SubnetlapError

_MARK = "_subnetlap_shared"  # an attribute, which says whether the tensor was a NumPy array


def shared(tensor: Tensor | np.ndarray) -> Tensor:
    """Mark an input that all examples share, so that it is never cut, whatever its length.

    The result is an ordinary tensor on the same memory, which the model takes as it is. What is
    computed from it, even by `.to()`, is not marked. A fit remembers which arguments were, also in
    its file. If all of a batch's inputs are marked, it is taken whole, as a graph is, with an
    example for each row of the output.

    >>> class Scaled(nn.Linear):
    ...     def forward(self, x, scale):
    ...         return super().forward(x * scale)
    >>> x, scale = torch.randn(4, 4), torch.rand(4)  # four features, and by chance four examples
    >>> laplace = sl.fit(Scaled(4, 1), [((x, sl.shared(scale)), torch.randn(4))], "regression")
    >>> laplace.predict((x[:2], scale)).mean.shape
    torch.Size([2, 1])
    """
    if type(tensor) is np.ndarray and tensor.dtype.kind in "biufc":
        alias = torch.from_numpy(np.require(tensor, requirements=["C", "W", "E"]))
        setattr(alias, _MARK, True)
        return alias
    if not isinstance(tensor, Tensor):
        raise SubnetlapError(
            f"shared takes a tensor or a NumPy array of numbers; got {type(tensor).__name__}."
        )
    alias = tensor.view_as(tensor) if tensor.requires_grad else tensor.detach()
    setattr(alias, _MARK, was_an_array(tensor))
    return alias


def is_marked(value: object) -> bool:
    """Whether it came from `shared`."""
    return isinstance(value, Tensor) and hasattr(value, _MARK)


def was_an_array(tensor: Tensor) -> bool:
    """Whether `shared` made it of a NumPy array."""
    return getattr(tensor, _MARK, False)
