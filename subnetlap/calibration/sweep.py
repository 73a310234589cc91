"""The strategy for a predictor that measures under all the candidate priors in one pass.

The sample keeps those measurements, so nothing after it needs the model.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ..adaptation.baseline import Baseline
from ..data.batches import Batch
from ..decisions.held_back import HeldBackScores
from ..evaluation.scorers import row_sample, scorer_for
from ..likelihoods.links.base import Fields
from ..likelihoods.links.classes import ClassLink
from ..likelihoods.links.real import RealLink
from ..model.layout import axes_over_tokens
from ..novelty.features import NoveltyFeatures, is_flat, real_rows
from ..posterior.state import FitState
from ..prediction.calibration import Calibration
from ..prediction.closed_form.calibration import ForwardOnly
from ..prediction.drawn.examples import Examples, notes_on
from ..prediction.predictor import Measurement
from ..structures.last_layer.kron import layers_with_inputs
from ..support import budget
from ..support.devices import CPU, send
from ..support.reservoir import BoundedSample, Sizing
from .bias import fit_bias
from .measured import Measured, joined, observe
from .readings import baseline_of
from .real_targets import tune_real_link
from .search import TunedLink, tune_link
from .stand_in import StandIn, find_stand_in
from .strategy import REFERENCE, WEAK, Strategy, candidate_ridges, evidence_terms
from .thinning import thinned

_MOST_EXAMPLES = 30_000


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
        self._took_one_pass = True
        self._bias: Tensor | None = None
        self._stand_in: StandIn | None = None
        # Kronecker layers can be served with `backward=False`, whatever the fit kept.
        has_layers = bool(layers_with_inputs(state.covariance))
        self._needs_stand_in = state.activations is None and has_layers

    def sample(self, groups: Iterable[Batch]) -> _Sample:
        if self._needs_stand_in:
            self._needs_stand_in = False
            session = self.predictor.session
            self._stand_in, groups = find_stand_in(session, self.predictor.state, groups)
            self.predictor.stand_in = self._stand_in and self._stand_in.statistics
        most_bytes = budget.CALIBRATION_SAMPLE.of(self.predictor.session.memory_limit)
        sample = BoundedSample[Measured](
            _MOST_EXAMPLES, most_bytes, fewest_rows=1, sizing=Sizing.EXACT
        )
        for measurement in self.predictor.measure(groups, self._grid):
            self._took_one_pass &= measurement.took_one_pass
            measured = thinned(self._measured(measurement, sample.seen))
            sample.offer(measured, measured.example_bytes)
        return Examples.of(sample)

    def tune(self, tuning: _Sample, shifted: _Sample | None) -> tuple[Calibration, Tensor]:
        shifted_parts = [] if shifted is None else shifted.parts
        state = self.predictor.state
        if self.fits_bias:
            layouts = [part.layout for part in tuning.parts]
            bias = fit_bias(state.likelihood, list(self.outputs(tuning)), layouts)
            self._bias = send(bias, state.covariance.device)
        link = self._tune_link(tuning.parts, shifted_parts, self._searched)
        level = self._ridges[self._searched][link.ridge] * state.scale_at(link.noise)
        calibration = Calibration(
            state.rescaled(level / state.covariance.level, link.noise),
            link.adjustment,
            (self._ridges[WEAK], self._ridges[REFERENCE]),
            link.novelty,
        )
        one_pass = self._tune_one_pass(tuning.parts, shifted_parts)
        if one_pass is not None and _is_default_classifier(state):
            # Deep variance adds too little to a classifier's link to be worth backward passes.
            calibration = replace(
                calibration,
                adjustment=one_pass.adjustment,
                novelty=one_pass.novelty,
                reads_variance=False,
            )
        else:
            calibration = replace(calibration, forward_only=one_pass)
        return calibration, _evidence_terms(tuning.parts)

    def score(self, calibration: Calibration, held: _Sample, into: HeldBackScores) -> Tensor:
        state = calibration.state
        place = self._nearest(state.covariance.ridge)
        for part in held.parts:
            spread = part.columns["spreads"][:, :, place] / state.scale_at(state.noise)
            fields = self._predicted(calibration, state.noise, part, spread)
            into.add(fields, part.y, part.layout, part.columns["real"], bool(part.token_axes))
        return _evidence_terms(held.parts)

    def score_without_backward(
        self, calibration: Calibration, held: _Sample, into: HeldBackScores
    ) -> None:
        tuned = calibration.forward_only
        assert tuned is not None
        served = replace(calibration, adjustment=tuned.adjustment, novelty=tuned.novelty)
        for part in map(Measured.without_variance, held.parts):
            spread = part.columns["spreads"][:, :, 0]
            fields = self._predicted(served, tuned.noise, part, spread)
            into.add(fields, part.y, part.layout, part.columns["real"], bool(part.token_axes))

    def outputs(self, examples: _Sample) -> Iterator[tuple[Tensor, Tensor]]:
        return ((part.columns["outputs"], part.y) for part in examples.parts)

    def tuning_novelties(self, calibration: Calibration, tuning: _Sample) -> Tensor | None:
        if not all(is_flat(part.layout) for part in tuning.parts):
            return None
        parts = list(joined(tuning.parts))
        features = NoveltyFeatures.joined([part.features() for part in parts])
        numbers = np.concatenate([part.notes["number"] for part in parts])
        examples = send(torch.from_numpy(numbers.astype(int)), features.classes.device)
        return calibration.novelty.held_out(features, examples, calibration.state)

    def baseline(self, calibration: Calibration, halves: list[_Sample]) -> Baseline | None:
        parts = [part for half in halves for part in half.parts]
        return baseline_of(calibration, parts, self._nearest(calibration.state.covariance.ridge))

    def fit_rival(self, calibration: Calibration, halves: list[_Sample]) -> float:
        tuning, held_back = halves
        likelihood = calibration.state.likelihood  # whose noise the scale is relative to
        scorer = scorer_for(likelihood.link, tuning.parts[0].layout)
        if scorer is None:
            return 1.0
        sample = row_sample(budget.RIVAL_SAMPLE.of(self.predictor.session.memory_limit))
        for part in [*joined(tuning.parts), *held_back.parts]:
            rows = scorer.rows(likelihood.link, part.f, part.layout)
            targets, counted = scorer.targets(part.observed, rows)
            sample.add({"rows": rows[counted], "targets": targets[counted]})
        return scorer.best_scale(**sample.sample())

    def _predicted(
        self, calibration: Calibration, noise: float, part: Measured, spread: Tensor
    ) -> Fields:
        """The fields that these examples would get as new ones, rounded as those are."""
        likelihood = part.likelihood.at_noise_factor(noise)
        novelty = calibration.novelty_of(part.features(), part.layout)
        fields = calibration.fields(likelihood, part.layout, part.f, spread, novelty)
        fields["novelty"] = novelty
        return {name: values.to(self.predictor.session.dtype) for name, values in fields.items()}

    def _tune_link(
        self, tuning: list[Measured], shifted: list[Measured], searched: slice
    ) -> TunedLink:
        if isinstance(self.predictor.state.likelihood.link, RealLink):
            ridges = self._ridges[searched]
            return tune_real_link(self.predictor, tuning, shifted, self.tolerance, ridges, searched)
        clean = observe(tuning, searched, self._bias)
        observed_shift = observe(shifted, searched, self._bias) if shifted else None
        link = tune_link(self.predictor, clean, observed_shift, self.tolerance)
        bias = None if self._bias is None else self._bias.clone()  # a file shares no tensors
        return link._replace(adjustment=replace(link.adjustment, bias=bias))

    def _tune_one_pass(self, tuning: list[Measured], shifted: list[Measured]) -> ForwardOnly | None:
        """A link that reads no variance, if that took backward passes and distances can do."""
        if self._took_one_pass or self.predictor.reference is None:
            return None
        if self._stand_in is not None:
            tuning = _others(tuning, self._stand_in.numbers)
        if sum(map(len, tuning)) < 2:
            return None
        tuning = [part.without_variance() for part in tuning]
        shifted = [part.without_variance() for part in shifted]
        link = self._tune_link(tuning, shifted, slice(None))
        return ForwardOnly(link.noise, link.adjustment, link.novelty, self.predictor.stand_in)

    def _nearest(self, ridge: float) -> int:
        return int(np.abs(np.log(self._ridges) - math.log(ridge)).argmin())

    def _measured(self, measurement: Measurement, first_number: int) -> Measured:
        """What the sample keeps of a measurement."""
        group = measurement.group
        spreads = measurement.spreads
        none = spreads.new_zeros(len(spreads), 0, 2)
        layers = measurement.layer_scores
        distances = measurement.distances
        columns = {
            "y": send(group.y, spreads.device),
            "real": real_rows(group.batch, group.layout),
            "outputs": measurement.outputs,
            "spreads": spreads,
            "layers": none if layers is None else layers,
            "distances": none if distances is None else distances,
        }
        notes = notes_on(group, first_number)
        has_distances = self.predictor.state.activations is not None
        token_axes = axes_over_tokens(group.batch)
        return Measured(
            columns, group.likelihood, group.layout, notes, token_axes, has_distances=has_distances
        )


def _is_default_classifier(state: FitState) -> bool:
    has_classes = isinstance(state.likelihood.link, ClassLink)
    return state.is_default and has_classes and state.activations is not None


def _others(parts: list[Measured], numbers: np.ndarray) -> list[Measured]:
    """The parts without the examples of these numbers."""
    masks = [(part, ~np.isin(part.notes["number"], numbers)) for part in parts]
    return [part[np.flatnonzero(mask).tolist()] for part, mask in masks if mask.any()]


def _evidence_terms(parts: list[Measured]) -> Tensor:
    none = torch.zeros(2, dtype=torch.float64, device=CPU)
    return sum((evidence_terms(part.likelihood, part.f, part.y) for part in parts), none)
