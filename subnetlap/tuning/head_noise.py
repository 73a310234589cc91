"""The likeliest noise of each regression head on validation data."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import torch

from ..data.batches import Batch
from ..errors import warn
from ..jacobians.differentiator import Session
from ..likelihoods.head_noise import HeadNoise
from ..likelihoods.joined import naming_head
from ..posterior.curvature import CurvatureSpec
from ..posterior.linearisation import linearise
from ..posterior.state import NOT_KEPT_BY_HEAD, FitState
from ..structures.base import Covariance
from ..support import budget
from ..support.devices import CPU
from ..support.reservoir import TableSample
from .passes import Read, output_chunks
from .space import DECADE

_MOST_TARGETS = 2**18
_FAR_OFF = 3  # the factor from which a noise that cannot be changed is worth a warning


def with_likeliest_head_noise(state: FitState, read: Read, *, plain: bool) -> FitState:
    """Give each head its likeliest noise: the `plain` network's, or else beside the variance.

    Where the curvature was not kept by head, the noises stay, with a warning if one is far off.
    """
    noise = state.likelihood.noise
    assert isinstance(noise, HeadNoise)
    factors = torch.ones(len(noise.heads), dtype=torch.float64, device=CPU)
    for index, view in enumerate(state.likelihood.views()):
        if noise.heads[index].is_free:
            spec = replace(state.spec, likelihood=view.likelihood, class_dim=view.class_dim)
            with naming_head(noise.form, index), read(index) as (session, groups):
                factors[index] = _likeliest_factor(spec, state.covariance, session, groups, plain)
    if state.residual_squares is not None:
        return state.with_more_noise(factors)
    for key, factor in zip(noise.form.keys, factors.tolist(), strict=True):
        if not 1 / _FAR_OFF < factor < _FAR_OFF:
            warn(
                f"The residuals of the head {key!r} are {factor:.3g} times its noise_std, so it "
                f"has the wrong weight in the posterior. {NOT_KEPT_BY_HEAD}, so fit again with a "
                "better noise_std."
            )
    return state


def _likeliest_factor(
    spec: CurvatureSpec,
    covariance: Covariance,
    session: Session,
    groups: Iterable[Batch],
    plain: bool,
) -> float:
    from scipy.optimize import minimize_scalar  # slow to import

    sample = TableSample(_MOST_TARGETS, budget.SAMPLE.of(session.memory_limit))
    for group in groups:
        linear = linearise(session, spec, group)
        # The plain network needs only the outputs, so it takes the chunks with the fewest rows.
        for chunk in linear.gradient_chunks() if plain else output_chunks(linear, covariance):
            squares = spec.likelihood.noise.squares(chunk.f, chunk.y).flatten()
            variances = torch.zeros_like(squares)  # like the squares, in units of the noise
            if not plain:
                variances = chunk.blocks(partial(covariance.diagonal_blocks, size=1)).flatten()
                variances = variances / chunk.y[..., 1].square().flatten()
            counted = spec.likelihood.noise.counts(chunk.y).flatten().to(CPU) > 0
            terms = {"squares": squares, "variances": variances}
            sample.add({name: values.to(CPU)[counted] for name, values in terms.items()})
            del chunk
    if not sample.seen:
        return 1.0
    columns = sample.sample()

    def nll(log_factor: float) -> float:
        total = columns["variances"] + math.exp(2 * log_factor)
        return float((total.log() + columns["squares"] / total).mean())

    highest = math.log(max(float(columns["squares"].mean()), 1e-30)) / 2
    # A wide prior could explain all the residuals, and leave no noise at all.
    return math.exp(minimize_scalar(nll, bounds=(highest - DECADE, highest + 1)).x)
