"""The user's own module, inside those that only run it in another way."""

from torch import nn

from ..support.torch_internals import COMPILED_CHILD, own_children

DATA_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)


def innermost(model: nn.Module) -> nn.Module:
    """The model without torch.compile's wrapper and the data-parallel ones."""
    name = "module" if isinstance(model, DATA_PARALLEL) else COMPILED_CHILD
    children = own_children(model)  # `getattr` may be forwarded to a wrapped module
    return innermost(children[name]) if name in children else model
