"""Choosing the module for a posterior, and checking it against `predict` before it is used."""

from collections.abc import Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from ..data.batches import Batch
from ..errors import SubnetlapError, TooLargeError, UnsupportedModelError
from ..jacobians.differentiator import Session
from ..likelihoods.links.base import Fields
from ..likelihoods.served import served_link
from ..model.fingerprint import Fingerprint
from ..model.isolation import exact_autograd, modules_restored
from ..model.layout import OutputLayout
from ..posterior.state import FitState
from ..prediction.calibration import Calibration
from ..prediction.closed_form.finding import Found, last_layer_of
from ..prediction.closed_form.layer_scores import LayerScorer
from ..structures.last_layer import Reads, layers_with_inputs
from ..subnet import parts_of
from ..support.devices import CPU
from ..support.lock import locked
from ..support.modes import own_modes
from .base import ServedModule, private_copy, require_no_use_of
from .direct import TraceableModule
from .general import GeneralModule, Laplace
from .summary import Summary

_NO_DATA = 1e18  # a ridge beside which no curvature counts
_MOVED = "its mean has moved, and the model's weights cannot stand for that"
_NO_EXAMPLE = "no example showed which layer is last; pass one as to_module(example=)"


def to_module(laplace: Laplace, backward: bool, example: Any) -> ServedModule:
    model = laplace.differentiator.model
    with own_modes(), locked():
        with laplace.session():  # the one check that the model is still that of the fit
            call = _example(laplace, example)
        originals = list(chain(model.parameters(), model.buffers()))
        general = GeneralModule(private_copy(model), laplace)
        found: ServedModule | str = _NO_EXAMPLE
        if call is None:
            general.check_on_first_call(originals)
        elif changed := _changed_by_call(general, batch := general.as_batch(*call), originals):
            general = GeneralModule(private_copy(model), laplace)
            found = f"the model's forward changes its own {changed}"
        elif laplace.state.likelihood.views():
            found = "not every head is a last layer that holds the whole subnet"
        else:
            found = _exact(general, batch, laplace)
            if isinstance(found, str) and not backward:
                found = _forward_only(general, batch, found)
    if isinstance(found, ServedModule):
        return found
    if not backward:
        raise UnsupportedModelError(f"backward=False is not possible, as {found}.")
    general.reason = found
    return general


def _example(laplace: Laplace, given: Any) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """The arguments of one call. By default the fit's made-up ones, which need no data."""
    if given is not None:
        return next(laplace.inputs(given, "Serve"))[:2].arguments()
    output_probe = laplace.state.output_probe
    return None if output_probe is None else output_probe.made_up_call()


def _changed_by_call(general: GeneralModule, batch: Batch, originals: list[Tensor]) -> str | None:
    model, before = general.model, Fingerprint.of(general.model)
    with modules_restored(model):
        require_no_use_of(
            set(map(id, originals)), model, general.output, *batch.clone().arguments()
        )
        return before.changed_in(Fingerprint.of(model))


def _exact(general: GeneralModule, batch: Batch, original: Laplace) -> ServedModule | str:
    """The tensor code for a last layer, or why there is none."""
    state: FitState = original.state
    calibration: Calibration | None = original.calibration
    with general.laplace.session() as session:
        found = last_layer_of(state, session.sandbox, batch, parts_of(state.subnet))
        if isinstance(found, str):
            return found
        profiles = [session.profile(batch), *original.differentiator.profiles.values()]
        layout, dtype = _layout(state, session, batch), session.dtype
    if state.likelihood.link.needs_draws(layout):
        return "predict estimates the variances of so large a vocabulary from draws of the weights"
    if any(profile.branches for profile in profiles):
        return "the model branches on its values, and so must see one example at a time"
    by, covariance = calibration.adjustment if calibration else None, state.covariance
    if (link := served_link(state.likelihood, by, layout.width, dtype, covariance.device)) is None:
        return "its likelihood has no form in plain tensor code"
    others = [(_NO_DATA, covariance.level / _NO_DATA)]
    others = [(ridge, 1.0) for ridge in calibration.ridges] if calibration else others
    try:
        reads = _reads(state, found) if calibration else "first"
        last = found.reader(state, [(covariance.ridge, covariance.scale), *others], dtype, reads)
    except TooLargeError:
        return "the last layer's closed form does not fit in memory"
    if (model := _at_mean(general.model, state, found)) is None:
        return _MOVED
    summary = Summary(
        state.spec.class_dim, link, calibration.novelty if calibration else None, last
    )
    positions = [part.position for part in found.layer.parts]
    module = TraceableModule(model, state.output, len(layout.shape) + 1, summary, positions)
    wanted = general(*(call := batch.arguments())[0], **call[1])
    try:
        module.learn_from(batch)
        return _disagreement(module, batch, wanted) or module
    except SubnetlapError as error:
        return f"a forward pass alone fails on an example ({error})"


def _forward_only(general: GeneralModule, batch: Batch, why_not_exact: str) -> ServedModule | str:
    state: FitState = general.laplace.state
    calibration: Calibration | None = general.laplace.calibration
    layers = {each.positions[0]: each for each in layers_with_inputs(state.covariance)}
    if state.shift is not None:
        return _MOVED
    if not layers:
        return f'{why_not_exact}, and only structure="kron" knows what other layers\' inputs were'
    if calibration is None:
        raise SubnetlapError(
            "backward=False has a link and a novelty of its own, which calibrate tunes; call "
            "laplace = laplace.calibrate(validation) first."
        )
    if (own := calibration.forward_only) is None:
        return f"{why_not_exact}, and calibrate found no layer whose inputs it could score alone"
    parts = {part.position: part for part in parts_of(state.subnet)}
    positions = () if own.last is None else layers[own.last].positions
    with general.laplace.session() as session:
        last, layout, dtype = None, _layout(state, session, batch), session.dtype
        if positions:
            found = last_layer_of(state, session.sandbox, batch, [parts[at] for at in positions])
            if isinstance(found, str):
                return found
            priors = [
                (own.ridge, state.scale_at(own.noise)),
                *((r, 1.0) for r in calibration.ridges),
            ]
            last = found.reader(state, priors, dtype)
        weights = session.sandbox.constants
        scorers = [(at, LayerScorer(layers[at], dtype, weights[at].device)) for at in own.layers]
    likelihood = state.likelihood.at_noise_factor(own.noise)
    link = served_link(likelihood, own.adjustment, layout.width, dtype, state.covariance.device)
    if link is None:
        return "its likelihood has no form in plain tensor code"
    summary, axes = Summary(state.spec.class_dim, link, own.novelty, last), len(layout.shape) + 1
    module = TraceableModule(general.model, state.output, axes, summary, positions, scorers)
    module.learn_from(batch)
    mean = general(*(call := batch.arguments())[0], **call[1])["mean"]
    return _disagreement(module, batch, {"mean": mean}) or module


def _reads(state: FitState, found: Found) -> Reads | None:
    """How little a calibrated link needs."""
    if not state.likelihood.link.is_softmax:
        return "variances"
    classes = found.layer.form.outputs
    all_probed = state.likelihood.link.contrast_count(classes) + 1 == classes
    return "gaps" if found.is_plain and all_probed else None


def _at_mean(model: nn.Module, state: FitState, found: Found) -> nn.Module | None:
    """With a moved mean as its weights, if that gives just the linearised model's outputs."""
    if state.shift is None:
        return model
    if not found.is_affine or state.theta.dtype.itemsize < 4:
        return None
    weights = list((model := private_copy(model)).parameters())
    for part in found.layer.parts:
        weight = weights[part.position]
        weight.copy_(part.to(weight.device).put(weight, state.mean[part.to(CPU).columns]))
    return model


def _layout(state: FitState, session: Session, batch: Batch) -> OutputLayout:
    return state.spec.for_outputs(session.output_shape(batch))[1]


def _disagreement(module: nn.Module, batch: Batch, wanted: Mapping[str, Tensor]) -> str | None:
    """The second call would show what the first left behind in the model."""

    def call() -> Fields:
        args, kwargs = batch.clone().arguments()
        return module(*args, **kwargs)

    with exact_autograd(list(module.parameters())), modules_restored(module):
        results = [call(), call()]
    rounding = max(torch.finfo(w.dtype).eps for w in module.parameters() if w.is_floating_point())
    tolerance = max(2e-3, 16 * rounding)
    for result in results:
        for name, values in wanted.items():
            own, values = result[name].to(CPU).double(), values.to(CPU).double()
            size = float(values.nan_to_num(0, 0, 0).abs().max()) + 10 * (name == "novelty")
            close = own.shape == values.shape and own.allclose(values, 0, tolerance * size, True)
            if not close:
                return f"a forward pass alone gave another {name} than predict on an example"
    return None
