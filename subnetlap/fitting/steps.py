"""The steps of a fit, in an order that every rank follows and that fails before the slow ones."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..data.batches import Batch, check_finite
from ..data.streams import Stream, empty_data_error
from ..errors import SubnetlapError, warn
from ..jacobians.differentiator import Differentiator, Session
from ..jacobians.planning.plan import check_engine
from ..likelihoods.registry import LikelihoodLike
from ..likelihoods.saved import describe
from ..model.calling import ModelCall
from ..model.fingerprint import Fingerprint, check_finite_weights
from ..model.output_probe import OutputProbe, Sketch, sketch_of
from ..model.output_reader import OutputReader
from ..posterior.curvature import CurvatureSpec
from ..posterior.prior import Prior
from ..posterior.state import FitState, Totals
from ..select.base import SelectionTask, Selector
from ..structures.registry import new_structure, require_room
from ..subnet import bind, parts_of, weight_count
from ..support.devices import CPU, float64_device
from ..support.lock import locked
from ..support.numbers import host_values
from ..support.ranks import Ranks
from ..types import PriorValues
from .accumulate import Accumulator
from .defaults import Choice, choose_defaults
from .known_noise import with_typical_noise

# The outputs' variance under a unit prior, in logits or relative to small real outputs. On trained
# nets, subnets of dead weights measured 1.4e-3 or less, and ten random weights 0.14 or more.
_NEGLIGIBLE_VARIANCE = 2e-3


@dataclass(frozen=True, eq=False)
class FitArguments:
    """The checked arguments of `fit`."""

    call: ModelCall
    stream: Stream
    likelihood: LikelihoodLike  # as the user gave it, for a selector of their own
    selector: Selector | None  # None leaves the weights, and an "auto" structure, to us
    spec: CurvatureSpec
    curvature_is_given: bool
    structure: str
    engine: str
    prior_precision: PriorValues
    prior_mean: PriorValues
    scale_prior: bool
    temperature: float


def run_fit(given: FitArguments, ranks: Ranks) -> tuple[FitState, Differentiator]:
    model, stream, spec = given.call.model, given.stream, given.spec
    device = float64_device(ranks.device)

    def inspect() -> Fingerprint:
        if given.selector and (size := given.selector._size(model)) is not None:
            require_room(given.structure, size, device, stream.expected_examples() or 0)
        with locked():
            check_finite_weights(model)
            return Fingerprint.of(model)

    fingerprint = ranks.together(inspect)
    ranks.require_same("weights or buffers", "load the same model on all", fingerprint)
    ranks.require_same("arguments to fit", "pass the same on all", _shared_arguments(given))
    if given.selector is None:
        choice = _defaults(given, ranks)
    else:
        selected = given.selector._choose(_selection_task(given, given.selector, ranks))
        choice = Choice(selected, given.structure, spec.kind, ())
        if spec.likelihood.labels.are_shifted and not given.curvature_is_given:
            choice = _for_vocabulary(choice, given, ranks)

    def prepare() -> tuple[FitState, Differentiator]:
        subnet, examples = bind(choice.subnet, model), stream.expected_examples() or 0
        prior = Prior.of(model, subnet, given.prior_precision, given.prior_mean)
        state = FitState(
            subnet=subnet,
            theta=subnet.split(model)[0].to(CPU),
            fingerprint=fingerprint,
            spec=replace(spec, kind=choice.curvature),
            curvature=new_structure(choice.structure, parts_of(subnet), device, examples),
            prior=prior.scaled(_prior_factor(given, len(subnet))),
            temperature=given.temperature,
            reasons=choice.reasons,
            output=given.call.output,
            inputs=given.call.roles.known,
        )
        return state, differentiator_for(state, given.call, given.engine, stream.memory_limit)

    state, differentiator = ranks.together(prepare)
    state = with_typical_noise(extend(state, differentiator, stream, ranks), stream, ranks)
    state.inputs.is_open = False
    if given.selector is not None or not state.curvature.describe():  # or printing it tells
        differentiator.warn_of_unused_tensors(ranks.gather(differentiator.reached))
    return state, differentiator


def differentiator_for(
    state: FitState, call: ModelCall, engine: str, memory_limit: int
) -> Differentiator:
    by_layer = state.curvature.by_layer
    if by_layer and engine not in ("auto", "layerwise"):
        check_engine(engine)
        raise SubnetlapError(
            f'structure="{state.curvature.name}" needs the inputs of each layer, which '
            f'engine="{engine}" does not give; use engine="auto".'
        )
    return Differentiator(call, state.subnet, engine, memory_limit, by_layer)


def extend(
    state: FitState,
    differentiator: Differentiator,
    stream: Stream,
    ranks: Ranks,
    read_groups: Callable[[Session], Iterable[Batch]] | None = None,
) -> FitState:
    """`state` with the stream's data added, as it comes or as `read_groups` gives it.

    Only a curvature that has seen no data is reused.
    """
    old, before = state.curvature, state.totals
    if ranks.group is not None:
        tensors = state.subnet.indices, *state.prior.precision.values, *state.prior.mean.values
        ranks.require_same("subnets or priors", "pass the same on all", _digest(tensors))
        history = before, old.name if before.examples else "", state.noise, state.temperature
        shift = _digest(() if state.shift is None else (state.shift,))
        ranks.require_same("posteriors", "update the same one on all", (*history, shift))
    start = before if ranks.rank == 0 else Totals(drawn=before.drawn)

    output_probe = state.output_probe

    def read() -> Accumulator:
        nonlocal output_probe
        curvature = old
        if before.examples:  # what was there must be counted once, and stay as it is
            curvature = old.copy() if ranks.rank == 0 else old.empty()
        local = Accumulator(state.spec, curvature, start, state.arity, state.residual_squares)
        with differentiator.open(shift=state.shift) as session:
            if output_probe is not None:
                output_probe.check(session.sandbox)
            sketches: list[Sketch] = []
            given = read_groups(session) if read_groups else stream.labelled("Fit", True)
            groups = _sketching(given, sketches)
            local.read(session, groups, stream.expected_examples(), ranks.rank)
            if sketches and not before.examples:
                rounding = max(profile.rounding for profile in differentiator.profiles.values())
                output_probe = OutputProbe.of(session.sandbox, sketches[0], rounding)
        return local

    total = ranks.together(read)
    total.merge(ranks, start)
    if total.totals.examples == before.examples:
        raise empty_data_error()
    result = replace(
        state,
        spec=total.spec,
        curvature=total.curvature,
        totals=total.totals,
        arity=total.arity,
        residual_squares=total.residual_squares,
    )
    _check_curvature(result, first=not before.examples)
    return replace(result, output_probe=output_probe)


def _sketching(groups: Iterable[Batch], sketches: list[Sketch]) -> Iterator[Batch]:
    """The groups, with a sketch of the first one left in `sketches`."""
    for group in groups:
        if not sketches:
            sketches.append(sketch_of(group))
        yield group


def _shared_arguments(given: FitArguments) -> tuple[Any, ...]:
    spec = given.spec
    likelihood = describe(spec.likelihood), spec.likelihood.noise.factor
    settings = spec.kind, spec.mc_samples, spec.clip, given.structure, given.temperature
    return likelihood, _kind_of(given.call.output), *settings, type(given.selector).__name__


def _kind_of(output: OutputReader) -> Any:
    """A function may hold values that differ between ranks, such as a device."""
    return "function" if OutputReader.restored(saved := output.saved()) is None else saved


def _defaults(given: FitArguments, ranks: Ranks) -> Choice:
    """The first rank that has any data chooses for all."""
    batch = ranks.together(given.stream.look_ahead)
    if True not in (have_data := ranks.gather(batch is not None)):
        raise empty_data_error()

    def choose() -> Choice:
        assert batch is not None
        check_finite(batch)
        curvature = given.spec.kind if given.curvature_is_given else None
        limit = given.stream.memory_limit
        return choose_defaults(given.call, batch, given.spec, given.structure, curvature, limit)

    return ranks.from_leader(choose, have_data.index(True))


def _for_vocabulary(choice: Choice, given: FitArguments, ranks: Ranks) -> Choice:
    batch = ranks.together(given.stream.look_ahead)
    examiner = given.call.examiner(given.stream.memory_limit)
    shape = ranks.together(lambda: None if batch is None else examiner.output_shape(batch))
    for own in filter(None, ranks.gather(shape)):
        if given.spec.likelihood.link.needs_draws(given.spec.for_outputs(own)[1]):
            why = 'curvature="mc", as the exact GGN takes a backward pass for each logit'
            return replace(choice, curvature="mc", reasons=(why,))
    return choice


def _selection_task(given: FitArguments, selector: Selector, ranks: Ranks) -> SelectionTask:
    size = selector._size(given.call.model)
    return SelectionTask(
        call=given.call,
        open_stream=lambda: given.stream,
        open_spec=lambda: given.spec,
        likelihood=given.likelihood,
        ranks=ranks,
        data_is_needed_again=True,
        temperature=given.temperature,
        prior_precision=_typical(given.prior_precision) * _prior_factor(given, size or 1),
        engine=given.engine,
    )


def _check_curvature(state: FitState, first: bool) -> None:
    traces, totals = state.curvature.traces(), state.totals
    for part, finite in zip(parts_of(state.subnet), traces.isfinite().tolist(), strict=True):
        if not finite:
            raise SubnetlapError(
                f"The gradient of {part.name} is NaN or infinite on some example, though the "
                "outputs are finite. Look for a square root or norm at zero, or an overflow in "
                "half precision."
            )
    unit = (
        min(1.0, totals.output_squares / totals.outputs) if state.likelihood.noise.is_free else 1.0
    )
    negligible = float(traces.sum()) < _NEGLIGIBLE_VARIANCE * unit * totals.direction_squares
    if first and not totals.log_likelihood and not totals.direction_squares:
        warn("No target counted: all labels are ignored or have no weight. This is just the prior.")
    elif first and not totals.direction_squares and state.spec.kind != "ef":
        state.likelihood.on_zero_curvature()
    if first and negligible and state.spec.clip is None:
        warn(
            "The subnet carries almost no variance: the outputs barely depend on its weights, so "
            "predictions will be the plain network's. Pass a size, subnet=n, to have them chosen."
        )


def _prior_factor(given: FitArguments, size: int) -> float:
    return size / weight_count(given.call.model) if given.scale_prior else 1.0


def _typical(precision: Any) -> float:
    """One number for the selector, which runs before a prior per weight has its subnet."""
    values = precision.values() if isinstance(precision, Mapping) else [precision]
    flat = torch.cat([host_values("prior_precision", value).reshape(-1) for value in values])
    return float(flat.log().mean().exp())


def _digest(tensors: tuple[Tensor, ...]) -> str:
    return hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in tensors)).hexdigest()
