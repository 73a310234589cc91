"""The steps of an update, which keeps the posterior's mean or moves it."""

from ..data.streams import Stream
from ..errors import warn
from ..jacobians.differentiator import Differentiator
from ..posterior.few_examples import warn_of_few_examples
from ..posterior.state import FitState
from ..support.ranks import Ranks
from .adding import TrainingData, add_data
from .moving import add_data_and_move

_LEAST_EXCESS = 1.5  # nats for each prediction, which is that of residuals at twice the noise
_LEAST_TOTAL = 10  # nats, so that one unlucky target is not enough


def update(
    state: FitState, differentiator: Differentiator, stream: Stream, ranks: Ranks, move_mean: bool
) -> FitState:
    """Return the posterior that has also seen `stream`. `Laplace.update` says what that means."""
    ranks.require_same("values of move_mean", "pass the same on all", move_mean)
    if move_mean:
        new = add_data_and_move(state, differentiator, stream, ranks)
    else:
        data = TrainingData.of(stream, ranks)
        new = add_data(state, differentiator, data, ranks)
        if data.has_targets:
            _warn_if_mean_should_move(state, new, differentiator)
    warn_of_few_examples(new, "an update hardly lowers the variance at its inputs, or raises it")
    return new


def _warn_if_mean_should_move(old: FitState, new: FitState, differentiator: Differentiator) -> None:
    """Notice new targets that a posterior around the old weights cannot account for."""
    profiles = list(differentiator.findings.profiles.values())
    if not profiles or not _loss(old):  # which a fit without targets never saw
        return
    _, layout = new.spec.for_outputs(tuple(profiles[-1].outputs.shape[1:]))
    old_predictions = old.totals.outputs / layout.width
    new_predictions = (new.totals.outputs - old.totals.outputs) / layout.width
    usual = _loss(old) / old_predictions
    excess = (_loss(new) - _loss(old)) / new_predictions - usual
    # The earlier residuals may show that the noise is far too small, which swells every loss.
    factor = 3 if new.likelihood.noise.is_free else 1
    is_far = excess > max(_LEAST_EXCESS, factor * abs(usual))
    if is_far and excess * new_predictions > _LEAST_TOTAL * max(1.0, usual):
        warn(
            f"The new targets are far from the model's outputs: each costs {excess:.3g} nats more "
            "than the earlier ones. This update does not move the mean, so the variance has "
            "shrunk around the old outputs. Pass move_mean=True, or retrain the model with this "
            "data and fit again."
        )


def _loss(state: FitState) -> float:
    """The NLL of all the data seen, in nats, without a Gaussian's constant."""
    if state.likelihood.noise.is_free:
        return state.totals.squares / (2 * state.noise**2)
    return -state.totals.log_likelihood
