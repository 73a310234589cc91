"""`Laplace.to_module`: a posterior and a copy of its model, as one `nn.Module`.

Begin with building.py, which chooses between traceable.py and general.py. deciding.py then adds the
rules of decisions/.
"""

from .building import to_module
from .deciding import Promises

__all__ = ["Promises", "to_module"]
