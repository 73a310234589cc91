"""The steps of a fit, in an order that fails before the slow ones.

Every rank takes every step. `ranks.together(step)` just calls `step`, and fails on all ranks if it
fails on one.
"""

from dataclasses import replace
from functools import partial
from typing import cast

from ..data.batches import Batch
from ..data.streams import empty_data_error
from ..jacobians.differentiator import Differentiator
from ..model.fingerprint import Fingerprint, check_finite_weights
from ..posterior.prior import Prior
from ..posterior.state import FitState
from ..select.base import SelectionTask, Selector, choose_subnet, known_size
from ..structures.registry import new_structure, require_room
from ..subnet import Subnet, bind, parts_of
from ..support.devices import CPU, float64_device
from ..support.lock import locked
from ..support.ranks import Ranks
from .adding import TrainingData, add_data
from .arguments import FitArguments
from .defaults import Choice, choose_defaults
from .distributed import require_same_fit
from .known_noise import with_typical_noise


def run_fit(arguments: FitArguments, ranks: Ranks) -> tuple[FitState, Differentiator]:
    """Fit a posterior. The differentiator comes with it, as it has learnt about the model."""
    call = arguments.call
    stream = arguments.stream
    fingerprint = ranks.together(lambda: _check_model(arguments, ranks))
    require_same_fit(arguments, fingerprint, ranks)
    choice = _choose(arguments, ranks)
    empty = ranks.together(lambda: _prior_state(arguments, choice, fingerprint, ranks))
    differentiator = ranks.together(
        lambda: empty.differentiator(call, arguments.engine, stream.memory_limit)
    )
    data = TrainingData.of(stream, ranks, is_first=True)
    state = add_data(empty, differentiator, data, ranks)
    state = with_typical_noise(state, stream, ranks)
    state.inputs.is_open = False
    if arguments.selector is not None or not state.curvature.describe():  # or printing it tells
        differentiator.warn_of_unused_tensors(ranks.gather(differentiator.findings.reached))
    differentiator.warn_of_detached_weights()
    return state, differentiator


def _check_model(arguments: FitArguments, ranks: Ranks) -> Fingerprint:
    """Refuse a subnet that is too large for its structure, and weights that are not finite."""
    model = arguments.call.model
    size = None if arguments.selector is None else known_size(arguments.selector, model)
    if size is not None:
        examples = arguments.stream.expected_examples() or 0
        require_room(arguments.structure, size, float64_device(ranks.device), examples)
    with locked():
        check_finite_weights(model)
        return Fingerprint.of(model)


def _choose(arguments: FitArguments, ranks: Ranks) -> Choice:
    """Settle the subnet, the structure and the kind of curvature."""
    if arguments.selector is None:
        return _choose_defaults(arguments, ranks)
    subnet = _select(arguments, arguments.selector, ranks)
    if arguments.curvature == "auto" and _has_large_vocabulary(arguments, ranks):
        reason = 'curvature="mc", as the exact GGN takes a backward pass for each logit'
        return Choice(subnet, arguments.structure, "mc", (reason,))
    return Choice(subnet, arguments.structure, arguments.spec.kind, ())


def _choose_defaults(arguments: FitArguments, ranks: Ranks) -> Choice:
    """The first rank that has any data chooses for all."""
    stream = arguments.stream
    batch = ranks.together(stream.look_ahead)
    have_data = ranks.gather(batch is not None)
    if not any(have_data):
        raise empty_data_error()
    examples = sum(ranks.gather(0 if batch is None else stream.likely_examples(batch)))
    choose = partial(choose_defaults, arguments, cast(Batch, batch), examples)
    return ranks.from_leader(choose, have_data.index(True))


def _select(arguments: FitArguments, selector: Selector, ranks: Ranks) -> Subnet:
    size = known_size(selector, arguments.call.model) or 1
    task = SelectionTask(
        call=arguments.call,
        open_stream=lambda: arguments.stream,
        open_spec=lambda: arguments.spec,
        likelihood=arguments.likelihood,
        ranks=ranks,
        data_is_needed_again=True,
        temperature=arguments.temperature,
        prior_precision=arguments.typical_precision(size),
        engine=arguments.engine,
    )
    return choose_subnet(selector, task)


def _has_large_vocabulary(arguments: FitArguments, ranks: Ranks) -> bool:
    """Whether this is next-token prediction, over more logits than rows can be made for."""
    spec = arguments.spec
    if not spec.likelihood.labels.are_shifted:
        return False
    batch = ranks.together(arguments.stream.look_ahead)
    model = arguments.stream.model
    shape = ranks.together(lambda: None if batch is None else model.output_shape(batch))
    shapes = filter(None, ranks.gather(shape))
    return any(spec.likelihood.link.needs_draws(spec.for_outputs(shape)[1]) for shape in shapes)


def _prior_state(
    arguments: FitArguments, choice: Choice, fingerprint: Fingerprint, ranks: Ranks
) -> FitState:
    """Make the posterior that has seen no data."""
    model = arguments.call.model
    subnet = bind(choice.subnet, model)
    prior = Prior.of(model, subnet, arguments.prior_precision, arguments.prior_mean)
    device = float64_device(ranks.device)
    examples = arguments.stream.expected_examples() or 0
    return FitState(
        subnet=subnet,
        theta=subnet.split(model)[0].to(CPU),
        fingerprint=fingerprint,
        spec=replace(arguments.spec, kind=choice.curvature),
        curvature=new_structure(choice.structure, parts_of(subnet), device, examples),
        prior=prior.scaled(arguments.prior_factor(len(subnet))),
        temperature=arguments.temperature,
        reasons=choice.reasons,
        is_default=arguments.selector is None and arguments.structure == "auto",
        output=arguments.call.output,
        inputs=arguments.call.roles.known,
    )
