"""`LaplaceModel`: BoTorch's arguments and results, around `network` and `conditioning`."""

from collections.abc import Sequence

import torch
from botorch.acquisition.objective import PosteriorTransform
from botorch.models.model import FantasizeMixin, Model
from botorch.posteriors import GPyTorchPosterior, Posterior
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from linear_operator.operators import DenseLinearOperator
from torch import Tensor

from ..errors import SubnetlapError
from ..laplace import Laplace
from ..prediction.joint_blocks import Gaussian
from ..support.devices import CPU, convert_like, send
from .conditioning import Observations, marginal, side_by_side
from .network import Network


class LaplaceModel(Model, FantasizeMixin):
    """A posterior's linearised network as a BoTorch model, whose outputs are jointly Gaussian.

    The fit's likelihood must be `"regression"` or `"preference"`, and its network must take one
    tensor (examples, d). Points are cast to the network's dtype, and results back to theirs.

    - Gradients reach the points and the observations. `memory_limit` does not bound their graph.
    - Conditioning is done in function space, so it is exact for Kronecker factors too. Each
      prediction then pays for all the observations, so fit again once they are hundreds. No
      `temperature` applies to them. `fantasize` conditions on draws in the same way.
    - A calibrated posterior gives its prior and noise, but not its widening for novel inputs.
    - It has no input or outcome transforms, and no `subset_output`. Heads are refused: join them in
      one tensor with `output=`.

    >>> network, x, y = nn.Linear(4, 2), torch.randn(50, 4), torch.randn(50, 2)
    >>> model = sl.botorch.LaplaceModel(sl.fit(network, (x, y), "regression"))
    >>> model.posterior(torch.randn(7, 3, 4)).distribution.covariance_matrix.shape
    torch.Size([7, 6, 6])
    >>> model.condition_on_observations(x[:5], torch.randn(16, 5, 2)).batch_shape
    torch.Size([16])
    """

    likelihood = None  # `fantasize` looks for one of GPyTorch's here

    def __init__(self, laplace: Laplace) -> None:
        super().__init__()
        self._network = Network.of(laplace)
        self._shared: Observations | None = None  # at points that are the same in every batch
        self._batched: Observations | None = None

    @property
    def laplace(self) -> Laplace:
        """The posterior over the weights, which no conditioning changes."""
        return self._network.laplace

    @property
    def num_outputs(self) -> int:
        """How many outputs a point has. Outputs with several axes are flattened."""
        return self._network.outputs

    @property
    def batch_shape(self) -> torch.Size:
        """The leading axes of the observations that it is conditioned on."""
        shapes = [each.batch_shape for each in (self._shared, self._batched) if each is not None]
        return torch.broadcast_shapes(*shapes)

    def posterior(
        self,
        X: Tensor,
        output_indices: Sequence[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: PosteriorTransform | None = None,
    ) -> Posterior:
        """The joint Gaussian of the m outputs at each set of q points, differentiable in them.

        Args:
            X: (..., q, d). No covariance is formed between different sets.
            output_indices: the outputs to keep, by default all.
            observation_noise: whether to add the fit's noise, or variances (..., q, m) to add.
            posterior_transform: applied to the result.
        """
        self._check_points(X)
        gaussian = self._conditioned(X)
        indices = self._checked_outputs(output_indices)
        if output_indices is not None:
            numbers = torch.arange(X.shape[-2] * self.num_outputs, device=CPU)
            kept = numbers.view(-1, self.num_outputs)[:, indices].flatten()
            gaussian = marginal(gaussian, send(kept, gaussian.mean.device))
        if isinstance(observation_noise, Tensor) or observation_noise:
            noise = self._added_noise(observation_noise, X.shape[-2], indices)
            added = convert_like(noise, gaussian.mean).flatten(-2).diag_embed()
            gaussian = Gaussian(gaussian.mean, gaussian.covariance + added)
        posterior = GPyTorchPosterior(_distribution(gaussian, len(indices), like=X))
        if posterior_transform is None:
            return posterior
        return posterior_transform(posterior=posterior, X=X)

    def condition_on_observations(
        self, X: Tensor, Y: Tensor, noise: Tensor | None = None
    ) -> "LaplaceModel":
        """A new model that has also seen Y (..., n, m) at X (..., n, d), with no training.

        `noise` (..., n, m) holds their variances, by default the fit's. The leading axes
        broadcast, and become its `batch_shape`. Its predictions are differentiable in all three.
        """
        self._check_points(X, may_be_empty=True)
        shape = X.shape[-2], self.num_outputs
        if not isinstance(Y, Tensor) or Y.shape[-2:] != shape or not Y.isfinite().all():
            raise SubnetlapError(
                f"Y must be a tensor of finite values, shaped (..., {shape[0]}, {shape[1]}) for "
                f"the points and the outputs; got {_described(Y)}."
            )
        if noise is None:
            noise = self._network.noise_variances("pass noise=")
        new = Observations(X, Y, _variances("noise", noise, shape))
        _require_broadcast([self.batch_shape, *(each.shape[:-2] for each in vars(new).values())])
        model = type(self)(self.laplace)
        is_shared = X.ndim == 2
        model._shared = new.after(self._shared) if is_shared else self._shared
        model._batched = self._batched if is_shared else new.after(self._batched)
        return model

    def _conditioned(self, points: Tensor) -> Gaussian:
        """The outputs at (..., q, d), given the observations. Batched ones join each block."""
        if self._batched is not None:
            points = side_by_side(self._batched.points, points)
        shared = points.new_zeros(0, points.shape[-1])
        if self._shared is not None:
            shared = convert_like(self._shared.points, points)
        joint = self._network.blocks(points.reshape(-1, *points.shape[-2:]), shared)
        mean, covariance, cross = (
            each.reshape(*points.shape[:-2], *each.shape[1:])
            for each in (*joint.blocks, joint.cross)
        )
        gaussian = Gaussian(mean, covariance)
        if self._shared is not None:
            gaussian = self._shared.condition(gaussian, joint.shared, cross)
        if self._batched is not None:
            gaussian = self._batched.condition_rest(gaussian)
        return gaussian

    def _added_noise(self, asked: bool | Tensor, points: int, indices: list[int]) -> Tensor:
        """(..., points, indices). A tensor may have a column for each output, or each kept one."""
        if not isinstance(asked, Tensor):
            asked = self._network.noise_variances("pass a tensor as observation_noise")
        if asked.shape[-1:] == (self.num_outputs,):
            asked = asked[..., indices]
        return _variances("observation_noise", asked, (points, len(indices)))

    def _check_points(self, X: Tensor, may_be_empty: bool = False) -> None:
        is_points = isinstance(X, Tensor) and X.ndim >= 2 and X.is_floating_point()
        if not is_points or not (may_be_empty or X.numel()):
            raise SubnetlapError(
                f"X must be a tensor of floats, shaped (..., points, d); got {_described(X)}."
            )
        columns = self._network.columns
        if columns not in (None, X.shape[-1]):
            raise SubnetlapError(
                f"X must have {columns} columns, as the fit's inputs had; got {_described(X)}."
            )
        _require_broadcast([self.batch_shape, X.shape[:-2]])

    def _checked_outputs(self, indices: Sequence[int] | None) -> list[int]:
        count = self.num_outputs
        if indices is None:
            return list(range(count))
        if not len(indices) or not all(index in range(-count, count) for index in indices):
            raise SubnetlapError(
                f"output_indices must name some of the {count} outputs; got {list(indices)}."
            )
        return list(indices)


def _distribution(gaussian: Gaussian, outputs: int, like: Tensor) -> MultivariateNormal:
    """GPyTorch's form, with the dtype and device of `like`."""
    mean, covariance = (convert_like(each, like) for each in gaussian)
    batch_shape = torch.broadcast_shapes(mean.shape[:-1], covariance.shape[:-2])
    mean = mean.expand(*batch_shape, -1).contiguous()
    # A plain tensor would be factorised at once, which fails where two points are the same.
    operator = DenseLinearOperator(covariance.expand(*batch_shape, -1, -1))
    if outputs == 1:
        return MultivariateNormal(mean, operator)
    return MultitaskMultivariateNormal(mean.unflatten(-1, (-1, outputs)), operator)


def _variances(name: str, noise: Tensor, shape: Sequence[int]) -> Tensor:
    """A user's noise, checked and expanded to (..., *shape)."""
    if isinstance(noise, Tensor) and ((noise >= 0) & noise.isfinite()).all():
        noise = torch.atleast_2d(noise)
        if noise.shape[-2] in (1, shape[0]) and noise.shape[-1] in (1, shape[1]):
            return noise.expand(*noise.shape[:-2], *shape)
    raise SubnetlapError(
        f"{name} must be a tensor of finite variances, none negative, that broadcasts to "
        f"(..., {shape[0]}, {shape[1]}) for the points and the outputs; got {_described(noise)}."
    )


def _require_broadcast(batch_shapes: list[torch.Size]) -> None:
    try:
        torch.broadcast_shapes(*batch_shapes)
    except RuntimeError:
        own, *given = map(tuple, batch_shapes)
        raise SubnetlapError(
            f"The leading axes {', '.join(map(str, given))} must broadcast with each other and "
            f"with the model's batch_shape {own}; insert axes of length 1."
        ) from None


def _described(value: object) -> str:
    if isinstance(value, Tensor):
        return f"{value.dtype} of shape {tuple(value.shape)}"
    return type(value).__name__
