"""The prior with the lowest validation NLL, as `predict` estimates it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..data.batches import Batch
from ..errors import SubnetlapError, warn
from ..jacobians.differentiator import Session
from ..posterior.linearisation import Linearisation, linearise
from ..posterior.state import FitState
from ..prediction.drawn.draws import Draws, plain_draws
from ..prediction.drawn.examples import Examples
from ..prediction.drawn.passes import Passes, Tally
from ..prediction.drawn.ridges import Round, at_ridge, first_ridge, next_ridge
from ..support import budget
from ..support.devices import CPU, send, widen
from ..support.pieces import slices

_TARGETS = 4096  # that are tuned on
_FEWEST_EXAMPLES = 16
_LIKELIEST = 64  # classes that stand for a position's vocabulary, with these others
_OTHERS = 192
_ROUNDS = 4
_SMALL_GAIN = 2e-4  # nats for each target
_LOG_FACTORS = np.arange(-12.0, 7.0)  # on the variances, in one round


def by_validation(
    state: FitState,
    session: Session,
    groups: Iterable[Batch],
    bounds: tuple[float, float],
) -> FitState:
    """Find the prior in a few rounds, each of which draws at the last one's best guess."""
    examples = Examples.read(state, session, groups)
    if not len(examples):
        raise SubnetlapError("No target of the validation data counts; all labels are ignored.")
    layout = linearise(session, state.spec, examples.batches[0]).layout
    draws = Draws(plain_draws(session, layout))
    target_bytes = (1 + draws.number) * (1 + _LIKELIEST + _OTHERS) * session.dtype.itemsize
    affordable = budget.DRAWN_RECORDS.of(session.memory_limit) // target_bytes
    batches = examples.with_targets(min(_TARGETS, affordable), _FEWEST_EXAMPLES).batches

    low, high = (math.log(bound / state.covariance.scale) for bound in bounds)
    ridge = first_ridge(state, layout.width, low, high)
    rounds = []
    nlls = {}
    for _ in range(_ROUNDS):
        passes = Passes(session, at_ridge(state, ridge), [draws])
        curve = _Curve([tally.record() for tally in passes.tallies(batches, _SampledClasses)])
        factor = curve.best_factor()
        nlls[ridge] = curve(0.0)
        gain = nlls[ridge] - curve(factor)
        plain_nll = curve(_LOG_FACTORS[0])
        rounds.append(Round(ridge, curve.log_variance(), factor))
        ridge = next_ridge(rounds, low, high, is_last=False)
        del passes, curve
        if gain < _SMALL_GAIN or ridge in nlls:
            break
    best = min(nlls, key=nlls.__getitem__)
    if plain_nll <= nlls[best]:
        best = high
    if best in (low, high):
        warn(
            "The best prior precision by validation NLL is at the edge of the range searched, "
            f"{bounds[best == high]:.3g}. Pass wider bounds= to tune"
            + (", unless the plain network does as well." if best == high else ".")
        )
    return at_ridge(state, best)


def warn_of_evidence(state: FitState) -> None:
    """Warn over a vocabulary, where the evidence ignores that variance flattens the softmax."""
    likelihood = state.likelihood
    if state.output_probe is None or not likelihood.link.is_softmax:
        heads = (view.likelihood for view in likelihood.views())
        is_large = any(each.labels.are_shifted for each in (likelihood, *heads))
    else:
        _, layout = state.spec.for_outputs(tuple(state.output_probe.shape))
        is_large = likelihood.link.needs_draws(layout)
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


class _SampledClasses(Tally):
    """The target, the likeliest classes, and others at even steps of their summed probability."""

    def __init__(self, group: Linearisation, f: Tensor) -> None:
        labels = send(group.y, f.device).flatten()
        logits = f.flatten(0, 1)
        blocks = slices(len(logits), logits.shape[1], f.device)
        sampled = [_sample_classes(logits[block], labels[block]) for block in blocks]
        classes, log_shares = zip(*sampled, strict=True)
        super().__init__(group, f, torch.cat(classes).unflatten(0, f.shape[:2]))
        self._counted = labels >= 0
        self._log_shares = torch.cat(log_shares)[self._counted].to(CPU)
        weights = group.likelihood.options().get("weight") or [1.0] * f.shape[2]
        by_class = torch.tensor(weights, dtype=torch.float64, device=CPU)
        self._weights = by_class[labels[self._counted].to(CPU)]
        self._changes: list[Tensor] = []
        self.held_bytes = 4 * self.logits.nbytes

    def add(self, draws: Draws, changes: Tensor) -> None:
        self._changes.append(changes.flatten(1, 2)[:, self._counted].to(CPU))

    def record(self) -> _Record:
        """What the NLL needs of these examples, once all draws have been added."""
        return _Record(self._log_shares, torch.cat(self._changes), self._weights)


def _sample_classes(f: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Classes (n, k), and the logarithm of the probability that each stands for."""
    log_p = widen(f).log_softmax(dim=1)
    y = y.clamp(min=0).unsqueeze(1)
    of_target = log_p.gather(1, y)
    top = log_p.scatter_(1, y, -math.inf).topk(_LIKELIEST, dim=1)
    ends = log_p.scatter_(1, top.indices, -math.inf).exp_().cumsum(dim=1)
    steps = (torch.arange(_OTHERS, dtype=ends.dtype, device=f.device) + 0.5) / _OTHERS
    others = torch.searchsorted(ends, ends[:, -1:] * steps).clamp(max=f.shape[1] - 1)
    shares = (ends[:, -1:] / _OTHERS).log().expand(-1, _OTHERS)
    classes = torch.cat([y, top.indices, others], dim=1)
    return classes, torch.cat([of_target, top.values, shares], dim=1)


@dataclass(frozen=True, eq=False)
class _Curve:
    """The mean NLL, over the logarithm of a factor on the variances."""

    records: list[_Record]

    def __call__(self, log_factor: float) -> float:
        size = math.exp(log_factor / 2)
        total = 0.0
        for record in self.records:
            pair = (record.logits.add(record.changes, alpha=sign * size) for sign in (1, -1))
            draws = torch.cat([logits.log_softmax(dim=2)[..., 0] for logits in pair]).double()
            total -= float((draws.logsumexp(dim=0) - math.log(len(draws))) @ record.weights)
        return total / max(1e-300, sum(float(record.weights.sum()) for record in self.records))

    def best_factor(self) -> float:
        """The logarithm of the factor with the lowest NLL."""
        from scipy.optimize import minimize_scalar  # slow to import

        heights = np.nan_to_num([self(each) for each in _LOG_FACTORS], nan=math.inf)
        if not np.isfinite(heights).any():
            raise SubnetlapError("The validation NLL is not finite for any prior; check the model.")
        place = int(heights.argmin())
        if place in (0, len(heights) - 1):
            return float(_LOG_FACTORS[place])
        around = _LOG_FACTORS[place - 1], _LOG_FACTORS[place + 1]
        return minimize_scalar(self, bounds=around, method="bounded", options={"xatol": 0.05}).x

    def log_variance(self) -> float:
        """The logarithm of the logits' variance, up to a constant."""
        total = sum(float(record.changes.var(dim=2).sum()) for record in self.records)
        return math.log(max(total, 1e-300))
