"""`Laplace.evaluate`: the posterior beside the plain network and temperature scaling."""

from .report import Report
from .steps import evaluate, rival_scale

__all__ = ["Report", "evaluate", "rival_scale"]
