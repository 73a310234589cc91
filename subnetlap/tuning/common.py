"""Finding the level of the prior and the noise, from the stored curvature alone."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ..data.batches import Batch
from ..errors import SubnetlapError, check_positive, warn
from ..jacobians.differentiator import Session
from ..posterior.state import FitState
from ..prediction.drawn.passes import look_ahead
from ..support.devices import CPU
from . import drawn as from_draws
from .table import DECADE, NllTable

DEFAULT_BOUNDS = (1e-4, 1e8)

_Range = tuple[float, float]  # `bounds` are prior precisions; all other ranges are of logarithms


def check_bounds(bounds: Any) -> _Range:
    if not isinstance(bounds, tuple | list) or len(bounds) != 2:
        raise SubnetlapError(f"bounds must be (lowest, highest) prior precision; got {bounds!r}.")
    low, high = (check_positive("Each of bounds", bound) for bound in bounds)
    if low >= high:
        raise SubnetlapError(f"bounds must be (lowest, highest) prior precision; got {bounds!r}.")
    return low, high


def by_evidence(state: FitState, bounds: _Range, tune_noise: bool, quiet: bool = False) -> FitState:
    """`quiet` leaves out the warnings of an optimum at an edge."""
    if not quiet:
        from_draws.warn_of_evidence(state)
    levels = math.log(bounds[0]), math.log(bounds[1])
    covariance, totals = state.covariance, state.totals
    values, counts = (each.to(CPU).numpy() for each in covariance.eigenvalues())
    values, counts = values[values > 0], counts[values > 0]
    penalty = float(state.prior.penalties(state.mean).sum()) / covariance.level

    def loss(point: np.ndarray) -> tuple[float, np.ndarray]:
        level, noise = np.exp(point)
        ratios = values * (state.scale_at(noise) / level)
        determined = float(counts @ (ratios / (1 + ratios)))  # weights that the data pins down
        value = (level * penalty + counts @ np.log1p(ratios)) / 2 - state.log_likelihood(noise)
        misfit = (totals.outputs - totals.squares / noise**2) / state.temperature
        slopes = (
            (level * penalty - determined) / 2,
            misfit - state.spec.noise_power * determined / 2,
        )
        return value, np.array(slopes)

    start = math.log(state.noise)
    noises = start, start
    if tune_noise:
        start = math.log(max(totals.squares / totals.outputs, 1e-30)) / 2
        noises = start - 4 * DECADE, start + 4 * DECADE
    first = min(
        ([level, start] for level in np.linspace(*levels, 13)), key=lambda p: loss(np.array(p))[0]
    )
    return _optimum(state, loss, np.array(first), levels, noises, "evidence", quiet)


def by_validation(
    state: FitState,
    session: Session,
    groups: Iterable[Batch],
    bounds: _Range,
    tune_noise: bool,
    quiet: bool = False,
) -> FitState:
    """One pass tabulates the NLL on a grid, in memory that the data's length does not change.

    The NLL is smooth in the logarithms, so a spline through the table finds the optimum between.
    """
    from scipy.interpolate import CubicSpline, RectBivariateSpline  # slow to import

    is_estimated, groups = look_ahead(state, session, groups)
    if is_estimated:
        return from_draws.by_validation(state, session, groups, bounds, quiet)
    levels = math.log(bounds[0]), math.log(bounds[1])
    table = NllTable(state, session, levels, tune_noise)
    for group in groups:
        table.read(group)
    nll = table.finish()
    if not np.isfinite(nll).any():
        raise SubnetlapError("The validation NLL is not finite for any prior; check the targets.")
    # The logarithm tames the walls, which rise by many orders and would make a spline ring.
    lowest = np.nanmin(nll)
    heights = np.log1p(np.nan_to_num((nll - lowest) / table.targets, nan=1e30, posinf=1e30))
    row, column = np.unravel_index(heights.argmin(), heights.shape)
    if len(table.noises) > 1:
        surface = RectBivariateSpline(table.levels, table.noises, heights)

        def loss(point: np.ndarray) -> tuple[float, np.ndarray]:
            level, noise = point
            slopes = surface.ev(level, noise, dx=1), surface.ev(level, noise, dy=1)
            return float(surface.ev(level, noise)), np.array(slopes)
    else:
        curve = CubicSpline(table.levels, heights[:, 0])

        def loss(point: np.ndarray) -> tuple[float, np.ndarray]:
            return float(curve(point[0])), np.array([curve(point[0], 1), 0.0])

    first = np.array([min(table.levels[row], levels[1]), table.noises[column]])
    noises = table.noises[0], table.noises[-1]
    return _optimum(state, loss, first, levels, noises, "validation NLL", quiet)


def _optimum(
    state: FitState,
    loss: Callable[[np.ndarray], tuple[float, np.ndarray]],
    first: np.ndarray,
    levels: _Range,
    noises: _Range,
    criterion: str,
    quiet: bool,
) -> FitState:
    from scipy.optimize import minimize  # slow to import

    options: Any = {"ftol": 1e-16, "gtol": 1e-11}
    best = minimize(
        loss, first, jac=True, method="L-BFGS-B", bounds=[levels, noises], options=options
    ).x
    wider, keep = "Pass wider bounds= to tune", "Pass noise=False to tune to keep your own noise"
    axes = (
        ("prior precision", levels, (wider, f"{wider}, unless the plain network does as well")),
        ("noise_std", noises, (keep, keep)),
    )
    for axis, (name, limits, cures) in enumerate(axes):
        for edge, cure in zip(limits, cures, strict=True) if limits[0] < limits[1] else ():
            at_edge = np.where(np.arange(2) == axis, edge, best)
            if loss(at_edge)[0] <= loss(best)[0] + 1e-7:  # a plateau that runs to the edge counts
                best = at_edge
                if not quiet:
                    warn(
                        f"The best {name} by {criterion} is at the edge of the range searched, "
                        f"{math.exp(edge):.3g}. {cure}."
                    )
                break
    noise = math.exp(best[1]) if noises[0] < noises[1] else state.noise
    return state.rescaled(math.exp(best[0]) / state.covariance.level, noise)
