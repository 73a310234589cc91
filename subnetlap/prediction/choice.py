"""The one place that decides how the outputs' variance is computed."""

from collections.abc import Iterable, Iterator
from itertools import chain

from ..data.batches import Batch
from ..errors import SubnetlapError
from ..jacobians.differentiator import Session
from ..likelihoods.axes import require_same_class_axis
from ..posterior.state import FitState
from .calibration import Calibration
from .closed_form.predictor import ClosedFormPredictor
from .drawn.predictor import DrawnPredictor
from .exact import ExactPredictor
from .one_pass import OnePassPredictor
from .predictor import Predictor, Wanted


def choose_predictor(
    session: Session,
    state: FitState,
    calibration: Calibration | None,
    groups: Iterable[Batch],
    wanted: Wanted,
) -> tuple[Predictor, Iterator[Batch]]:
    """Pick a predictor by a look at the first group. Returns it, and all the groups."""
    groups = iter(groups)
    first = next(groups, None)
    if first is None:
        return ExactPredictor(session, state, calibration), groups
    _, layout = state.spec.for_outputs(session.output_shape(first), first.targets)
    if state.output_probe is not None:
        require_same_class_axis(state.output_probe.shape, layout.shape, layout.axis)
    groups = chain([first], groups)
    is_vocabulary = state.likelihood.link.needs_draws(layout)
    if is_vocabulary and _may_draw(session, state, calibration, wanted):
        return DrawnPredictor(session, state, calibration), groups
    if wanted.for_scoring and calibration is not None and not calibration.reads_variance:
        return OnePassPredictor(session, state, calibration), groups
    needs_rows = is_vocabulary or wanted.joint or layout.has_token_classes(first)
    if not needs_rows and ClosedFormPredictor.suits(session, state, layout):
        return ClosedFormPredictor(session, state, calibration), groups
    return ExactPredictor(session, state, calibration), groups


def _may_draw(
    session: Session, state: FitState, calibration: Calibration | None, wanted: Wanted
) -> bool:
    """Whether an estimate from draws can give what is wanted, and nothing exact was promised."""
    if wanted.link != "auto":
        return False
    whole_covariance = wanted.covariance is True and not wanted.top_k
    if wanted.joint or session.differentiable or whole_covariance:
        if calibration is not None:
            raise SubnetlapError(
                "Over a vocabulary this large, the calibrated link has no gradient, and no "
                'joint or whole covariance. Pass link="sobol" for exact plain Laplace.'
            )
        return False
    return calibration is not None or not wanted.top_k or state.likelihood.labels.are_shifted
