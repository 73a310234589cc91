"""Records of validation examples, from which a search computes their NLL without the model.

"full" records their rows, and "gram" their kernel with the stored rows; both are exact. "diag" and
"kron" record each layer's covariance over a grid of priors, to 0.1%. That is only an approximation
for a noise by output, for a bias with another pattern than its weight, and for so many classes that
it holds variances alone. There, rows are recorded up to 1,024 weights, and beyond that the passes
are repeated.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..data.subsample import Subsample
from ..errors import warn
from ..jacobians.differentiator import Session
from ..likelihoods.base import FoldedLikelihood
from ..likelihoods.links.quadrature import Quadrature, default_points
from ..posterior.curvature import outputs_by_position
from ..posterior.linearisation import Linearisation, linearise
from ..posterior.state import FitState
from ..structures.responses import SearchSpace, response_of
from ..support import budget
from ..support.devices import CPU, send
from .passes import output_chunks

_SLAB_BYTES = 2**26  # larger slabs are no quicker
_ENOUGH_EXAMPLES = 1000  # with room for fewer, records are made smaller even if less exact
_FEW_EXAMPLES = 256  # that a search takes however long its steps are


class _Slab(NamedTuple):
    """Examples of one shape, few enough for their graph to be kept."""

    likelihood: FoldedLikelihood
    noise_groups: Tensor  # of each position
    weights: Tensor  # of each example
    records: Tensor
    f: Tensor
    y: Tensor


class RecordedNll:
    """The mean NLL of as many kept examples as fit, under other priors and noises."""

    def __init__(
        self, state: FitState, session: Session, kept: Subsample, space: SearchSpace
    ) -> None:
        self.state = state
        self.space = space
        self.quadrature = Quadrature(session.dtype, may_wait=False)
        layouts = [linearise(session, state.spec, b).layout for b, _ in kept.sample(len(kept))]
        width = max(layout.width for layout in layouts)
        positions = max(layout.positions for layout in layouts)
        room = budget.TUNING_RECORDS.of(session.memory_limit) // positions
        wanted_bytes = room // min(len(kept), _ENOUGH_EXAMPLES)
        self.response = response_of(state.covariance, space, width, wanted_bytes)
        self.record_bytes = self.response.record_bytes(width)
        fitting = max(1, room // (self.record_bytes + 24 * width))
        if fitting < min(len(kept), _FEW_EXAMPLES // 4):
            warn(
                f"Only {fitting} validation examples fit in memory_limit for tuning separately, "
                "so it may gain little. Pass a larger one to fit or load, or tune on the evidence."
            )
        quick = max(_FEW_EXAMPLES, self.response.most_rows // (positions * width))
        graph_bytes = 5 * self.record_bytes + 24 * width * (default_points(width) + 4 * width)
        slab_bytes = min(budget.TUNING_GRAPH.of(session.memory_limit), _SLAB_BYTES)
        step = max(1, slab_bytes // (positions * graph_bytes))
        self.slabs = []
        for batch, weights in kept.sample(min(fitting, quick)):
            for start in range(0, len(batch), step):
                group = linearise(session, state.spec, batch[start : start + step])
                self.slabs.append(self._recorded(group, weights[start : start + step]))
        self.targets = float(sum(slab.weights.sum() * slab.f.shape[1] for slab in self.slabs))

    def mean_squares(self, noise_groups: int) -> np.ndarray:
        """Each noise group's mean squared residual, in units of its noise; 1 without a target."""
        sums = self.slabs[0].f.new_zeros(2, noise_groups)
        for slab in self.slabs:
            noise = slab.likelihood.noise
            terms = torch.stack([noise.squares(slab.f, slab.y), noise.counts(slab.y)])
            sums.index_add_(1, slab.noise_groups, slab.weights @ terms)
        squares, counts = sums.to(CPU)
        return (squares / (counts * self.state.noise**2)).nan_to_num(1.0).numpy()

    def __call__(self, log_factors: Tensor, log_noises: Tensor) -> Tensor:
        """The NLL, differentiable once. Only one slab's graph is held at a time."""
        log_gains = -self.state.spec.noise_power * log_noises
        common = [log_noises.exp(), *self.response.solve(log_factors, log_gains)]
        leaves = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in common]
        noises, *solved = leaves
        total = log_factors.new_zeros(())
        for slab in self.slabs:
            covariances = self.response.covariances(solved, slab.records, slab.noise_groups)
            y = slab.likelihood.noise.scaled_targets(slab.y, noises[slab.noise_groups])
            terms = slab.likelihood.link.log_predictive(slab.f, covariances, y, self.quadrature)
            nll = -(terms @ slab.weights) / self.targets
            if noises.requires_grad:
                nll.backward(inputs=[leaf for leaf in leaves if leaf.requires_grad])
            total += nll.detach()
        for tensor, leaf in zip(common, leaves, strict=True):
            if leaf.grad is not None:  # a term that is zero, and carries the slope to the arguments
                total = total + (leaf.grad * (tensor - leaf.detach())).sum()
        return total

    def _recorded(self, group: Linearisation, weights: np.ndarray) -> _Slab:
        covariance = self.state.covariance
        width = group.layout.width
        row_bytes = 3 * self.record_bytes // width
        pieces = []
        for chunk in output_chunks(group, covariance, row_bytes=row_bytes):
            records = chunk.blocks(lambda rows: self.response.record(rows, width), axis=0)
            pieces.append((records, chunk.f, chunk.y))
            del chunk
        noise_groups = [0] * group.layout.positions
        if self.space.by_noise_group and self.state.residual_squares is not None:
            shape = tuple(self.state.residual_squares.shape[:-1])
            noise_groups = outputs_by_position(shape, group.layout)
        return _Slab(
            group.likelihood,
            torch.tensor(noise_groups, device=covariance.device),
            send(torch.from_numpy(weights), covariance.device),
            *map(torch.cat, zip(*pieces, strict=True)),
        )
