"""`Laplace`, the posterior as a user sees it. Each method hands its work to `inference` or
`predictive`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from .calibration import check_tolerance
from .calibration.routing import calibrate, evaluate
from .data.batches import Batch
from .data.streams import Stream
from .errors import (
    SubnetlapError,
    check_choice,
    check_count,
    check_positive,
    warn,
)
from .evaluation import Report
from .fitted.description import describe
from .fitted.staleness import require_fresh
from .fitting.updating import update
from .jacobians.differentiator import Differentiator, Session
from .jacobians.planning.plan import Plan
from .likelihoods.links.quadrature import Quadrature
from .posterior.state import FitState
from .prediction.calibration import Calibration
from .prediction.collect import Collector
from .prediction.drawn.collecting import collecting
from .prediction.exact import Linearised
from .prediction.generated import predict_generated
from .prediction.offsets import Offsets
from .prediction.result import Prediction
from .prediction.sampled import Sampler
from .serving import to_module
from .storage import checkpoint
from .storage.relocation import relocated
from .subnet import Subnet, parts_of
from .support.devices import CPU, at_least_float32
from .support.lock import locked
from .support.modes import own_modes
from .support.randomness import Seed, generator, resolve_seed
from .support.ranks import Ranks
from .tuning import common as tuning
from .tuning import separately as tuning_separately
from .types import Data, FilePath, Inputs, Numbers, PriorValues

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_SAMPLED_LINKS = ("sampled", "network")
_LINKS = ("auto", "sobol", "mc", "probit", "bridge", *_SAMPLED_LINKS)


@dataclass(frozen=True, eq=False, repr=False)
class Laplace:
    """An immutable posterior over a subnet of a model. Make one with `fit` or `load`.

    The examples of its methods go on from this one:

    >>> model, x, y = nn.Linear(4, 3), torch.randn(50, 4), torch.randint(3, (50,))
    >>> laplace = sl.fit(model, [(x, y)], "classification", subnet=10)
    >>> laplace
    Laplace(classification, 10 weights, 50 examples, full ggn, prior_precision=1)
    """

    _state: FitState
    _differentiator: Differentiator
    _progress: bool | None
    _calibration: Calibration | None = None
    _checks_model: bool = True  # False for a served module's own copy, which nothing changes

    def __post_init__(self) -> None:
        if self._calibration and self._calibration.state is not self._state:
            object.__setattr__(self, "_calibration", None)
            warn(
                "The new posterior is not calibrated, as the calibration held for the old one "
                "alone. Call calibrate on it again; until then it predicts as plain Laplace."
            )

    @property
    def subnet(self) -> Subnet:
        return self._state.subnet

    @property
    def structure(self) -> str:
        """`"full"`, `"gram"`, `"diag"` or `"kron"`."""
        return self._state.curvature.name

    @property
    def examples(self) -> int:
        """How many examples the curvature sums over."""
        return self._state.totals.examples

    @property
    def plan(self) -> Plan:
        """The engines of the latest pass over data; empty after `load` until there is one."""
        return self._differentiator.plan

    @property
    def prior_precision(self) -> float | Tensor:
        """A number, or (S,) float64 on the CPU."""
        return _plain(self._state.prior.precision.tensor())

    @property
    def noise_std(self) -> float | Tensor:
        """A number, or float64 on the CPU with one for each output."""
        return _plain(self._state.likelihood.noise.std)

    def precision(self) -> Tensor:
        """The dense posterior precision Ω, (S, S) in float64.

        >>> laplace.precision().shape
        torch.Size([10, 10])
        """
        with torch.inference_mode(False):
            return self._state.covariance.precision()

    def log_evidence(self) -> Tensor:
        """The Laplace estimate of log p(data), a float64 scalar.

        >>> float(laplace.log_evidence()) < 0
        True
        """
        self._state.require_evidence()
        with torch.inference_mode(False):
            return torch.tensor(self._state.log_evidence(), dtype=torch.float64, device=CPU)

    def predict(
        self,
        x: Inputs | Data,
        link: str = "auto",
        *,
        samples: int | None = None,
        seed: Seed = 0,
        top_k: int | None = None,
        covariance: bool | None = None,
        joint: bool = False,
        differentiable: bool = False,
    ) -> Prediction:
        """Predict for one input (a tensor, tuple or mapping), or for an iterable of batches.

        Args:
            link: `"sobol"` averages the softmax over fixed points; `"mc"` over `samples` random
                ones. `"probit"` and `"bridge"` are the classic formulas. `"sampled"` and
                `"network"` push `samples` weights through the linearised and the real network.
                `"auto"` is `"sobol"`, or after `calibrate` the calibrated link.
                Over a real vocabulary it estimates from a few draws; `samples` takes more.
            top_k: speak only of the k likeliest classes. Variances stay exact, except as `"auto"`
                estimates them for a large `"next_token"` model.
            covariance: keep `.covariance` always, never, or by default while it is small.
            joint: also give `.joint_covariance`, between all outputs of all examples.
            differentiable: keep the graph from `x` to the results, beyond any memory limit.

        >>> laplace.predict(x[:5]).covariance.shape
        torch.Size([5, 3, 3])
        """
        check_choice("link", link, _LINKS)
        samples = None if samples is None else check_count("samples", samples, minimum=2)
        top_k = None if top_k is None else check_count("top_k", top_k)
        if (top_k and joint) or (link in _SAMPLED_LINKS and (top_k or joint)):
            raise SubnetlapError(f"Use only one of top_k, joint and the links {_SAMPLED_LINKS}.")
        guarantees = self._calibration.guarantees if self._calibration else None
        with self._session(differentiable) as session:
            groups = self._inputs(x, "Predict", differentiable)
            groups, collector = collecting(self._state, session, groups, covariance)
            if link in _SAMPLED_LINKS:
                sampler = self._sampler(session, samples or 100, seed, link == "sampled")
                return Prediction(sampler.predict(groups, collector), guarantees, False)
            calibration, auto = self._calibration, link == "auto"
            how = Quadrature(session.dtype, "sobol" if auto else link, samples, resolve_seed(seed))
            reader = Linearised(
                session, self._state, how, collector, top_k, joint, calibration, adjusts=auto
            )
            return Prediction(reader.predict(groups), guarantees, auto)

    def compare(
        self, first: Inputs | Data, second: Inputs | None = None, link: str = "auto"
    ) -> Prediction:
        """For `"preference"`: two inputs, or batches of pairs, as a choice between two classes.

        `probs[:, 0]` is the chance that the first is preferred, and `mean` holds both rewards.

        >>> rewards = sl.fit(nn.Linear(4, 1), [((x, -x), y % 2)], "preference")
        >>> rewards.compare(x[:5], x[5:10]).probs.shape
        torch.Size([5, 2])
        """
        raise SubnetlapError('compare needs the likelihood "preference"; use predict.')

    def predict_generated(
        self, generated: Inputs, prompt: Inputs, *, samples: int | None = None
    ) -> Prediction:
        """How sure a `"next_token"` posterior is of each token that the model has generated.

        `generated` is what `model.generate` returned, and `prompt` the tokens or mapping that it
        got. Every tensor is (sequences, new tokens), with NaN after a sequence's end. `classes`
        holds the tokens, and `probs`, `mean` and `variance` speak of those.

        >>> lm = nn.Sequential(nn.Embedding(12, 4), nn.Linear(4, 12))
        >>> text = torch.randint(12, (5, 7))
        >>> sl.fit(lm, [text], "next_token").predict_generated(text, text[:, :4]).probs.shape
        torch.Size([5, 3])
        """
        samples = None if samples is None else check_count("samples", samples, minimum=2)
        with self._session() as session:
            read = partial(self._inputs, task="Predict")
            state, calibration = self._state, self._calibration
            return predict_generated(state, calibration, session, read, generated, prompt, samples)

    def sample(self, n: int, seed: Seed = None) -> Tensor:
        """(n, S) draws of the subnet's weights. Without a seed, each call gives new ones.

        >>> laplace.sample(100, seed=0).shape
        torch.Size([100, 10])
        """
        weight = list(self._differentiator.model.parameters())[parts_of(self.subnet)[0].position]
        with torch.inference_mode(False):
            offsets = self._offsets(n, seed, at_least_float32(weight.dtype)).whole
            return offsets.add_(self._state.mean.to(offsets.device)).to(weight.device)

    def sample_outputs(
        self, x: Inputs | Data, n: int, *, linearised: bool = True, seed: Seed = None
    ) -> Tensor:
        """(n, *f.shape): each draw is one function, so it is consistent across the examples.

        >>> laplace.sample_outputs(x[:5], 100, seed=0).shape
        torch.Size([100, 5, 3])
        """
        return self._draw(x, n, linearised, seed, targets=False)

    def sample_targets(
        self, x: Inputs | Data, n: int, *, linearised: bool = True, seed: Seed = None
    ) -> Tensor:
        """(n, examples, ...): a label, or a value with noise, for each of `sample_outputs`.

        >>> laplace.sample_targets(x[:5], 100, seed=0).shape
        torch.Size([100, 5])
        """
        return self._draw(x, n, linearised, seed, targets=True)

    def tune(
        self,
        data: Data | None = None,
        *,
        separately: bool = False,
        noise: bool = True,
        bounds: tuple[float, float] = tuning.DEFAULT_BOUNDS,
    ) -> "Laplace":
        """A new posterior with the best prior precision and, for regression, `noise`.

        Best means the highest evidence, or the lowest NLL on `data`, which is read once. A prior or
        noise with several values keeps its proportions; `bounds` then apply to its largest.

        `separately` gives each pattern of the prior's mapping, or else each layer, its own
        precision within `bounds`, and each output its own noise. That is never worse.

        >>> bool(laplace.tune().log_evidence() >= laplace.log_evidence())
        True
        >>> laplace.tune(separately=True).log_evidence().shape
        torch.Size([])
        """
        state, bounds = self._state, tuning.check_bounds(bounds)
        tuner, tune_noise = (
            tuning_separately if separately else tuning,
            state.likelihood.noise.is_free,
        )
        if data is None:
            state.require_evidence()
            with own_modes():
                return replace(self, _state=tuner.by_evidence(state, bounds, noise and tune_noise))
        with self._session() as session:
            groups = self._stream(data).labelled("Tune")
            state = tuner.by_validation(state, session, groups, bounds, noise and tune_noise)
        return replace(self, _state=state)

    def calibrate(
        self, data: Data, *, shifted: Data | None = None, tolerance: float | None = None
    ) -> "Laplace":
        """A new posterior that is as sure as `data` allows, and less sure of unfamiliar inputs.

        It sets the prior's level, a scale for the logits or the noise, and how far novelty widens
        a prediction. `mean` and the likeliest class stay the network's. `tune`, `replace` and
        `update` drop the calibration, so call them first.

        Args:
            data: labelled examples that the network was not trained on, best a few hundred or
                more. They are read once, and a third is held back for the guarantees.
            shifted: labelled examples like those expected in use. The NLL is then minimised on
                both kinds alike, and `tolerance` binds only if it is given.
            tolerance: the NLL on `data`, in nats for each position, that may be given up for
                caution elsewhere. By default 0.008 for classes, and 0.05 for real targets.

        >>> calibrated = laplace.calibrate([(torch.randn(90, 4), torch.randint(3, (90,)))])
        >>> familiar, strange = calibrated.predict(torch.stack([x[0], 100 * x[0]])).novelty
        >>> bool(strange > familiar)
        True
        """
        tolerance = None if tolerance is None else check_tolerance(tolerance)
        with self._session() as session:
            groups = self._stream(data).labelled("Calibrate")
            others = None if shifted is None else self._stream(shifted).labelled("Calibrate")
            calibration = calibrate(self._state, session, groups, others, tolerance)
        return replace(self, _state=calibration.state, _calibration=calibration)

    def evaluate(self, data: Data, *, unfamiliar: Inputs | Data | None = None) -> Report:
        """Did it help? Scores on labelled test data, beside temperature scaling and the network.

        Print the report, read its `scores` and paired `differences`, or call its `plot`. The data
        is read once. `unfamiliar` is inputs of another kind, to be told from those of `data`.

        >>> report = laplace.evaluate([(x, y)], unfamiliar=10 * torch.randn(20, 4))
        >>> list(report.scores["nll"])
        ['laplace', 'temperature', 'plain']
        >>> gap, standard_error = report.differences["nll"]["temperature"]
        """
        with self._session() as session:
            groups = self._stream(data).labelled("Evaluate")
            others = None if unfamiliar is None else self._inputs(unfamiliar, "Evaluate")
            return evaluate(self._state, self._calibration, session, groups, others)

    def replace(
        self,
        *,
        prior_precision: PriorValues | None = None,
        prior_mean: PriorValues | None = None,
        noise_std: Numbers | None = None,
        temperature: float | None = None,
    ) -> "Laplace":
        """A new posterior with some of these changed. No data is read.

        >>> laplace.replace(prior_precision=3.0).prior_precision
        3.0
        """
        state, model = self._state, self._differentiator.model
        with torch.inference_mode(False):
            prior = state.prior.changed(model, self.subnet, prior_precision, prior_mean)
        if noise_std is not None:
            state = state.with_likelihood(
                state.likelihood.with_noise(state.likelihood.noise.given_after_fit(noise_std))
            )
        if temperature is not None:
            state = replace(state, temperature=check_positive("temperature", temperature))
        return replace(self, _state=replace(state, prior=prior))

    def update(
        self, data: Inputs | Data, *, move_mean: bool = False, group: "ProcessGroup | None" = None
    ) -> "Laplace":
        """A new posterior that has also seen `data`. The model is left as it is.

        Args:
            data: labelled batches; or inputs alone, as for `predict`, which shrink the variance as
                any labels would. The result then has no evidence.
            move_mean: also take one Gauss-Newton step in the linearised model, with this posterior
                as the prior. Predictions are then centred on f + J · (the mean less the weights).

        >>> laplace.update([(x[:20], y[:20])]).examples, laplace.update(x[:5]).examples
        (70, 55)
        >>> moved = laplace.update([(x[:20], y[:20])], move_mean=True)
        >>> torch.equal(moved.predict(x).mean, model(x))
        False
        """
        ranks = Ranks(group, self._differentiator.model)

        def open_stream() -> Stream:
            self._require_fresh()
            return self._stream(data, ranks.real_examples(data))

        with own_modes():
            stream = ranks.together(open_stream)
            state = update(self._state, self._differentiator, stream, ranks, bool(move_mean))
        return replace(self, _state=state)

    def to_module(self, *, backward: bool = True, example: Inputs | None = None) -> nn.Module:
        """A module that takes the model's inputs, and returns `predict`'s numbers in a dict.

        Its keys are `mean`, `variance`, `probs` or `total_variance`, and `novelty`. It runs its own
        copy of the model, in eval mode, and checks nothing again. For a last layer it is plain
        tensor code, which can be compiled and exported; its `exportable` says so.

        Args:
            backward: False asks for such code for deeper Kronecker layers too, after `calibrate`.
                The numbers are then of a link and a novelty of its own, and not `predict`'s.
            example: one input, for a model that refuses the made-up one which it is checked on.

        >>> predictor = laplace.to_module()
        >>> list(predictor(x[:5]))
        ['mean', 'variance', 'probs', 'novelty']
        """
        return to_module(self, backward, example)

    def to(self, device: torch.device | str | int) -> "Laplace":
        """This posterior on `device`, calibration and all. Move the model there first, yourself.

        >>> model = model.to("cpu")
        >>> laplace.to("cpu").predict(x).probs.device
        device(type='cpu')
        """
        with torch.inference_mode(False), locked():
            differentiator = self._differentiator.anew()
            state, calibration = relocated(self._state, self._calibration, differentiator, device)
        return replace(self, _state=state, _differentiator=differentiator, _calibration=calibration)

    def save(self, path: FilePath) -> None:
        """Write one safetensors file, without the model. If that fails, the old file stays.

        >>> laplace.save("posterior.safetensors")
        """
        checkpoint.write(path, self._state, self._calibration)

    def __repr__(self) -> str:
        return describe(self._state, self._calibration)

    def _require_fresh(self) -> None:
        require_fresh(self._state, self._differentiator)

    @contextmanager
    def _session(self, differentiable: bool = False) -> Iterator[Session]:
        if self._checks_model:
            with torch.inference_mode(False):
                self._require_fresh()
        with self._differentiator.open(differentiable, self._state.shift) as session:
            if self._checks_model and self._state.output_probe is not None:
                self._state.output_probe.check(session.sandbox)
            yield session

    def _stream(self, data: Inputs | Data, stop_after: int | None = None) -> Stream:
        limit = self._differentiator.memory_limit
        call = replace(self._differentiator.call, arity=self._state.arity)
        call = self._state.likelihood.labels.configure(call)
        return call.stream(data, limit, self._progress, stop_after)

    def _inputs(self, x: Inputs | Data, task: str, keep_graph: bool = False) -> Iterator[Batch]:
        return self._stream(x).inputs(task, keep_graph)

    def _sampler(self, session: Session, n: int, seed: Seed, linearised: bool) -> Sampler:
        return Sampler(session, self._state, self._offsets(n, seed, session.dtype), linearised)

    def _offsets(self, n: int, seed: Seed, dtype: torch.dtype) -> Offsets:
        limit = self._differentiator.memory_limit
        return Offsets(self._state, check_count("n", n), seed, dtype, limit)

    def _draw(
        self, x: Inputs | Data, n: int, linearised: bool, seed: Seed, targets: bool
    ) -> Tensor:
        seed = resolve_seed(seed)
        with self._session() as session:
            groups = self._inputs(x, "Sample")
            collector = Collector(session.dtype, session.sandbox.device, False)
            target_seed = int(generator(seed + 1).integers(2**62)) if targets else None
            return self._sampler(session, n, seed, linearised).draw(groups, collector, target_seed)


def _plain(values: Tensor) -> float | Tensor:
    return float(values) if values.ndim == 0 else values.clone()
