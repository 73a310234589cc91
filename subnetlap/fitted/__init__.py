"""A posterior together with its model: what a `Laplace` and a served module both hold.

Begin with single.py, which serves one output. base.py has what heads and preferences share with it.
"""

from ..posterior.state import FitState
from .base import Fitted
from .heads import Heads
from .preference import Preference
from .single import SingleOutput


def fitted_class(state: FitState) -> type[Fitted]:
    """The kind of `Fitted` that serves the outputs of this fit."""
    if state.output.form is not None:
        return Heads
    return Preference if state.output.pairs else SingleOutput
