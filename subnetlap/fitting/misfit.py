"""Noticing new data that a posterior around the old weights cannot account for."""

from ..errors import warn
from ..jacobians.differentiator import Differentiator
from ..posterior.state import FitState

_LEAST_EXCESS = 1.5  # nats for each prediction, which is that of residuals at twice the noise
_LEAST_TOTAL = 10  # nats, so that one unlucky target is not enough


def warn_if_mean_should_move(old: FitState, new: FitState, differentiator: Differentiator) -> None:
    """`new` is `old` after an update."""
    if not (profiles := list(differentiator.profiles.values())):
        return
    before, after = old.totals, new.totals
    width = new.spec.for_outputs(tuple(profiles[-1].outputs.shape[1:]))[1].width
    counts = before.outputs / width, (after.outputs - before.outputs) / width
    if new.likelihood.noise.is_free:  # and the earlier residuals may show it to be far too small
        losses, factor = [each.squares / (2 * new.noise**2) for each in (before, after)], 3
    else:
        losses, factor = [-each.log_likelihood for each in (before, after)], 1
    usual = losses[0] / counts[0]
    excess = (losses[1] - losses[0]) / counts[1] - usual
    far = excess > max(_LEAST_EXCESS, factor * abs(usual))
    if far and excess * counts[1] > _LEAST_TOTAL * max(1.0, usual):
        warn(
            f"The new targets are far from the model's outputs: each costs {excess:.3g} nats more "
            "than the earlier ones. This update does not move the mean, so the variance has "
            "shrunk around the old outputs. Pass move_mean=True, or retrain the model with this "
            "data and fit again."
        )
