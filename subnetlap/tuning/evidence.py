"""Tuning by the evidence, from the stored curvature alone."""

from bisect import bisect
from dataclasses import replace

import numpy as np

from ..posterior.evidence import common_log_det
from ..posterior.few_examples import warn_of_few_examples
from ..posterior.state import FitState
from ..structures.responses import log_det_near
from .drawn import warn_of_evidence
from .search import NEGLIGIBLE, ByAutograd, Optimum, minimise, minimise_common, warn_of_edges
from .space import DECADE, Options, Space, noise_proportions

_ROUNDS = 12


def by_evidence(state: FitState, options: Options) -> FitState:
    """The posterior whose prior and noise have the highest evidence. Call it in `own_modes`."""
    state.require_evidence()
    warn_of_few_examples(state, "their evidence finds too strong a prior, and too much noise")
    if options.tunes_heads(state):
        # The prior and the noises together, and then the prior alone, which warns of its edges.
        state, _ = _separately(state, Space.of(state, options), options)
        options = replace(options, noise=False)
    space = Space.of(state, options)
    warn_of_evidence(state)
    if space.is_common:
        state, edges = best_common_evidence(state, options)
    else:
        state, edges = _separately(state, space, options)
    warn_of_edges(state, space, edges, "evidence")
    return state


def best_common_evidence(state: FitState, options: Options) -> tuple[FitState, np.ndarray]:
    """The posterior at the common factors of the highest evidence, and the edges that it is at."""
    space = Space.common(state, options)
    box = _box(state, space)
    loss = state.evidence(common_log_det(state.covariance)).loss
    # The loss is convex, so start where its slope in the prior turns positive.
    factors = np.linspace(box[0, 0], box[0, 1], 15)
    noise = box[1].mean()
    turn = bisect(factors, 0, key=lambda factor: loss(np.array([factor, noise]))[1][0])
    start = np.array([factors[max(0, turn - 1) : turn + 1].mean(), noise])
    return minimise_common(state, loss, box, start)


def _separately(state: FitState, space: Space, options: Options) -> tuple[FitState, np.ndarray]:
    best = space.inside(best_common_evidence(state, options)[0])
    evidence = best.log_evidence()
    for done in range(_ROUNDS if space.noises > 1 else 1):  # only gains make the model inexact
        optimum, promised = _optimum(best, space, is_first=not done)
        candidate = space.moved(best, optimum.point)
        rise = candidate.log_evidence() - evidence
        if rise > 0:
            best = candidate
            evidence += rise
        if not rise > NEGLIGIBLE or abs(rise - promised) < NEGLIGIBLE / 100:
            break
    return best, optimum.edges


def _optimum(state: FitState, space: Space, is_first: bool) -> tuple[Optimum, float]:
    """The optimum of the evidence's model around `state`, and the rise that the model promises."""
    covariance = state.covariance
    box = _box(state, space)
    log_det = log_det_near(covariance, space.for_covariance(state, box))
    with_slopes = ByAutograd(log_det, space, covariance.device)
    loss = state.evidence(with_slopes, space.groups, space.by_noise_group).loss
    mean_squares, counts = _residuals(state, space)
    start = np.zeros(len(box))
    if is_first:
        start[len(space.names) :] = noise_proportions(mean_squares)
    determined = np.bincount(space.groups, covariance.effective_parameters().numpy()).clip(min=0)
    stiffness = 1 + np.concatenate([determined / 2, 2 * counts / state.temperature])
    optimum = minimise(loss, box, [start], stiffness=stiffness, tolerance=1e-11, least_slope=1e-2)
    return optimum, loss(np.zeros(len(box)))[0] - optimum.loss


def _box(state: FitState, space: Space) -> np.ndarray:
    """Each noise may go four decades from its residuals' size. A head without any stays."""
    mean_squares, counts = _residuals(state, space)
    likeliest = np.log(mean_squares.clip(min=1e-30 / state.noise**2)) / 2
    ranges = likeliest[:, None] + [-4 * DECADE, 4 * DECADE]
    return space.box(state, ranges * (counts[:, None] > 0))


def _residuals(state: FitState, space: Space) -> tuple[np.ndarray, np.ndarray]:
    """Each noise group's mean square in units of its noise, and its number of residuals."""
    squares, counts = state.residuals(space.by_noise_group)
    return squares / counts.clip(min=1), counts
