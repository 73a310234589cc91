"""The predictor for a real vocabulary."""

import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from ...data.batches import Batch
from ...model.layout import OutputLayout
from ...posterior.linearisation import Linearisation
from ...support.devices import to_float64
from ..predictor import CovarianceRoom, Measurement, Predicted, Predictor, Wanted
from .draws import Draws
from .estimate import SPREAD_DRAWS, Estimator, Spreads
from .passes import Passes, Piece


class DrawnPredictor(Predictor):
    sweeps_ridges = False

    @property
    def novelty_scale(self) -> float:
        return self.state.covariance.scale

    def predict(self, groups: Iterable[Batch], wanted: Wanted) -> Iterator[Predicted]:
        room = CovarianceRoom(wanted.covariance, self.session.dtype)
        how = wanted.samples, wanted.seed, wanted.top_k, not wanted.for_scoring
        for piece, fields in Estimator(self.session, self.state, self.calibration, *how).read(
            groups
        ):
            if wanted.top_k:
                blocks = OutputLayout((piece.layout.positions, wanted.top_k), 2)
                if not room.takes(len(piece.batch), blocks):
                    del fields["covariance"]
            yield Predicted(self._group(piece), fields)
            del fields

    def measure(self, groups: Iterable[Batch], ridges: Tensor) -> Iterator[Measurement]:
        covariance = self.state.covariance
        sets = [
            Draws(SPREAD_DRAWS, None if math.isclose(ridge, covariance.ridge) else ridge)
            for ridge in ridges.tolist()
        ]
        for tally in Passes(self.session, self.state, sets).tallies(groups, _WithLogits):
            spreads = torch.stack([tally.spread(draws) for draws in sets], dim=2) * covariance.scale
            yield Measurement(
                self._group(tally.piece), tally.f, spreads, None, to_float64(tally.logits)
            )
            del tally

    def _group(self, piece: Piece) -> Linearisation:
        spec = self.state.spec.for_outputs(piece.layout.shape, piece.batch.targets)[0]
        return Linearisation(self.session, piece.batch, spec, piece.layout, piece.y)


class _WithLogits(Spreads):
    def __init__(self, piece: Piece, f: Tensor) -> None:
        super().__init__(piece, f)
        self.f = f

    @property
    def held_bytes(self) -> int:
        return super().held_bytes + self.f.nbytes
