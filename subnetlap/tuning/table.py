"""The validation NLL on a grid of common factors, in memory that the data's length leaves alone."""

import math

import numpy as np
import torch
from torch import Tensor

from ..data.batches import Batch
from ..jacobians.chunk import Chunk
from ..jacobians.differentiator import Session
from ..likelihoods.base import FoldedLikelihood
from ..likelihoods.links.quadrature import Quadrature
from ..posterior.state import FitState
from ..support.devices import CPU, send
from .validation import folding, output_chunks

DECADE = math.log(10)

_BELOW, _ABOVE = 48, 24  # steps of the noise that are searched, around the typical residual
_COPIES = 6  # of each covariance, while it is swept and scored


class NllTable:
    """The summed NLL, (levels, noises), over logarithms of the prior's level and of the noise."""

    def __init__(
        self, state: FitState, session: Session, levels: tuple[float, float], tune_noise: bool
    ) -> None:
        self.state, self.session, self.tune_noise = state, session, tune_noise
        self.link = Quadrature(session.dtype, may_wait=False)
        per_decade = 6 if state.likelihood.noise.is_free else 3
        # The noise's steps follow the levels', so narrow bounds must not make those small.
        low, high = levels[0], max(levels[1], levels[0] + DECADE)
        self.levels = np.linspace(low, high, round(per_decade * (high - low) / DECADE) + 1)
        self.noises = np.array([math.log(state.noise)])
        self.nll = self.squares = torch.zeros(
            (), dtype=torch.float64, device=state.covariance.device
        )
        self.targets = 0
        if tune_noise:
            # Which noises matter is known only after the last example, so take all that might.
            totals = state.totals
            size = max(totals.squares, totals.output_squares, totals.outputs) / totals.outputs
            first, last = self._place(0.0) - _BELOW, self._place(size) + 2 * _ABOVE
            self.noises = self._step * np.arange(first, last + 1)
        count = len(self.levels) + self._stride * (len(self.noises) - 1)
        logs = self.levels[0] + 2 * self._step * np.arange(count)
        ridges = np.exp(logs) / state.scale_at(math.exp(self.noises[0]))
        self.ridges = send(torch.from_numpy(ridges), self.nll.device)

    def read(self, group: Batch) -> None:
        likelihood, layout = folding(self.state, self.session, group)
        self.targets += len(group) * layout.positions
        if likelihood.noise.is_free:
            row_bytes = 8 * (_COPIES * len(self.ridges) + 6 * len(self.levels))
            for chunk, f, y in output_chunks(self.state, self.session, group, 1, row_bytes):
                self._add_noises(likelihood, chunk, f, y)
                del chunk
            return
        each = 8 * _COPIES * layout.positions * layout.width**2
        at_once = min(len(self.ridges), max(1, self.session.owner.memory_limit // 4 // each))
        for chunk, f, y in output_chunks(self.state, self.session, group, _COPIES * at_once):
            terms = [self._scores(likelihood, chunk, f, y, r) for r in self.ridges.split(at_once)]
            self.nll = self.nll - torch.cat(terms)[:, None]
            del chunk

    def finish(self) -> np.ndarray:
        """The table, with `noises` cut to those around the typical residual."""
        nll = self.nll.to(CPU).numpy()
        if self.tune_noise:
            centre = self._place(float(self.squares) / self.targets) - self._place(0.0) + _BELOW
            centre = min(centre, len(self.noises) - 1)
            near = slice(centre - _BELOW, centre + _ABOVE + 1)
            nll, self.noises = nll[:, near], self.noises[near]
        return nll

    def _scores(
        self, likelihood: FoldedLikelihood, chunk: Chunk, f: Tensor, y: Tensor, ridges: Tensor
    ) -> Tensor:
        """The chunk's summed log-predictive at each of `ridges`."""
        covariance, width = self.state.covariance, f.shape[2]
        pieces = [covariance.sweep(rows, width, ridges) for rows in chunk.pieces()]
        swept = torch.cat([piece.unflatten(1, (len(f), -1)) for piece in pieces], dim=2)
        del pieces
        swept /= covariance.scale
        return likelihood.link.log_predictive(f, swept, y, self.link).detach().sum(dim=1)

    def _add_noises(self, likelihood: FoldedLikelihood, chunk: Chunk, f: Tensor, y: Tensor) -> None:
        """Real outputs are scored one by one, so a piece of them at a time will do."""
        self.squares, start = self.squares + likelihood.evidence_terms(f, y)[1], 0
        for rows in chunk.pieces():
            swept = self.state.covariance.sweep(rows, f.shape[2], self.ridges)
            swept, columns = swept.unflatten(1, (len(f), -1)), []
            some = slice(start, start := start + swept.shape[2])
            for index, noise in enumerate(np.exp(self.noises).tolist()):
                own = swept[index * self._stride :][: len(self.levels)] / self.state.scale_at(noise)
                noisy = likelihood.at_noise_factor(noise)
                columns.append(
                    noisy.link.log_predictive(f[:, some], own, y[:, some], self.link).sum(1)
                )
            self.nll = self.nll - torch.stack(columns, dim=1)

    def _place(self, mean_square: float) -> int:
        """In steps of the noise: that of these residuals or the fit's, whichever are larger."""
        totals = self.state.totals
        typical = max(mean_square, totals.squares / totals.outputs, 1e-30)
        return round(math.log(typical) / 2 / self._step)

    @property
    def _step(self) -> float:
        """Of the noise: half a level's, so that every pair's ridge lies on one lattice."""
        return float(self.levels[1] - self.levels[0]) / 2

    @property
    def _stride(self) -> int:
        return self.state.spec.noise_power // 2
