"""A last layer's covariances under Kronecker factors, and any layer's whitened inputs."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ...jacobians.outer import MatrixForm
from ...support.randomness import signs
from ..kron.inputs import input_gains
from ..kron.solve import LayerCovariance
from .base import ClosedForm, OutputCovariances

_SKETCH_SEED = 1  # saved calibrations depend on it


class KronForm(ClosedForm):
    has_score = True
    rotation: Tensor
    lengths: Tensor | None
    gains: Tensor
    basis: Tensor
    squares: Tensor
    score_weights: Tensor

    def __init__(self, covariance: LayerCovariance, priors: Tensor) -> None:
        super().__init__()
        left, right, form = covariance.left, covariance.right, covariance.layer.shape.form
        assert left.vectors is not None and right.vectors is not None and form is not None
        scales = right.scaled(right.values.new_ones(right.order))
        scales = torch.nn.functional.pad(scales, (0, form.inputs + 1 - right.order))
        vectors = torch.nn.functional.pad(right.vectors[0], (0, 0, 0, len(scales) - right.order))
        ridges, divisors = priors[:, :, None, None]
        products = right.values[0, :, None] * left.values[0]
        gains = 1 / (products + ridges / covariance.relative_variances) / divisors
        self.has_remainder = left.has_remainder
        self.keep(
            rotation=scales[:, None] * vectors,
            lengths=scales.square()[:, None] if right.has_remainder else None,
            gains=gains,
            basis=left.vectors[0],
            squares=left.vectors[0].square().T,
            score_weights=input_gains(right)[0],
        )
        self.row_elements = 4 * len(gains) * left.order + 2 * right.order

    def forward(self, features: Tensor) -> OutputCovariances:
        squares = (features @ self.rotation).square()
        if self.lengths is not None:
            rest = features.square() @ self.lengths - squares.sum(dim=1, keepdim=True)
            squares = torch.cat([squares, rest.clamp(min=0)], dim=1)
        gains, diagonal = squares @ self.gains, None
        if self.has_remainder:
            rest = gains[..., -1:]
            gains, diagonal = gains[..., :-1] - rest, rest.expand(-1, -1, self.basis.shape[0])
        return OutputCovariances(
            diagonal, self.basis, gains, self.squares, squares @ self.score_weights
        )


class ScoredForm(ClosedForm):
    """For a weight whose bias has a block of its own. Its input factor still gives the score."""

    has_score = True

    def __init__(self, whole: ClosedForm, weight: KronForm) -> None:
        super().__init__()
        self.whole, self.weight = whole, weight
        self.row_elements = whole.row_elements + weight.row_elements

    def forward(self, features: Tensor) -> OutputCovariances:
        own = self.whole(features)
        return OutputCovariances(
            own.diagonal, own.basis, own.gains, own.squares, self.weight(features).sums
        )


@dataclass(frozen=True, eq=False)
class LayerInputs:
    """What a posterior knows of one layer's inputs in training."""

    _posterior: LayerCovariance

    @property
    def positions(self) -> tuple[int, ...]:
        """Of the layer's weight, and of any bias."""
        return self._posterior.layer.shape.positions

    @property
    def form(self) -> MatrixForm:
        assert self._posterior.layer.shape.form is not None
        return self._posterior.layer.shape.form

    def whitener(self, columns: int) -> tuple[Tensor, float]:
        """M (groups, columns, inputs and any bias), and the weight on aᵀa, for `log_sizes`.

        With fewer columns than inputs, |M a|² estimates the whitened length along fixed random
        signs. They meet the symmetric root, which no choice of eigenvectors changes.
        """
        basis = self._posterior.right
        weights, order = input_gains(basis), basis.order
        if columns >= order:
            probes = torch.eye(order, dtype=torch.float64, device=weights.device)[None]
        else:
            shape = (len(weights), columns, order)
            probes = signs(_SKETCH_SEED, 0, shape, weights.device) / math.sqrt(columns)
        roots = basis.by_coordinate(weights[..., 0].sqrt()).unsqueeze(1)
        rotated = basis.coordinates(probes.expand(len(weights), -1, -1))
        return basis.scaled(basis.vector(rotated * roots)), float(weights[0, 0, 1])
