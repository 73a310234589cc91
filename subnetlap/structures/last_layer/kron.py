"""A last layer's covariances under Kronecker factors, and any layer's whitened inputs."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...support.randomness import signs
from ..base import Covariance
from ..kron.inputs import KronInputScores, length_weights
from ..kron.solve import LayerCovariance
from .base import ClosedForm, OutputCovariances

_KEPT_PRIORS = 3  # a prediction has no more; a calibration has dozens
_KEPT_GAINS = 2**21
_SKETCH_SEED = 1  # saved calibrations depend on it


class LayerInputs:
    """What a posterior knows of one layer's inputs in training."""

    def __init__(self, covariance: LayerCovariance) -> None:
        assert covariance.layer.shape.form is not None
        self.covariance = covariance
        self.form = covariance.layer.shape.form
        self.positions = covariance.layer.shape.positions  # of the weight, and of any bias

    def whitener(self, columns: int) -> tuple[Tensor, float]:
        """M (groups, columns, inputs and any bias), and the weight on aᵀa, for `log_sizes`.

        With fewer columns than inputs, |M a|² estimates the whitened length along fixed random
        signs. They meet the symmetric root, which no choice of eigenvectors changes.
        """
        basis = self.covariance.right
        weights = length_weights(basis)
        if columns >= basis.order:
            probes = torch.eye(basis.order, dtype=torch.float64, device=weights.device)[None]
        else:
            shape = (len(weights), columns, basis.order)
            probes = signs(_SKETCH_SEED, 0, shape, weights.device) / math.sqrt(columns)
        roots = basis.by_coordinate(weights[..., 0].sqrt()).unsqueeze(1)
        rotated = basis.coordinates(probes.expand(len(weights), -1, -1))
        return basis.scaled(basis.vector(rotated * roots)), float(weights[0, 0, 1])


def layers_with_inputs(covariance: Covariance) -> list[LayerInputs]:
    """The layers whose input factors the covariance has, in the model's order."""
    scores = covariance.layer_inputs
    return list(map(LayerInputs, scores.layers)) if isinstance(scores, KronInputScores) else []


class KronForm(ClosedForm):
    """For a layer whose block is a Kronecker product. `priors` holds ridges, and then scales."""

    rotation: Tensor
    feature_weights: Tensor | None  # for what a sketched input factor leaves out
    gains: Tensor  # (R, inputs' eigenvalues, units' eigenvalues), or the first prior's alone
    products: Tensor | None  # of those eigenvalues, from which the other gains are then made
    total_gains: Tensor | None  # (inputs' eigenvalues, R), for `centred_total`
    basis: Tensor
    squares: Tensor
    length_weights: Tensor | None

    def __init__(self, layer: LayerInputs, priors: Tensor, has_lengths: bool = True) -> None:
        super().__init__()
        left = layer.covariance.left
        right = layer.covariance.right
        assert left.vectors is not None and right.vectors is not None
        absent_bias = layer.form.inputs + 1 - right.order
        scales = pad(right.scaled(right.values.new_ones(right.order)), (0, absent_bias))[:, None]
        products = right.values[0, :, None] * left.values[0]
        self.has_remainder = left.has_remainder
        self._priors = priors
        self._relative_variances = layer.covariance.relative_variances
        count = priors.shape[1]
        keeps_all = count <= _KEPT_PRIORS or count * products.numel() <= _KEPT_GAINS
        kept = range(count if keeps_all else 1)
        self.keep(
            rotation=scales * pad(right.vectors[0], (0, 0, 0, absent_bias)),
            feature_weights=scales.square() if right.has_remainder else None,
            gains=torch.stack([self._gains(products, prior) for prior in kept]),
            products=None if keeps_all else products,
            basis=left.vectors[0],
            squares=left.vectors[0].square().T,
            length_weights=length_weights(right)[0] if has_lengths else None,
        )
        self.keep(total_gains=(self.gains @ self._centred_shares()).T if keeps_all else None)
        self.row_elements = 4 * count * left.order + 2 * right.order

    def forward(self, features: Tensor) -> OutputCovariances:
        squares = self._squares(features)
        if self.products is None:
            return self._covariances(squares, squares @ self.gains)
        priors = range(self._priors.shape[1])
        gains = [squares @ self._gains(self.products, prior) for prior in priors]
        return self._covariances(squares, torch.stack(gains))

    def for_gaps(self, features: Tensor) -> OutputCovariances:
        if self.total_gains is None:
            return self.forward(features)
        squares = self._squares(features)
        covariances = self._covariances(squares, (squares @ self.gains[0]).unsqueeze(0))
        return covariances._replace(centred_total=(squares @ self.total_gains).T)

    def root_matmul(self, features: Tensor, vectors: Tensor) -> Iterator[Tensor]:
        """For each row of features, `vectors` (k, C) times its covariance's symmetric root.

        That is under the first prior, and in the vectors' dtype.
        """
        roots = (self._squares(features) @ self.gains[0]).sqrt().to(vectors.dtype)
        basis = self.basis.to(vectors.dtype)
        coordinates = vectors @ basis
        for root in roots:
            if self.has_remainder:
                yield (coordinates * (root[:-1] - root[-1])) @ basis.T + root[-1] * vectors
            else:
                yield (coordinates * root) @ basis.T

    def _gains(self, products: Tensor, prior: int) -> Tensor:
        ridge, scale = self._priors[:, prior]
        return (products + ridge / self._relative_variances).mul_(scale).reciprocal_()

    def _centred_shares(self) -> Tensor:
        """What each of the units' eigenvalues adds to the sum of the centred variances."""
        shares = (self.basis - self.basis.mean(dim=0)).square().sum(dim=0)
        if not self.has_remainder:
            return shares
        return torch.cat([shares, len(self.basis) - 1 - shares.sum(dim=0, keepdim=True)])

    def _squares(self, features: Tensor) -> Tensor:
        squares = (features @ self.rotation).square()
        if self.feature_weights is None:
            return squares
        rest = features.square() @ self.feature_weights - squares.sum(dim=1, keepdim=True)
        return torch.cat([squares, rest.clamp(min=0)], dim=1)

    def _covariances(self, squares: Tensor, gains: Tensor) -> OutputCovariances:
        diagonal = None
        if self.has_remainder:
            diagonal = gains[..., -1:].expand(-1, -1, self.basis.shape[0])
            gains = gains[..., :-1] - gains[..., -1:]
        lengths = None if self.length_weights is None else squares @ self.length_weights
        return OutputCovariances(diagonal, self.basis, gains, self.squares, lengths)


class WithLengths(ClosedForm):
    """For a weight whose bias has a block of its own. Its input factor still gives the lengths."""

    def __init__(self, whole: ClosedForm, weight: KronForm) -> None:
        super().__init__()
        self.whole = whole
        self.weight = weight
        self.row_elements = whole.row_elements + weight.row_elements

    def forward(self, features: Tensor) -> OutputCovariances:
        diagonal, basis, gains = self.whole(features)[:3]
        return OutputCovariances(diagonal, basis, gains, lengths=self.weight(features).lengths)
