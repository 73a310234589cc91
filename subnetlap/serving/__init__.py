"""`Laplace.to_module`: a posterior and a copy of its model, as one `nn.Module`.

Begin with building.py, which chooses between traceable.py and general.py.
"""

from .building import to_module

__all__ = ["to_module"]
