"""What every fitted posterior can do, whatever its outputs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils.data import DataLoader, RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from .. import tuning
from ..attribution import influence, products
from ..attribution.leave_one_out import leave_one_out, require_exact_curvature
from ..calibration import Options as CalibrationOptions
from ..data.batches import Batch
from ..data.graphs import Split
from ..data.padding import MASK
from ..data.replay import ReplayedStream
from ..data.streams import Stream
from ..errors import CheckpointError, SubnetlapError, warn
from ..fitting.updating import update
from ..jacobians.differentiator import Differentiator, Session
from ..likelihoods.saved import given_on_loading
from ..model.adapters import warn_of_other_adapters
from ..model.changes import changes_unread, require_unchanged
from ..model.columns import Orders
from ..model.fingerprint import architecture_of_model
from ..model.roles import InputRoles
from ..model.signature import signature_of
from ..monitoring import Monitor
from ..posterior.state import FitState
from ..prediction.offsets import Offsets
from ..prediction.predictor import Wanted
from ..prediction.result import Prediction
from ..prediction.sampled import Sampling
from ..prediction.views import AnyCalibration, ViewCalibrations
from ..storage import checkpoint
from ..storage.relocation import relocated
from ..subnet import parts_of
from ..support.devices import at_least_float32, float64_device
from ..support.lock import locked
from ..support.modes import own_modes
from ..support.randomness import Seed
from ..support.ranks import Ranks
from ..types import Data, Inputs, Numbers

# A result for one output, or with several heads, a tuple or dict of those.
PerHead = Any
# A view reads what the whole posterior has read from the user.
Source = Inputs | Data | ReplayedStream

_RANDOM_SAMPLERS = RandomSampler, SubsetRandomSampler, WeightedRandomSampler


@dataclass(frozen=True, eq=False)
class Fitted(ABC):
    """A posterior with its model. `Laplace` checks a user's arguments, and calls a method here."""

    state: FitState
    differentiator: Differentiator
    progress: bool | None
    calibration: AnyCalibration | None = None
    # False where another has just checked the model, and for a served module's own copy.
    checks_model: bool = True
    columns: Orders | None = None  # the state's and those seen since, during `keeping_columns`

    @abstractmethod
    def predict(self, x: Inputs | Data, wanted: Wanted, differentiable: bool = False) -> PerHead:
        """A `Prediction` for these inputs."""

    @abstractmethod
    def sample_functions(self, x: Inputs | Data, how: Sampling) -> PerHead:
        """(samples, examples, ...): the outputs of sampled functions, or a target for each."""

    @abstractmethod
    def calibrate(self, data: Data, shifted: Data | None, options: CalibrationOptions) -> Self:
        """The posterior with the prior and the calibration that the validation `data` allows."""

    @abstractmethod
    def evaluate(self, data: Data, unfamiliar: Inputs | Data | None) -> PerHead:
        """A `Report` of the scores on test `data`."""

    def adapt(self, inputs: Inputs | Data, class_shares: object) -> Self:
        """The posterior with a calibration for data like these unlabelled inputs."""
        raise SubnetlapError(
            "adapt is for a classifier with one output, and not for several heads or preferences. "
            "Fit one head alone with output=, or label some of the new data and calibrate on it."
        )

    def compare(self, first: Inputs | Data, second: Inputs | None, wanted: Wanted) -> Prediction:
        """Predict which of two inputs is preferred."""
        raise SubnetlapError('compare needs the likelihood "preference"; use predict.')

    def predict_generated(self, generated: Inputs, prompt: Inputs, wanted: Wanted) -> Prediction:
        """Predict each token that the model has generated."""
        raise SubnetlapError('predict_generated needs a fit with the likelihood "next_token".')

    def choose(self, pool: Inputs | Data, count: int, targets: Inputs | Data | None) -> Tensor:
        """(count,) distinct indices of the pool, to label next."""
        raise SubnetlapError(
            "choose cannot weigh one head's variance against another's. Fit the head that "
            "matters alone, with output= naming it, and choose with that posterior."
        )

    def sample_weights(self, count: int, seed: Seed) -> Tensor:
        """(count, S) draws of the subnet's weights, on their device."""
        first = parts_of(self.state.subnet)[0]
        weight = list(self.differentiator.model.parameters())[first.position]
        dtype = at_least_float32(weight.dtype)
        limit = self.differentiator.memory_limit
        with torch.inference_mode(False):
            offsets = Offsets(self.state.covariance, count, seed, dtype, limit).whole
            return offsets.add_(self.state.mean.to(offsets.device)).to(weight.device)

    def times(self, v: Numbers, *, inverse: bool) -> Tensor:
        """The precision or its `inverse` times vectors (..., S). The model may have changed."""
        return products.times(self.state, v, self.differentiator.memory_limit, inverse=inverse)

    def influence(self, data: Data, queries: Data | None) -> Tensor:
        """(queries, examples), or without queries (examples,): each one's influence on itself."""
        with self.session() as session:
            groups = self._in_order(data, influence.CAPTION, Split.TRAINING)
            if queries is None:
                return influence.on_itself(session, self.state, groups)
            query_groups = self._in_order(queries, "Queries", Split.TEST)
            return influence.pairwise(session, self.state, groups, query_groups, self.progress)

    def leave_one_out(self, data: Data) -> Prediction:
        """Predict each of the fit's examples under the posterior without it."""
        require_exact_curvature(self.state)
        with self.session() as session:
            groups = self._in_order(data, "Leave out", Split.TRAINING)
            return leave_one_out(session, self.state, groups)

    def _in_order(self, data: Data, caption: str, split: Split) -> Iterator[Batch]:
        """The labelled groups of data whose examples the user will look up by their numbers."""
        if shuffles(data):
            warn(
                "This loader shuffles, and the results are in the order in which it was read, so "
                "they cannot be matched to your examples. Pass its dataset, or shuffle=False."
            )
        return self.labelled(data, caption, split)

    def monitor(self, false_alarm_every: float) -> Monitor:
        """A monitor for the answers of any view, with or without a backward pass."""
        calibration = self.calibration
        views = calibration.each if isinstance(calibration, ViewCalibrations) else [calibration]
        links = [link for view in views if view for link in (view, view.forward_only) if link]
        candidates = [link.guarantees for link in links if link.guarantees is not None]
        if not candidates:
            raise SubnetlapError(
                "A monitor compares requests with the calibration data; call "
                "laplace = laplace.calibrate(validation) first."
            )
        names = [parameter.name for parameter in signature_of(self.differentiator.model).named]
        return Monitor(candidates, false_alarm_every, takes_mask=MASK in names)

    # New posteriors

    def tune(self, data: Data | None, options: tuning.Options) -> Self:
        """The posterior of the highest evidence, or of the lowest NLL on `data`."""
        if data is None:
            with own_modes():
                return self.with_state(tuning.by_evidence(self.state, options))
        read = partial(self._tuning_pass, data)
        return self.with_state(tuning.by_validation(self.state, read, options))

    @contextmanager
    def _tuning_pass(
        self, data: Data, head: int | None
    ) -> Iterator[tuple[Session, Iterator[Batch]]]:
        with self.session() as session:
            yield session, self.labelled(data, "Tune", Split.VALIDATION)

    def update(self, data: Inputs | Data, move_mean: bool, ranks: Ranks) -> Self:
        """The posterior that has also seen `data`."""

        def open_stream() -> Stream:
            self.require_fresh()
            return self.stream(data, ranks.real_examples(data))

        with own_modes():
            stream = ranks.together(open_stream)
            state = update(self.state, self.differentiator, stream, ranks, move_mean)
        if stream.lost_gradients and torch.is_grad_enabled():
            warn(
                "These inputs require gradients, but the new posterior keeps none: it takes them "
                "as constants. Pass x.detach(), or differentiate predict(..., joint=True, "
                "differentiable=True) and condition its joint_covariance on them."
            )
        return self.with_state(state)

    def to(self, device: torch.device | str | int) -> Self:
        """The same posterior on the device that its model has moved to."""
        with torch.inference_mode(False), locked():
            differentiator = self.differentiator.anew()
            state, calibration = relocated(self.state, self.calibration, differentiator, device)
        return replace(self, state=state, differentiator=differentiator, calibration=calibration)

    def keeping_columns(self, make: Callable[[Self], Self]) -> Self:
        """The posterior that `make` gives for this one, with the columns of any frame it read."""
        columns = dict(self.state.inputs.columns)
        new = replace(make(replace(self, columns=columns)), columns=None)
        if columns == self.state.inputs.columns:
            return new
        inputs = replace(new.state.inputs, columns=columns)
        return replace(new, state=replace(new.state, inputs=inputs))

    def with_state(self, state: FitState) -> Self:
        """This posterior with another state, for which no calibration holds."""
        if self.calibration is not None:
            warn(
                "The new posterior is not calibrated, as the calibration held for the old one "
                "alone. Call calibrate on it again; until then it predicts as plain Laplace."
            )
        return replace(self, state=state, calibration=None)

    # The noise

    def noise_std(self) -> PerHead:
        """A number, or float64 on the CPU with one for each output."""
        return number_or_tensor(self.state.likelihood.noise.std)

    def state_with_noise(self, noise_std: Numbers) -> FitState:
        """The state as if it had been fitted with this noise."""
        likelihood = self.state.likelihood
        noise = likelihood.noise.given_after_fit(noise_std)
        return self.state.with_likelihood(likelihood.with_noise(noise))

    # The model and the data

    def current(self) -> Self:
        """This posterior, renumbered if the model has gained or lost parameters that are idle.

        After any other change it is the same one, which its next session refuses.
        """
        model = self.differentiator.model
        with locked():
            layout = tuple((name, weight.shape) for name, weight in model.named_parameters())
            if layout not in self._by_layout:
                with suppress(CheckpointError), torch.inference_mode(False):
                    is_same = architecture_of_model(model) == self.state.fingerprint.architecture
                    self._by_layout[layout] = None if is_same else self._renumbered()
        return self._by_layout.get(layout) or self

    @cached_property
    def _by_layout(self) -> dict[Hashable, Self | None]:
        """By the parameters' names and shapes: this posterior renumbered, or None for itself."""
        return {}

    def _renumbered(self) -> Self:
        """By way of what a file would hold, as loading follows the parameters by their names."""
        state = self.state
        old = self.differentiator
        contents = checkpoint.to_bytes(state, self.calibration)
        likelihood = given_on_loading(state.likelihood)
        state, calibration = checkpoint.from_bytes(contents, old.model, likelihood, state.output)
        call = replace(old.call, roles=InputRoles(state.inputs))
        differentiator = state.differentiator(call, old.findings.engine, old.memory_limit)
        return replace(self, state=state, differentiator=differentiator, calibration=calibration)

    @contextmanager
    def session(self, differentiable: bool = False) -> Iterator[Session]:
        """Put the model in its sandbox, once it is seen to compute what it did in the fit."""
        if self.checks_model:
            with torch.inference_mode(False):
                self.require_fresh()
        with (
            self.differentiator.open(differentiable, self.state.shift) as session,
            changes_unread(self.state.fingerprint, session.sandbox),
        ):
            if self.checks_model and self.state.output_probe is not None:
                self.state.output_probe.check(session.sandbox)
            yield session

    def require_fresh(self) -> None:
        """Refuse a model whose weights, buffers or device are no longer those of the fit."""
        call = self.differentiator.call
        with locked():
            inventory = self.differentiator.findings.inventory.of(call.model)
            require_unchanged(self.state.fingerprint, inventory, call, self.state.output_probe)
        device = inventory.parameters[0].device
        if float64_device(device) != self.state.curvature.device:
            raise SubnetlapError(
                f"The model is now on {float64_device(device)}, but the posterior is on "
                f'{self.state.curvature.device}; use laplace = laplace.to("{device}"), or move the '
                "model back."
            )

    def stream(self, data: Inputs | Data, stop_after: int | None = None) -> Stream:
        """The user's data, to be read as the fit read its own."""
        columns = dict(self.state.inputs.columns) if self.columns is None else self.columns
        call = replace(self.differentiator.call, arity=self.state.arity, columns=columns)
        call = self.state.likelihood.labels.configure(call)
        return call.stream(data, self.differentiator.memory_limit, self.progress, stop_after)

    def labelled(self, data: Source, caption: str, split: Split) -> Iterator[Batch]:
        """The data's groups with their targets, under a progress bar with this caption."""
        if isinstance(data, ReplayedStream):
            return data.groups(caption)
        return self._minding_adapters(self.stream(data).labelled(caption, split=split))

    def calibration_groups(self, data: Source) -> Iterator[Batch]:
        """The validation data's groups, with a warning if the posterior has seen many of them."""
        groups = self.labelled(data, "Calibrate", Split.VALIDATION)
        if isinstance(data, ReplayedStream):  # the whole posterior has checked them
            return groups
        return self.state.seen.checked(groups, self.state.likelihood.labels.ignore_index)

    def inputs(self, x: Source, caption: str, keep_graph: bool = False) -> Iterator[Batch]:
        """The data's groups without targets, under a progress bar with this caption."""
        if isinstance(x, ReplayedStream):
            return x.groups(caption)
        return self._minding_adapters(self.stream(x).inputs(caption, keep_graph=keep_graph))

    def _minding_adapters(self, groups: Iterable[Batch]) -> Iterator[Batch]:
        """The groups, with a warning for any that asks for another adapter than the posterior's."""
        for group in groups:
            selected = (part.name for part in parts_of(self.state.subnet))
            warn_of_other_adapters(self.differentiator.model, group.arguments()[1], selected)
            yield group


def shuffles(data: object) -> bool:
    """Whether the data is a loader that draws its examples in a random order."""
    if not isinstance(data, DataLoader):
        return False
    return isinstance(getattr(data.batch_sampler, "sampler", data.sampler), _RANDOM_SAMPLERS)


def number_or_tensor(values: Tensor) -> float | Tensor:
    """A scalar as a Python number, and anything else as a copy that a user may change."""
    return float(values) if values.ndim == 0 else values.clone()
