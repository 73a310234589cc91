"""The numbers that separate tuning moves, and a search over them by gradient."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import warn
from ..posterior.state import FitState
from ..structures.responses import SearchSpace
from ..support.devices import CPU

_MOST_STEPS = 100  # of one run

# From the logarithms of factors on the groups' priors and on the noises, to a scalar.
Loss = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class Space:
    """A point holds the logarithm of a factor on each group's prior, and then on each noise."""

    names: list[str]  # of the groups
    groups: list[int]  # of each tensor
    bounds: tuple[float, float]  # on each group's largest prior precision
    tunes_noise: bool
    noises: int  # one for each output, or 1

    @classmethod
    def of(cls, state: FitState, bounds: tuple[float, float], tune_noise: bool) -> "Space":
        own = state.prior.group_names()
        names = list(dict.fromkeys(own))
        noises = max(1, state.curvature.outputs) if tune_noise else 1
        if tune_noise and noises == 1 and state.totals.outputs > state.totals.examples:
            warn(f"Only a factor common to all outputs' noise is tuned: {_why_common(state)}.")
        return cls(names, [names.index(name) for name in own], bounds, tune_noise, noises)

    @property
    def size(self) -> int:
        """How many numbers are tuned."""
        return len(self.names) + self.noises * self.tunes_noise

    def levels(self, state: FitState) -> np.ndarray:
        levels = np.zeros(len(self.names))
        np.maximum.at(levels, self.groups, [float(v.max()) for v in state.prior.precision.values])
        return levels

    def by_group(self, values: Tensor) -> np.ndarray:
        """(tensors,) -> the sum within each group."""
        return np.bincount(self.groups, values.numpy())

    def box(self, state: FitState, log_noises: np.ndarray) -> np.ndarray:
        """(point, 2): the lowest and highest, given those of the noises."""
        factors = np.log(np.array(self.bounds) / self.levels(state)[:, None])
        noises = np.broadcast_to(log_noises * self.tunes_noise, (self.noises, 2))
        return np.concatenate([factors, noises])

    def freedom(self, state: FitState, box: np.ndarray) -> SearchSpace:
        factors, noises = np.split(box, [len(self.names)])
        power = state.spec.noise_power
        span = factors.min() + power * noises.min(), factors.max() + power * noises.max()
        return SearchSpace(self.groups, self.noises > 1, span)

    def moved(self, state: FitState, point: np.ndarray) -> FitState:
        log_factors, log_noises = np.split(point, [len(self.names)])
        scaled = state.prior.precision.scaled(torch.from_numpy(np.exp(log_factors)[self.groups]))
        # Rounding must not cross a bound. A group's smaller values may lie below the lower one.
        low, high = self.bounds
        values = [
            each.clamp(max=high).where(each >= low, each.where(each < low * (1 - 1e-12), low))
            for each in scaled.values
        ]
        state = replace(state, prior=replace(state.prior, precision=replace(scaled, values=values)))
        return state.with_more_noise(torch.from_numpy(np.exp(log_noises)))

    def inside(self, state: FitState) -> FitState:
        """A common factor bounds only the largest group."""
        raised = np.log(self.bounds[0] / self.levels(state)).clip(min=0)
        return self.moved(state, np.append(raised, 0.0))


@dataclass(frozen=True, eq=False)
class Optimum:
    point: np.ndarray
    slopes: np.ndarray
    box: np.ndarray
    gain: float  # by which the loss is lower than at zero

    def warn_of_edges(self, space: Space, criterion: str, least_slope: float) -> None:
        """Only where an edge holds the search back: a layer whose variance is useless is common."""
        low = (self.point <= self.box[:, 0] + 1e-9) & (self.slopes > least_slope)
        high = (self.point >= self.box[:, 1] - 1e-9) & (self.slopes < -least_slope)
        priors, noises = np.split(low | high, [len(space.names)])
        if priors.any():
            names = [repr(name) for name, held in zip(space.names, priors, strict=True) if held]
            warn(
                f"The best prior precision by {criterion} is at the edge of the range searched, "
                f"for {', '.join(names[:5])}{' and others' * (len(names) > 5)}. Pass wider bounds= "
                "to tune."
            )
        if space.tunes_noise and noises.any():
            warn(
                f"The best noise_std by {criterion} is at the edge of the range searched. Pass "
                "noise=False to tune to keep your own noise."
            )


def minimise(
    loss: Loss,
    space: Space,
    box: np.ndarray,
    starts: Sequence[np.ndarray],
    stiffness: np.ndarray,
    tolerance: float,
    device: torch.device,
) -> Optimum:
    """The best of L-BFGS runs from `starts`, each until its steps gain less than `tolerance`.

    `stiffness` is a guess at the loss's second derivatives, and sets the units of the search.
    """
    from scipy.optimize import minimize  # slow to import

    units = np.sqrt(stiffness)

    def evaluate(scaled: np.ndarray) -> tuple[float, np.ndarray]:
        point = torch.from_numpy(scaled / units).to(device).requires_grad_()
        with torch.enable_grad():
            value = loss(*point.split([len(space.names), space.noises])).to(device)
            (slopes,) = torch.autograd.grad(value, point)
        both = torch.cat([value.detach()[None], slopes]).to(CPU).numpy()
        return (both[0], both[1:] / units) if np.isfinite(both).all() else (1e30, 0 * units)

    centre = evaluate(np.zeros(len(box)).clip(*box.T) * units)[0]

    def lowered(scaled: np.ndarray) -> tuple[float, np.ndarray]:
        value, slopes = evaluate(scaled)
        return value - centre, slopes  # so that the tolerance is not relative to a constant

    options = {"ftol": tolerance, "gtol": tolerance, "maxfun": _MOST_STEPS, "maxcor": 30}
    settings: Any = {"jac": True, "bounds": box * units[:, None], "options": options}
    runs = [minimize(lowered, each.clip(*box.T) * units, **settings) for each in starts]
    best = min(runs, key=lambda run: run.fun)
    return Optimum(best.x / units, best.jac * units, box, -best.fun)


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
