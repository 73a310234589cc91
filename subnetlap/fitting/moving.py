"""Moving the mean by one Gauss-Newton step, with the old posterior as the new data's prior."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ..data.batches import Batch
from ..data.graphs import Split
from ..data.streams import Stream
from ..errors import SubnetlapError, warn
from ..jacobians.differentiator import Differentiator, Session
from ..posterior.curvature import CurvatureSpec
from ..posterior.linearisation import LinearChunk, linearise
from ..posterior.state import FitState
from ..support import budget
from ..support.devices import CPU
from ..support.ranks import Ranks
from .adding import PASS_TARGETS, TrainingData, add_data

# The shares of the step that are scored: all of it, ever less, and none.
_SHARES = (*(2 ** (-halvings / 2) for halvings in range(41)), 0.0)
_ROUNDING = 1e-6  # of a loss, relative to its size

_NO_MODE = (
    "the mean has moved from weights that were far from the posterior's mode, so the earlier "
    "data's likelihood at the new mean is unknown"
)


def add_data_and_move(
    old: FitState, differentiator: Differentiator, stream: Stream, ranks: Ranks
) -> FitState:
    """Return the posterior that has also seen `stream`, around a new mean.

    It takes three passes: for the curvature, for the gradient, and to score shares of the step.
    """
    if old.spec.clip is not None:
        raise SubnetlapError(
            "move_mean=True would let one example move the mean by any amount, which clip is "
            "there to prevent; fit without clip, or leave the mean where it is."
        )
    if not TrainingData.of(stream, ranks).has_targets:
        raise SubnetlapError(
            f"move_mean=True needs targets, and this data has none; {PASS_TARGETS}."
        )
    data = _RereadableData(stream)
    new = add_data(old, differentiator, data, ranks)

    def sum_over_data(term: Callable[[LinearChunk], Tensor], *shape: int) -> Tensor:
        def on_this_rank() -> Tensor:
            total = torch.zeros(shape, dtype=torch.float64, device=new.curvature.device)
            with differentiator.open(shift=old.shift) as session:
                for batch in data.read_again():
                    for chunk in linearise(session, new.spec, batch).gradient_chunks():
                        total += term(chunk)
                        del chunk
            return total

        total = ranks.together(on_this_rank)
        if ranks.group is not None:
            ranks.sum_in_place(total)
        return total

    # Summing rows keeps the gradient's rounding within their span.
    gradient = sum_over_data(LinearChunk.vjp, len(new.subnet)) * _loss_weight(new)
    step = ranks.together(lambda: -new.covariance.matmul(gradient))
    sums = sum_over_data(lambda chunk: _sums_along(step, chunk), len(_SHARES), 2).to(CPU)
    energy = ranks.together(lambda: float(step @ old.covariance.precision_matmul(step)))
    best = _share_to_take(_loss_weight(new) * (sums[:, 1] / 2 - sums[:, 0]), energy)
    share = _SHARES[best]
    return _after_step(old, new, share * step.to(CPU), share**2 * energy, sums[best])


@dataclass(eq=False)
class _RereadableData(TrainingData):
    """Labelled data, kept on the host if it is small, and else read from the user again."""

    _kept: list[Batch] | None = field(default_factory=list)

    def read(self, session: Session, spec: CurvatureSpec) -> Iterator[Batch]:
        room = budget.REPLAY.of(self.stream.memory_limit)
        for batch in super().read(session, spec):
            room -= len(batch) * batch.example_bytes
            if room < 0:
                self._kept = None
            if self._kept is not None:
                self._kept.append(batch.clone().on_host())  # a loader may refill its buffers
            elif self.stream.one_shot:
                raise SubnetlapError(
                    "move_mean=True needs the data three times, and this one-shot iterator holds "
                    "more than a quarter of memory_limit. Pass a DataLoader or a list."
                )
            yield batch

    def read_again(self) -> Iterator[Batch]:
        if self._kept is not None:
            return iter(self._kept)
        return self.stream.labelled("Move", split=Split.TRAINING, allow_empty=True)


def _loss_weight(state: FitState) -> float:
    """The factor from a loss at a noise factor of 1, to its share of the negative log-posterior."""
    return 1 / (state.temperature * state.noise**2)


def _sums_along(step: Tensor, chunk: LinearChunk) -> Tensor:
    """(shares, 2): the chunk's `log_likelihood` and `squares` after each share of the step."""
    change = chunk.jvp(step[None])[0]
    terms = chunk.group.likelihood.evidence_terms
    return torch.stack([torch.stack(terms(chunk.f + share * change, chunk.y)) for share in _SHARES])


def _share_to_take(losses: Tensor, energy: float) -> int:
    """Pick among `_SHARES`: the whole step, unless it is worse than none.

    `losses` are the new data's after each share, and `energy` is stepᵀ Ω step under the old Ω.
    """
    costs = (losses + losses.new_tensor(_SHARES).square() * energy / 2).nan_to_num(torch.inf)
    if costs[0] <= costs[-1] + _ROUNDING * costs[-1].abs():
        return 0
    best = int(costs.argmin())
    warn(
        "The whole Gauss-Newton step would fit the new data worse than the old mean does, so "
        f"{_SHARES[best]:.2g} of it was taken. An approximate curvature, or labels that the model "
        'rules out, do that. Use structure="full" or "gram" and curvature="ggn", or fewer '
        "examples in each update, or retrain the model."
    )
    return best


def _after_step(
    old: FitState, new: FitState, step: Tensor, energy: float, sums: Tensor
) -> FitState:
    """Move `new` by the step. `sums` are the new data's `log_likelihood` and `squares` there.

    The earlier data is gone, so its sums are inferred. As everywhere in a Laplace approximation the
    old mean counts as the mode, so the old log-joint falls by half the step's `energy`. What the
    prior does not account for is the data's.
    """
    prior_rise = float((old.prior.penalties(old.mean + step) - old.prior.penalties(old.mean)).sum())
    loss_rise = (energy - prior_rise) / 2 / _loss_weight(old)
    log_likelihood = old.totals.log_likelihood
    squares = old.totals.squares
    if old.likelihood.noise.is_free:
        squares += 2 * loss_rise
    else:
        log_likelihood -= loss_rise
    no_evidence = "" if squares >= -_ROUNDING * old.totals.squares else _NO_MODE
    log_likelihood += float(sums[0])
    squares = max(squares, 0.0) + float(sums[1])
    new.curvature.keep_noise_groups(0)  # the earlier residuals of each output are no longer known
    return replace(
        new,
        shift=step if old.shift is None else old.shift + step,
        totals=replace(new.totals, log_likelihood=log_likelihood, squares=squares),
        residual_squares=None,
        no_evidence=old.no_evidence or no_evidence,
    )
