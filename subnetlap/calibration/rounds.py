"""The strategy for a vocabulary, where each prior takes passes along draws of its own.

The sample keeps the examples' inputs. A few rounds find the prior, and a position's logits are kept
as a thinned row (evaluation/ranked.py). Novelty compares the weak prior with the calibrated one,
which saves a third set of draws.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..data.batches import Batch
from ..data.subsample import AnnotatedBatch
from ..decisions.held_back import HeldBackScores
from ..evaluation.ranked import RankedClasses, VocabularyScorer, binned
from ..evaluation.scorers import Columns
from ..likelihoods.links.quadrature import Quadrature
from ..novelty.features import ROW_FIELDS, NoveltyFeatures, real_rows
from ..posterior.linearisation import linearise
from ..prediction.calibration import Calibration
from ..prediction.drawn.examples import Examples
from ..prediction.drawn.passes import Passes
from ..prediction.drawn.ridges import Round, at_ridge, first_ridge, next_ridge
from ..prediction.predictor import Measurement, Wanted
from ..support import budget
from ..support.devices import CPU
from ..support.forecast import paced
from ..support.pieces import slices
from ..support.reservoir import TableSample
from .positions import Observations, Positions
from .search import Search, tune_link
from .strategy import WEAK, Strategy, candidate_ridges, evidence_terms

_PRIOR_TARGETS = 1024  # that the prior is found on
_LINK_TARGETS = 8192  # that the rest is tuned on
_FEWEST_EXAMPLES = 16  # among those, however long they are
_ROUNDS = 3
_FACTORS = (0.0, *(10 ** (step / 4) for step in range(-16, 13)))  # on the variances, in a round
_NEAR = math.log(4)  # a factor within which no further round is needed
_ABOVE_WEAK = 100  # the least ratio of the calibrated ridge to the weak one
# A language model is close to calibrated, so the usual tolerance could cost more than its scale
# gains. The default is at most this share of that gain, but leaves some variance in any case.
_SHARE_OF_GAIN = 0.5
_LEAST_TOLERANCE = 5e-4

_Inputs = Examples[AnnotatedBatch]


@dataclass(eq=False)
class Rounds(Strategy[AnnotatedBatch]):
    """Sends a few examples through the model once for each prior that it tries."""

    too_few = "does well from a hundred, but has {count}. Pass more."

    def sample(self, groups: Iterable[Batch]) -> _Inputs:
        return Examples.read(self.predictor.state, self.predictor.session, groups)

    def tune(self, tuning: _Inputs, shifted: _Inputs | None) -> tuple[Calibration, Tensor]:
        state = self.predictor.state
        first = linearise(self.predictor.session, state.spec, tuning.batches[0])
        self._scorer = VocabularyScorer(classes=first.layout.width)
        candidates = candidate_ridges(state)
        if self.level is None:
            state = at_ridge(state, self._widest_log_ridge(tuning, candidates))
        else:
            state = state.rescaled(self.level / state.covariance.level, state.noise)
        self.predictor = replace(self.predictor, state=state)

        ridges = candidates[WEAK], state.covariance.ridge
        columns, terms = self._measure(tuning, _LINK_TARGETS, ridges)
        observed_shift = None
        if shifted is not None:
            shifted_columns, _ = self._measure(shifted, _LINK_TARGETS, ridges)
            observed_shift = self._observations(shifted_columns)
        scale, tolerance = self._scale_and_tolerance(columns)
        unspent = (1 - state.likelihood.link.allowance.prior_share) * tolerance
        observed = self._observations(columns)
        link = tune_link(self.predictor, observed, observed_shift, self.tolerance, unspent=unspent)
        return Calibration(state, link.adjustment, ridges, link.novelty, rival_scale=scale), terms

    def score(self, calibration: Calibration, held: _Inputs, into: HeldBackScores) -> Tensor:
        predictor = replace(self.predictor, calibration=calibration)
        terms = torch.zeros(2, dtype=torch.float64, device=CPU)
        for group, fields in predictor.predict(paced(held.batches), Wanted(for_scoring=True)):
            fields["novelty"] = fields["novelty"].to(predictor.session.dtype)
            real = real_rows(group.batch, group.layout)
            for row, y in enumerate(group.y.split(1)):  # scoring takes copies of the probabilities
                one = {name: values[row : row + 1] for name, values in fields.items()}
                into.add(one, y, group.layout, real[row : row + 1])
                terms += evidence_terms(group.likelihood, group.layout.fold(one["mean"]), y)
            del fields, one
        return terms

    def outputs(self, examples: _Inputs) -> Iterator[tuple[Tensor, Tensor]]:
        passes = Passes(self.predictor.session, self.predictor.state, wanted=[])
        for group, f in passes.logits(examples.batches):
            yield f, group.y
            del f

    def _widest_log_ridge(self, tuning: _Inputs, candidates: list[float]) -> float:
        """That of the widest prior within its share of the tolerance."""
        state = self.predictor.state
        low = math.log(_ABOVE_WEAK * candidates[WEAK])
        high = math.log(max(candidates))
        log_ridge = first_ridge(state, self._scorer.classes, low, high)
        rounds = []
        for number in range(1, _ROUNDS + 1):
            self.predictor = replace(self.predictor, state=at_ridge(state, log_ridge))
            rounds.append(self._round(tuning, log_ridge))
            is_last = number == _ROUNDS or abs(rounds[-1].factor) < _NEAR
            log_ridge = next_ridge(rounds, low, high, is_last=is_last)
            if is_last or log_ridge == rounds[-1].ridge:
                break
        return log_ridge

    def _round(self, examples: _Inputs, log_ridge: float) -> Round:
        """Search the factors on the variances as if each were a ridge."""
        state = self.predictor.state
        columns, _ = self._measure(examples, _PRIOR_TARGETS, [state.covariance.ridge])
        spreads = columns["spreads"]
        factors = spreads.new_tensor(_FACTORS).view(-1, 1, 1)
        positions = self._positions(columns["rows"], spreads * factors)
        search = Search(state, Quadrature(self.predictor.session.dtype), [positions])
        _, tolerance = self._scale_and_tolerance(columns)
        choice = search.widest(tolerance)
        variance = max(1e-300, float(spreads.mean()) / state.covariance.scale)
        return Round(log_ridge, math.log(variance), math.log(_FACTORS[max(1, choice.ridge)]))

    def _measure(
        self, examples: _Inputs, targets: int, ridges: Sequence[float]
    ) -> tuple[Columns, Tensor]:
        """A bounded sample of about so many `targets`, and the evidence terms of their examples."""
        examples = examples.with_targets(targets, _FEWEST_EXAMPLES)
        most_bytes = budget.RANKED_SAMPLE.of(self.predictor.session.memory_limit)
        sample = TableSample(_LINK_TARGETS, most_bytes)
        terms = torch.zeros(2, dtype=torch.float64, device=CPU)
        seen = 0
        groups = paced(examples.batches)
        for measurement in self.predictor.measure(groups, terms.new_tensor(ridges)):
            group = measurement.group
            sample.add(self._columns(measurement, seen))
            seen += len(group.batch)
            for row, y in enumerate(group.y.split(1)):  # one example in float64 at a time
                terms += evidence_terms(group.likelihood, measurement.outputs[row : row + 1], y)
            del measurement
        return sample.sample(), terms

    def _columns(self, measurement: Measurement, first_number: int) -> Columns:
        """On the CPU, for each position with a target. Two ridges give novelty's features too."""
        group = measurement.group
        columns = {"spreads": measurement.spreads.flatten(0, 1)}
        if measurement.spreads.shape[2] == 2:
            spreads = measurement.spreads.movedim(2, 0) / self.predictor.novelty_scale
            outputs = measurement.novelty_outputs
            features = NoveltyFeatures.of(group.likelihood, group.layout, outputs, spreads, None)
            columns |= {name: getattr(features, name) for name in ROW_FIELDS}
        labels = group.y.to(CPU).reshape(-1, 1)
        places = (labels[:, 0] >= 0).nonzero()[:, 0]
        logits = measurement.outputs.flatten(0, 1)
        rows = []
        ranks = []
        for block in slices(len(places), group.layout.width, logits.device):
            chosen = logits[places[block].to(logits.device)]
            ranked, label_ranks = self._scorer.prepared(chosen, labels[places[block]])
            rows.append(self._scorer.compact(ranked))
            ranks.append(label_ranks)
        return {name: values.to(CPU)[places] for name, values in columns.items()} | {
            "rows": torch.cat(rows),
            "ranks": torch.cat(ranks),
            "examples": first_number + places // group.layout.positions,
        }

    def _observations(self, columns: Columns) -> Observations:
        """For the columns that were measured under the weak and the calibrated prior."""
        device = self.predictor.state.covariance.device
        log_spreads, layers, outputs, classes = (columns[name].to(device) for name in ROW_FIELDS)
        features = NoveltyFeatures(log_spreads, layers, outputs, classes)
        positions = self._positions(columns["rows"], columns["spreads"][:, 1:])
        return Observations([positions], features, columns["examples"].to(device))

    def _positions(self, rows: Tensor, spreads: Tensor) -> Positions:
        f, y = binned(rows[:, :1], rows[:, 1:], self._scorer.classes)
        likelihood = RankedClasses(classes=self._scorer.classes)
        feature_rows = torch.arange(len(rows), device=CPU)
        return Positions(likelihood, f, y, spreads[:, None], feature_rows)

    def _scale_and_tolerance(self, columns: Columns) -> tuple[float, float]:
        """The plain network's best scale, and the tolerance for the prior and the link together."""
        scale = self._scorer.best_scale(columns["rows"], columns["ranks"])
        if self.tolerance is not None:
            return scale, self.tolerance
        plain, _ = self._scorer.softmax(columns["rows"])
        best, _ = self._scorer.softmax(scale * columns["rows"])
        affordable = _SHARE_OF_GAIN * float(best[:, 0].mean() - plain[:, 0].mean())
        usual = self.predictor.state.likelihood.link.allowance.tolerance
        return scale, min(usual, max(_LEAST_TOLERANCE, affordable))
