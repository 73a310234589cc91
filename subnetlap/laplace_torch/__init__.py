"""Backends that speed up laplace-torch's own classes, and the export of a posterior to them."""

from .backends import SubnetEF, SubnetGGN
from .export import to_laplace_torch

__all__ = ["SubnetEF", "SubnetGGN", "to_laplace_torch"]
