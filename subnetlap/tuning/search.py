"""The optimiser of every search, and the warning that an edge of its range held it back."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..errors import warn
from ..posterior.evidence import Differentiable
from ..posterior.state import FitState
from ..support.devices import CPU, send
from .space import Space

NEGLIGIBLE = 1e-4  # an improvement in nats: of the evidence, or for each validation target

_MOST_STEPS = 100  # of one run


@dataclass(frozen=True, eq=False)
class ByAutograd:
    """A `Differentiable` from a torch function of a point's prior groups and noise groups."""

    function: Callable[[Tensor, Tensor], Tensor]
    space: Space
    device: torch.device

    def __call__(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        logs = send(torch.from_numpy(point), self.device).requires_grad_()
        with torch.enable_grad():
            value = self.function(*logs.tensor_split([len(self.space.names)]))
            (slopes,) = torch.autograd.grad(value, logs)
        both = torch.cat([value.detach()[None], slopes]).to(CPU).numpy()  # in one wait
        return both[0], both[1:]

    def value(self, point: np.ndarray) -> float:
        """The value alone, which is quicker."""
        logs = send(torch.from_numpy(point), self.device)
        value = self.function(*logs.tensor_split([len(self.space.names)]))
        return float(value.nan_to_num(math.inf))


class Optimum(NamedTuple):
    """The end of a search."""

    point: np.ndarray
    loss: float
    edges: np.ndarray  # for each coordinate, −1 or 1 if its lower or upper edge held it, or else 0


def minimise(
    loss: Differentiable,
    box: np.ndarray,
    starts: Sequence[np.ndarray],
    *,
    stiffness: np.ndarray,
    tolerance: float,
    least_slope: float = 0.0,
) -> Optimum:
    """The best of L-BFGS runs from `starts`, each until a step improves by under `tolerance`.

    `stiffness` is a guess at the loss's second derivatives, and sets the units of the search. An
    edge counts only if the loss falls by `least_slope` there, as a useless layer is common.
    """
    from scipy.optimize import minimize  # slow to import

    units = np.sqrt(stiffness)
    first_loss: list[float] = []  # is subtracted, so that the tolerance ignores a constant

    def scaled_loss(scaled: np.ndarray) -> tuple[float, np.ndarray]:
        value, slopes = loss(scaled / units)
        if not math.isfinite(value + slopes.sum()):
            return 1e30, 0 * units
        if not first_loss:
            first_loss.append(value)
        return value - first_loss[0], slopes / units

    history = 10 if len(box) == 2 else 30  # of steps; a long one only slows a search in a plane
    options = {"ftol": tolerance, "gtol": tolerance, "maxfun": _MOST_STEPS, "maxcor": history}
    settings: dict[str, Any] = {"jac": True, "bounds": box * units[:, None], "options": options}
    runs = [minimize(scaled_loss, start.clip(*box.T) * units, **settings) for start in starts]
    best = min(runs, key=lambda run: run.fun)
    point = best.x / units
    slopes = best.jac * units
    at_low = (point <= box[:, 0] + 1e-9) & (slopes > least_slope)
    at_high = (point >= box[:, 1] - 1e-9) & (slopes < -least_slope)
    edges = (at_high.astype(int) - at_low) * (box[:, 0] < box[:, 1])
    return Optimum(point, best.fun + sum(first_loss), edges)


def minimise_common(
    state: FitState, loss: Differentiable, box: np.ndarray, start: np.ndarray
) -> tuple[FitState, np.ndarray]:
    """The posterior at the best common factors, and its `Optimum.edges`.

    Where a plateau runs from the optimum to an edge, the edge is taken.
    """
    point, lowest, _ = minimise(loss, box, [start], stiffness=np.ones(2), tolerance=1e-13)
    edges = np.zeros(2, dtype=int)
    for axis in np.flatnonzero(box[:, 0] < box[:, 1]):
        for side, limit in zip((-1, 1), box[axis], strict=True):
            at_edge = np.where(np.arange(2) == axis, limit, point)
            if loss(at_edge)[0] <= lowest + 1e-7:
                point = at_edge
                edges[axis] = side
                break
    return state.rescaled(math.exp(point[0]), state.noise * math.exp(point[1])), edges


def warn_of_edges(tuned: FitState, space: Space, edges: np.ndarray, criterion: str) -> None:
    """Warn of the prior and of the noise, where `Optimum.edges` says that a range was too small."""
    priors, noises = np.split(edges, [len(space.names)])
    at_edge = f"by {criterion} is at the edge of the range searched"
    cure = "Pass wider bounds= to tune"
    if space.is_common:
        where = f"{tuned.covariance.level:.3g}"
        if priors[0] > 0:
            cure += ", unless the plain network does as well"
    else:
        names = [repr(name) for name, edge in zip(space.names, priors, strict=True) if edge]
        where = f"for {', '.join(names[:5])}{' and others' * (len(names) > 5)}"
    if priors.any():
        warn(f"The best prior precision {at_edge}, {where}. {cure}.")
    if noises.any():
        where = f", {tuned.noise:.3g}" if space.is_common else ""
        cure = "Pass noise=False to tune to keep your own noise"
        warn(f"The best noise_std {at_edge}{where}. {cure}.")
