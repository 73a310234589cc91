"""A fitted posterior, as one of laplace-torch's objects."""

import torch
from laplace import DiagSubnetLaplace, FullSubnetLaplace, likelihoods
from torch import Tensor

from ..data.reading import make_batch
from ..errors import SubnetlapError
from ..jacobians.differentiator import Differentiator
from ..laplace import Laplace, fitted_of
from ..likelihoods.registry import name_of
from ..model.output_reader import OutputReader
from ..posterior.state import FitState
from ..support.devices import convert_like
from ..types import Inputs
from .backends import SubnetEF, SubnetGGN
from .conventions import indices_of


def to_laplace_torch(
    laplace: Laplace, x: Inputs | None = None
) -> FullSubnetLaplace | DiagSubnetLaplace:
    """A fitted `FullSubnetLaplace` with the same output covariances and evidence, on our backend.

    It shares the model and has the model's dtype. A `"diag"` posterior gives a `DiagSubnetLaplace`.
    One that was loaded and has seen no input since needs an input `x`, to show the outputs' shape.

    >>> model, x, y = nn.Linear(4, 3), torch.randn(50, 4), torch.randint(3, (50,))
    >>> laplace = sl.fit(model, [(x, y)], "classification", subnet=10)
    >>> sl.laplace_torch.to_laplace_torch(laplace).posterior_precision.shape
    torch.Size([10, 10])
    """
    if not isinstance(laplace, Laplace):
        raise SubnetlapError(f"Pass what subnetlap.fit returned, not {type(laplace).__name__}.")
    fitted = fitted_of(laplace)
    state = fitted.state
    model = fitted.differentiator.model
    with torch.inference_mode(False):
        fitted.require_fresh()
        if state.output != OutputReader() or state.likelihood.format_version > 1:
            raise _refusal("it has no output=, several heads, pairs, or noise for each example")
        if state.shift is not None:
            raise _refusal("its mean has moved, and theirs is always the model's own weights")
        if state.no_evidence:
            raise _refusal(f"it would be given a wrong evidence, as {state.no_evidence}")
        shape = _output_shape(fitted.differentiator, x)
        like = next(model.parameters())
        if like.dtype not in (torch.float32, torch.float64):
            raise _refusal(f"it would factorise the posterior in the model's {like.dtype}")
        likelihood = _likelihood(state, shape, like)
        # A noise per output is part of its likelihood, and so of its curvature and its loss.
        built_in = state.noise if "sigma_noise" in likelihood.hyperparameters() else 1.0
        diagonal = state.curvature.independent_values()
        options = {"memory_limit": fitted.differentiator.memory_limit}
        if state.spec.kind == "mc":
            options |= {"stochastic": True, "num_samples": state.spec.mc_samples}
        counterpart = FullSubnetLaplace if diagonal is None else DiagSubnetLaplace
        result = counterpart(
            model,
            likelihood,
            indices_of(model, state.subnet),
            sigma_noise=state.noise / built_in,
            temperature=state.temperature,
            backend=SubnetEF if state.spec.kind == "ef" else SubnetGGN,
            backend_kwargs=options,
        )
        # Its formulas take a prior for each of the S weights, but its setters refuse that length.
        precision = state.prior.precision.tensor().reshape(-1)
        result._prior_precision = convert_like(precision, like).clone()
        result._prior_mean = convert_like(state.prior.mean.tensor().reshape(-1), like).clone()
        curvature = state.curvature.dense() if diagonal is None else diagonal
        result.H = convert_like(curvature / built_in**state.spec.noise_power, like)
        result.mean = torch.cat([weight.detach().flatten() for weight in result.params])
    totals = state.totals
    if state.likelihood.noise.is_free:
        result.loss = like.new_tensor(totals.squares / (2 * built_in**2))
    else:
        result.loss = like.new_tensor(-totals.log_likelihood)
    result.n_data = totals.examples
    result.n_outputs = shape[-1]
    result.n_obs = totals.outputs // shape[-1]
    return result


def _output_shape(differentiator: Differentiator, x: Inputs | None) -> tuple[int, ...]:
    if x is not None:
        with differentiator.open() as session:
            session.profile(make_batch(x))
    if not differentiator.findings.profiles:
        raise SubnetlapError(
            "A loaded posterior does not know its outputs' shape; pass an input, as in "
            "to_laplace_torch(laplace, x)."
        )
    positional = []
    for (tree, _), profile in differentiator.findings.profiles.items():
        _, keywords = tree.unflatten([None] * tree.num_leaves)
        if not keywords:
            positional.append(profile)
    if not positional:
        raise _refusal(
            "the model takes keywords, and laplace-torch passes a mapping as one argument. Fit on "
            "a wrapper whose forward(data) unpacks it, with (data,) as the inputs"
        )
    shape = tuple(positional[0].outputs.shape[1:])
    if not shape:
        raise _refusal("it needs outputs shaped (batch, 1), and the model gives (batch,)")
    return shape


def _likelihood(state: FitState, shape: tuple[int, ...], like: Tensor) -> likelihoods.Likelihood:
    """laplace-torch's counterpart, from the name and the options that a file would hold."""
    name = name_of(state.likelihood)
    if name == "heteroscedastic":
        raise _refusal(
            "its heteroscedastic model returns variances where ours returns their logarithms, and "
            "it leaves them out of the curvature"
        )
    if name not in ("classification", "bernoulli", "regression"):
        raise _refusal("it has no counterpart of a user's own likelihood")
    options = state.likelihood.options()

    def optional(key: str) -> Tensor | None:
        return None if options[key] is None else like.new_tensor(options[key])

    if name == "classification":
        if state.spec.class_dim != len(shape):
            raise _refusal(f"it needs the classes last, not on axis {state.spec.class_dim}")
        return likelihoods.CategoricalLikelihood(optional("weight"), options["ignore_index"])
    if name == "bernoulli":
        return likelihoods.BernoulliLikelihood(pos_weight=optional("pos_weight"))
    noise = state.likelihood.noise.std
    if not noise.ndim:
        return likelihoods.GaussianLikelihood()
    if noise.numel() != noise.shape[-1]:
        raise _refusal("its noise can differ along the outputs' last axis only")
    return likelihoods.GaussianLikelihood(sigma_noise=convert_like(noise.flatten(), like))


def _refusal(reason: str) -> SubnetlapError:
    return SubnetlapError(f"This posterior cannot be exported to laplace-torch: {reason}.")
