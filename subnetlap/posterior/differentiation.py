"""The differentiator that gives a posterior the rows that its structure takes."""

from ..errors import SubnetlapError
from ..jacobians.differentiator import Differentiator
from ..jacobians.planning.plan import check_engine
from ..model.calling import ModelCall
from .state import FitState


def differentiator_for(
    state: FitState, call: ModelCall, engine: str, memory_limit: int
) -> Differentiator:
    """Make a differentiator for the state's subnet, or refuse an engine that cannot serve it."""
    by_layer = state.curvature.by_layer
    if by_layer and engine not in ("auto", "layerwise"):
        check_engine(engine)
        raise SubnetlapError(
            f'structure="{state.curvature.name}" needs the inputs of each layer, which '
            f'engine="{engine}" does not give; use engine="auto".'
        )
    return Differentiator(call, state.subnet, engine, memory_limit, by_layer)
