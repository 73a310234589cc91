"""One layer under its prior. In the factors' eigenbases its precision is diagonal."""

from collections.abc import Iterator, Sequence
from enum import Enum
from functools import cached_property

import torch
from torch import Tensor

from .layer import Layer
from .merging import MergedGrid, merged

_SLAB_ELEMENTS = 2**22  # of eigenvalues at once
_LARGE = 2**16  # weights above which tuning takes nearly equal eigenvalues as equal


class Power(Enum):
    """The power of the precision that multiplies a vector."""

    PRECISION = 1
    INVERSE = -1
    INVERSE_ROOT = -0.5


class LayerCovariance:
    """The inverse of one layer's G + ridge / W, for any ridge.

    W is one number, `relative_variances`, times the squares of the right basis's `deviations`.
    """

    def __init__(self, layer: Layer, variances: Sequence[Tensor]) -> None:
        """`variances` has W for each tensor. With a Kronecker form, each is one number."""
        self.layer = layer
        self.is_large = layer.size > _LARGE
        self.relative_variances = float(variances[0].max())
        deviations = None
        if any(bool((values != self.relative_variances).any()) for values in variances):
            form = layer.shape.form
            sizes = [part.count for part in layer.parts] if form is None else [form.inputs, 1]
            joined = torch.cat([w.expand(size) for w, size in zip(variances, sizes, strict=True)])
            deviations = (joined / self.relative_variances).sqrt().to(layer.device)
        self.left, self.right = layer.bases(deviations)

    def matmul(self, vectors: Sequence[Tensor], ridge: float, power: Power) -> Sequence[Tensor]:
        """Multiply vectors, (n, count) for each tensor, by a power of the layer's precision."""
        left = self.left
        right = self.right
        matrices = self.layer.matrices(vectors)
        # The precision is D⁻¹ U Λ Uᵀ D⁻¹ for the deviations D, and the inverse root D U Λ^-½ Uᵀ.
        deviate = right.unscaled if power is Power.PRECISION else right.scaled
        if power is not Power.INVERSE_ROOT:
            matrices = deviate(matrices)
        rotated = left.coordinates(right.coordinates(matrices).mT)
        del matrices
        values = right.coordinate_values.unsqueeze(2) * left.coordinate_values.unsqueeze(1)
        values = values.add_(ridge / self.relative_variances).pow_(power.value)
        rotated = rotated * values.to(rotated.dtype)
        return self.layer.unfolded(deviate(right.vector(left.vector(rotated).mT)))

    def log_det_ratio(self, ridge: float) -> Tensor:
        """The layer's term of `Covariance.log_det_ratio`."""
        terms = [(ratios.log1p() @ self.right.counts) @ n for ratios, n in self._ratios(ridge)]
        return torch.stack(terms).sum()

    def effective_parameters(self, ridge: float) -> list[Tensor]:
        """`Covariance.effective_parameters` for each of the layer's tensors."""
        terms = [counts @ (ratios / (1 + ratios)) for ratios, counts in self._ratios(ridge)]
        return self.layer.by_tensor(self.right.diagonal(torch.stack(terms).sum(dim=0)))

    def eigenvalues(self) -> tuple[Tensor, Tensor]:
        """The layer's part of `Covariance.eigenvalues`. A large layer's near ones are merged."""
        sides = [(basis.values, basis.counts) for basis in (self.left, self.right)]
        if self.is_large and self.layer.shape.groups == 1:
            sides = [merged(values[0], counts) for values, counts in sides]
        (left, left_counts), (right, right_counts) = sides
        values = self.relative_variances * left.unsqueeze(-1) * right.unsqueeze(-2)
        counts = torch.outer(left_counts, right_counts).expand_as(values).flatten()
        return merged(values.flatten(), counts) if self.is_large else (values.flatten(), counts)

    @cached_property
    def grid(self) -> MergedGrid | None:
        """The merged eigenvalues of a large layer. An embedding has none, as its tokens vary."""
        if not self.is_large or self.layer.shape.groups > 1 or self.right.vectors is None:
            return None
        return MergedGrid(self.left.coordinate_values[0], self.right.coordinate_values[0])

    def _ratios(self, ridge: float) -> Iterator[tuple[Tensor, Tensor]]:
        """Eigenvalues over the ridge (groups, some left, right), and the left ones' counts."""
        step = max(1, _SLAB_ELEMENTS // self.right.values.numel())
        right = self.right.values.unsqueeze(1) * (self.relative_variances / ridge)
        pairs = zip(self.left.values.split(step, 1), self.left.counts.split(step), strict=True)
        return ((values.unsqueeze(2) * right, counts) for values, counts in pairs)
