"""`evaluate`'s reader and scores, on rows of ranked logits."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from scipy.optimize import brentq
from torch import Tensor

from ..data.batches import Batch, first_bad_row
from ..decisions.guarantees import Guarantees
from ..errors import SubnetlapError
from ..likelihoods.links.base import Fields
from ..prediction.drawn.estimate import Estimator
from ..prediction.drawn.passes import Piece, slices
from ..support.devices import CPU
from .kinds import LEVEL, LOG_SCALES, Classes, Columns, blocks
from .ranked import multiplicities, ranked, thinned
from .reading import Reader


@dataclass(eq=False)
class Ranks(Classes):
    """A row is as in `ranked`, and its target (1,) is the number of classes ranked before it."""

    classes: int

    def log_probs(self, rows: Tensor) -> Tensor:
        """Of one class with each entry's logit."""
        rows = rows - rows[:, 1:2]
        return rows - (self._sizes(rows) @ multiplicities(self.classes, rows)).log()[:, None]

    def best_scale(self, plain: Tensor, targets: Tensor) -> float:
        def slope(log_scale: float) -> float:
            scale, total = math.exp(log_scale), 0.0
            for rows in blocks(plain):
                rows = rows - rows[:, :1]
                total += float((self._masses(self.log_probs(scale * rows)) * rows).sum())
            return total

        low, high = LOG_SCALES
        if not targets.any():  # no error speaks for less confidence, or shows how much more
            return 1.0
        best = low if slope(low) >= 0 else high if slope(high) <= 0 else brentq(slope, low, high)
        return math.exp(best)

    def entropy(self, predicted: Tensor) -> Tensor:
        log_probs = self.log_probs(predicted)
        return -(self._masses(log_probs) * log_probs.clamp(min=-1e30)).sum(dim=1)

    def score(self, predicted: Tensor, targets: Tensor) -> Columns:
        log_probs, counts = self.log_probs(predicted), multiplicities(self.classes, predicted)
        masses = self._masses(log_probs)
        reached = masses.cumsum(dim=1)
        last = (reached < LEVEL).sum(dim=1, keepdim=True).clamp(max=len(counts) - 1)
        spare = (reached.gather(1, last) - LEVEL) / log_probs.gather(1, last).exp()
        size = (counts.cumsum(dim=0)[last] - spare).ceil()[:, 0]
        return {
            "nll": -log_probs[:, 0],
            "coverage": (targets[:, 0] < size).double(),
            "size": size,
            "loss": (targets[:, 0] > 0).double(),
            "doubt": masses[:, 2:].sum(dim=1).clamp(min=1e-300).log(),
            "confidence": masses[:, 1],
        }

    def _masses(self, log_probs: Tensor) -> Tensor:
        return self._sizes(log_probs) * multiplicities(self.classes, log_probs)

    def _sizes(self, logs: Tensor) -> Tensor:
        return logs.clamp(min=-690).exp()  # subnormal numbers are slow


class VocabularyReader(Reader):
    def read(self, groups: Iterable[Batch]) -> "VocabularyReader":
        estimator = Estimator(self.session, self.state, self.calibration, with_variance=False)
        for piece, fields in estimator.read(groups):
            self._add(piece, fields)
            self.examples += len(piece.batch)
            del fields
        return self

    @cached_property
    def _guarantees(self) -> Guarantees | None:
        """For one position in each row."""
        held = self.calibration.guarantees if self.calibration else None
        return held and replace(held, axis=1)

    def _add(self, piece: Piece, fields: Fields) -> None:
        batch, layout = piece.batch, piece.layout
        novelty = fields["novelty"].to(CPU).reshape(len(batch), -1)
        if (row := first_bad_row(~novelty.isnan())) is not None:
            raise SubnetlapError(
                f"The prediction for {batch.where(row)} (counting from 0) holds NaN; drop that "
                "example, or mend the model."
            )
        kind = self.kind = Ranks(layout.width)
        f, probs = (layout.fold(fields[name]).flatten(0, 1) for name in ("mean", "probs"))
        y = torch.full(novelty.shape, -1, device=CPU) if piece.y is None else piece.y.to(CPU)
        real = self._real_positions(batch, novelty)
        real = torch.ones_like(y, dtype=torch.bool) if real is None else real
        for sample, counted, read in (
            (self.inputs, real, self._alarms),
            (self.labelled, y >= 0, self._scores),
        ):
            places = counted.flatten().nonzero()[:, 0]
            # Filled in place. Small results that outlived each step would split the freed blocks
            # of the vocabulary's size, and the process would grow by 2 MB for each token.
            columns = {"owner": places // layout.positions + self.examples}
            for rows in slices(len(places), layout.width, f.device):
                own, labels = places[rows].to(f.device), y.flatten()[places[rows]]
                found = read(kind, f[own], probs[own], labels, novelty.flatten()[places[rows]])
                for name, values in found.items():
                    if name not in columns:
                        columns[name] = values.new_empty(len(places), *values.shape[1:])
                    columns[name][rows] = values
                del found, values
            if len(places):
                sample.add(columns)

    def _alarms(self, kind: Ranks, f: Tensor, probs: Tensor, y: Tensor, novelty: Tensor) -> Columns:
        plain = thinned(ranked(f, y))
        columns = {"laplace.alarm": novelty, "plain.alarm": kind.entropy(plain)}
        if self.scale is None:
            return columns | {"plain": plain}
        return columns | {"temperature.alarm": kind.entropy(self.scale * plain)}

    def _scores(self, kind: Ranks, f: Tensor, probs: Tensor, y: Tensor, novelty: Tensor) -> Columns:
        plain, targets = ranked(f, y).double(), ranks_of(f, y)
        ours = ranked(probs, y).double().clamp(min=1e-300).log()
        scored = {
            "laplace": kind.score(ours, ranks_of(probs, y)),
            "plain": kind.score(plain, targets),
        }
        if self.scale is not None:
            scored["temperature"] = kind.score(self.scale * plain, targets)
        if self._guarantees and self._guarantees.reaches(LEVEL):
            inside = self._guarantees.prediction_set(probs, LEVEL).to(CPU)
            covered = inside.gather(1, y.unsqueeze(1))[:, 0]
            scored["conformal"] = {"coverage": covered.double(), "size": inside.sum(1).double()}
        columns = {f"{who}.{name}": v for who, own in scored.items() for name, v in own.items()}
        undecided = {"plain": thinned(plain), "targets": targets}
        return columns | (undecided if self.scale is None else {})


def ranks_of(values: Tensor, y: Tensor) -> Tensor:
    """(n, 1) on the CPU: how many classes come before each label. Ties go by the class's number."""
    y = y.to(values.device).unsqueeze(1)
    own, earlier = values.gather(1, y), torch.arange(values.shape[1], device=y.device) < y
    return ((values > own) | ((values == own) & earlier)).sum(dim=1, keepdim=True).to(CPU)
