"""Calibration's steps from a few draws: find the prior, measure at it, search, hold back.

Novelty compares the weak prior with the calibrated one, which saves a third set of draws.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..data.batches import Batch
from ..decisions.held_back import HeldBackScores
from ..errors import SubnetlapError, warn
from ..evaluation.drawn import Ranks, ranks_of
from ..evaluation.ranked import RankedClasses, ranked, thinned
from ..jacobians.differentiator import Session
from ..likelihoods.links.quadrature import Quadrature
from ..novelty.scores import Novelty, NoveltyFeatures
from ..posterior.state import FitState
from ..prediction.calibration import Calibration
from ..prediction.drawn.draws import Draws
from ..prediction.drawn.estimate import SPREAD_DRAWS, Estimator, Spreads
from ..prediction.drawn.examples import Examples
from ..prediction.drawn.passes import Passes, Piece, slices
from ..prediction.drawn.ridges import Measurement, at_ridge, first_ridge, next_ridge
from ..support.devices import CPU, to_float64
from ..support.reservoir import Reservoir
from .measuring import NOVELTY_RIDGES, candidate_ridges
from .search import Positions, Search

_FEWEST_EXAMPLES = 6
_FIRST_TARGETS, _MOST_TARGETS = 1024, 8192  # that the prior is found on, and the rest tuned on
_LEAST_VARIETY = 16  # examples among those, however long they are
_ROUNDS = 3
_FACTORS = (0.0, *(10 ** (step / 4) for step in range(-16, 13)))  # on the variances, in a round
_NEAR = math.log(4)  # a factor within which no further round is needed
_ABOVE_WEAK = 100  # the least ratio of the calibrated ridge to the weak one
# A language model is close to calibrated, so the usual tolerance could cost more than its scale
# gains. The default is at most this share of that gain, but leaves some variance in any case.
_SHARE_OF_GAIN, _LEAST_TOLERANCE = 0.5, 5e-4
_OWN = Draws(SPREAD_DRAWS)


def calibrate(
    state: FitState,
    session: Session,
    groups: Iterable[Batch],
    shifted: Iterable[Batch] | None,
    tolerance: float | None,
    level: float | None,
) -> Calibration:
    """With a `level`, the prior is not searched for: another head's calibration has chosen it."""
    examples = Examples.read(state, session, groups)
    tuning, held = examples.split()
    if len(examples) < _FEWEST_EXAMPLES or len(tuning) < 3:
        raise SubnetlapError(
            f"calibrate needs at least {_FEWEST_EXAMPLES} examples with a target, and does well "
            f"from a hundred, but has {len(examples)}. Pass more."
        )
    ridges = candidate_ridges(state).to(CPU)
    weak = Draws(SPREAD_DRAWS, float(ridges[NOVELTY_RIDGES[0]]))
    span = math.log(_ABOVE_WEAK * float(ridges[NOVELTY_RIDGES[0]])), math.log(ridges.max())
    if level is None:
        state = _with_widest_prior(state, session, tuning, span, tolerance)
    else:
        state = state.rescaled(level / state.covariance.level, state.noise)
    sample = _Sample.of(state, session, tuning.with_targets(_MOST_TARGETS, _LEAST_VARIETY), weak)
    novelty, own = Novelty.fit(sample.signs, sample.owners)
    search = Search(state, Quadrature(session.dtype), [sample.positions(own)])
    rest = 1 - state.likelihood.link.allowance.prior_share
    choice = search.widest(rest * sample.tolerance(state, tolerance))
    if shifted is not None:
        others = Examples.read(state, session, shifted).with_targets(_MOST_TARGETS, _LEAST_VARIETY)
        if not len(others):
            raise SubnetlapError("shifted has no targets that count; leave it out, or label it.")
        there = _Sample.of(state, session, others, weak)
        choice = search.for_shift(choice, [there.positions(novelty(there.signs))], tolerance)
    assert weak.ridge is not None
    calibration = Calibration(
        state, choice.adjustment, (weak.ridge, state.covariance.ridge), novelty
    )
    scores, total = HeldBackScores(state.likelihood), sample.log_likelihood
    for piece, fields in Estimator(session, state, calibration, with_variance=False).read(
        held.batches
    ):
        assert piece.y is not None
        fields["novelty"] = fields["novelty"].to(session.dtype)
        for row in range(len(piece.y)):
            one = {name: values[row : row + 1] for name, values in fields.items()}
            scores.add(one, piece.y[row : row + 1], piece.layout)
            total += _log_likelihood(piece, piece.layout.fold(one["mean"]), row)
        del fields
    if math.isclose(total, state.totals.log_likelihood, rel_tol=1e-5):
        warn(
            "This looks like the data of the fit. New inputs will then seem novel, and no "
            "guarantee holds; calibrate on examples that are new to the network and the fit."
        )
    return replace(calibration, guarantees=scores.finish(), rival_scale=sample.best_scale())


def _with_widest_prior(
    state: FitState,
    session: Session,
    examples: Examples,
    span: tuple[float, float],
    tolerance: float | None,
) -> FitState:
    """The widest within its share of the tolerance."""
    examples = examples.with_targets(_FIRST_TARGETS, _LEAST_VARIETY)
    classes = state.spec.for_outputs(session.output_shape(examples.batches[0]))[1].width
    ridge, seen = first_ridge(state, classes, *span), []
    for done in range(1, _ROUNDS + 1):
        there = at_ridge(state, ridge)
        sample = _Sample.of(there, session, examples, None)
        search = Search(there, Quadrature(session.dtype), [sample.positions(None, _FACTORS)])
        factor = math.log(_FACTORS[max(1, search.widest(sample.tolerance(state, tolerance)).ridge)])
        variance = math.log(max(1e-300, float(sample.columns["spread"].mean())))
        seen.append(Measurement(ridge, variance, factor))
        is_last = done == _ROUNDS or abs(factor) < _NEAR
        ridge = next_ridge(seen, *span, is_last)
        if is_last or ridge == seen[-1].ridge:
            break
    return at_ridge(state, ridge)


class _Measured(Spreads):
    def __init__(self, piece: Piece, f: Tensor) -> None:
        super().__init__(piece, f)
        assert piece.y is not None
        y, flat = piece.y.to(CPU).flatten(), f.flatten(0, 1)
        self.places = (y >= 0).nonzero()[:, 0]
        chosen = (self.places[rows] for rows in slices(len(self.places), f.shape[2], f.device))
        pairs = ((flat[some.to(f.device)], y[some]) for some in chosen)
        parts = [(thinned(ranked(*pair)), ranks_of(*pair)) for pair in pairs]
        self.rows, self.ranks = (torch.cat(each) for each in zip(*parts, strict=True))
        self.log_likelihood = sum(_log_likelihood(piece, f[[row]], row) for row in range(len(f)))

    @property
    def held_bytes(self) -> int:
        return super().held_bytes + self.rows.nbytes


@dataclass(frozen=True, eq=False)
class _Sample:
    """A bounded sample of the positions that have a target, on the CPU."""

    state: FitState
    classes: int
    columns: dict[str, Tensor]
    log_likelihood: float  # of all of them, under the plain network

    @classmethod
    def of(
        cls, state: FitState, session: Session, examples: Examples, weak: Draws | None
    ) -> "_Sample":
        kept, seen, total = Reservoir(_MOST_TARGETS, session.owner.memory_limit / 32), 0, 0.0
        passes = Passes(session, state, [_OWN, weak] if weak else [_OWN])
        for each in passes.tallies(examples.batches, _Measured):
            layout, spread = each.piece.layout, each.spread(_OWN)
            columns = {"spread": spread.flatten(0, 1)}
            if weak:
                spreads = torch.stack([each.spread(weak), spread])
                columns |= each.signs(spreads)._asdict()
            columns = {name: values.to(CPU)[each.places] for name, values in columns.items()}
            owners = each.places // layout.positions + seen
            kept.add({"rows": each.rows, "ranks": each.ranks, "owners": owners, **columns})
            seen, total = seen + len(spread), total + each.log_likelihood
        return cls(state, layout.width, kept.sample(), total)

    @property
    def signs(self) -> NoveltyFeatures:
        device = self.state.covariance.device
        return NoveltyFeatures(*(self.columns[name].to(device) for name in NoveltyFeatures._fields))

    @property
    def owners(self) -> Tensor:
        return self.columns["owners"].to(self.state.covariance.device)

    def positions(self, novelty: Tensor | None, factors: Sequence[float] = (1.0,)) -> Positions:
        """With each of the `factors` on the variances as if it were a ridge."""
        rows = self.columns["rows"].unsqueeze(1)
        shares = torch.zeros_like(rows)
        shares[..., 0] = 1
        gains = rows.new_tensor(factors)[:, None, None] * self.state.covariance.scale
        spreads = self.columns["spread"][:, None, None] * gains
        novelty = torch.zeros_like(rows[:, 0, 0]) if novelty is None else novelty.to(CPU)
        likelihood = RankedClasses(classes=self.classes)
        return Positions(likelihood, rows, shares, spreads, novelty.view(-1, 1, 1))

    def best_scale(self) -> float:
        return Ranks(self.classes).best_scale(self.columns["rows"], self.columns["ranks"])

    def tolerance(self, state: FitState, given: float | None) -> float:
        if given is not None:
            return given
        kind, rows = Ranks(self.classes), self.columns["rows"]
        plain, best = (kind.log_probs(s * rows)[:, 0].mean() for s in (1, self.best_scale()))
        affordable = max(_LEAST_TOLERANCE, _SHARE_OF_GAIN * float(best - plain))
        return min(state.likelihood.link.allowance.tolerance, affordable)


def _log_likelihood(piece: Piece, f: Tensor, row: int) -> float:
    """Of one example, whose folded logits are f."""
    assert piece.y is not None
    f = to_float64(f)
    return float(piece.likelihood.log_prob(f, piece.y[row : row + 1].to(f.device)))
