"""`Laplace.to_module`: a posterior and a copy of its model, as one `nn.Module`."""

from .building import to_module

__all__ = ["to_module"]
