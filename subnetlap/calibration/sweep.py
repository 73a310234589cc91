"""The strategy for a predictor that measures under all the candidate priors in one pass.

The sample keeps those measurements, so nothing after it needs the model.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ..data.batches import Batch
from ..decisions.held_back import HeldBackScores
from ..evaluation.scorers import row_sample, scorer_for
from ..likelihoods.base import FoldedLikelihood
from ..model.layout import TOGETHER, OutputLayout
from ..novelty.features import NoveltyFeatures, is_flat
from ..prediction.calibration import Calibration
from ..prediction.closed_form.calibration import ForwardOnly
from ..prediction.drawn.examples import NOTE, Examples, notes_on
from ..prediction.predictor import Measurement
from ..support import budget
from ..support.devices import CPU, send, to_float64
from ..support.reservoir import BoundedSample, Sizing, Table
from .forward_only import ForwardMeasurer, usable_layers
from .search import Observations, Positions, TunedLink, tune_link
from .strategy import REFERENCE, WEAK, Strategy, candidate_ridges, evidence_terms

_MOST_EXAMPLES = 30_000
# The search takes at most this many positions, and fewer of many classes, to bound its time.
_MOST_POSITIONS = 20_000
_FEWEST_POSITIONS = 500
_MOST_OUTPUTS = 2**21


@dataclass(frozen=True, eq=False)
class Measured(Table):
    """What was measured of examples with outputs of one shape.

    The `columns` are the folded targets "y"; a `Measurement`'s "outputs", "spreads" and "layers";
    and the "forward_spreads" and "forward_layers" of `ForwardFeatures`.
    """

    likelihood: FoldedLikelihood
    layout: OutputLayout
    notes: np.ndarray

    def __getitem__(self, rows: list[int]) -> "Measured":
        return replace(self, notes=self.notes[rows], columns=super().__getitem__(rows).columns)

    @property
    def example_bytes(self) -> int:
        """What one example takes of the sample's memory."""
        return NOTE.itemsize + self.row_bytes

    @property
    def f(self) -> Tensor:
        """The folded outputs in float64."""
        return to_float64(self.columns["outputs"])

    @property
    def y(self) -> Tensor:
        """The folded targets."""
        return self.columns["y"]

    def features(self) -> NoveltyFeatures:
        """Gather what novelty reads of the examples."""
        spreads = self.columns["spreads"][:, :, [WEAK, REFERENCE]].movedim(2, 0)
        layers = self.columns["layers"].flatten(0, -3)
        return NoveltyFeatures.of(self.likelihood, self.layout, self.f, spreads, layers)


_Sample = Examples[Measured]


@dataclass(eq=False)
class Sweep(Strategy[Measured]):
    """Measures each example once, and leaves the prior to the link's search."""

    too_few = (
        "does well from a few hundred, but has {count}. Pass more; or, if their outputs are so "
        "large that no more fit in a quarter of memory_limit, raise that."
    )

    def __post_init__(self) -> None:
        state = self.predictor.state
        self._ridges = candidate_ridges(state)
        self._searched = slice(None)
        if self.level is not None:
            ridge = self.level / state.scale_at(state.noise)
            place = self._nearest(ridge)
            self._ridges[place] = ridge  # a vocabulary's search keeps to no grid
            self._searched = slice(place, place + 1)
        ridges = torch.tensor(self._ridges, dtype=torch.float64, device=CPU)
        self._grid = send(ridges, state.covariance.device)
        self._forward = ForwardMeasurer(state, self.predictor.session, self._grid)

    def sample(self, groups: Iterable[Batch]) -> _Sample:
        most_bytes = budget.CALIBRATION_SAMPLE.of(self.predictor.session.memory_limit)
        sample = BoundedSample[Measured](
            _MOST_EXAMPLES, most_bytes, fewest_rows=1, sizing=Sizing.EXACT
        )
        for measurement in self.predictor.measure(groups, self._grid):
            measured = self._with_forward_pass(measurement, sample.seen)
            del measurement  # it holds a chunk's rows
            sample.offer(measured, measured.example_bytes)
        return Examples.of(sample)

    def tune(self, tuning: _Sample, shifted: _Sample | None) -> tuple[Calibration, Tensor]:
        shifted_parts = [] if shifted is None else shifted.parts
        link = self._tune_link(tuning.parts, shifted_parts, self._searched)
        state = self.predictor.state
        level = self._ridges[self._searched][link.ridge] * state.scale_at(link.noise)
        calibration = Calibration(
            state.rescaled(level / state.covariance.level, link.noise),
            link.adjustment,
            (self._ridges[WEAK], self._ridges[REFERENCE]),
            link.novelty,
            forward_only=self._tune_forward_only(tuning.parts, shifted_parts),
        )
        return calibration, _evidence_terms(tuning.parts)

    def score(self, calibration: Calibration, held: _Sample, into: HeldBackScores) -> Tensor:
        state = calibration.state
        place = self._nearest(state.covariance.ridge)
        for part in held.parts:
            likelihood = part.likelihood.at_noise_factor(state.noise)
            spread = part.columns["spreads"][:, :, place] / state.scale_at(state.noise)
            novelty = calibration.novelty_of(part.features(), part.layout)
            fields = calibration.fields(likelihood, part.layout, part.f, spread, novelty)
            fields["novelty"] = novelty
            fields = {name: v.to(self.predictor.session.dtype) for name, v in fields.items()}
            into.add(fields, part.y, part.layout)
        return _evidence_terms(held.parts)

    def fit_rival(self, calibration: Calibration, halves: list[_Sample]) -> float:
        tuning, held_back = halves
        likelihood = calibration.state.likelihood  # whose noise the scale is relative to
        scorer = scorer_for(likelihood.link, tuning.parts[0].layout)
        if scorer is None:
            return 1.0
        sample = row_sample(budget.RIVAL_SAMPLE.of(self.predictor.session.memory_limit))
        for part in [*_joined(tuning.parts), *held_back.parts]:
            rows = scorer.rows(likelihood.link, part.f, part.layout)
            targets, counted = scorer.targets(likelihood.labels.observed(part.y), rows)
            sample.add({"rows": rows[counted], "targets": targets[counted]})
        return scorer.best_scale(**sample.sample())

    def _tune_link(
        self, tuning: list[Measured], shifted: list[Measured], searched: slice
    ) -> TunedLink:
        observed_shift = _observe(shifted, searched) if shifted else None
        return tune_link(self.predictor, _observe(tuning, searched), observed_shift, self.tolerance)

    def _tune_forward_only(
        self, tuning: list[Measured], shifted: list[Measured]
    ) -> ForwardOnly | None:
        """A second link for `to_module(backward=False)`, if a forward pass shows enough."""
        parts = tuning + shifted
        layers = usable_layers([part.columns["forward_layers"] for part in parts])
        if not layers:
            return None
        last = None
        is_finite = all(part.columns["forward_spreads"].isfinite().all() for part in parts)
        if self._forward.last_positions and is_finite:
            last = self._forward.last_positions[0]

        def without_backward(part: Measured) -> Measured:
            spreads = part.columns["forward_spreads"]
            seen = {
                "spreads": torch.zeros_like(spreads) if last is None else spreads,
                "layers": part.columns["forward_layers"][:, :, layers, :2],
            }
            return replace(part, columns={**part.columns, **seen})

        tuning = [without_backward(part) for part in tuning]
        shifted = [without_backward(part) for part in shifted]
        link = self._tune_link(tuning, shifted, slice(None))
        positions = tuple(self._forward.layers[index].positions[0] for index in layers)
        ridge = self._ridges[link.ridge]
        return ForwardOnly(positions, last, ridge, link.noise, link.adjustment, link.novelty)

    def _nearest(self, ridge: float) -> int:
        return int(np.abs(np.log(self._ridges) - math.log(ridge)).argmin())

    def _with_forward_pass(self, measurement: Measurement, first_number: int) -> Measured:
        """What the sample keeps of a measurement, with what a forward pass alone shows."""
        group = measurement.group
        f = to_float64(measurement.outputs)
        forward = self._forward.measure(measurement)
        layers = measurement.layer_scores
        columns = {
            "y": send(group.y, f.device),
            "outputs": measurement.outputs,
            "spreads": measurement.spreads,
            "layers": f.new_zeros(len(f), 0, 2) if layers is None else layers,
            "forward_spreads": forward.spreads,
            "forward_layers": forward.layers,
        }
        return Measured(columns, group.likelihood, group.layout, notes_on(group, first_number))


def _observe(parts: list[Measured], searched: slice) -> Observations:
    """The features of all the examples, and some of their positions under the `searched` ridges."""
    most = min(_MOST_POSITIONS, max(_FEWEST_POSITIONS, _MOST_OUTPUTS // parts[0].layout.width))
    share = most / sum(int(part.notes["targets"].sum()) for part in parts)
    features = []
    numbers: list[Tensor] = []
    alike: dict[object, list[Positions]] = {}
    for part in _joined(parts):
        counted = part.likelihood.labels.counted(part.y, part.layout)
        has_novelty = counted.any(dim=1, keepdim=True) if is_flat(part.layout) else counted
        feature_rows = has_novelty.flatten().cumsum(dim=0) - 1 + sum(map(len, numbers))
        features.append(part.features().rows(has_novelty.flatten()))
        part_numbers = send(torch.from_numpy(part.notes["number"].astype(int)), counted.device)
        numbers.append(part_numbers[has_novelty.nonzero()[:, 0]])

        chosen = counted & send(_lottery(part) < share, counted.device)
        is_whole = part.layout.axis == TOGETHER  # targets of any form, one for each example
        positions = Positions(
            part.likelihood,
            f=to_float64(part.columns["outputs"][chosen].unsqueeze(1)),
            y=part.y[chosen[:, 0]] if is_whole else part.y[chosen].unsqueeze(1),
            spreads=part.columns["spreads"][:, :, searched][chosen].unsqueeze(1),
            feature_rows=feature_rows.view_as(has_novelty).expand_as(chosen)[chosen],
        )
        if len(positions.y):
            form = is_whole and part.layout, part.layout.width, positions.y.shape[1:]
            alike.setdefault((form, part.y.dtype), []).append(positions)
    joined_features = NoveltyFeatures(*map(torch.cat, zip(*features, strict=True)))
    joined_positions = [Positions.joined(pieces) for pieces in alike.values()]
    return Observations(joined_positions, joined_features, torch.cat(numbers))


def _evidence_terms(parts: list[Measured]) -> Tensor:
    none = torch.zeros(2, dtype=torch.float64, device=CPU)
    return sum((evidence_terms(part.likelihood, part.f, part.y) for part in parts), none)


def _joined(parts: list[Measured]) -> Iterator[Measured]:
    """As few parts as the shapes allow."""
    alike: dict[object, list[Measured]] = {}
    for part in parts:
        alike.setdefault((part.layout, part.y.shape[1:], part.y.dtype), []).append(part)
    for pieces in alike.values():
        notes = np.concatenate([piece.notes for piece in pieces])
        yield replace(pieces[0], notes=notes, columns=Table.joined(pieces, fills={}).columns)


def _lottery(part: Measured) -> Tensor:
    """(examples, positions) in [0, 1) on the CPU, spread evenly, and the same in any batches."""
    steps = np.arange(part.layout.positions) * (math.sqrt(5) - 1) / 2
    return torch.from_numpy(1e6 * part.notes["key"][:, None] + steps).frac()
