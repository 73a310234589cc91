"""A fit's examples may each have had a noise of their own, which the posterior does not keep."""

from collections.abc import Iterable, Iterator

from ..data.batches import Batch
from ..errors import warn
from ..likelihoods.noise import GaussianNoise
from ..posterior.state import FitState

PASS_OWN_NOISE = "Pass (inputs, targets, noise_std), with the values that the fit had."


def lacks_own_noise(state: FitState, batch: Batch) -> bool:
    """Whether the fit had a noise for each example, and this labelled batch brings none."""
    noise = state.likelihood.noise
    return isinstance(noise, GaussianNoise) and noise.typical is not None and not batch.target_parts


def minding_own_noise(state: FitState, groups: Iterable[Batch]) -> Iterator[Batch]:
    """The groups, and then a warning if any of them had to take the typical noise."""
    any_lacked = False
    for batch in groups:
        any_lacked |= lacks_own_noise(state, batch)
        yield batch
    if any_lacked:
        warn(
            "The fit had a noise for each example, but these examples bring none, so all are "
            f"scored with the typical one. {PASS_OWN_NOISE}"
        )
