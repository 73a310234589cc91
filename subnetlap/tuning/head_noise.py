"""The noise of each regression head. It weights that head's share of the one curvature."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import cast

import numpy as np
import torch
from torch import Tensor

from ..data.batches import Batch
from ..errors import SubnetlapError
from ..jacobians.differentiator import Session
from ..likelihoods.heads import HeadsLikelihood
from ..posterior.state import FitState
from ..structures.noise_groups import by_noise_group
from ..structures.responses import log_det_near
from ..support.devices import CPU
from ..support.reservoir import Reservoir
from . import common as tuning
from . import separately as tuning_separately
from .space import Space, minimise
from .table import DECADE
from .validation import output_chunks

NOT_KEPT = (
    'The curvature was not kept by head, as it is only without clip, curvature="ef" or a moved '
    'mean, and for "full" with a '
    "subnet of at most about 2,000 weights"
)
_ROUNDS, _SMALL_GAIN = 12, 1e-4
_MOST_TARGETS = 2**18


def has_noisy_heads(state: FitState) -> bool:
    return bool(state.likelihood.noise.group_shape)


def with_head_noise(state: FitState, factors: Tensor) -> FitState:
    """As if fitted with each head's noise times its one of `factors` (heads,)."""
    heads, sums = cast(HeadsLikelihood, state.likelihood), state.residual_squares
    if torch.allclose(factors, torch.ones_like(factors), rtol=1e-12, atol=0):
        return state
    if sums is None:
        raise SubnetlapError(f"{NOT_KEPT}; fit again with the other noise_std.")
    (squares, counts), gains = sums.T, factors**-2
    change = float(counts @ factors.log() + squares @ (gains - 1) / 2)
    return replace(
        state.with_likelihood(heads.with_noise(heads.noise.times(factors.tolist()))),
        curvature=by_noise_group(state.curvature).reweighted(gains),
        totals=replace(state.totals, log_likelihood=state.totals.log_likelihood - change),
        residual_squares=torch.stack([squares * gains, counts], dim=1),
    )


def by_evidence(state: FitState, bounds: tuple[float, float], separately: bool) -> FitState:
    """The prior and the noises together, and then the prior alone, which warns of its edges."""
    assert state.residual_squares is not None
    names = state.prior.group_names() if separately else ["all"] * len(state.prior.group_names())
    unique = list(dict.fromkeys(names))
    space = Space(unique, list(map(unique.index, names)), bounds, True, len(state.residual_squares))
    best = space.inside(tuning.by_evidence(state, bounds, False, quiet=True))
    for _ in range(_ROUNDS):
        log_factors, log_noises = np.split(_optimum(best, space), [len(unique)])
        candidate = space.moved(best, np.append(log_factors, 0.0))
        candidate = with_head_noise(candidate, torch.from_numpy(np.exp(log_noises)))
        if (gain := candidate.log_evidence() - best.log_evidence()) > 0:
            best = candidate
        if not gain > _SMALL_GAIN:
            break
    return (tuning_separately if separately else tuning).by_evidence(best, bounds, False)


def best_factor(view: FitState, session: Session, groups: Iterable[Batch], plain: bool) -> float:
    """The likeliest on one head's noise: for the `plain` network, or beside the variance."""
    from scipy.optimize import minimize_scalar  # slow to import

    sample = Reservoir(_MOST_TARGETS, session.owner.memory_limit / 16)
    for group in groups:
        for chunk, f, y in output_chunks(view, session, group):
            pieces = [
                view.covariance.diagonal_blocks(rows, 1).view(len(f), -1) for rows in chunk.pieces()
            ]
            shares = torch.cat(pieces, dim=1) / y[..., 1].square()
            columns = {
                "squares": view.likelihood.noise.squares(f, y),
                "shares": shares * (not plain),
            }
            sample.add({name: values.flatten().to(CPU) for name, values in columns.items()})
            del chunk
    squares, shares = (sample.sample()[name] for name in ("squares", "shares"))

    def nll(log_factor: float) -> float:
        total = shares + math.exp(2 * log_factor)
        return float((total.log() + squares / total).mean())

    highest = math.log(max(float(squares.mean()), 1e-30)) / 2
    # A wide prior could explain all the residuals, and leave no noise at all.
    return math.exp(minimize_scalar(nll, bounds=(highest - DECADE, highest + 1)).x)


def _optimum(state: FitState, space: Space) -> np.ndarray:
    assert state.residual_squares is not None
    covariance, (squares, counts) = state.covariance, state.residual_squares.T.numpy()
    likeliest = np.log((squares / counts.clip(min=1)).clip(min=1e-30)) / 2
    reach = (likeliest[:, None] + [-4 * DECADE, 4 * DECADE]) * (counts[:, None] > 0)
    box = space.box(state, reach)
    log_det = log_det_near(covariance, space.freedom(state, box))
    penalties = space.by_group(state.prior.penalties(state.mean))
    weights, sums, sizes = (
        torch.from_numpy(each.copy()).to(covariance.device) for each in (penalties, squares, counts)
    )

    def loss(log_factors: Tensor, log_noises: Tensor) -> Tensor:
        volume = log_det(log_factors, -2 * log_noises).to(covariance.device)
        misfit = sizes @ log_noises + sums @ (-2 * log_noises).exp() / 2
        return (weights @ log_factors.exp() + volume) / 2 + misfit / state.temperature

    determined = space.by_group(covariance.effective_parameters()).clip(min=1e-12)
    stiffness = np.concatenate([1 + determined / 2, 1 + 2 * counts / state.temperature])
    return minimise(
        loss, space, box, [np.zeros(len(box))], stiffness, 1e-11, covariance.device
    ).point
