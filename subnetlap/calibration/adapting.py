"""The steps of `adapt`, which calibrates a classifier again, on inputs without labels."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np
import torch

from ..adaptation import shares
from ..adaptation.baseline import Baseline
from ..adaptation.correction import corrected
from ..adaptation.estimate import Inputs, estimate
from ..adaptation.readings import Readings
from ..adaptation.record import Adaptation
from ..adaptation.report import report_on
from ..data.batches import Batch
from ..decisions.guarantees import Guarantees
from ..errors import SubnetlapError, warn
from ..jacobians.differentiator import Session
from ..likelihoods.links.adjustment import Adjustment
from ..model.layout import OutputLayout
from ..posterior.linearisation import linearise
from ..posterior.state import FitState
from ..prediction.calibration import Calibration
from ..support.devices import send
from .bias import takes_bias
from .readings import read_inputs

_FEWEST_INPUTS = 50
_FEWEST_LABELS = 30
_FEWEST_BY_CLASS = 5  # examples on average, below which the classes' shares are mostly noise
_MOST_MISPLACED = 0.1  # of the calibrated probability, beside the labels' shares
_CLEARLY = 0.75  # an `Estimate`'s likeness and imbalance, which together belie the given shares
_USE_LABELS = "label some of the new data, and pass it to calibrate"


def adapt(
    session: Session,
    state: FitState,
    calibration: Calibration | None,
    groups: Iterable[Batch],
    class_shares: object,
) -> Calibration:
    """Give a calibration for data like the `groups`. `class_shares` is the user's argument."""
    groups = iter(groups)
    first = next(groups)
    layout = _checked_layout(session, state, first)
    calibration, baseline = _checked(calibration, layout)
    given = shares.checked(class_shares, baseline.classes)
    if isinstance(given, np.ndarray):
        given = shares.in_other_order(given, layout)

    each = read_inputs(session, calibration, chain([first], groups), layout)
    starts = _as_calibrated(calibration)
    inputs = _checked_inputs(each[0], starts[0], baseline)
    found = estimate(inputs, baseline, given)
    if found.offsets.any():
        _warn_of_doubtful_shares(inputs, baseline, given)
    if min(found.likeness, found.imbalance) > _CLEARLY:
        warn(
            "The predictions are far from these class shares, yet the inputs of each class look as "
            "usual. So the shares seem to have changed, and to restore them does harm. Unless you "
            "are sure of them, pass class_shares=None."
        )

    links = [corrected(readings, by, found) for readings, by in zip(each, starts, strict=True)]
    report = report_on(inputs, baseline, given, found, layout, links[0].scale / starts[0].scale)
    adapted = replace(calibration, adaptation=Adaptation(report, starts))
    return _with_links(adapted, links, each, session.dtype)


def _checked_layout(session: Session, state: FitState, first: Batch) -> OutputLayout:
    if not takes_bias(state.likelihood):
        raise SubnetlapError(
            'adapt is for classifiers, fitted with "classification" or "bernoulli". For this '
            f"likelihood, {_USE_LABELS}."
        )
    layout = linearise(session, state.spec, first).layout
    if layout.positions > 1 or layout.has_token_classes(first):
        raise SubnetlapError(
            "adapt is for classifiers that give each example one of a fixed set of classes, but "
            f"this model's output for one has the shape {layout.shape}. For tokens, pixels or "
            f"several labels, {_USE_LABELS}."
        )
    return layout


def _checked(calibration: Calibration | None, layout: OutputLayout) -> tuple[Calibration, Baseline]:
    cure = "call laplace = laplace.calibrate(validation)"
    if calibration is None:
        raise SubnetlapError(f"adapt compares the inputs with the calibration data; {cure} first.")
    baseline = calibration.baseline
    if baseline is None or baseline.classes != max(2, layout.width):
        raise SubnetlapError(
            "This calibration is of an earlier release, or of outputs of another shape, and lacks "
            f"what adapt needs of its data; {cure} again."
        )
    if len(baseline) < _FEWEST_LABELS:
        raise SubnetlapError(
            f"adapt needs a calibration on at least {_FEWEST_LABELS} labelled examples, but this "
            f"one had {len(baseline)}; {cure} with a few hundred."
        )
    return calibration, baseline


def _checked_inputs(readings: Readings, by: Adjustment, baseline: Baseline) -> Inputs:
    if len(readings) < _FEWEST_INPUTS:
        raise SubnetlapError(
            f"adapt needs at least {_FEWEST_INPUTS} inputs, and does well from about 400, but has "
            f"{len(readings)}. Pass more."
        )
    if readings.traits.shape[1] != baseline.traits.shape[1]:
        raise SubnetlapError(
            "These inputs pass through other layers than the calibration data did, so the two "
            f"cannot be compared; {_USE_LABELS}."
        )
    if not (readings.traits.isfinite().all() and readings.novelty.isfinite().all()):
        raise SubnetlapError("Some of these inputs have a novelty of NaN or infinity; drop them.")
    return Inputs.of(readings, by)


def _warn_of_doubtful_shares(inputs: Inputs, baseline: Baseline, given: shares.Shares) -> None:
    """Bayes' rule for new shares needs to know those that the calibrated link takes for granted."""
    needed = _FEWEST_BY_CLASS * baseline.classes
    if len(baseline) < needed or (given is None and len(inputs.probs) < needed):
        warn(
            f"The shares of {baseline.classes:,} classes are noisy in {len(baseline):,} "
            f"calibration examples and {len(inputs.probs):,} inputs, so the bias does harm unless "
            f"the shares have changed greatly. It takes {needed:,} of each. If they have not "
            'changed, pass class_shares="same".'
        )
        return
    labelled = baseline.class_shares()
    misplaced = np.abs(labelled - baseline.mean_probs).sum() / 2
    is_clear = shares.beyond_chance(labelled, baseline.mean_probs, len(baseline)) > 0
    if is_clear and misplaced > _MOST_MISPLACED:
        warn(
            "The calibrated probabilities do not have the class shares of the calibration data, so "
            "the bias for new shares, and any estimate of them, will be off. Call "
            "laplace = laplace.calibrate(validation, bias=True) first."
        )


def _as_calibrated(calibration: Calibration) -> tuple[Adjustment, ...]:
    """The links' numbers before any adaptation."""
    if calibration.adaptation is not None:
        return calibration.adaptation.adapted_from
    links = calibration, calibration.forward_only
    return tuple(link.adjustment for link in links if link is not None)


def _with_links(
    calibration: Calibration,
    adjustments: Sequence[Adjustment],
    each: Sequence[Readings],
    dtype: torch.dtype,
) -> Calibration:
    """Put in the links, and the inputs' novelties in place of the guarantees."""
    device = calibration.state.covariance.device
    links = [
        replace(by, bias=None if by.bias is None else send(by.bias, device).clone())
        for by in adjustments
    ]
    guarantees = [
        Guarantees.of_novelty_alone(readings.novelty.flatten().to(dtype), readings.layout.axis)
        for readings in each
    ]
    own = calibration.forward_only
    if own is not None:
        own = replace(own, adjustment=links[1], guarantees=guarantees[1])
    return replace(calibration, adjustment=links[0], guarantees=guarantees[0], forward_only=own)
