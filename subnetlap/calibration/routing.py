"""`calibrate` and `evaluate` take another road where the outputs are a real vocabulary's."""

from collections.abc import Iterable

from .. import calibration as exactly
from .. import evaluation
from ..data.batches import Batch
from ..evaluation.drawn import VocabularyReader
from ..evaluation.reading import Reader
from ..jacobians.differentiator import Session
from ..posterior.state import FitState
from ..prediction.calibration import Calibration
from ..prediction.drawn.passes import look_ahead
from . import drawn as from_draws


def calibrate(
    state: FitState,
    session: Session,
    groups: Iterable[Batch],
    shifted: Iterable[Batch] | None,
    tolerance: float | None,
    level: float | None = None,
) -> Calibration:
    is_estimated, groups = look_ahead(state, session, groups)
    road = from_draws if is_estimated else exactly
    return road.calibrate(state, session, groups, shifted, tolerance, level)


def evaluate(
    state: FitState,
    calibration: Calibration | None,
    session: Session,
    groups: Iterable[Batch],
    unfamiliar: Iterable[Batch] | None,
) -> evaluation.Report:
    is_estimated, groups = look_ahead(state, session, groups)
    reader = VocabularyReader if is_estimated else Reader
    return evaluation.evaluate(state, calibration, session, groups, unfamiliar, reader)
