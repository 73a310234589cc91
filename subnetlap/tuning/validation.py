"""Passes over validation examples: their NLL, and records from which a search can compute it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ..data.batches import Batch
from ..data.subsample import Subsample
from ..errors import warn
from ..jacobians.chunk import Chunk
from ..jacobians.differentiator import Session
from ..jacobians.directions import Directions
from ..likelihoods.base import FoldedLikelihood
from ..likelihoods.links.quadrature import Quadrature, default_points
from ..model.layout import OutputLayout
from ..posterior.curvature import labelled_chunks, outputs_by_position
from ..posterior.state import FitState
from ..prediction.exact import covariance_request
from ..structures.responses import SearchSpace, response_of
from ..support.devices import CPU, send

FEWER_CLASSES = "Tune on the evidence instead, with no data."

_RECORDS_SHARE, _BLOCK_SHARE = 0.4, 0.4  # of the memory limit
_BLOCK_BYTES = 2**26  # larger blocks are no quicker
_ENOUGH_EXAMPLES = 1000  # with room for fewer, records are made smaller even if less exact
_FEW_EXAMPLES = 256  # that a search takes however long its steps are


def output_chunks(
    state: FitState, session: Session, group: Batch, copies: int = 1, row_bytes: int = 0
) -> Iterator[tuple[Chunk, Tensor, Tensor]]:
    """Chunks whose rows give the covariance at each position, with their outputs and targets.

    Their reader may hold `copies` of the covariances, and `row_bytes` for each row.
    """
    likelihood, layout = folding(state, session, group)
    request = covariance_request(
        state.covariance, layout, layout.width, session, copies, FEWER_CLASSES
    )
    request = replace(request, row_bytes=request.row_bytes + row_bytes)

    def choose_directions(f: Tensor, y: Tensor, place: slice) -> Directions:
        units = Directions.identity(f, layout)
        if not likelihood.link.is_softmax:
            return units
        # A shift common to all logits changes nothing, and would drown the rest in float32.
        return Directions((units.vectors[0, 0] - 1 / layout.width).expand_as(units.vectors), layout)

    targets = likelihood.labels.fold(group, layout)
    return labelled_chunks(session, group, targets, layout, request, choose_directions)


def folding(
    state: FitState, session: Session, group: Batch
) -> tuple[FoldedLikelihood, OutputLayout]:
    spec, layout = state.spec.for_outputs(session.output_shape(group), group.targets)
    return spec.likelihood, layout


def scores(
    states: Sequence[FitState], session: Session, kept: Subsample
) -> tuple[np.ndarray, np.ndarray]:
    """Each kept example's NLL under each state, (states, examples), and the examples' weights."""
    link, nlls, weights = Quadrature(session.dtype, may_wait=False), [], []
    for batch, counts in kept.sample(len(kept)):
        layout = folding(states[0], session, batch)[1]
        likelihoods = [folding(state, session, batch)[0] for state in states]
        targets = [
            send(e.labels.fold(batch, layout), states[0].covariance.device) for e in likelihoods
        ]
        for chunk, f, _ in output_chunks(states[0], session, batch, 2 * len(states)):
            pieces = [
                torch.stack([s.covariance.diagonal_blocks(rows, layout.width) for s in states])
                for rows in chunk.pieces()
            ]
            covariances = torch.cat([each.unflatten(1, (len(f), -1)) for each in pieces], dim=2)
            terms = [
                likelihood.link.log_predictive(f, covariance, y[chunk.place], link).detach()
                for likelihood, covariance, y in zip(likelihoods, covariances, targets, strict=True)
            ]
            nlls.append(-torch.stack(terms))
            del chunk, pieces, covariances
        weights.append(counts)
    return torch.cat(nlls, dim=1).to(CPU).numpy(), np.concatenate(weights)


@dataclass(frozen=True, eq=False)
class _Block:
    """Examples of one shape, few enough for their graph to be kept."""

    likelihood: FoldedLikelihood
    outputs: Tensor  # (positions,): the noise that each has
    records: Tensor
    f: Tensor
    y: Tensor
    weights: Tensor


class RecordedNll:
    """The mean NLL of as many kept examples as fit, under other priors and noises."""

    def __init__(
        self, state: FitState, session: Session, kept: Subsample, freedom: SearchSpace
    ) -> None:
        self.state, self.groups = state, freedom.count
        self.link = Quadrature(session.dtype, may_wait=False)
        layouts = [folding(state, session, batch)[1] for batch, _ in kept.sample(len(kept))]
        width, positions = max(e.width for e in layouts), max(e.positions for e in layouts)
        limit = session.owner.memory_limit
        room = int(_RECORDS_SHARE * limit) // positions
        self.response = response_of(
            state.covariance, freedom, width, room // min(len(kept), _ENOUGH_EXAMPLES)
        )
        self.record_bytes = self.response.record_bytes(width)
        fitting = max(1, room // (self.record_bytes + 24 * width))
        if fitting < min(len(kept), _FEW_EXAMPLES // 4):
            warn(
                f"Only {fitting} validation examples fit in memory_limit for tuning separately, "
                "so it may gain little. Pass a larger one to fit or load, or tune on the evidence."
            )
        quick = max(_FEW_EXAMPLES, self.response.most_rows // (positions * width))
        graph = 5 * self.record_bytes + 24 * width * (default_points(width) + 4 * width)
        step = max(1, min(int(_BLOCK_SHARE * limit), _BLOCK_BYTES) // (positions * graph))
        self.blocks = [
            self._block(session, batch[start : start + step], counts[start : start + step], freedom)
            for batch, counts in kept.sample(min(fitting, quick))
            for start in range(0, len(batch), step)
        ]
        self.targets = float(sum(each.weights.sum() * each.f.shape[1] for each in self.blocks))

    def mean_squares(self, outputs: int) -> Tensor:
        """Of each output's residuals, in units of its noise, on the CPU."""
        sums = self.blocks[0].f.new_zeros(outputs)
        for block in self.blocks:
            squares = block.likelihood.noise.squares(block.f, block.y)
            sums.index_add_(0, block.outputs, block.weights @ squares)
        return sums.to(CPU) * outputs / (self.targets * self.state.noise**2)

    def __call__(self, log_factors: Tensor, log_noises: Tensor) -> Tensor:
        """Differentiable once. Only one block's graph is held at a time."""
        log_gains = -self.state.spec.noise_power * log_noises
        shared = [log_noises.exp(), *self.response.solve(log_factors, log_gains)]
        noises, *solved = leaves = [t.detach().requires_grad_(t.requires_grad) for t in shared]
        total = log_factors.new_zeros(())
        for block in self.blocks:
            covariances = self.response.covariances(solved, block.records, block.outputs)
            y = block.likelihood.noise.scaled_targets(block.y, noises[block.outputs])
            terms = block.likelihood.link.log_predictive(block.f, covariances, y, self.link)
            nll = -(terms @ block.weights) / self.targets
            if noises.requires_grad:
                nll.backward(inputs=[leaf for leaf in leaves if leaf.requires_grad])
            total += nll.detach()
        for tensor, leaf in zip(shared, leaves, strict=True):
            if leaf.grad is not None:
                total = total + (leaf.grad * (tensor - leaf.detach())).sum()
        return total

    def value(self, point: np.ndarray) -> float:
        """At the factors' logarithms followed by the noises', with no slopes."""
        logs = send(torch.from_numpy(point), self.state.covariance.device)
        return float(self(logs[: self.groups], logs[self.groups :]).nan_to_num(math.inf))

    def _block(
        self, session: Session, batch: Batch, counts: np.ndarray, freedom: SearchSpace
    ) -> _Block:
        state, device, found = self.state, self.state.covariance.device, []
        likelihood, layout = folding(state, session, batch)
        row_bytes = 3 * self.record_bytes // layout.width
        for chunk, f, y in output_chunks(state, session, batch, 1, row_bytes):
            pieces = [self.response.record(rows, layout.width) for rows in chunk.pieces()]
            found.append((torch.cat([each.unflatten(0, (len(f), -1)) for each in pieces], 1), f, y))
            del chunk, pieces
        outputs = [0] * layout.positions
        if freedom.by_noise_group:
            outputs = outputs_by_position(state.noise_shape, layout)
        records, f, y = (torch.cat(each) for each in zip(*found, strict=True))
        return _Block(
            likelihood,
            torch.tensor(outputs, device=device),
            records,
            f,
            y,
            send(torch.from_numpy(counts), device),
        )


def is_worth_it(gains: np.ndarray, weights: np.ndarray, kept: Subsample, tuned: int) -> bool:
    """Whether kept examples' `gains` show one on all the data, after `tuned` numbers were fitted.

    If some were not kept, it must exceed what fitting alone would gain, and two standard errors.
    """
    mean = float(np.average(gains, weights=weights))
    if len(kept) < kept.capacity or len(kept) == kept.population:
        return mean > 0
    error = math.sqrt(np.square(weights * (gains - mean)).sum()) / weights.sum()
    return bool(mean > tuned / len(kept) + 2 * error)
