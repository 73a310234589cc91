"""A first fit with a noise for each example, which also learns what noise is typical."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import cast

import numpy as np

from ..data.frames import is_table
from ..data.noise import NoiseLabelling, require_fixed_order
from ..data.streams import Stream
from ..data.values import UserValue
from ..errors import SubnetlapError
from ..likelihoods.base import FoldedLikelihood
from ..model.calling import ModelCall
from ..model.columns import Orders, by_target_columns
from ..model.heads import HeadForm
from ..posterior.state import FitState
from ..support.numbers import check_values, host_values
from ..support.ranks import Ranks
from ..support.torch_internals import tree_flatten
from ..types import Numbers

_PER_EXAMPLE = "per_example"


def with_noise(
    likelihood: FoldedLikelihood,
    noise_std: Numbers | str | Mapping[str, Numbers],
    call: ModelCall,
    stream: Stream,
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
        if any(map(is_table, tree_flatten(noise_std)[0])):
            stream.look_ahead()  # which shows the targets' columns
            noise_std = in_order_of_targets(noise_std, call.output.form, call.roles.known.columns)
        return likelihood.with_noise(noise.given(cast(Numbers, noise_std))), stream
    return likelihood.with_noise(noise.by_example(1.0)), replace(stream, labelling=labelling)


def in_order_of_targets(noise_std: UserValue, form: HeadForm | None, orders: Orders) -> UserValue:
    """`noise_std`, with any Series in it matched by name to the columns of its targets."""
    by_head = None if form is None else form.per_head("noise_std", noise_std)
    if form is None or by_head is None:
        return by_target_columns(noise_std, orders)
    return form.build([by_target_columns(std, orders, part) for part, std in enumerate(by_head)])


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
