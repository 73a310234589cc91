"""The part of a likelihood that tuning may change: the size of its noise."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ..errors import SubnetlapError
from ..model.layout import OutputLayout
from ..support.devices import send
from ..support.numbers import check_values, host_values
from ..types import Numbers
from .labels import residuals


@dataclass(frozen=True)
class Noise:
    """The noise of a likelihood that has none to set. Each method returns a changed copy.

    A noise is a pattern over the outputs, which is part of the stored curvature, times one factor,
    which only rescales that. The curvature is taken at a factor of 1.
    """

    factor: float = 1.0
    is_free: bool = False  # whether tuning may change the factor

    @property
    def std(self) -> Tensor:
        """As the user would give it, in float64 on the CPU."""
        return host_values("noise_std", 1.0)

    def given(self, noise_std: Numbers) -> Self:
        """The user's noise before a fit, which may have any proportions between the outputs."""
        check_values("noise_std", noise_std)
        std = host_values("noise_std", noise_std)
        if std.numel() != 1 or float(std) != 1:
            raise SubnetlapError('noise_std belongs to the likelihood "regression"; leave it out.')
        return self

    def given_after_fit(self, noise_std: Numbers) -> Self:
        """The user's noise after a fit, which has made the proportions part of the curvature."""
        return self.given(noise_std)

    def at_factor(self, factor: float) -> Self:
        """The same pattern times another factor."""
        return self

    def by_example(self, typical: float) -> Self:
        """For examples that bring their own noise. Those without one get the `typical` one."""
        raise SubnetlapError('A noise for each example belongs to the likelihood "regression".')

    def absorbed(self) -> Self:
        """The same noise at a factor of 1, so that all of it is in the curvature."""
        return self

    def held(self) -> Self:
        """The same noise for one of several heads, which cannot rescale the whole curvature."""
        return self

    def squares(self, f: Tensor, y: Tensor) -> Tensor:
        """Squared residuals in units of the pattern, (batch, positions). Zero without a target."""
        raise NotImplementedError

    def counts(self, y: Tensor) -> Tensor:
        """(batch, positions): 1 for each of the `squares` that has a target, and else 0."""
        raise NotImplementedError

    def missing(self, y: Tensor) -> int:
        """How many of the outputs have no residual to tell of this noise, for want of a target."""
        return 0

    def scaled_targets(self, y: Tensor, factors: Tensor) -> Tensor:
        """The targets as if each position's noise were `factors` (positions,) times as large."""
        return y

    # The curvature may be kept apart by output or by head, so that each can have its own noise.

    @property
    def group_shape(self) -> tuple[int, ...]:
        """How the groups are arranged, if they are something other than the outputs."""
        return ()

    def sketch_count(self, draws: int) -> int:
        """How many vectors a sketch makes of so many draws. Each lies within one group."""
        return draws

    def groups_of_directions(self, draws: int | None) -> list[int]:
        """With a `group_shape`, each direction's group: in a sketch of `draws`, or the GGN."""
        return []

    def residual_sums(
        self, f: Tensor, y: Tensor, layout: OutputLayout, shape: Sequence[int]
    ) -> Tensor:
        """(*shape, 2): the `squares` and their `counts`, summed within groups of this `shape`."""
        terms = torch.stack([self.squares(f, y), self.counts(y)], dim=2)
        return terms.reshape(len(f), *layout.shape, 2).sum_to_size(*shape, 2)

    def by_group(self, sums: Tensor) -> tuple[Tensor, Tensor]:
        """Read `residual_sums` as each group's squares, and their number."""
        return sums[..., 0].flatten(), sums[..., 1].flatten()

    def reweighted_sums(self, sums: Tensor, gains: Tensor) -> Tensor:
        """`residual_sums` with each group's squares times its entry of `gains`."""
        squares, counts = sums.unbind(dim=-1)
        return torch.stack([squares * gains.view_as(squares), counts], dim=-1)

    def times(self, factors: Tensor, shape: Sequence[int]) -> Self:
        """The noise times a factor for each group, where `residual_sums` have this `shape`."""
        return self.given(self.std * factors.view(*shape[:-1]))


@dataclass(frozen=True)
class GaussianNoise(Noise):
    """A deviation for each real output. Targets y hold a value, and then its pattern's entry."""

    is_free: bool = True
    pattern: Numbers = 1.0  # a number, or nested lists that broadcast to one example's output
    typical: float | None = None  # if examples bring their own: what `pattern` stands for

    @property
    def std(self) -> Tensor:
        return self.factor * host_values("noise_std", self.pattern)

    def folded_pattern(self, layout: OutputLayout, device: torch.device) -> Tensor:
        """The pattern's entry for each output, (1, positions, 1)."""
        pattern = np.array(self.pattern, dtype=np.float64)
        try:
            by_output = np.broadcast_to(pattern, (1, *layout.shape)).copy()
        except ValueError:
            raise SubnetlapError(
                f"noise_std has shape {pattern.shape}, but one example's output has shape "
                f"{layout.shape}; give one number, or one for each output."
            ) from None
        return send(layout.fold(torch.from_numpy(by_output)), device)

    def given(self, noise_std: Numbers) -> Self:
        check_values("noise_std", noise_std)
        std = host_values("noise_std", noise_std)
        if std.numel() == 1:
            return replace(self, pattern=1.0, factor=float(std))
        factor = float(std.log().mean().exp())  # so that equal values behave as one number does
        return replace(self, pattern=(std / factor).tolist(), factor=factor)

    def given_after_fit(self, noise_std: Numbers) -> Self:
        old = host_values("noise_std", self.pattern)
        new = self.given(noise_std).std
        if old.shape == new.shape or not (old.ndim and new.ndim):
            ratios = new / old
            if ratios.max() <= ratios.min() * (1 + 1e-6):
                return self.at_factor(float(ratios.mean()))
        raise SubnetlapError(
            "noise_std can change by a common factor only, as its proportions between the outputs "
            "are part of the curvature; fit again for others."
        )

    def at_factor(self, factor: float) -> Self:
        return replace(self, factor=factor)

    def by_example(self, typical: float) -> Self:
        return replace(self, pattern=typical, factor=1.0, typical=typical)

    def absorbed(self) -> Self:
        return replace(self, pattern=self.std.tolist(), factor=1.0)

    def held(self) -> Self:
        return replace(self.absorbed(), is_free=False, typical=None)

    def squares(self, f: Tensor, y: Tensor) -> Tensor:
        return (residuals(y[..., 0], f[..., 0]) / y[..., 1]).square()

    def counts(self, y: Tensor) -> Tensor:
        return (~y[..., 0].isnan()).to(y.dtype)

    def missing(self, y: Tensor) -> int:
        return int(y[..., 0].isnan().sum())

    def scaled_targets(self, y: Tensor, factors: Tensor) -> Tensor:
        return torch.cat([y[..., :1], y[..., 1:] * factors[:, None]], dim=2)
