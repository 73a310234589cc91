"""The prior with the lowest validation NLL, as `predict` estimates it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from torch import Tensor

from ..data.batches import Batch
from ..errors import SubnetlapError, warn
from ..jacobians.differentiator import Session
from ..posterior.state import FitState
from ..prediction.drawn.draws import Draws, plain_draws
from ..prediction.drawn.examples import Examples
from ..prediction.drawn.passes import Passes, Piece, Tally, slices
from ..prediction.drawn.ridges import Measurement, at_ridge, first_ridge, next_ridge
from ..support.devices import CPU, send, widen

_TARGETS, _FEWEST_EXAMPLES = 4096, 16  # that are tuned on
_LIKELIEST, _OTHERS = 64, 192  # classes that stand for a position's vocabulary
_ROUNDS = 4
_SMALL_GAIN = 2e-4  # nats for each target
_LOG_FACTORS = np.arange(-12.0, 7.0)  # on the variances, in one round
_SHARE_OF_MEMORY = 5


def by_validation(
    state: FitState,
    session: Session,
    groups: Iterable[Batch],
    bounds: tuple[float, float],
    quiet: bool,
) -> FitState:
    examples = Examples.read(state, session, groups)
    if not len(examples):
        raise SubnetlapError("No target of the validation data counts; all labels are ignored.")
    layout = state.spec.for_outputs(session.output_shape(examples.batches[0]))[1]
    draws = Draws(plain_draws(session, layout))
    each = (1 + draws.number) * (1 + _LIKELIEST + _OTHERS) * session.dtype.itemsize
    affordable = session.owner.memory_limit // _SHARE_OF_MEMORY // each
    batches = examples.with_targets(min(_TARGETS, affordable), _FEWEST_EXAMPLES).batches
    low, high = (math.log(bound / state.covariance.scale) for bound in bounds)
    ridge, seen, nlls = first_ridge(state, layout.width, low, high), [], {}
    for _ in range(_ROUNDS):
        passes = Passes(session, at_ridge(state, ridge), [draws])
        curve = _Curve([tally.record() for tally in passes.tallies(batches, _Classes)])
        factor, nlls[ridge] = curve.best_factor(), curve(0.0)
        seen.append(Measurement(ridge, curve.log_variance(), factor))
        gain, plain = nlls[ridge] - curve(factor), curve(_LOG_FACTORS[0])
        ridge = next_ridge(seen, low, high, is_last=False)
        del passes, curve
        if gain < _SMALL_GAIN or ridge in nlls:
            break
    best = min(nlls, key=nlls.__getitem__)
    best = high if plain <= nlls[best] else best
    if best in (low, high) and not quiet:
        warn(
            "The best prior precision by validation NLL is at the edge of the range searched, "
            f"{bounds[best == high]:.3g}. Pass wider bounds= to tune"
            + (", unless the plain network does as well." if best == high else ".")
        )
    return at_ridge(state, best)


def warn_of_evidence(state: FitState) -> None:
    """The evidence is that of the linearised model, whose softmax a wide posterior flattens."""
    likelihood = state.likelihood
    if state.output_probe is None or not likelihood.link.is_softmax:
        heads = (view.likelihood for view in likelihood.views())
        is_large = any(each.labels.are_shifted for each in (likelihood, *heads))
    else:
        is_large = likelihood.link.needs_draws(
            state.spec.for_outputs(tuple(state.output_probe.shape))[1]
        )
    if is_large:
        warn(
            "Over a vocabulary this large, the evidence tends to choose a prior so weak that the "
            "NLL is worse than the plain network's. Pass held-out text to tune, or use calibrate."
        )


@dataclass(frozen=True, eq=False)
class _Record:
    """Positions with a target, whose class comes first. On the CPU."""

    logits: Tensor  # (n, k): the logarithm of the probability that each class stands for
    changes: Tensor  # (draws, n, k)
    weights: Tensor  # (n,)


class _Classes(Tally):
    """The target, the likeliest classes, and others at even steps of their summed probability."""

    def __init__(self, piece: Piece, f: Tensor) -> None:
        assert piece.y is not None
        y, flat = send(piece.y, f.device), f.flatten(0, 1)
        parts = [
            _sample_classes(flat[rows], y.flatten()[rows])
            for rows in slices(len(flat), flat.shape[1], f.device)
        ]
        classes, log_shares = (torch.cat(each) for each in zip(*parts, strict=True))
        super().__init__(piece, f, classes.unflatten(0, y.shape))
        self._counted = (y >= 0).flatten()
        self._log_shares = log_shares[self._counted].to(CPU)
        self._weights = _class_weights(piece, f.shape[2])[piece.y[piece.y >= 0].to(CPU)]
        self._changes: list[Tensor] = []

    def add(self, draws: Draws, changes: Tensor) -> None:
        self._changes.append(changes.flatten(1, 2)[:, self._counted].to(CPU))

    @property
    def held_bytes(self) -> int:
        return 4 * self.logits.nbytes

    def record(self) -> _Record:
        return _Record(self._log_shares, torch.cat(self._changes), self._weights)


def _class_weights(piece: Piece, classes: int) -> Tensor:
    weights = piece.likelihood.options().get("weight") or [1.0] * classes
    return torch.tensor(weights, dtype=torch.float64, device=CPU)


def _sample_classes(f: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Classes (n, k), and the logarithm of the probability that each stands for."""
    log_p, y = widen(f).log_softmax(dim=1), y.clamp(min=0).unsqueeze(1)
    own = log_p.gather(1, y)
    top = log_p.scatter_(1, y, -math.inf).topk(_LIKELIEST, dim=1)
    ends = log_p.scatter_(1, top.indices, -math.inf).exp_().cumsum(dim=1)
    steps = (torch.arange(_OTHERS, dtype=ends.dtype, device=f.device) + 0.5) / _OTHERS
    others = torch.searchsorted(ends, ends[:, -1:] * steps).clamp(max=f.shape[1] - 1)
    shares = (ends[:, -1:] / _OTHERS).log().expand(-1, _OTHERS)
    return torch.cat([y, top.indices, others], dim=1), torch.cat([own, top.values, shares], dim=1)


@dataclass(frozen=True, eq=False)
class _Curve:
    """The mean NLL, over the logarithm of a factor on the variances."""

    records: list[_Record]

    def __call__(self, log_factor: float) -> float:
        total, size = 0.0, math.exp(log_factor / 2)
        for each in self.records:
            pair = (each.logits.add(each.changes, alpha=sign * size) for sign in (1, -1))
            draws = torch.cat([logits.log_softmax(dim=2)[..., 0] for logits in pair]).double()
            total -= float((draws.logsumexp(dim=0) - math.log(len(draws))) @ each.weights)
        return total / max(1e-300, sum(float(each.weights.sum()) for each in self.records))

    def best_factor(self) -> float:
        heights = np.nan_to_num([self(each) for each in _LOG_FACTORS], nan=math.inf)
        if not np.isfinite(heights).any():
            raise SubnetlapError("The validation NLL is not finite for any prior; check the model.")
        place = int(heights.argmin())
        if place in (0, len(heights) - 1):
            return float(_LOG_FACTORS[place])
        around = _LOG_FACTORS[place - 1], _LOG_FACTORS[place + 1]
        return minimize_scalar(self, bounds=around, method="bounded", options={"xatol": 0.05}).x

    def log_variance(self) -> float:
        total = sum(float(each.changes.var(dim=2).sum()) for each in self.records)
        return math.log(max(total, 1e-300))
