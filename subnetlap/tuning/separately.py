"""A prior for each pattern or layer, and a noise for each output.

Both searches start from the best common factor, and minimise a differentiable model of their
criterion. A result counts only if the criterion itself, computed as for any posterior, agrees.
Where the model is right only near its centre, it is made again around the result.
"""

from collections.abc import Iterable, Iterator
from itertools import product

import numpy as np
import torch
from torch import Tensor

from ..data.batches import Batch
from ..data.subsample import Subsample
from ..errors import SubnetlapError
from ..jacobians.differentiator import Session
from ..posterior.state import FitState
from ..prediction.drawn.passes import look_ahead
from ..structures.responses import log_det_near
from . import common as tuning
from .drawn import warn_of_evidence
from .space import Optimum, Space, minimise
from .table import DECADE
from .validation import RecordedNll, is_worth_it, scores

_EVIDENCE_ROUNDS, _VALIDATION_ROUNDS = 12, 3
_SMALL_GAIN = 1e-4  # in nats: of the evidence, or for each validation target
_KEPT_EXAMPLES = 2**15
_OFFSETS = {2: (-3, -1.5, 0, 1.5, 3), 3: (-2, 0, 2)}  # in decades, for a scan of so few groups


def by_evidence(state: FitState, bounds: tuple[float, float], tune_noise: bool) -> FitState:
    space = Space.of(state, bounds, tune_noise)
    if len(space.names) == space.noises == 1:
        return tuning.by_evidence(state, bounds, tune_noise)
    warn_of_evidence(state)
    best = space.inside(tuning.by_evidence(state, bounds, tune_noise, quiet=True))
    evidence = best.log_evidence()
    for done in range(_EVIDENCE_ROUNDS if space.noises > 1 else 1):
        optimum = _evidence_optimum(best, space, not done)
        candidate = space.moved(best, optimum.point)
        if (gain := candidate.log_evidence() - evidence) > 0:
            best, evidence = candidate, evidence + gain
        if not gain > _SMALL_GAIN or abs(gain - optimum.gain) < _SMALL_GAIN / 100:
            break
    optimum.warn_of_edges(space, "evidence", 1e-2)
    return best


def _evidence_optimum(state: FitState, space: Space, is_first: bool) -> Optimum:
    """In these logarithms the negative log-evidence is convex."""
    covariance, totals, power = state.covariance, state.totals, state.spec.noise_power
    penalties = space.by_group(state.prior.penalties(state.mean))
    count = totals.outputs / space.noises  # of each noise's residuals
    summed = np.array([totals.squares])
    if space.noises > 1 and state.residual_squares is not None:
        summed = state.residual_squares.flatten().numpy()
    mean_squares = summed / (count * state.noise**2)
    likeliest = np.log(mean_squares.clip(min=1e-30 / state.noise**2)) / 2
    box = space.box(state, likeliest[:, None] + [-4 * DECADE, 4 * DECADE])
    log_det = log_det_near(covariance, space.freedom(state, box))
    weights, squares = (
        torch.from_numpy(e).to(covariance.device) for e in (penalties, mean_squares)
    )

    def loss(log_factors: Tensor, log_noises: Tensor) -> Tensor:
        volume = log_det(log_factors, -power * log_noises).to(covariance.device)
        misfit = (log_noises + squares * (-2 * log_noises).exp() / 2).sum()
        return (weights @ log_factors.exp() + volume) / 2 + misfit * count / state.temperature

    determined = space.by_group(covariance.effective_parameters()).clip(min=1e-12)
    start = np.concatenate([0 * penalties, _proportions(mean_squares) * is_first])
    stiffness = [*(1 + determined / 2), *[2 * count / state.temperature] * space.noises]
    return minimise(loss, space, box, [start], np.array(stiffness), 1e-11, covariance.device)


def by_validation(
    state: FitState,
    session: Session,
    groups: Iterable[Batch],
    bounds: tuple[float, float],
    tune_noise: bool,
) -> FitState:
    """The common factor sees all the data. The rest reads a bounded sample, kept on the way."""
    space = Space.of(state, bounds, tune_noise)
    if len(space.names) == space.noises == 1:
        return tuning.by_validation(state, session, groups, bounds, tune_noise)
    is_estimated, groups = look_ahead(state, session, groups)
    if is_estimated:
        raise SubnetlapError(
            "Over a vocabulary this large, only the prior's common factor can be tuned on data. "
            "Take its proportions from the evidence first: tune(separately=True).tune(data)."
        )
    kept = Subsample(_KEPT_EXAMPLES, session.owner.memory_limit)

    def keeping() -> Iterator[Batch]:
        for group in groups:
            kept.read([group])
            yield group

    common = tuning.by_validation(state, session, keeping(), bounds, tune_noise, quiet=True)
    best = space.inside(common)
    # The NLL is not convex, and is flat wherever a prior is far too strong or too weak to matter.
    # So the first round also starts from the evidence's choice, which lies between.
    other = tuning.by_evidence(common, bounds, tune_noise=False, quiet=True)
    level = other.covariance.level
    for done in range(_VALIDATION_ROUNDS):
        optimum, is_exact = _validation_optimum(best, space, session, kept, None if done else level)
        steps = (1.0,) if is_exact else (1.0, 0.5)
        candidates = [space.moved(best, step * optimum.point) for step in steps]
        nlls, weights = scores([best, *candidates], session, kept)
        gains = np.nan_to_num(nlls[0] - nlls[1:], nan=-np.inf)
        index = int((gains @ weights).argmax())
        if not is_worth_it(gains[index], weights, kept, space.size):
            break
        best = candidates[index]
        if is_exact or np.average(gains[index], weights=weights) < 10 * _SMALL_GAIN:
            break
    optimum.warn_of_edges(space, "validation NLL", _SMALL_GAIN)
    return best


def _validation_optimum(
    state: FitState, space: Space, session: Session, kept: Subsample, level: float | None
) -> tuple[Optimum, bool]:
    """And whether its model of the NLL was exact. The first round has a `level` to start from."""
    # A common noise follows the largest output, so the others' may lie far below it.
    reach = [-8 * DECADE, 2 * DECADE] if space.noises > 1 else [-3 * DECADE, 2 * DECADE]
    box = space.box(state, np.array(reach))
    nll = RecordedNll(state, session, kept, space.freedom(state, box))
    starts = [np.zeros(len(box))]
    if level is not None:
        squares = nll.mean_squares(space.noises).numpy() if space.noises > 1 else np.ones(1)
        log_noises = _proportions(squares)
        middle = np.log(level / space.levels(state))
        starts = [np.concatenate([each, log_noises]) for each in (0 * middle, middle)]
        if len(middle) in _OFFSETS:  # another group may explain the same errors better
            offsets = product(DECADE * np.array(_OFFSETS[len(middle)]), repeat=len(middle))
            lattice = [np.concatenate([middle + each, log_noises]) for each in offsets]
            starts[1] = min(lattice, key=lambda point: nll.value(point.clip(*box.T)))
    stiffness = np.array([0.01] * len(space.names) + [2 / space.noises] * space.noises)
    optimum = minimise(nll, space, box, starts, stiffness, 1e-7, state.covariance.device)
    return optimum, nll.response.is_exact


def _proportions(mean_squares: np.ndarray) -> np.ndarray:
    """The logarithms of factors that share out a common noise as these residuals would."""
    mean_squares = mean_squares.clip(min=1e-300)
    return np.log(mean_squares / mean_squares.mean()) / 2
