"""SHIM: the old entry points."""

from collections.abc import Iterable
from contextlib import nullcontext

from ..data.batches import Batch
from ..jacobians.differentiator import Session
from ..posterior.state import FitState
from . import evidence, validation
from .space import DEFAULT_BOUNDS as DEFAULT_BOUNDS
from .space import Options
from .table import best_common_nll

Bounds = tuple[float, float]


def check_bounds(bounds: object) -> Bounds:
    return Options.checked(bounds=bounds, separately=False, noise=False).bounds


def by_evidence(state: FitState, bounds: Bounds, noise: bool, separately: bool = False) -> FitState:
    return evidence.by_evidence(state, Options(bounds=bounds, separately=separately, noise=noise))


def by_validation(
    state: FitState,
    session: Session,
    groups: Iterable[Batch],
    bounds: Bounds,
    noise: bool,
    quiet: bool = False,
    separately: bool = False,
) -> FitState:
    options = Options(bounds=bounds, separately=separately, noise=noise)
    if quiet:
        return best_common_nll(state, session, groups, options)[0]
    return validation.by_validation(state, lambda _: nullcontext((session, groups)), options)
