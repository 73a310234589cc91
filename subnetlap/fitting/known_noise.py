"""A first fit with a noise for each example, which also learns what noise is typical."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from ..data.noise import NoiseLabelling, require_fixed_order
from ..data.streams import Stream
from ..errors import SubnetlapError
from ..likelihoods.base import FoldedLikelihood
from ..posterior.state import FitState
from ..support.numbers import check_values, host_values
from ..support.ranks import Ranks

PER_EXAMPLE = "per_example"


def with_noise(
    likelihood: FoldedLikelihood, noise_std: Any, stream: Stream
) -> tuple[FoldedLikelihood, Stream]:
    """The likelihood under `fit`'s `noise_std`, and the stream that reads any noise in the data."""
    if isinstance(noise_std, str):
        if noise_std != PER_EXAMPLE or not likelihood.noise.is_free:
            raise SubnetlapError(
                f'noise_std must be numbers, or "{PER_EXAMPLE}" for "regression" with one head; '
                f"got {noise_std!r}."
            )
        labelling = NoiseLabelling(required=True)
    elif likelihood.noise.is_free and _is_by_example(noise_std, stream):
        require_fixed_order(stream.data)
        labelling = NoiseLabelling(listed=host_values("noise_std", noise_std), table=noise_std)
    else:
        return likelihood.with_noise(likelihood.noise.given(noise_std)), stream
    return likelihood.with_noise(likelihood.noise.by_example(1.0)), replace(
        stream, labelling=labelling
    )


def with_typical_noise(state: FitState, stream: Stream, ranks: Ranks) -> FitState:
    """The root mean square of the fit's noises stands for that of an input without one."""
    if not isinstance(stream.labelling, NoiseLabelling):
        return state
    sums, counts = zip(*ranks.gather(ranks.together(stream.labelling.squares)), strict=True)
    typical = math.sqrt(sum(sums) / sum(counts))
    return state.with_likelihood(
        state.likelihood.with_noise(state.likelihood.noise.by_example(typical))
    )


def _is_by_example(noise_std: Any, stream: Stream) -> bool:
    """A shape that fits one example's output means a noise for each output."""
    check_values("noise_std", noise_std)
    shape = tuple(host_values("noise_std", noise_std).shape)
    if not shape or shape[0] == 1 or stream.expected_examples() not in (None, shape[0]):
        return False
    batch = stream.look_ahead()
    if batch is None or (outputs := stream.model.output_shape(batch)) is None:
        return False
    try:
        return np.broadcast_shapes(shape, (1, *outputs)) != (1, *outputs)
    except ValueError:
        return True
