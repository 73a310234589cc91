"""The validation NLL on a grid of common factors, in memory that the data's length leaves alone."""

import math
from collections.abc import Iterable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ..data.batches import Batch
from ..errors import SubnetlapError
from ..jacobians.differentiator import Session
from ..likelihoods.links.quadrature import Quadrature
from ..posterior.linearisation import LinearChunk, Linearisation, linearise
from ..posterior.state import FitState
from ..support import budget
from ..support.devices import CPU, send
from .passes import output_chunks
from .search import minimise_common
from .space import DECADE, Options, Space

# Steps of the noise that are searched, around the typical residual.
_BELOW = 48
_ABOVE = 24
_UNSEEN_RESIDUALS = 1e-6  # of the outputs' squares, for a fit that saw no targets
_COPIES = 6  # of each covariance, while it is swept and scored


def best_common_nll(
    state: FitState, session: Session, groups: Iterable[Batch], options: Options
) -> tuple[FitState, np.ndarray]:
    """The posterior at the common factors of the lowest NLL, and the edges that it is at.

    The NLL is smooth in the logarithms, so a spline through one pass's table finds the optimum.
    """
    from scipy.interpolate import RectBivariateSpline  # slow to import

    space = Space.common(state, options)
    table = _NllTable(state, session, space)
    for group in groups:
        table.add(linearise(session, state.spec, group))
    if not table.targets:
        raise SubnetlapError("Every target is NaN. Repair them, or tune on the evidence.")
    nll, noises = table.finish()
    if not np.isfinite(nll).any():
        raise SubnetlapError("The validation NLL is not finite for any prior; check the targets.")
    # The logarithm tames the walls, which rise by many orders and would make a spline ring.
    heights = np.log1p(np.nan_to_num((nll - np.nanmin(nll)) / table.targets, nan=1e30, posinf=1e30))
    row, column = np.unravel_index(heights.argmin(), heights.shape)
    factors = table.levels - math.log(state.covariance.level)
    noises = noises - math.log(state.noise)
    box = space.box(state, noises[[0, -1]])
    start = np.array([factors[row], noises[column]])
    if len(noises) == 1:  # a cubic needs four columns
        noises = np.arange(4.0)
        heights = heights.repeat(4, axis=1)
    spline = RectBivariateSpline(factors, noises, heights)

    def loss(point: np.ndarray) -> tuple[float, np.ndarray]:
        factor, noise = point
        slopes = [spline.ev(factor, noise, dx=1), spline.ev(factor, noise, dy=1)]
        return float(spline.ev(factor, noise)), np.array(slopes)

    return minimise_common(state, loss, box, start)


class _NllTable:
    """The summed NLL, (levels, noises), over logarithms of the prior's level and of the noise."""

    def __init__(self, state: FitState, session: Session, space: Space) -> None:
        self.state = state
        self.quadrature = Quadrature(session.dtype, may_wait=False)
        per_decade = 6 if state.likelihood.noise.is_free else 3
        low, high = map(math.log, space.bounds)
        high = max(high, low + DECADE)  # the noise's steps follow, and must not be small
        self.levels = np.linspace(low, high, round(per_decade * (high - low) / DECADE) + 1)
        # The noise's step is half a level's, so that every pair's ridge lies on one lattice.
        self.step = float(self.levels[1] - self.levels[0]) / 2
        self.stride = state.spec.noise_power // 2  # along that lattice, from a noise to the next
        self.noises = np.array([math.log(state.noise)])
        if space.tunes_noise:
            # Which noises matter is known only after the last example, so take all that might.
            totals = state.totals
            largest = max(totals.squares, totals.output_squares, totals.outputs) / totals.outputs
            last = self._place(largest) + 2 * _ABOVE
            self.noises = self.step * np.arange(self._place(0.0) - _BELOW, last + 1)
        count = len(self.levels) + self.stride * (len(self.noises) - 1)
        ridges = np.exp(low + 2 * self.step * np.arange(count))
        ridges /= state.scale_at(math.exp(self.noises[0]))
        self.ridges = send(torch.from_numpy(ridges), state.covariance.device)
        self.nll = self.squares = self.ridges.new_zeros(())
        self.targets = 0

    def add(self, group: Linearisation) -> None:
        """Add a group's NLL to every cell."""
        covariance = self.state.covariance
        layout = group.layout
        self.targets += len(group.batch) * layout.positions - group.likelihood.noise.missing(
            group.y
        )
        if group.likelihood.noise.is_free:
            row_bytes = 8 * (_COPIES * len(self.ridges) + 6 * len(self.levels))
            for chunk in output_chunks(group, covariance, row_bytes=row_bytes):
                self._add_for_each_noise(chunk)
                del chunk
            return
        ridge_bytes = 8 * _COPIES * layout.positions * layout.width**2
        room = budget.RIDGE_SWEEP.of(group.session.memory_limit)
        at_once = min(len(self.ridges), max(1, room // ridge_bytes))
        for chunk in output_chunks(group, covariance, copies=_COPIES * at_once):
            terms = [self._log_predictive(chunk, ridges) for ridges in self.ridges.split(at_once)]
            self.nll = self.nll - torch.cat(terms)[:, None]
            del chunk

    def finish(self) -> tuple[np.ndarray, np.ndarray]:
        """The table and its noises, cut to those around the typical residual."""
        near = slice(None)
        if len(self.noises) > 1:
            centre = self._place(float(self.squares) / self.targets) - self._place(0.0) + _BELOW
            centre = min(centre, len(self.noises) - 1)
            near = slice(centre - _BELOW, centre + _ABOVE + 1)
        return self.nll.to(CPU).numpy()[:, near], self.noises[near]

    def _log_predictive(self, chunk: LinearChunk, ridges: Tensor) -> Tensor:
        """The chunk's sum at each of the `ridges`."""
        covariance = self.state.covariance
        swept = chunk.blocks(partial(covariance.sweep, size=chunk.f.shape[2], ridges=ridges))
        swept /= covariance.scale
        link = chunk.group.likelihood.link
        return link.log_predictive(chunk.f, swept, chunk.y, self.quadrature).detach().sum(dim=1)

    def _add_for_each_noise(self, chunk: LinearChunk) -> None:
        """Real outputs are scored one by one, so a piece of them at a time will do."""
        likelihood = chunk.group.likelihood
        self.squares = self.squares + likelihood.evidence_terms(chunk.f, chunk.y)[1]
        start = 0
        for rows in chunk.pieces():
            swept = self.state.covariance.sweep(rows, chunk.f.shape[2], self.ridges)
            swept = swept.unflatten(1, (rows.examples, -1))
            f = chunk.f.narrow(1, start, swept.shape[2])
            y = chunk.y.narrow(1, start, swept.shape[2])
            start += swept.shape[2]
            columns = []
            for index, noise in enumerate(np.exp(self.noises).tolist()):
                blocks = swept.narrow(0, index * self.stride, len(self.levels))
                blocks = blocks / self.state.scale_at(noise)
                link = likelihood.at_noise_factor(noise).link
                columns.append(link.log_predictive(f, blocks, y, self.quadrature).sum(dim=1))
            self.nll = self.nll - torch.stack(columns, dim=1)

    def _place(self, mean_square: float) -> int:
        """In steps of the noise: the size of these residuals or the fit's, whichever are larger."""
        totals = self.state.totals
        squares = totals.squares or _UNSEEN_RESIDUALS * totals.output_squares
        typical = max(mean_square, squares / totals.outputs, 1e-30)
        return round(math.log(typical) / 2 / self.step)
