"""Making the module that is plain tensor code, and checking it against `predict`."""

import torch
from torch import nn

from ..data.batches import Batch
from ..errors import SubnetlapError, TooLargeError
from ..fitted import Fitted
from ..jacobians.differentiator import Session
from ..likelihoods.links.base import Fields, Link
from ..likelihoods.links.classes import ClassLink
from ..likelihoods.links.quadrature import Quadrature
from ..model.isolation import exact_autograd, modules_restored
from ..model.layout import OutputLayout
from ..posterior.linearisation import linearise
from ..posterior.state import FitState
from ..prediction.calibration import Calibration
from ..prediction.choice import choose_predictor
from ..prediction.closed_form.calibration import ForwardOnly
from ..prediction.closed_form.finding import FoundLayer, find_last_layer, last_among, parts_at
from ..prediction.closed_form.last_layer import LastLayerReader, moments_suffice
from ..prediction.closed_form.summary import priors_for, tolerance
from ..prediction.closed_form.tail import NotLastLayer
from ..prediction.predictor import Wanted
from ..structures.last_layer.base import FormSpec, Reads
from ..structures.last_layer.forms import closed_form_of
from ..structures.last_layer.kron import layers_with_inputs
from ..subnet import parts_of
from ..support.devices import CPU
from .base import FIELDS
from .copying import private_copy
from .factor_scores import LayerScorer
from .general import GeneralModule
from .traceable import SummaryTensors, TraceableModule

_MOVED = "its mean has moved, and the model's weights cannot stand for that"


class NotTraceable(Exception):
    """No tensor code serves this posterior. The message says why, as a clause after "as"."""


def traceable_module(
    general: GeneralModule, example: Batch, *, backward: bool, has_branched: bool
) -> TraceableModule:
    """The tensor code for a last layer, or else, if `backward` is false, for any posterior.

    `has_branched` says that the model was seen to branch on some other input than the `example`.
    Raises NotTraceable or NotLastLayer, whose message says why there is none.
    """
    try:
        return _of_last_layer(general.fitted, example, has_branched)
    except (NotTraceable, NotLastLayer) as reason:
        if backward:
            raise
        why_not_last = str(reason)
    fitted = general.fitted
    module = _without_backward(fitted, example, why_not_last)
    module.has_own_link = True
    args, kwargs = example.arguments()
    answer = general(*args, **kwargs)
    calibration = _calibration_of(fitted)
    is_same_link = calibration is not None and not calibration.reads_variance
    names = ["mean", "probs", "novelty"] if is_same_link else ["mean"]
    _require_agreement(module, example, {name: answer[name] for name in names})
    return module


def _of_last_layer(fitted: Fitted, example: Batch, has_branched: bool) -> TraceableModule:
    state = fitted.state
    calibration = _calibration_of(fitted)
    link = state.likelihood.link
    with fitted.session() as session:
        found = find_last_layer(state, session.sandbox, example, parts_of(state.subnet))
        branches = has_branched or session.profile(example).branches
        layout = linearise(session, state.spec, example).layout
        if link.needs_draws(layout):
            raise NotTraceable(
                "predict estimates the variances of so large a vocabulary from draws of the weights"
            )
        if branches:
            raise NotTraceable(
                "the model branches on its values, and so must see one example at a time"
            )
        _require_moments_suffice(link, layout)
        predictor, groups = choose_predictor(session, state, calibration, [example], Wanted())
        pieces = [predicted.fields for predicted in predictor.predict(groups, Wanted())]
    reads = _reads(link, found) if calibration else Reads.EVERYTHING
    spec = FormSpec(priors=priors_for(state, calibration), dtype=session.dtype, reads=reads)
    try:
        reader = found.reader(closed_form_of(state.covariance, found.layer, spec))
    except TooLargeError:
        raise NotTraceable("the last layer's closed form does not fit in memory") from None
    device = state.covariance.device
    points = None
    if calibration is None and isinstance(link, ClassLink):
        points = Quadrature(session.dtype).points(layout.width, device)
    reads_variance = calibration is None or calibration.reads_variance
    summary = SummaryTensors(state.likelihood, reader, calibration, points, device, reads_variance)
    reference = None
    if calibration is not None and state.activations is not None:
        reference = state.activations.new_reference(session.device)
    model = _at_mean(fitted.differentiator.model, state, found)
    last = [part.position for part in found.layer.parts]
    names = [name for name in FIELDS if name in pieces[0]]
    wanted = {name: torch.cat([piece[name] for piece in pieces]) for name in names}
    try:
        module = TraceableModule(
            model,
            state,
            summary,
            last,
            example=example,
            layout=layout,
            reference=reference,
            factors={},
        )
        _require_agreement(module, example, wanted)
    except SubnetlapError as error:
        raise NotTraceable(f"a forward pass alone fails on an example ({error})") from None
    return module


def _without_backward(fitted: Fitted, example: Batch, why_not_last: str) -> TraceableModule:
    state = fitted.state
    calibration = _calibration_of(fitted)
    if state.shift is not None:
        raise NotTraceable(_MOVED)
    if calibration is None:
        raise SubnetlapError(
            "backward=False needs the link and the novelty that calibrate tunes; call "
            "laplace = laplace.calibrate(validation) first."
        )
    tuned = calibration.without_backward
    if tuned is None:
        raise NotTraceable(
            f"{why_not_last}, and calibrate knew no layer's usual inputs, which takes a new fit "
            "without clip, and a Linear or a convolution that is called once"
        )
    layers = {layer.positions[0]: layer for layer in layers_with_inputs(state.covariance)}
    statistics = tuned.stand_in or state.activations
    with fitted.session() as session:
        layout = linearise(session, state.spec, example).layout
        last, reader = _last_kronecker_layer(session, calibration, tuned, example)
        reference = None if statistics is None else statistics.new_reference(session.device)
        devices = [weight.device for weight in session.sandbox.constants]
        scored = () if tuned.factors is None else tuned.factors.layers
        factors = {at: LayerScorer(layers[at], session.dtype, devices[at]) for at in scored}
    likelihood = state.likelihood.at_noise_factor(tuned.noise)
    _require_moments_suffice(likelihood.link, layout)
    reads_variance = tuned.factors is not None
    device = state.covariance.device
    summary = SummaryTensors(likelihood, reader, tuned, None, device, reads_variance)
    return TraceableModule(
        fitted.differentiator.model,
        state,
        summary,
        last,
        example=example,
        layout=layout,
        reference=reference,
        factors=factors,
    )


def _last_kronecker_layer(
    session: Session, calibration: Calibration, tuned: ForwardOnly, example: Batch
) -> tuple[list[int], LastLayerReader | None]:
    """The tensors' positions and the reader of the layer that gives the outputs, if any."""
    state = calibration.state
    layers = layers_with_inputs(state.covariance)
    priors = [(state.covariance.ridge, state.covariance.scale)]
    found = None
    if tuned.factors is None:
        found = last_among(state, session.sandbox, example, layers)
    elif tuned.factors.last is not None:
        (layer,) = [layer for layer in layers if layer.positions[0] == tuned.factors.last]
        found = find_last_layer(state, session.sandbox, example, parts_at(state, layer.positions))
        priors = [(tuned.factors.ridge, state.scale_at(tuned.noise))]
        priors += [(ridge, 1.0) for ridge in calibration.ridges]
    if found is None:
        return [], None
    spec = FormSpec(priors=tuple(priors), dtype=session.dtype)
    reader = found.reader(closed_form_of(state.covariance, found.layer, spec))
    return [part.position for part in found.layer.parts], reader


def _calibration_of(fitted: Fitted) -> Calibration | None:
    assert fitted.calibration is None or isinstance(fitted.calibration, Calibration)
    return fitted.calibration


def _require_moments_suffice(link: Link, layout: OutputLayout) -> None:
    if not moments_suffice(link, link.covariance_layout(layout)):
        raise NotTraceable("its likelihood has no form in plain tensor code")


def _reads(link: Link, found: FoundLayer) -> Reads:
    """How little a calibrated link needs."""
    if not link.is_softmax:
        return Reads.VARIANCES
    classes = found.layer.form.outputs
    contrasts_all = link.contrast_count(classes) + 1 == classes
    return Reads.GAPS if found.gives_plain_logits and contrasts_all else Reads.EVERYTHING


def _at_mean(model: nn.Module, state: FitState, found: FoundLayer) -> nn.Module:
    """The model with any moved mean as its weights, if that gives the linearised outputs."""
    if state.shift is None:
        return model
    if not found.is_affine or state.theta.dtype.itemsize < 4:
        raise NotTraceable(_MOVED)
    model = private_copy(model)
    weights = list(model.parameters())
    for part in parts_of(state.subnet):  # also other heads' layers, as the heads share one model
        weight = weights[part.position]
        weight.copy_(part.to(weight.device).put(weight, state.mean[part.to(CPU).columns]))
    return model


def _require_agreement(module: nn.Module, example: Batch, wanted: Fields) -> None:
    weights = list(module.parameters())
    rounding = max(torch.finfo(w.dtype).eps for w in weights if w.is_floating_point())
    with exact_autograd(weights), modules_restored(module):
        for _ in range(2):  # the second call shows what the first left behind in the model
            args, kwargs = example.clone().arguments()
            answer = module(*args, **kwargs)
            for name, values in wanted.items():
                served = answer[name].to(CPU).double()
                exact = values.to(CPU).double()
                size = float(exact.nan_to_num(0, 0, 0).abs().max()) + 10 * (name == "novelty")
                most = tolerance(rounding) * size
                fits = served.shape == exact.shape
                if not (fits and served.allclose(exact, rtol=0, atol=most, equal_nan=True)):
                    raise NotTraceable(
                        f"a forward pass alone gave another {name} than predict on an example"
                    )
