"""A first fit with a noise for each example, which also learns what noise is typical."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import cast

import numpy as np

from ..data.noise import NoiseLabelling, require_fixed_order
from ..data.streams import Stream
from ..errors import SubnetlapError
from ..likelihoods.base import FoldedLikelihood
from ..posterior.state import FitState
from ..support.numbers import check_values, host_values
from ..support.ranks import Ranks
from ..types import Numbers

_PER_EXAMPLE = "per_example"


def with_noise(
    likelihood: FoldedLikelihood, noise_std: Numbers | str | Mapping[str, Numbers], stream: Stream
) -> tuple[FoldedLikelihood, Stream]:
    """Return the likelihood under `fit`'s `noise_std`, and a stream that reads any in the data."""
    noise = likelihood.noise
    if isinstance(noise_std, str):
        if noise_std != _PER_EXAMPLE or not noise.is_free:
            raise SubnetlapError(
                f'noise_std must be numbers, or "{_PER_EXAMPLE}" for "regression" with one head; '
                f"got {noise_std!r}."
            )
        labelling = NoiseLabelling(required=True)
    elif noise.is_free and _is_by_example(noise_std, stream):
        require_fixed_order(stream.data)
        labelling = NoiseLabelling(listed=host_values("noise_std", noise_std), table=noise_std)
    else:
        return likelihood.with_noise(noise.given(cast(Numbers, noise_std))), stream
    return likelihood.with_noise(noise.by_example(1.0)), replace(stream, labelling=labelling)


def with_typical_noise(state: FitState, stream: Stream, ranks: Ranks) -> FitState:
    """Give inputs that bring no noise the root mean square of those that the fit has read."""
    if not isinstance(stream.labelling, NoiseLabelling):
        return state
    sums, counts = zip(*ranks.gather(ranks.together(stream.labelling.squares)), strict=True)
    noise = state.likelihood.noise.by_example(math.sqrt(sum(sums) / sum(counts)))
    return state.with_likelihood(state.likelihood.with_noise(noise))


def _is_by_example(noise_std: object, stream: Stream) -> bool:
    """Whether there is a noise for each example. A shape that fits one output means otherwise."""
    check_values("noise_std", noise_std)
    shape = tuple(host_values("noise_std", noise_std).shape)
    if not shape or shape[0] == 1 or stream.expected_examples() not in (None, shape[0]):
        return False
    batch = stream.look_ahead()
    outputs = None if batch is None else stream.model.output_shape(batch)
    if outputs is None:
        return False
    try:
        return np.broadcast_shapes(shape, (1, *outputs)) != (1, *outputs)
    except ValueError:
        return True
