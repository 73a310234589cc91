"""Conditioning in function space, which is exact whatever the structure.

Adding a point to Kronecker factors would hardly change its variance. So observations leave the
posterior over the weights alone, and enter each prediction as they would a Gaussian process's.
"""

from dataclasses import dataclass
from typing import Self

import torch
from linear_operator.utils.cholesky import psd_safe_cholesky
from torch import Tensor

from ..prediction.joint_blocks import Gaussian
from ..support.devices import convert_like


@dataclass(frozen=True, eq=False)
class Observations:
    """Noisy values of all m outputs at n points. The leading axes of the tensors broadcast."""

    points: Tensor  # (..., n, d)
    values: Tensor  # (..., n, m)
    noise: Tensor  # (..., n, m): the values' variances

    @property
    def batch_shape(self) -> torch.Size:
        """The leading axes, such as one for fantasies."""
        return torch.broadcast_shapes(*(tensor.shape[:-2] for tensor in vars(self).values()))

    def after(self, earlier: Self | None) -> Self:
        """Any `earlier` observations, and then these."""
        if earlier is None:
            return self
        return type(self)(*map(side_by_side, vars(earlier).values(), vars(self).values()))

    def condition(self, queried: Gaussian, observed: Gaussian, cross: Tensor) -> Gaussian:
        """The `queried` outputs once these values of the `observed` ones are known.

        `cross` (..., queried, observed) is the covariance between the two.
        """
        noise = convert_like(self.noise, cross).flatten(-2)
        residuals = convert_like(self.values, cross).flatten(-2) - observed.mean
        factor = psd_safe_cholesky(observed.covariance + noise.diag_embed())
        # A solve would copy a shared factor for each block, which a product does not.
        identity = torch.ones_like(noise).diag_embed()
        whitener = torch.linalg.solve_triangular(factor, identity, upper=False).mT
        whitened = cross @ whitener
        change = whitened @ (residuals.unsqueeze(-2) @ whitener).mT
        removed = whitened @ whitened.mT
        return Gaussian(queried.mean + change.squeeze(-1), queried.covariance - removed)

    def condition_rest(self, joint: Gaussian) -> Gaussian:
        """`condition` for a Gaussian whose first outputs are the observed ones."""
        count = self.values.shape[-2:].numel()
        first = slice(count)
        rest = slice(count, None)
        cross = joint.covariance[..., rest, first]
        return self.condition(marginal(joint, rest), marginal(joint, first), cross)


def marginal(gaussian: Gaussian, outputs: slice | Tensor) -> Gaussian:
    """The Gaussian of some of the outputs."""
    return Gaussian(gaussian.mean[..., outputs], gaussian.covariance[..., outputs, :][..., outputs])


def side_by_side(first: Tensor, second: Tensor) -> Tensor:
    """Join (..., n, d) and (..., n′, d) to (..., n + n′, d). The leading axes broadcast."""
    batch_shape = torch.broadcast_shapes(first.shape[:-2], second.shape[:-2])
    pieces = [convert_like(piece, second).expand(*batch_shape, -1, -1) for piece in (first, second)]
    return torch.cat(pieces, dim=-2)
