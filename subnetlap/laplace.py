"""`Laplace`, the posterior as a user sees it. Each method checks its arguments for `fitted/`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Literal

import torch
from torch import Tensor, nn

from . import calibration
from .adaptation.report import ShiftReport
from .attribution.products import penalty
from .errors import SubnetlapError, check_choice, check_count, check_positive
from .evaluation import Report
from .fitted import cheaper
from .fitted.base import Fitted, number_or_tensor
from .fitted.description import describe, describe_in_html
from .fitting.known_noise import in_order_of_targets
from .jacobians.planning.plan import Plan
from .monitoring import Monitor
from .posterior.state import FitState
from .prediction.calibration import Calibration
from .prediction.predictor import LINKS, SAMPLED_LINKS, Wanted
from .prediction.result import Prediction
from .prediction.sampled import Sampling
from .serving import Promises, to_module
from .storage import checkpoint
from .subnet import Subnet
from .support.devices import CPU
from .support.forecast import forecasting
from .support.randomness import Seed, resolve_seed
from .support.ranks import Ranks
from .tuning import DEFAULT_BOUNDS, Options
from .types import Data, FilePath, Inputs, Numbers, PriorValues

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


@dataclass(frozen=True, eq=False, repr=False)
class Laplace:
    """An immutable posterior over a subnet of a model. Make one with `fit` or `load`.

    The examples of its methods go on from this one:

    >>> model, x, y = nn.Linear(4, 3), torch.randn(50, 4), torch.randint(3, (50,))
    >>> laplace = sl.fit(model, [(x, y)], "classification", subnet=10)
    >>> laplace
    Laplace(classification, 10 weights, 50 examples, full ggn, prior_precision=1)
    """

    _as_made: Fitted

    @property
    def subnet(self) -> Subnet:
        """The weights that the posterior is over."""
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
        return self._fitted.differentiator.plan

    @property
    def prior_precision(self) -> float | Tensor:
        """A number, or (S,) float64 on the CPU."""
        return number_or_tensor(self._state.prior.precision.tensor())

    @property
    def noise_std(self) -> float | Tensor:
        """A number, or float64 on the CPU with one for each output."""
        return self._fitted.noise_std()

    @property
    def shift(self) -> ShiftReport | None:
        """What `adapt` found and did, if it made this posterior."""
        adapted = self._as_made.calibration
        if isinstance(adapted, Calibration) and adapted.adaptation is not None:
            return adapted.adaptation.report
        return None

    def precision(self) -> Tensor:
        """The dense posterior precision Ω, (S, S) in float64.

        >>> laplace.precision().shape
        torch.Size([10, 10])
        """
        with torch.inference_mode(False):
            return self._state.covariance.precision()

    def precision_times(self, v: Numbers) -> Tensor:
        """Ω v for vectors (..., S), with no dense matrix. It has v's form, and is differentiable.

        >>> v = torch.randn(2, 10, dtype=torch.float64)
        >>> torch.allclose(laplace.precision_times(v), v @ laplace.precision())
        True
        """
        with forecasting("precision_times", cheaper.products):
            return self._as_made.times(v, inverse=False)

    def covariance_times(self, v: Numbers) -> Tensor:
        """Ω⁻¹ v for vectors (..., S), in the same way as `precision_times`.

        >>> laplace.covariance_times(torch.eye(10)).shape
        torch.Size([10, 10])
        """
        with forecasting("covariance_times", cheaper.products):
            return self._as_made.times(v, inverse=True)

    def penalty(self, model: nn.Module) -> Tensor:
        """½ (θ − μ)ᵀ Ω (θ − μ), a scalar that is differentiable in the model's present weights θ.

        Add it to a new task's summed NLL, to keep what the fit's data taught. The model may be the
        fitted one after more training, or a copy, and may have gained other parameters.

        >>> laplace.penalty(model).item()
        0.0
        """
        return penalty(self._as_made.state, model)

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
        check_choice("link", link, LINKS)
        samples = _check_samples(samples)
        if top_k is not None:
            top_k = check_count("top_k", top_k)
        if sum([top_k is not None, bool(joint), link in SAMPLED_LINKS]) > 1:
            raise SubnetlapError(f"Use only one of top_k, joint and the links {SAMPLED_LINKS}.")
        wanted = Wanted(
            link=link,
            samples=samples,
            seed=resolve_seed(seed),
            top_k=top_k,
            covariance=covariance,
            joint=joint,
        )
        is_calibrated = self._fitted.calibration is not None
        advice = partial(cheaper.predict, self._state, wanted, is_calibrated=is_calibrated)
        with forecasting("predict", advice):
            return self._fitted.predict(x, wanted, differentiable)

    def compare(
        self, first: Inputs | Data, second: Inputs | None = None, link: str = "auto"
    ) -> Prediction:
        """For `"preference"`: two inputs, or batches of pairs, as a choice between two classes.

        `probs[:, 0]` is the chance that the first is preferred, and `mean` holds both rewards.

        >>> rewards = sl.fit(nn.Linear(4, 1), [((x, -x), y % 2)], "preference")
        >>> rewards.compare(x[:5], x[5:10]).probs.shape
        torch.Size([5, 2])
        """
        check_choice("link", link, LINKS)
        with forecasting("compare", partial(cheaper.scoring, self._state)):
            return self._fitted.compare(first, second, Wanted(link=link, covariance=None))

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
        wanted = Wanted(samples=_check_samples(samples))
        with forecasting("predict_generated", partial(cheaper.sample, self._state)):
            return self._fitted.predict_generated(generated, prompt, wanted)

    def sample(self, n: int, seed: Seed = None) -> Tensor:
        """(n, S) draws of the subnet's weights. Without a seed, each call gives new ones.

        >>> laplace.sample(100, seed=0).shape
        torch.Size([100, 10])
        """
        with forecasting("sample", partial(cheaper.sample, self._state)):
            return self._fitted.sample_weights(check_count("n", n), seed)

    def sample_outputs(
        self,
        x: Inputs | Data,
        n: int,
        *,
        linearised: bool = True,
        seed: Seed = None,
        differentiable: bool = False,
    ) -> Tensor:
        """(n, *f.shape): each draw is one function, so it is consistent across the examples.

        `differentiable` keeps the graph from `x`, beyond any memory limit. An integer `seed` gives
        the same functions at any `x`, so a draw can be optimised.

        >>> laplace.sample_outputs(x[:5], 100, seed=0).shape
        torch.Size([100, 5, 3])
        """
        how = replace(_sampling(n, linearised, seed), differentiable=bool(differentiable))
        with forecasting("sample_outputs", partial(cheaper.sample, self._state)):
            return self._fitted.sample_functions(x, how)

    def sample_targets(
        self, x: Inputs | Data, n: int, *, linearised: bool = True, seed: Seed = None
    ) -> Tensor:
        """(n, examples, ...): a label, or a value with noise, for each of `sample_outputs`.

        >>> laplace.sample_targets(x[:5], 100, seed=0).shape
        torch.Size([100, 5])
        """
        how = _sampling(n, linearised, seed)
        how = replace(how, targets_seed=how.weights_seed + 1)
        with forecasting("sample_targets", partial(cheaper.sample, self._state)):
            return self._fitted.sample_functions(x, how)

    def influence(self, data: Data, queries: Data | None = None) -> Tensor:
        """(queries, examples): g_qᵀ Ω⁻¹ g_i, for g the gradient of a labelled example's NLL.

        To first order, a query's NLL rises by that much if the example is left out, so a positive
        score says that it helped. Without `queries` the result is (examples,), each one's score on
        itself, which is high for wrong labels. Only the subnet's weights take part.

        - Both kinds of data are read once, and need not be the fit's. Results follow their order,
          so a loader that shuffles gets a warning. To explain a prediction, label the query with
          it.
        - The NLL is the fit's, with its noise and class weights, summed over positions and heads.
          No calibrated link applies. After a fit with a noise for each example, pass that again.
        - Of a graph, `data` gives the nodes of `train_mask`, and `queries` those of `test_mask`.
        - The examples take one more pass for each quarter of `memory_limit` that the queries'
          gradients fill, and may wait in a temporary file.

        >>> laplace.influence([(x, y)], queries=[(x[:5], y[:5])]).shape
        torch.Size([5, 50])
        >>> suspects = laplace.influence([(x, y)]).topk(3).indices
        """
        with forecasting("influence", partial(cheaper.attribution, self._state)):
            return self._fitted.influence(data, queries)

    def leave_one_out(self, data: Data) -> Prediction:
        """Predict each of the fit's own labelled examples as if it had been left out.

        That takes a Newton step from the weights, which count as the posterior's mode, and is exact
        for linear regression. It needs the structure `"full"` or `"gram"`. Weights outside the
        subnet still know the example, and no calibration applies.

        Refused are `"mc"`, `"ef"` and `clip`; several heads; a moved mean, except for regression;
        examples that the fit did not see with these targets and this noise; and a leverage within
        rounding of 1, which calls for a stronger prior or float64.

        All positions of an example leave together. Intervals take the typical noise, as in
        `predict`. For examples that `update` added without `move_mean`, use `predict`.

        >>> laplace.leave_one_out([(x, y)]).probs.shape
        torch.Size([50, 3])
        """
        advice = partial(cheaper.attribution, self._state, needs_exact=True)
        with forecasting("leave_one_out", advice):
            return self._fitted.leave_one_out(data)

    def choose(self, pool: Inputs | Data, n: int, targets: Inputs | Data | None = None) -> Tensor:
        """(n,) distinct indices of the pool to label next, best first, on the CPU.

        Each pick is the input whose label would remove the most variance from the targets, given
        the picks before it. For classes, a target counts by how close it is to a boundary. A large
        pool is first cut to a shortlist, so the cost is that of a few predictions of it.

        - The shortlist is a seeded draw of max(512, 5n) inputs, which favours the uncertain ones,
          with at most 1,024 targets. The default `memory_limit` holds 3,344, divided by an
          example's outputs or positions, up to 8. For n over half of that, the picks come from
          searches that do not see each other: raise the limit, or `update` with each batch.
        - More than 8 outputs or positions are summed into 8, with random signs. Padding, class
          weights and a calibrated link play no part.
        - Preferences take batches of pairs, and a graph offers all its rows. Several heads, your
          own likelihood, a real vocabulary and a pool that shuffles are refused.

        Args:
            pool: inputs, as for `predict`. They are numbered through all their batches.
            targets: the inputs whose predictions matter; by default, the pool.

        >>> pool = torch.randn(200, *x.shape[1:])
        >>> laplace.choose(pool, 5).shape, laplace.choose(pool, 3, targets=x[:10]).shape
        (torch.Size([5]), torch.Size([3]))
        """
        count = check_count("n", n)
        with forecasting("choose", partial(cheaper.choose, self._state)):
            return self._fitted.choose(pool, count, targets)

    def tune(
        self,
        data: Data | None = None,
        *,
        separately: bool = False,
        noise: bool = True,
        bounds: tuple[float, float] = DEFAULT_BOUNDS,
    ) -> "Laplace":
        """A new posterior with the best prior precision and, for regression, `noise`.

        Best means the highest evidence, or the lowest NLL on `data`, which is read once. A prior or
        noise with several values keeps its proportions; `bounds` then apply to its largest.

        `separately` gives each pattern of the prior's mapping, or else each layer, its own
        precision within `bounds`, and each output its own noise. That is never worse.

        An output is an entry of `noise_std` where that has several, or else of the last axis of
        outputs with one or two axes. Patterns outlive `tune`, `update` and the file.

        >>> bool(laplace.tune().log_evidence() >= laplace.log_evidence())
        True
        >>> laplace.tune(separately=True).log_evidence().shape
        torch.Size([])
        """
        options = Options.checked(bounds=bounds, separately=separately, noise=noise)
        with forecasting("tune", partial(cheaper.tune, self._state, has_data=data is not None)):
            return self._after_reading(lambda fitted: fitted.tune(data, options))

    def calibrate(
        self,
        data: Data,
        *,
        shifted: Data | None = None,
        tolerance: float | None = None,
        bias: bool = False,
    ) -> "Laplace":
        """A new posterior that is as sure as `data` allows, and less sure of unfamiliar inputs.

        It sets the prior's level, a scale for the logits or the noise, and how far novelty widens
        a prediction. `mean` stays the network's, and without `bias` so does the likeliest class.
        `tune`, `replace` and `update` drop the calibration, so call them first.

        Args:
            data: labelled examples that the network was not trained on, best a few hundred or
                more. They are read once, and a third is held back for the guarantees.
            shifted: labelled examples like those expected in use. The NLL is then minimised on
                both kinds alike, and `tolerance` binds only if it is given.
            tolerance: the NLL on `data`, in nats for each position, that may be given up for
                caution elsewhere. By default 0.008 for classes, and for real targets 0.05 each
                for the prior and the widening, if the variance calls for them.
            bias: whether to fit a bias for each class too, which undoes training with class
                weights or on resampled data. `data` must have the class shares expected in use.

        >>> calibrated = laplace.calibrate([(torch.randn(90, 4), torch.randint(3, (90,)))])
        >>> familiar, strange = calibrated.predict(torch.stack([x[0], 100 * x[0]])).novelty
        >>> bool(strange > familiar)
        True
        """
        options = calibration.Options(tolerance, bias)
        with forecasting("calibrate", partial(cheaper.scoring, self._state)):
            return self._after_reading(lambda fitted: fitted.calibrate(data, shifted, options))

    def evaluate(self, data: Data, *, unfamiliar: Inputs | Data | None = None) -> Report:
        """Did it help? Scores on labelled test data, beside temperature scaling and the network.

        Print the report, read its `scores` and paired `differences`, or call its `plot`. The data
        is read once. `unfamiliar` is inputs of another kind, to be told from those of `data`.

        >>> report = laplace.evaluate([(x, y)], unfamiliar=10 * torch.randn(20, 4))
        >>> list(report.scores["nll"])
        ['laplace', 'temperature', 'plain']
        >>> gap, standard_error = report.differences["nll"]["temperature"]
        """
        with forecasting("evaluate", partial(cheaper.scoring, self._state)):
            return self._fitted.evaluate(data, unfamiliar)

    def monitor(self, false_alarm_every: float = 10_000) -> Monitor:
        """A sequential test of whether requests are still like the calibration data.

        Its `update(answer)` takes each `Prediction` or served answer, and says whether the alarm
        has gone. With no shift, that takes at least `false_alarm_every` requests on average.

        >>> calibrated = laplace.calibrate([(torch.randn(60, 4), torch.randint(3, (60,)))])
        >>> monitor = calibrated.monitor()
        >>> monitor.update(calibrated.predict(torch.randn(50, 4)))
        False
        >>> monitor.update(calibrated.predict(10 * torch.randn(50, 4)))
        True
        """
        return self._fitted.monitor(false_alarm_every)

    def adapt(
        self,
        inputs: Inputs | Data,
        class_shares: Literal["same"] | Numbers | Mapping[int, float] | None = None,
    ) -> "Laplace":
        """A new posterior for data like these unlabelled inputs, from a calibrated classifier's.

        Its `shift` reports what changed, the network's likely accuracy, and what was corrected.
        The model and `mean` stay as they are, but the likeliest class may change. There are no
        sets or abstention, and p-values and a monitor compare with these inputs from now on.

        Args:
            inputs: a fair sample, best 400 or more, in any form of `predict`. It is read once.
            class_shares: `"same"` as in the calibration data, or one for each class; a shift of
                the inputs is then corrected, but **wrong shares do harm**. With None they are
                estimated, and corrected only as far as nothing else has changed.

        >>> calibrated = laplace.calibrate([(torch.randn(90, 4), torch.randint(3, (90,)))])
        >>> adapted = calibrated.adapt(torch.randn(400, 4) + 2, class_shares="same")
        >>> adapted.shift.p_value < 0.01
        True
        """
        with forecasting("adapt", partial(cheaper.scoring, self._state)):
            return self._after_reading(lambda fitted: fitted.adapt(inputs, class_shares))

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
        fitted = self._fitted
        model = fitted.differentiator.model
        if noise_std is not None:
            form = fitted.state.output.form
            noise_std = in_order_of_targets(noise_std, form, fitted.state.inputs.columns)
        with torch.inference_mode(False):
            prior = fitted.state.prior.changed(model, self.subnet, prior_precision, prior_mean)
            state = fitted.state if noise_std is None else fitted.state_with_noise(noise_std)
        if temperature is not None:
            state = replace(state, temperature=check_positive("temperature", temperature))
        return Laplace(fitted.with_state(replace(state, prior=prior)))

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
        ranks = Ranks(group, self._fitted.differentiator.model)
        with forecasting("update", partial(cheaper.update, self._state)):
            return self._after_reading(lambda fitted: fitted.update(data, bool(move_mean), ranks))

    def to_module(
        self,
        level: float | None = None,
        risk: float | None = None,
        *,
        by_class: bool = False,
        allow_empty: bool = True,
        backward: bool = True,
        example: Inputs | None = None,
    ) -> nn.Module:
        """A module that takes the model's inputs, and returns `predict`'s numbers in a dict.

        Its keys are `mean`, `variance`, `probs` or `total_variance`, and `novelty`; after
        `calibrate`, also `novelty_p_value` and any decisions. It runs its own copy of the model, in
        eval mode, and checks nothing again. For a last layer it is plain tensor code, which can be
        compiled and exported; its `exportable` says so.

        Args:
            level: adds `prediction_set`, or for real targets the conformal `low` and `high`.
            risk: adds `accepted`, at a confidence of 0.9.
            by_class, allow_empty: as for `Prediction.prediction_set`.
            backward: False asks for such code for any other posterior too, after `calibrate`. The
                link then reads no variance, so unless the fit was a classifier's default, its
                numbers are not `predict`'s.
            example: one input, for a model that refuses the made-up one which it is checked on.

        >>> predictor = laplace.to_module()
        >>> list(predictor(x[:5]))
        ['mean', 'variance', 'probs', 'novelty']
        """
        promises = Promises(level, risk, by_class, allow_empty)
        return to_module(self._fitted, promises, backward=backward, example=example)

    def to(self, device: torch.device | str | int) -> "Laplace":
        """This posterior on `device`, calibration and all. Move the model there first, yourself.

        >>> model = model.to("cpu")
        >>> laplace.to("cpu").predict(x).probs.device
        device(type='cpu')
        """
        return Laplace(self._fitted.to(device))

    def save(self, path: FilePath) -> None:
        """Write one safetensors file, without the model. If that fails, the old file stays.

        >>> laplace.save("posterior.safetensors")
        """
        checkpoint.write(path, self._state, self._fitted.calibration)

    def __repr__(self) -> str:
        return describe(self._state, self._fitted.calibration)

    def _repr_html_(self) -> str:
        return describe_in_html(self._state, self._fitted.calibration)

    def _after_reading(self, make: Callable[[Fitted], Fitted]) -> "Laplace":
        return Laplace(self._fitted.keeping_columns(make))

    @property
    def _fitted(self) -> Fitted:
        return self._as_made.current()

    @property
    def _state(self) -> FitState:
        return self._fitted.state


def fitted_of(laplace: Laplace) -> Fitted:
    """What a `Laplace` holds, for the package's own use."""
    return laplace._fitted


def _check_samples(samples: int | None) -> int | None:
    return None if samples is None else check_count("samples", samples, minimum=2)


def _sampling(n: int, linearised: bool, seed: Seed) -> Sampling:
    seed = resolve_seed(seed)
    return Sampling(count=check_count("n", n), linearised=linearised, weights_seed=seed)
