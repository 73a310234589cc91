"""The two ways to a `Laplace`: `fit` and `load`."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, cast

import torch
from torch import nn

from .data.batches import Adapter
from .errors import check_choice, check_count, check_positive
from .fitted import cheaper, fitted_class
from .fitting.arguments import FitArguments
from .fitting.known_noise import with_noise
from .fitting.steps import run_fit
from .jacobians.planning.plan import check_engine
from .laplace import Laplace
from .likelihoods.registry import LikelihoodLike, resolve
from .model.calling import ModelCall
from .model.output_reader import OutputLike, OutputReader
from .model.roles import InputRoles
from .posterior.curvature import CURVATURES, CurvatureSpec
from .posterior.prior import check_prior_values
from .select.adapters import SubnetLike, as_selector
from .storage import checkpoint
from .structures.registry import STRUCTURES
from .subnet import parameter_shapes
from .support.forecast import forecasting
from .support.lock import locked
from .support.memory import DEFAULT_MEMORY_LIMIT, check_limit
from .support.modes import own_modes
from .support.randomness import Seed, resolve_seed
from .support.ranks import Ranks
from .types import Data, Engine, FilePath, Numbers, PriorValues

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def fit(
    model: nn.Module,
    data: Data,
    likelihood: LikelihoodLike,
    subnet: SubnetLike | None = None,
    *,
    output: OutputLike | None = None,
    structure: str = "auto",
    curvature: str = "auto",
    prior_precision: PriorValues = 1.0,
    prior_mean: PriorValues = 0.0,
    scale_prior: bool = False,
    noise_std: Numbers | str | Mapping[str, Numbers] = 1.0,
    temperature: float = 1.0,
    clip: float | None = None,
    mc_samples: int = 1,
    seed: Seed = 0,
    engine: Engine = "auto",
    class_dim: int | Sequence[int | None] | Mapping[str, int] | None = None,
    adapter: Adapter | None = None,
    memory_limit: int = DEFAULT_MEMORY_LIMIT,
    progress: bool | None = None,
    group: "ProcessGroup | None" = None,
) -> Laplace:
    """Fit a Gaussian posterior over a subnet of a trained model, in one pass over `data`.

    Args:
        data: a batch `(inputs, targets)`, a mapping with `labels` or a PyG graph; an iterable of
            batches; or a Dataset. Inputs and targets may be tensors, arrays or pandas' tables.
            Inputs alone will do, as `Laplace.update` takes them, but then there is no evidence.
        likelihood: `"classification"`, `"regression"`, `"bernoulli"`, `"heteroscedastic"`,
            `"preference"`, `"next_token"`, or an object from or like those in
            `subnetlap.likelihoods`. For several heads, a tuple or dict of those; targets and
            predictions then have that form too.
        subnet: a `Subnet`, indices, a selector, a laplace-torch mask, or a size for `Greedy`.
            Without one, a small model is taken whole, a larger classifier gets its last layer, and
            any other as many trainable layers as are affordable. Printing the result says which.
        output: what the likelihood speaks of, if that is not the model's result or its `.logits`:
            a key, an index, any function of the result, or `AnswerTokens`.
        structure: `"full"`, `"gram"` (the same posterior, in data space), `"diag"`, or `"kron"`
            for whole layers. With a subnet, `"auto"` takes the cheaper exact one.
        curvature: the exact `"ggn"`, its estimate `"mc"` from `mc_samples` random directions an
            example (drawn from `seed`), or the empirical Fisher `"ef"`. `"auto"` is `"ggn"`,
            except with no subnet and many outputs, and for `"next_token"` over a real vocabulary.
        prior_precision, prior_mean: a number, (S,) or (P,) values, a state dict, or a mapping from
            names or patterns to numbers. `scale_prior` multiplies the precision by S / P.
        noise_std: for `"regression"`, a number, one for each output, or one for each example;
            or `"per_example"` for batches `(inputs, targets, noise_std)`.
        temperature: divides the log-likelihood, and so the curvature.
        clip: bounds the norm of each example's rows, before a scalar noise and the temperature.
        engine: forces one engine on all tensors, which is an error where it would be wrong.
        class_dim: the outputs' class axis, where the shapes do not show it.
        adapter: turns each of your batches into `(inputs, targets)`, here and in later calls.
        memory_limit: bytes of working memory, beside the model and the posterior. By default 1 GiB,
            and on a GPU up to half of what is free.
        progress: show a bar always, never, or by default once a pass has taken two seconds.
        group: a `torch.distributed` process group whose ranks each hold a shard of the data.

    >>> model, x, y = nn.Linear(4, 3), torch.randn(50, 4), torch.randint(3, (50,))
    >>> laplace = sl.fit(model, [(x, y)], "classification", subnet=10)
    >>> laplace.predict(x[:5]).probs.shape
    torch.Size([5, 3])
    """
    ranks = Ranks(group, model)

    def check_arguments() -> FitArguments:
        parameter_shapes(model)
        check_choice("structure", structure, ("auto", *STRUCTURES))
        check_choice("curvature", curvature, ("auto", *CURVATURES))
        check_engine(engine)
        check_prior_values("prior_precision", prior_precision, model)
        check_prior_values("prior_mean", prior_mean, model)
        resolved = resolve(likelihood)
        call = resolved.labels.configure(ModelCall(model, adapter, output=OutputReader.of(output)))
        bound = None if clip is None else check_positive("clip", clip)
        draws = check_count("mc_samples", mc_samples)
        stream = call.stream(data, check_limit(memory_limit), progress, ranks.real_examples(data))
        resolved, stream = with_noise(resolved, noise_std, call, stream)
        kind = "ggn" if curvature == "auto" else curvature
        axis = cast("int | None", class_dim)  # a likelihood with heads takes the other forms apart
        return FitArguments(
            call=call,
            stream=stream,
            likelihood=likelihood,
            selector=None if subnet is None else as_selector(subnet),
            spec=CurvatureSpec(resolved, kind, axis, draws, resolve_seed(seed), bound),
            curvature=curvature,
            structure=structure,
            engine=engine,
            prior_precision=prior_precision,
            prior_mean=prior_mean,
            scale_prior=scale_prior,
            temperature=check_positive("temperature", temperature),
        )

    advice = partial(cheaper.fit, chose_subnet=subnet is not None, curvature=curvature)
    with own_modes(), forecasting("fit", advice):
        state, differentiator = run_fit(ranks.together(check_arguments), ranks)
    return Laplace(fitted_class(state)(state, differentiator, progress))


def load(
    path: FilePath,
    model: nn.Module,
    *,
    likelihood: LikelihoodLike | None = None,
    output: OutputLike | None = None,
    engine: Engine = "auto",
    adapter: Adapter | None = None,
    memory_limit: int = DEFAULT_MEMORY_LIMIT,
    progress: bool | None = None,
) -> Laplace:
    """Open a saved posterior for the model that it was fitted on, on that model's device.

    A file holds no code, so a likelihood of your own, and a function that was the fit's `output`,
    must be passed again. A function that gives other values is refused.

    >>> model, x, y = nn.Linear(4, 3), torch.randn(50, 4), torch.randint(3, (50,))
    >>> laplace = sl.fit(model, [(x, y)], "classification", subnet=10)
    >>> laplace.save("posterior.safetensors")
    >>> sl.load("posterior.safetensors", model).examples
    50
    """
    with torch.inference_mode(False), locked():
        state, calibration = checkpoint.read(path, model, likelihood, OutputReader.of(output))
    call = ModelCall(model, adapter, roles=InputRoles(state.inputs), output=state.output)
    differentiator = state.differentiator(call, engine, memory_limit)
    return Laplace(fitted_class(state)(state, differentiator, progress, calibration))
