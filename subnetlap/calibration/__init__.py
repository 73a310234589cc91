"""`Laplace.calibrate`, over any predictor. Begin with steps.py.

The prior is chosen by its *ridge*: its level over the curvature's scale. The calibrated link's own
numbers are an `Adjustment`, which search.py tunes, and the guarantees' scores are in decisions/.
adapting.py has the steps of `Laplace.adapt`.
"""

from .adapting import adapt
from .bias import takes_bias
from .steps import Options, calibrate

__all__ = ["Options", "adapt", "calibrate", "takes_bias"]
