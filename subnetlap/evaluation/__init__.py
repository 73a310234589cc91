"""`Laplace.evaluate`: the posterior beside the plain network and its rival. Begin with steps.py.

`sl.metrics` and `sl.plot` share statistics.py and figure.py with it, and outcomes.py is theirs.
"""

from .report import Report
from .steps import evaluate

__all__ = ["Report", "evaluate"]
