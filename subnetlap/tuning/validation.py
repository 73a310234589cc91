"""Tuning by the NLL on validation data.

The common factors are read from a spline through a table. A separate search has two starts, as this
criterion is not convex. It keeps a sample of the examples, which go through the model twice more:
to record what the search needs, and to check its result. If not all were kept, the gain must exceed
two standard errors and what fitting that many numbers gains by chance.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
import torch
from torch import Tensor

from ..data.batches import Batch
from ..data.subsample import Subsample
from ..errors import SubnetlapError
from ..jacobians.differentiator import Session
from ..jacobians.rows import Rows
from ..likelihoods.links.quadrature import Quadrature
from ..posterior.linearisation import linearise
from ..posterior.state import FitState
from ..prediction.choice import choose_predictor
from ..prediction.predictor import Wanted
from ..support.devices import CPU, send
from . import drawn
from .evidence import best_common_evidence
from .head_noise import with_likeliest_head_noise
from .passes import Read, output_chunks
from .records import RecordedNll
from .search import NEGLIGIBLE, ByAutograd, Optimum, minimise, warn_of_edges
from .space import DECADE, Options, Space, noise_proportions
from .table import best_common_nll

_ROUNDS = 3
_KEPT_EXAMPLES = 2**15
_OFFSETS = {2: (-3, -1.5, 0, 1.5, 3), 3: (-2, 0, 2)}  # in decades, for a scan of so few groups


def by_validation(state: FitState, read: Read, options: Options) -> FitState:
    """The posterior whose prior and noise have the lowest NLL on the data that `read` gives.

    It is called once, with None, unless `options.tunes_heads(state)`.
    """
    if options.tunes_heads(state):
        # The noises of the plain network, a prior for those, and the noises beside its variance.
        options = replace(options, noise=False)
        state = with_likeliest_head_noise(state, read, plain=True)
        with read(None) as (session, groups):
            state, _ = best_common_nll(state, session, groups, options)
        state = with_likeliest_head_noise(state, read, plain=False)
    with read(None) as (session, groups):
        space = Space.of(state, options)
        predictor, groups = choose_predictor(session, state, None, groups, Wanted())
        needs_draws = not predictor.sweeps_ridges
        if needs_draws and space.is_common:
            return drawn.by_validation(state, session, groups, options.bounds)
        if needs_draws:
            raise SubnetlapError(
                "Over a vocabulary this large, only the prior's common factor can be tuned on "
                "data. Take its proportions from the evidence first: "
                "tune(separately=True).tune(data)."
            )
        if space.is_common:
            state, edges = best_common_nll(state, session, groups, options)
        else:
            state, edges = _separately(state, session, groups, space, options)
        warn_of_edges(state, space, edges, "validation NLL")
    return state


def _separately(
    state: FitState, session: Session, groups: Iterable[Batch], space: Space, options: Options
) -> tuple[FitState, np.ndarray]:
    """The common factors see all the data. The rest reads a bounded sample, kept on the way."""
    kept = Subsample(_KEPT_EXAMPLES, session.memory_limit)

    def keeping() -> Iterator[Batch]:
        for group in groups:
            kept.read([group])
            yield group

    common, _ = best_common_nll(state, session, keeping(), options)
    best = space.inside(common)
    # The NLL is not convex, and is flat wherever a prior is far too strong or too weak to matter.
    # So the first round also starts from the evidence's choice, which lies between.
    level = best_common_evidence(common, replace(options, noise=False))[0].covariance.level
    for done in range(_ROUNDS):
        optimum, is_exact = _optimum(best, session, kept, space, None if done else level)
        steps = (1.0,) if is_exact else (1.0, 0.5)
        candidates = [space.moved(best, step * optimum.point) for step in steps]
        nlls, weights = _nlls([best, *candidates], session, kept)
        improvements = np.nan_to_num(nlls[0] - nlls[1:], nan=-np.inf)
        index = int((improvements @ weights).argmax())
        mean = np.average(improvements[index], weights=weights)
        if not mean > _chance_improvement(improvements[index] - mean, weights, kept, space):
            break
        best = candidates[index]
        if is_exact or mean < 10 * NEGLIGIBLE:
            break
    return best, optimum.edges


def _optimum(
    state: FitState, session: Session, kept: Subsample, space: Space, level: float | None
) -> tuple[Optimum, bool]:
    """The optimum of the NLL's model, and whether that is exact. `level` gives a second start."""
    # A common noise follows the largest output, so the others' may lie far below it.
    decades = np.array([-8, 2] if space.by_noise_group else [-3, 2])
    box = space.box(state, DECADE * decades)
    nll = RecordedNll(state, session, kept, space.for_covariance(state, box))
    loss = ByAutograd(nll, space, state.covariance.device)
    priors = len(space.names)
    starts = [np.zeros(len(box))]
    if level is not None:
        if space.by_noise_group:
            starts[0][priors:] = noise_proportions(nll.mean_squares(space.noises))
        middle = np.log(level / space.levels(state))
        # A scan, as another group may explain the same errors better.
        offsets = product(DECADE * np.array(_OFFSETS.get(priors, [0])), repeat=priors)
        scan = [np.append(middle + each, starts[0][priors:]).clip(*box.T) for each in offsets]
        starts.append(min(scan, key=loss.value) if len(scan) > 1 else scan[0])
    stiffness = np.array([0.01] * priors + [2 / space.noises] * space.noises)
    optimum = minimise(
        loss, box, starts, stiffness=stiffness, tolerance=1e-7, least_slope=NEGLIGIBLE
    )
    return optimum, nll.response.is_exact


def _nlls(
    states: Sequence[FitState], session: Session, kept: Subsample
) -> tuple[np.ndarray, np.ndarray]:
    """Each kept example's NLL under each state, (states, examples), and the examples' weights."""
    quadrature = Quadrature(session.dtype, may_wait=False)
    first = states[0].covariance

    def blocks(rows: Rows, width: int) -> Tensor:
        return torch.stack([state.covariance.diagonal_blocks(rows, width) for state in states])

    nlls = []
    batches, weights = zip(*kept.sample(len(kept)), strict=True)
    for batch in batches:
        groups = [linearise(session, state.spec, batch) for state in states]
        targets = [send(group.y, first.device) for group in groups]  # which hold each one's noise
        for chunk in output_chunks(groups[0], first, copies=2 * len(states)):
            covariances = chunk.blocks(partial(blocks, width=groups[0].layout.width))
            terms = [
                group.likelihood.link.log_predictive(chunk.f, each, y[chunk.place], quadrature)
                for group, each, y in zip(groups, covariances, targets, strict=True)
            ]
            nlls.append(-torch.stack(terms).detach())
            del chunk, covariances, terms
    return torch.cat(nlls, dim=1).to(CPU).numpy(), np.concatenate(weights)


def _chance_improvement(
    deviations: np.ndarray, weights: np.ndarray, kept: Subsample, space: Space
) -> float:
    """What the kept examples' mean NLL may improve by, with no improvement on all the data.

    If some were not kept, that is what fitting alone would give, and two standard errors.
    """
    if len(kept) < kept.capacity or len(kept) == kept.population:
        return 0.0
    tuned = len(space.names) + space.noises * space.tunes_noise
    return tuned / len(kept) + 2 * math.hypot(*weights * deviations) / float(weights.sum())
