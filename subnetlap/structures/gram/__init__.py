"""The exact posterior in data space, by Woodbury's identity.

It keeps the rows R themselves, which are smaller than G = RᵀR while the weights outnumber them.
"""

from .covariance import GramCovariance
from .structure import Gram

__all__ = ["Gram", "GramCovariance"]
