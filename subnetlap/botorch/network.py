"""The fitted network as BoTorch sees it: a function from d numbers to m."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import torch
from torch import Tensor

from ..data.batches import join
from ..errors import SubnetlapError
from ..fitted import cheaper
from ..fitted.base import Fitted
from ..fitted.preference import Preference
from ..laplace import Laplace, fitted_of
from ..likelihoods.noise import GaussianNoise
from ..posterior.linearisation import linearise
from ..prediction.joint_blocks import JointBlocks, joint_blocks
from ..support.forecast import forecasting

_ONE_VECTOR = (
    "BoTorch passes each point as one vector of floats, so the network must take one tensor "
    "(examples, d), and treat its rows alike and apart. Fit a module around it that does."
)


@dataclass(frozen=True, eq=False)
class Network:
    """A posterior that BoTorch can use, with the form of its inputs and outputs."""

    laplace: Laplace
    output_shape: tuple[int, ...]  # for one point
    input_dtype: torch.dtype
    columns: int | None = None  # of its inputs, if the fit shows them

    @classmethod
    def of(cls, laplace: Laplace) -> Self:
        """Read the form off the fit, or refuse a posterior that has another."""
        if not isinstance(laplace, Laplace):
            raise SubnetlapError(
                f"LaplaceModel takes what sl.fit returns; got {type(laplace).__name__}."
            )
        state = fitted_of(laplace).state
        if state.output.form is not None:
            raise SubnetlapError(
                "LaplaceModel takes no heads. Fit with an output= that joins them in one tensor "
                '(examples, outputs), and the likelihood "regression".'
            )
        if state.output.pairs:
            return cls(laplace, (), state.theta.dtype)
        if not isinstance(state.likelihood.noise, GaussianNoise):
            raise SubnetlapError(
                'LaplaceModel needs outputs that are values: fit with the likelihood "regression" '
                'or "preference". For any other, optimise predict(x, differentiable=True).'
            )
        probe = state.output_probe
        if probe is None:
            outputs = math.ceil(state.totals.outputs / state.totals.examples)
            return cls(laplace, (outputs,), state.theta.dtype)
        args, kwargs = probe.made_up_call()
        first, *others = *args, *kwargs.values()
        is_vector = isinstance(first, Tensor) and first.ndim == 2 and first.is_floating_point()
        if others or not is_vector:
            raise SubnetlapError(_ONE_VECTOR)
        return cls(laplace, tuple(probe.shape), first.dtype, first.shape[1])

    @property
    def outputs(self) -> int:
        """How many outputs a point has."""
        return math.prod(self.output_shape)

    def noise_variances(self, cure: str) -> Tensor:
        """The fit's noise, (outputs,) in float64 on the CPU. `cure` ends the refusal of none."""
        noise = fitted_of(self.laplace).state.likelihood.noise
        if not isinstance(noise, GaussianNoise):
            raise SubnetlapError(f"A reward is never observed, so it has no noise; {cure}.")
        return noise.std.square().broadcast_to(1, *self.output_shape).flatten()

    def blocks(self, points: Tensor, shared: Tensor) -> JointBlocks:
        """The Gaussians at `points` (blocks, q, d) and at the `shared` ones (n, d)."""
        x = torch.cat([shared, points.flatten(0, 1)]).to(self.input_dtype)
        fitted = self._of_single_inputs()
        state = fitted.state
        with (
            forecasting("posterior", partial(cheaper.scoring, state)),
            fitted.session(x.requires_grad) as session,
        ):
            groups = list(fitted.inputs(x, "Predict", keep_graph=x.requires_grad))
            if any(group.is_whole for group in groups):
                raise SubnetlapError(_ONE_VECTOR)
            group = linearise(session, state.spec, join(groups))
            if math.prod(group.layout.shape) != self.outputs:
                raise SubnetlapError(
                    f"These points have outputs of shape {group.layout.shape}, but the fit's had "
                    f"{self.output_shape}. Fit again on inputs like these, with no targets missing."
                )
            return joint_blocks(state.covariance, group, points.shape[1], len(shared))

    def _of_single_inputs(self) -> Fitted:
        fitted = fitted_of(self.laplace)
        if isinstance(fitted, Preference):
            fitted = fitted.rewards()
        return replace(fitted, progress=False)  # an optimiser makes hundreds of calls
