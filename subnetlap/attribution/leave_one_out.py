"""Predicting each of the fit's examples as if it had been left out, by one Newton step.

An example with the Jacobian J gave the precision Jᵀ VᵀV J. Taking that back needs only the
covariance Σ = J Ω⁻¹ Jᵀ of its own outputs, by Woodbury's identity:

    Σ' = Σ + Σ Vᵀ (I − V Σ Vᵀ)⁻¹ V Σ,    f' = f + Σ' · ∂NLL/∂f.

The eigenvalues of V Σ Vᵀ are the example's *leverages*. They lie below 1 if Ω holds its rows.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ..data.batches import Batch, first_bad_row
from ..errors import SubnetlapError
from ..jacobians.differentiator import Session
from ..jacobians.directions import Directions
from ..model.layout import TOGETHER, OutputLayout
from ..posterior.linearisation import LinearChunk, Outputs, linearise
from ..posterior.state import FitState
from ..prediction.bases import AllOutputs
from ..prediction.predictor import CovarianceRoom, Predicted, Wanted
from ..prediction.result import Prediction
from ..prediction.steps import joined_fields, target_form
from ..support.devices import convert_like
from .own_noise import PASS_OWN_NOISE, lacks_own_noise

_WANTED = Wanted(covariance=None)
_ABSENT = {"novelty": "leave_one_out gives none; see each example's influence on itself"}
_USE_INFLUENCE = "influence(data) ranks the examples under any posterior."
_COPIES = 6  # of an example's covariance
# 1 − leverage must exceed the rows' rounding by this factor, and the factorisation's in any case.
_MARGIN = 100
_LEAST_GAP = 1e-11


def require_exact_curvature(state: FitState) -> None:
    """Refuse a posterior from which one example's share cannot be taken back, with the cure."""
    spec = state.spec
    if state.output.form is not None:
        problem = "takes one output, and this fit has several heads"
        cure = "Fit on one of them, chosen by output="
    elif not state.curvature.is_exact:
        problem = f'needs an exact posterior, as "{state.curvature.name}" gives leverages above 1'
        cure = 'Fit with structure="gram" for few examples, or "full" for a small subnet'
    elif spec.kind != "ggn" or spec.clip is not None:
        problem = "takes each example's own curvature back, and this fit summed another"
        cure = 'Fit with curvature="ggn", and without clip'
    elif state.shift is not None and not state.likelihood.noise.is_free:
        problem = "needs the outputs at which the curvature was taken, and the mean has moved since"
        cure = "Train on all the data, and fit again"
    elif state.no_evidence and not state.seen.may_have_targets:
        problem = "needs a posterior that has seen the targets, and this one has had none"
        cure = "Fit on (inputs, targets)"
    else:
        return
    raise SubnetlapError(f"leave_one_out {problem}. {cure}; {_USE_INFLUENCE}")


def leave_one_out(session: Session, state: FitState, groups: Iterable[Batch]) -> Prediction:
    """One prediction for all the labelled examples, each under the posterior without it."""
    fields = joined_fields(session, state, _predictions(session, state, groups), _WANTED)
    return Prediction(fields, _absent=_ABSENT, _target_form=target_form(state))


def _predictions(session: Session, state: FitState, groups: Iterable[Batch]) -> Iterator[Predicted]:
    room = CovarianceRoom(_WANTED.covariance, session.dtype)
    quadrature = _WANTED.quadrature(session.dtype)
    for batch in groups:
        group = linearise(session, state.spec, batch)
        _require_seen(state, batch)
        basis = AllOutputs.of(group, room, quadrature)
        # All of an example's targets are left out together, so its positions are not apart.
        whole = OutputLayout(group.layout.shape, TOGETHER)
        request = group.covariance_request(
            state.covariance.row_bytes,
            cure=f"Instead, {_USE_INFLUENCE}",
            copies=_COPIES,
            block=whole,
        )
        for chunk in group.chunks(request, partial(_each_output, whole)):
            change, covariance = _without_itself(state, chunk)
            outputs = chunk.outputs + convert_like(change, chunk.outputs).view_as(chunk.outputs)
            blocks = _blocks_of(covariance, basis.blocks)
            fields = basis.fields(replace(chunk, outputs=outputs), blocks, None)
            predicted = Predicted(group[chunk.place], fields)
            del chunk
            yield predicted


def _each_output(whole: OutputLayout, outputs: Outputs) -> Directions:
    return Directions.identity(outputs.f, whole)


def _without_itself(state: FitState, chunk: LinearChunk) -> tuple[Tensor, Tensor]:
    """The change (examples, outputs) in each one's flat outputs, and their new covariance."""
    operator = state.covariance
    spec = chunk.group.spec
    layout = chunk.group.layout
    covariance = operator.diagonal_blocks(chunk.first, math.prod(layout.shape))
    root = _flat(spec.directions(chunk.f, chunk.y, layout, 0)) * math.sqrt(operator.scale)
    slope = _flat(replace(spec, kind="ef").directions(chunk.f, chunk.y, layout, 0)) * operator.scale

    shared = root @ covariance
    leverages, axes = torch.linalg.eigh(shared @ root.mT)
    _require_below_one(leverages, chunk)
    regained = axes.mT @ shared * (1 - leverages).rsqrt().unsqueeze(2)
    covariance = covariance + regained.mT @ regained
    return (slope @ covariance).squeeze(1), covariance


def _flat(directions: Directions) -> Tensor:
    """(examples, directions, outputs), with the outputs in the model's own order."""
    written = directions.cotangents(like=directions.vectors)
    return written.reshape(*written.shape[:2], -1).transpose(0, 1)


def _blocks_of(covariance: Tensor, blocks: OutputLayout) -> Tensor:
    """From (examples, outputs, outputs), the covariance at each position of `blocks`."""
    numbers = torch.arange(covariance.shape[1], device=covariance.device)
    places = blocks.fold(numbers.view(1, *blocks.shape))[0]
    return covariance[:, places.unsqueeze(2), places.unsqueeze(1)]


def _require_seen(state: FitState, batch: Batch) -> None:
    if state.seen.lacks_any(batch, state.likelihood.labels.ignore_index):
        raise SubnetlapError(
            "leave_one_out takes the fit's own examples, and some of these are not among those "
            "that it saw with targets. Pass the same inputs and targets, in the same dtype and "
            "with no random augmentation; for new examples, use predict."
        )
    if lacks_own_noise(state, batch):
        raise SubnetlapError(
            "leave_one_out takes each example's share back, which depends on its own noise, and "
            f"these examples bring none. {PASS_OWN_NOISE}"
        )


def _require_below_one(leverages: Tensor, chunk: LinearChunk) -> None:
    gap = max(_MARGIN * torch.finfo(chunk.group.session.dtype).eps, _LEAST_GAP)
    row = first_bad_row(leverages < 1 - gap)
    if row is not None:
        raise SubnetlapError(
            f"The leverage of {chunk.batch.where(row)} (counting from 0) is "
            f"{float(leverages[row].max()):.7g}, so it cannot be left out: either the fit did not "
            "see it, or the prior is so weak that rounding hides what the other examples say. "
            "Raise prior_precision or noise_std, as tune() may, or use a float64 model."
        )
