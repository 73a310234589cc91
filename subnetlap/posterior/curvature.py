"""Which rows a fit sums: the directions for each kind of curvature, and their clipping."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ..errors import SubnetlapError
from ..jacobians.directions import Directions
from ..jacobians.planning.sizes import RowRequest
from ..jacobians.products import self_product
from ..jacobians.rows import Rows
from ..likelihoods.base import FoldedLikelihood
from ..model.layout import OutputLayout
from ..support.memory import require_memory
from ..support.randomness import signs

CURVATURES = ("ggn", "mc", "ef")


@dataclass(frozen=True)
class CurvatureSpec:
    """Which rows a fit sums: the likelihood, the kind of curvature, and the clipping."""

    likelihood: FoldedLikelihood
    kind: str = "ggn"
    class_dim: int | None = None
    mc_samples: int = 1
    seed: int = 0
    clip: float | None = None

    def for_outputs(
        self, shape: tuple[int, ...], targets: Tensor | None = None
    ) -> tuple["CurvatureSpec", OutputLayout]:
        """The layout of these outputs, and a spec that keeps to its class axis from now on."""
        layout = self.likelihood.layout(shape, targets, self.class_dim)
        likelihood = self.likelihood.for_layout(layout)
        return replace(self, likelihood=likelihood, class_dim=layout.axis or None), layout

    @property
    def noise_power(self) -> int:
        """The curvature goes as noise_std to the minus this. A gradient has σ⁻², and is squared."""
        return 4 if self.kind == "ef" else 2

    def noise_shape(self, layout: OutputLayout) -> tuple[int, ...]:
        """That of a noise for each output, or () where the rows cannot be told apart by output.

        It is the shape of the noise given, or else the last axis of a vector or a sequence of them.
        """
        if self.kind == "ef" or self.clip is not None:
            return ()
        if not self.likelihood.noise.is_free or self.kind == "mc":
            return self.likelihood.noise.group_shape
        shape = tuple(self.likelihood.noise.std.shape)
        shape = shape or (layout.shape[-1:] if len(layout.shape) <= 2 else ())
        return shape if math.prod(shape) > 1 else ()

    def request(self, layout: OutputLayout, row_bytes: int = 0) -> RowRequest:
        """How many `directions` an example has, and the memory that it takes to make them."""
        if self.kind == "ggn":
            by_position = self.likelihood.rank(layout.width)
            directions = layout.positions * by_position
        elif self.kind == "mc":
            directions = by_position = self.likelihood.noise.sketch_count(self.mc_samples)
        else:
            directions = by_position = 1
        example_bytes = 8 * math.prod(layout.shape) * (4 + 3 * by_position)
        return RowRequest(directions, row_bytes=row_bytes, example_bytes=example_bytes)

    def draws(self, layout: OutputLayout) -> int:
        """How many random signs one example takes."""
        return self.mc_samples * math.prod(layout.shape) if self.kind == "mc" else 0

    def directions(self, f: Tensor, y: Tensor, layout: OutputLayout, drawn: int) -> Directions:
        """The directions V whose rows VᵀJ are summed, once `drawn` random signs have been used."""
        if self.kind == "ef":
            return Directions.spanning(_gradient(self.likelihood, f, y).unsqueeze(2), layout)
        if self.kind == "mc":
            shape = (len(f), layout.positions, self.mc_samples, layout.width)
            vectors = self.likelihood.sketch(f, y, signs(self.seed, drawn, shape, f.device))
            return Directions.spanning(vectors / math.sqrt(self.mc_samples), layout)
        what = f"The exact GGN over {layout.width:,} classes at {layout.positions:,} positions"
        require_memory(16 * f.numel() * layout.width, f.device, what, 'Fit with curvature="mc".')
        return Directions(self.likelihood.hessian_root(f, y), layout)

    def clipped(self, pieces: Callable[[], Iterator[Rows]]) -> Iterator[Rows]:
        """A chunk's `pieces` of rows, with each example's scaled down to the norm `clip`."""
        if self.clip is None:
            return pieces()
        squares = [self_product(rows, 1).view(rows.examples, -1).sum(1) for rows in pieces()]
        factors = clip_factors(sum(squares[1:], squares[0]).sqrt(), self.clip)
        return (rows.scaled(factors) for rows in pieces())


def _gradient(likelihood: FoldedLikelihood, f: Tensor, y: Tensor) -> Tensor:
    """∂(−log p)/∂f, shaped like f."""
    f = f.detach().requires_grad_()
    return torch.autograd.grad(-likelihood.log_prob(f, y).sum(), f)[0]


def outputs_by_position(noise_shape: tuple[int, ...], layout: OutputLayout) -> list[int]:
    """For each position of real outputs, the flat index of its noise."""
    numbers = np.arange(math.prod(noise_shape)).reshape(noise_shape)
    try:
        return list(np.broadcast_to(numbers, (1, *layout.shape)).flatten().tolist())
    except ValueError:
        raise SubnetlapError(
            f"The fit's outputs had a noise of shape {noise_shape}, but one example's output now "
            f"has shape {layout.shape}; pass noise=False, or outputs like the fit's."
        ) from None


def clip_factors(norms: Tensor, bound: float) -> Tensor:
    """What to multiply vectors of these `norms` by, so that none is longer than `bound`."""
    return bound / norms.clamp(min=bound)
