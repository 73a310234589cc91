"""Moving the mean by one Gauss-Newton step, with the old posterior as the new data's prior."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ..data.batches import Batch
from ..errors import SubnetlapError, warn
from ..jacobians.chunk import Chunk
from ..jacobians.differentiator import Differentiator, Session
from ..jacobians.directions import Directions
from ..jacobians.products import combinations
from ..likelihoods.base import FoldedLikelihood
from ..model.layout import OutputLayout
from ..posterior.curvature import CurvatureSpec, labelled_chunks
from ..posterior.state import FitState, Totals
from ..support.devices import CPU, to_float64
from ..support.ranks import Ranks

# The shares of the step that are scored: all of it, ever less, and none.
_SHARES = (*(2 ** (-halvings / 2) for halvings in range(41)), 0.0)
_ROUNDING = 1e-6  # of a loss, relative to its size

_NO_MODE = (
    "the mean has moved from weights that were far from the posterior's mode, so the earlier "
    "data's likelihood at the new mean is unknown"
)


def check_movable(state: FitState) -> None:
    if state.spec.clip is not None:
        raise SubnetlapError(
            "move_mean=True would let one example move the mean by any amount, which clip is "
            "there to prevent; fit without clip, or leave the mean where it is."
        )


def moved(
    old: FitState,
    new: FitState,
    differentiator: Differentiator,
    reread: Callable[[], Iterable[Batch]],
    ranks: Ranks,
) -> FitState:
    """`new` is `old` with the curvature of the groups that `reread` gives, and takes the step."""

    def summed(read: Callable[[Session], Tensor]) -> Tensor:
        def own() -> Tensor:
            with differentiator.open(shift=old.shift) as session:
                return read(session)

        total = ranks.together(own)
        if ranks.group is not None:
            ranks.sum_in_place(total)
        return total

    gradient = summed(lambda session: _gradient(new, session, reread())) * _weight(new)
    step = ranks.together(lambda: -new.covariance.matmul(gradient))
    sums = summed(lambda session: _sums_along(step, new, session, reread())).to(CPU)
    energy = ranks.together(lambda: float(step @ old.covariance.precision_matmul(step)))
    best = _share_to_take(_weight(new) * (sums[:, 1] / 2 - sums[:, 0]), energy)
    step = _SHARES[best] * step.to(CPU)
    totals, possible = _old_totals_after(old, step, _SHARES[best] ** 2 * energy)
    log_likelihood, squares = sums[best].tolist()
    new.curvature.keep_outputs(0)  # the earlier residuals of each output are no longer known
    return replace(
        new,
        shift=step if old.shift is None else old.shift + step,
        totals=replace(
            new.totals,
            log_likelihood=totals.log_likelihood + log_likelihood,
            squares=totals.squares + squares,
        ),
        residual_squares=None,
        no_evidence=old.no_evidence or ("" if possible else _NO_MODE),
    )


def _weight(state: FitState) -> float:
    """From a loss at a noise factor of 1, to its share of the negative log-posterior."""
    return 1 / (state.temperature * state.noise**2)


def _chunks(
    state: FitState, session: Session, groups: Iterable[Batch]
) -> Iterator[tuple[Batch, FoldedLikelihood, OutputLayout, Chunk, Tensor, Tensor]]:
    """With one row for each example, the gradient of its loss; and folded outputs and targets."""
    for group in groups:
        spec, layout = replace(state.spec, kind="ef").for_outputs(session.output_shape(group))
        choose = partial(_gradient_directions, spec, layout)
        targets, request = spec.likelihood.labels.fold(group, layout), spec.request(layout)
        for chunk, f, y in labelled_chunks(session, group, targets, layout, request, choose):
            yield group[chunk.place], spec.likelihood, layout, chunk, f, y


def _gradient_directions(
    spec: CurvatureSpec, layout: OutputLayout, f: Tensor, y: Tensor, place: slice
) -> Directions:
    return spec.directions(f, y, layout, 0)


def _gradient(state: FitState, session: Session, groups: Iterable[Batch]) -> Tensor:
    """Of the groups' loss at the old mean, (S,). Rows keep its rounding within their span."""
    total = torch.zeros(len(state.subnet), dtype=torch.float64, device=state.curvature.device)
    for *_, chunk, _, _ in _chunks(state, session, groups):
        total += combinations(total.new_ones(1, len(chunk.first)), chunk.first)[0]
    return total


def _sums_along(step: Tensor, state: FitState, session: Session, groups: Iterable[Batch]) -> Tensor:
    """(shares, 2): the groups' `log_likelihood` and `squares` after each share of the step."""
    total = step.new_zeros(len(_SHARES), 2)
    for batch, likelihood, layout, _, f, y in _chunks(state, session, groups):
        change = layout.fold(to_float64(session.change(batch, step)))
        terms = (likelihood.evidence_terms(f + share * change, y) for share in _SHARES)
        total += torch.stack([torch.stack(each) for each in terms])
    return total


def _share_to_take(losses: Tensor, energy: float) -> int:
    """The whole step, unless it is worse than none. `energy` is its square under the old Ω."""
    costs = (losses + losses.new_tensor(_SHARES).square() * energy / 2).nan_to_num(torch.inf)
    if costs[0] <= costs[-1] + _ROUNDING * costs[-1].abs():
        return 0
    best = int(costs.argmin())
    warn(
        "The whole Gauss-Newton step would fit the new data worse than the old mean does, so "
        f"{_SHARES[best]:.2g} of it was taken. An approximate curvature, or labels that the model "
        'rules out, do that. Use structure="full" or "gram" and curvature="ggn", or fewer '
        "examples in each update, or retrain the model."
    )
    return best


def _old_totals_after(old: FitState, step: Tensor, energy: float) -> tuple[Totals, bool]:
    """The earlier data's sums at the new mean, and whether any data could have those.

    As everywhere in a Laplace approximation the old mean counts as the mode, so the old log-joint
    falls by half the step's `energy`. What the prior does not account for is the data's.
    """
    prior = float((old.prior.penalties(old.mean + step) - old.prior.penalties(old.mean)).sum())
    rise, totals = (energy - prior) / 2 / _weight(old), old.totals
    if not old.likelihood.noise.is_free:
        return replace(totals, log_likelihood=totals.log_likelihood - rise), True
    squares = totals.squares + 2 * rise
    return replace(totals, squares=max(squares, 0.0)), squares >= -_ROUNDING * totals.squares
