"""The exact predictor: outputs N(f, J Ω⁻¹ Jᵀ), with a backward pass for each direction."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from ..data.batches import Batch
from ..errors import SubnetlapError, warn
from ..jacobians.rows import Rows
from ..likelihoods.links.base import Fields
from ..likelihoods.links.quadrature import Quadrature
from ..model.layout import OutputLayout
from ..novelty.features import NoveltyFeatures, as_field, is_flat, share_of_prior
from ..posterior.linearisation import LinearChunk, Linearisation, linearise
from ..support.devices import CPU, send
from .bases import AllOutputs, Basis, SpreadsAlone
from .calibration import Calibration
from .predictor import CovarianceRoom, Measurement, Predicted, Predictor, Wanted
from .top_classes import TopClasses

# From rows and the size of their blocks, to the blocks' covariances under each of a few priors.
_Solver = Callable[[Rows, int], Tensor]


class _JointRows:
    """Keeps the Jacobian's rows, and the number of the output that each belongs to."""

    def __init__(self) -> None:
        self.rows: list[Rows] = []
        self.numbers: list[Tensor] = []
        self._waiting = torch.empty(0, 0, device=CPU)

    def start(self, outputs: Tensor, layout: OutputLayout) -> None:
        """Expect the rows of these outputs next, in the order of `layout`."""
        numbers = torch.arange(outputs.numel(), device=CPU) + sum(map(len, self.numbers))
        self._waiting = layout.fold(numbers.view(outputs.shape)).flatten(1)

    def keep(self, rows: Rows) -> Rows:
        """Keep the next piece of those rows, and return it in a form that lasts."""
        self.rows.append(rows.for_keeping())
        self.numbers.append(self._waiting[:, : rows.directions].flatten())
        self._waiting = self._waiting[:, rows.directions :]
        return self.rows[-1]


@dataclass(eq=False)
class ExactPredictor(Predictor):
    """Computes rows of the Jacobian, and hands them to the covariance. It serves any posterior."""

    _joint: _JointRows | None = field(default=None, init=False)
    # One pass gives the distances of a whole batch, which serve all of its chunks.
    _whole: tuple[Linearisation, Tensor] | None = field(default=None, init=False)

    def predict(self, groups: Iterable[Batch], wanted: Wanted) -> Iterator[Predicted]:
        self._joint = _JointRows() if wanted.joint else None
        room = CovarianceRoom(wanted.covariance, self.session.dtype)
        quadrature = wanted.quadrature(self.session.dtype)
        for batch in groups:
            group = linearise(self.session, self.state.spec, batch)
            basis = self._basis(group, wanted, room, quadrature)
            request = basis.request(self.state.covariance.row_bytes, priors=3)
            needs_layers = self.calibration is not None and self._scores_layers(group)
            request = replace(request, counts_positions=needs_layers)
            for chunk in group.chunks(request, basis.directions):
                _warn_if_subnet_is_bypassed(chunk.first)
                predicted = Predicted(group[chunk.place], self._fields(chunk, basis, wanted))
                del chunk
                yield predicted

    def measure(self, groups: Iterable[Batch], ridges: Tensor) -> Iterator[Measurement]:
        covariance = self.state.covariance
        sweep = partial(covariance.sweep, ridges=ridges)
        for batch in groups:
            group = linearise(self.session, self.state.spec, batch)
            basis = SpreadsAlone.of(group)
            request = basis.request(covariance.row_bytes, priors=len(ridges))
            request = replace(request, counts_positions=self._scores_layers(group))
            for chunk in group.chunks(request, basis.directions):
                swept = self._covariances(chunk, basis, sweep)
                yield Measurement(
                    group=group[chunk.place],
                    outputs=group.layout.fold(chunk.outputs),
                    spreads=basis.spreads(chunk.f, swept).movedim(0, 2),
                    layer_scores=self._layer_scores(chunk),
                    novelty_outputs=chunk.f,
                    distances=self._distances(chunk),
                )
                del chunk

    def joint_covariance(self, shape: torch.Size) -> Tensor:
        assert self._joint is not None
        order = send(torch.cat(self._joint.numbers).argsort(), self.session.device)
        if len(order) != shape.numel():
            raise SubnetlapError("joint=True needs outputs of one shape; pad the inputs alike.")
        joint = self.state.covariance.between(self._joint.rows)
        joint = joint.to(self.session.dtype).to(order.device)
        return joint[order][:, order].reshape(*shape, *shape)

    def _basis(
        self, group: Linearisation, wanted: Wanted, room: CovarianceRoom, quadrature: Quadrature
    ) -> Basis:
        """The fewest directions that give all that is wanted."""
        if wanted.top_k is not None:
            return TopClasses.of(self, group, wanted, room, quadrature)
        has_contrasts = group.likelihood.link.contrast_count(group.layout.width) > 0
        if wanted.for_scoring and has_contrasts and self.uses_calibrated_link(wanted):
            return SpreadsAlone.of(group)
        return AllOutputs.of(group, room, quadrature)

    def _fields(self, chunk: LinearChunk, basis: Basis, wanted: Wanted) -> Fields:
        """The covariance, then novelty, then the link."""
        layout = chunk.group.layout
        if self.calibration is None:
            covariance, novelty = self._uncalibrated(chunk, basis)
            return {**basis.fields(chunk, covariance, None), "novelty": novelty}

        likelihood = chunk.group.likelihood
        covariances = self._covariances(chunk, basis, self._solver_for(self.calibration))
        spreads = basis.spreads(chunk.f, covariances)
        layers = self._layer_scores(chunk)
        distances = self._distances(chunk)
        features = NoveltyFeatures.of(likelihood, layout, chunk.f, spreads[1:], layers, distances)
        novelty = self.calibration.novelty_of(features, layout)
        linked = None
        if self.uses_calibrated_link(wanted):
            linked = self.calibration.fields(likelihood, layout, chunk.f, spreads[0], novelty)
        return {**basis.fields(chunk, covariances[0], linked), "novelty": novelty}

    def _uncalibrated(self, chunk: LinearChunk, basis: Basis) -> tuple[Tensor, Tensor]:
        """The covariance, and a novelty: the last layer's score, or the prior's share left."""
        operator = self.state.covariance
        layout = chunk.group.layout
        # A graph's last layer may see one node for this example and several for the next.
        if is_flat(layout) and not chunk.group.batch.is_whole:
            score = operator.layer_inputs.of_last_layer(chunk.first, math.prod(layout.shape))
            if score is not None:
                return self._covariances(chunk, basis, operator.diagonal_blocks), score
        covariances = self._covariances(chunk, basis, operator.with_prior)
        spread, prior_spread = basis.spreads(chunk.f, covariances)
        return covariances[0], as_field(share_of_prior(spread, prior_spread, layout), layout)

    def _covariances(self, chunk: LinearChunk, basis: Basis, solve: _Solver) -> Tensor:
        """(..., examples, blocks, width, width), along the basis's directions."""
        joint = self._joint
        if joint is None:
            return chunk.blocks(lambda rows: solve(rows, basis.blocks.width))
        joint.start(chunk.outputs, basis.blocks)
        return chunk.blocks(lambda rows: solve(joint.keep(rows), basis.blocks.width))

    def _solver_for(self, calibration: Calibration) -> _Solver:
        """For the posterior's own prior, and then any two that novelty compares, at scale 1."""
        operator = self.state.covariance
        if not calibration.novelty_ridges:
            return lambda rows, width: operator.diagonal_blocks(rows, width).unsqueeze(0)
        table = [(operator.ridge, *calibration.ridges), (operator.scale, 1.0, 1.0)]
        ridges, scales = send(torch.tensor(table, dtype=torch.float64, device=CPU), operator.device)
        return lambda rows, width: operator.sweep(rows, width, ridges) / scales.view(3, 1, 1, 1)

    def _scores_layers(self, group: Linearisation) -> bool:
        """Whether novelty compares layers' inputs with their factors, for want of activations."""
        return self.state.activations is None and is_flat(group.layout)

    def _layer_scores(self, chunk: LinearChunk) -> Tensor | None:
        if not self._scores_layers(chunk.group):
            return None
        return self.state.covariance.layer_inputs.of_layers(chunk.first)

    def _distances(self, chunk: LinearChunk) -> Tensor | None:
        """Those of the chunk's activations, from a forward pass of their own."""
        if self.reference is None or self.passes is None:
            return None
        group = chunk.group
        if not group.batch.is_whole:
            return self.reference(self.passes.run(chunk.batch, group.layout)[1])
        if self._whole is None or self._whole[0] is not group:
            self._whole = group, self.reference(self.passes.run(group.batch, group.layout)[1])
        return self._whole[1][chunk.place]


def _warn_if_subnet_is_bypassed(rows: Rows) -> None:
    if len(rows.unreached) == len(rows.parts):
        warn(
            "Some of these inputs do not pass through any of the subnet's weights, as with another "
            "adapter, head or expert, so their variance is zero. Select weights that they use."
        )
