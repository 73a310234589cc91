"""The user's options for tuning, and the numbers that they let a search move."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch

from ..errors import SubnetlapError, check_positive, warn
from ..posterior.state import NOT_KEPT_BY_HEAD, FitState
from ..structures.responses import SearchSpace

DECADE = math.log(10)
DEFAULT_BOUNDS = (1e-4, 1e8)


@dataclass(frozen=True, kw_only=True)
class Options:
    """The arguments of `Laplace.tune`."""

    bounds: tuple[float, float]  # on each prior group's largest precision
    separately: bool
    noise: bool

    @classmethod
    def checked(cls, *, bounds: object, separately: bool, noise: bool) -> Self:
        """Read the user's arguments, or refuse them."""
        if isinstance(bounds, tuple | list) and len(bounds) == 2:
            low, high = (check_positive("Each of bounds", bound) for bound in bounds)
            if low < high:
                return cls(bounds=(low, high), separately=separately, noise=noise)
        raise SubnetlapError(f"bounds must be (lowest, highest) prior precision; got {bounds!r}.")

    def tunes_heads(self, state: FitState) -> bool:
        """Whether each head's noise is tuned, for which validation data is read several times."""
        has_heads = bool(state.likelihood.noise.group_shape)
        return self.noise and has_heads and state.residual_squares is not None


@dataclass(frozen=True, eq=False)
class Space:
    """A point holds the logarithm of a factor on each prior group, and then on each noise group."""

    bounds: tuple[float, float]
    names: list[str]  # of the prior groups
    groups: list[int]  # the prior group of each tensor
    tunes_noise: bool
    by_noise_group: bool = False  # or else there is one factor on all the noise
    noises: int = 1

    @classmethod
    def common(cls, state: FitState, options: Options) -> "Space":
        """One factor on the whole prior, and one on the noise if the likelihood has that."""
        tunes_noise = options.noise and state.likelihood.noise.is_free
        return cls(options.bounds, ["all"], [0] * len(state.curvature.parts), tunes_noise)

    @classmethod
    def of(cls, state: FitState, options: Options) -> "Space":
        """All that the options ask for, with a warning for any noise that cannot be had."""
        space = cls.common(state, options)
        if options.separately:
            by_tensor = state.prior.group_names()
            names = list(dict.fromkeys(by_tensor))
            space = replace(space, names=names, groups=[names.index(name) for name in by_tensor])
        by_output = options.separately and space.tunes_noise
        if state.curvature.noise_groups and (by_output or options.tunes_heads(state)):
            noises = state.curvature.noise_groups
            return replace(space, tunes_noise=True, by_noise_group=True, noises=noises)
        if by_output and state.totals.outputs > state.totals.examples:
            warn(f"Only a factor common to all outputs' noise is tuned: {_why_common(state)}.")
        if options.noise and state.likelihood.noise.group_shape:
            warn(f"{NOT_KEPT_BY_HEAD}, so only the prior is tuned. Pass noise_std to fit.")
        return space

    @property
    def is_common(self) -> bool:
        """Whether it has no more than one factor on the prior and one on the noise."""
        return len(self.names) == self.noises == 1

    def levels(self, state: FitState) -> np.ndarray:
        """The largest prior precision in each group."""
        levels = np.zeros(len(self.names))
        np.maximum.at(levels, self.groups, [float(v.max()) for v in state.prior.precision.values])
        return levels

    def box(self, state: FitState, noise_ranges: np.ndarray) -> np.ndarray:
        """The lowest and highest of each coordinate, (coordinates, 2), given the noises'."""
        factors = np.log(np.array(self.bounds) / self.levels(state)[:, None])
        noises = np.broadcast_to(noise_ranges * self.tunes_noise, (self.noises, 2))
        return np.concatenate([factors, noises])

    def for_covariance(self, state: FitState, box: np.ndarray) -> SearchSpace:
        """The same freedom, as the covariance's responses take it."""
        factors, noises = np.split(box, [len(self.names)])
        noises = state.spec.noise_power * noises
        span = (factors.min() + noises.min(), factors.max() + noises.max())
        return SearchSpace(self.groups, by_noise_group=self.noises > 1, span=span)

    def moved(self, state: FitState, point: np.ndarray) -> FitState:
        """The posterior at `point`."""
        factors, noises = torch.from_numpy(np.exp(point)).tensor_split([len(self.names)])
        scaled = state.prior.precision.scaled(factors[self.groups])
        # Rounding must not cross a bound. A group's smaller values may lie below the lower one.
        low, high = self.bounds
        values = [
            each.clamp(max=high).masked_fill((each < low) & (each >= low * (1 - 1e-12)), low)
            for each in scaled.values
        ]
        prior = replace(state.prior, precision=replace(scaled, values=values))
        return replace(state, prior=prior).with_more_noise(noises)

    def inside(self, state: FitState) -> FitState:
        """Raise each group to the lower bound, as a common factor bounds only the largest."""
        raised = np.log(self.bounds[0] / self.levels(state)).clip(min=0)
        return self.moved(state, np.append(raised, 0.0))


def noise_proportions(mean_squares: np.ndarray) -> np.ndarray:
    """The logarithms of factors that divide up a common noise as these residuals would."""
    mean_squares = mean_squares.clip(min=1e-300)
    return np.log(mean_squares / mean_squares.mean()) / 2


def _why_common(state: FitState) -> str:
    spec = state.spec
    if spec.kind != "ggn":
        return f'curvature="{spec.kind}" mixes the outputs. Fit with curvature="ggn" for one each'
    if state.shift is not None:
        return "moving the mean mixes the outputs. Tune before the update for one each"
    if spec.clip is not None:
        return "clip mixes the outputs. Fit without it for one each"
    return (
        "the curvature was not kept by output. There are too many outputs for a subnet this large, "
        "or their number varies, or they have several axes and noise_std did not say which share a "
        "noise, or the posterior comes from an older file"
    )
