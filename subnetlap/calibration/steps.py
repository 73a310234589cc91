"""Calibration's steps in order. What differs between predictors is behind a `Strategy`."""

import math
import numbers
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import chain

from torch import Tensor

from ..data.batches import Batch
from ..decisions.held_back import HeldBackScores
from ..errors import SubnetlapError, warn
from ..jacobians.differentiator import Session
from ..posterior.state import FitState
from ..prediction.calibration import Calibration
from ..prediction.choice import choose_predictor
from ..prediction.drawn.examples import Examples, PartT
from ..prediction.predictor import Wanted
from .bias import takes_bias, warn_of_bias
from .rounds import Rounds
from .strategy import Strategy
from .sweep import Sweep

_FEWEST_EXAMPLES = 6
_FEWEST_TO_TUNE = 3


@dataclass(frozen=True)
class Options:
    """The user's arguments of `Laplace.calibrate` beside the data, which are checked."""

    tolerance: float | None = None
    bias: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.bias, bool):
            raise SubnetlapError(f"bias must be True or False; got {self.bias!r}.")
        value = self.tolerance
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        if value is not None and not (is_number and 0 <= value < math.inf):
            raise SubnetlapError(
                f"tolerance must be a finite number of nats, 0 or more; got {value!r}."
            )


def calibrate(
    session: Session,
    state: FitState,
    groups: Iterable[Batch],
    options: Options,
    *,
    shifted: Iterable[Batch] | None = None,
    level: float | None = None,
) -> Calibration:
    """Choose the prior, novelty and link on labelled examples, each of which is read once.

    With a `level`, the prior is not searched for: another head's calibration has chosen it.
    """
    predictor, groups = choose_predictor(session, state, None, groups, Wanted())
    if options.bias and not (takes_bias(state.likelihood) and predictor.sweeps_ridges):
        raise SubnetlapError(
            'bias=True is for the classes of "classification" and "bernoulli", and not for real '
            "targets, preferences or a whole vocabulary. Leave it out."
        )
    tolerance = None if options.tolerance is None else float(options.tolerance)
    if predictor.sweeps_ridges:
        return _calibrate(Sweep(predictor, tolerance, level, options.bias), groups, shifted)
    return _calibrate(Rounds(predictor, tolerance, level), groups, shifted)


def _calibrate(
    strategy: Strategy[PartT], groups: Iterable[Batch], shifted_groups: Iterable[Batch] | None
) -> Calibration:
    examples = strategy.sample(groups)
    tuning, held_back = examples.split()
    if examples.labelled < _FEWEST_EXAMPLES or len(tuning) < _FEWEST_TO_TUNE:
        raise SubnetlapError(
            f"calibrate needs at least {_FEWEST_EXAMPLES} examples with a target, and "
            + strategy.too_few.format(count=examples.labelled)
        )
    del examples  # its halves are copies
    shifted = None if shifted_groups is None else strategy.sample(shifted_groups)
    if shifted is not None and not shifted.labelled:
        raise SubnetlapError("shifted has no targets that count; leave it out, or label it.")

    scores = _scores_with_margins(strategy, [tuning, held_back])
    calibration, tuning_terms = strategy.tune(tuning, shifted)

    # Score the held-back examples, as `predict` will score new ones.
    held_back_terms = strategy.score(calibration, held_back, scores)
    _warn_of_training_data(calibration.state, tuning_terms + held_back_terms)

    # A module with a link of its own needs guarantees of its own.
    if calibration.forward_only is not None:
        own_scores = _scores_with_margins(strategy, [tuning, held_back])
        strategy.score_without_backward(calibration, held_back, own_scores)
        forward_only = replace(calibration.forward_only, guarantees=own_scores.finish())
        calibration = replace(calibration, forward_only=forward_only)

    rival_scale = strategy.fit_rival(calibration, [tuning, held_back])
    likelihood = calibration.state.likelihood
    if takes_bias(likelihood) and strategy.predictor.sweeps_ridges and not strategy.fits_bias:
        outputs = chain(strategy.outputs(tuning), strategy.outputs(held_back))
        warn_of_bias(likelihood, outputs, rival_scale)
    guarantees = scores.finish(strategy.tuning_novelties(calibration, tuning))
    baseline = strategy.baseline(calibration, [tuning, held_back])
    return replace(calibration, guarantees=guarantees, rival_scale=rival_scale, baseline=baseline)


def _scores_with_margins(
    strategy: Strategy[PartT], halves: list[Examples[PartT]]
) -> HeldBackScores:
    """Nothing tunes the network's own margins, so those of both halves can back abstention."""
    scores = HeldBackScores(strategy.predictor.state.likelihood, keeps_order=not strategy.fits_bias)
    scores.add_margins(chain.from_iterable(map(strategy.outputs, halves)))
    return scores


def _warn_of_training_data(state: FitState, evidence_terms: Tensor) -> None:
    """Without hashes of the fit's examples, the network's log-likelihood still tells its data."""
    if state.seen.samples:
        return
    fitted = state.totals.log_likelihood, state.totals.squares
    pairs = zip(evidence_terms.tolist(), fitted, strict=True)
    if all(math.isclose(here, in_fit, rel_tol=1e-5) for here, in_fit in pairs):
        warn(
            "This looks like the data of the fit. New inputs will then seem novel, and no "
            "guarantee holds; calibrate on examples that are new to the network and the fit."
        )
