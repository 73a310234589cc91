"""A user's predictions, lined up with the targets in float64 on the CPU, for metrics and plots."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..data.frames import is_table, table_values
from ..data.values import UserValue, axes_of
from ..errors import SubnetlapError
from ..likelihoods.axes import alike, axis_of_probabilities, axis_of_top_k, misfit_error
from ..likelihoods.labels import IGNORED
from ..model.columns import Columns, targets_name
from ..prediction.collect import filled
from ..prediction.result import Prediction, followed_positions, has_field, target_form
from ..support.devices import CPU
from ..support.numbers import as_values

_BLOCK_ELEMENTS = 2**20
_PROBABILITIES = "The probabilities"  # as errors call them


class Outcomes(NamedTuple):
    """Class probabilities at positions that have a target. Bernoulli's classes are no and yes."""

    probs: Tensor  # (positions, classes)
    targets: Tensor  # labels (positions,), or shares shaped like probs
    is_binary: bool
    floor: float  # the least probability that rounding leaves above zero


def class_outcomes(prediction: object, targets: object) -> Iterator[Outcomes]:
    """Line up a `Prediction`, or bare probabilities, with its targets.

    They come a block of positions at a time, as a vocabulary's probabilities fill the memory once.
    """
    if isinstance(prediction, Prediction) and has_field(prediction, "classes"):
        raise SubnetlapError("This needs every class's probability; predict without top_k.")
    probs, precision = _probabilities(prediction)
    values = _aligned_targets(prediction, targets)
    axis = _class_axis(prediction, probs, values)
    if axis is None:
        yield _binary_outcomes(probs.flatten(), values.flatten(), precision)
        return
    rows = probs.movedim(axis, -1)
    if alike(values.shape, probs.shape):
        values = values.reshape(probs.shape).movedim(axis, -1)
        places = torch.ones(rows.shape[:-1], dtype=torch.bool, device=CPU).nonzero()
    else:
        values = values.reshape(rows.shape[:-1])
        places = _counted(values).nonzero()
        values = _labels(values, rows.shape[-1])
    for block in places.split(max(1, _BLOCK_ELEMENTS // rows.shape[-1])):
        checked = _checked(rows[block.to(rows.device).unbind(1)], precision)
        yield Outcomes(checked, values[block.unbind(1)], is_binary=False, floor=precision.tiny)


def top_label(prediction: object, targets: object) -> tuple[Tensor, Tensor]:
    """Give the likeliest class's probability, and whether that class is right: (positions,)."""
    if isinstance(prediction, Prediction) and has_field(prediction, "classes"):
        return _first_of_top_k(prediction, _aligned_targets(prediction, targets))
    confidences = []
    hits = []
    for block in class_outcomes(prediction, targets):
        confidence, guess = block.probs.max(dim=1)
        truth = block.targets.argmax(dim=1) if block.targets.is_floating_point() else block.targets
        confidences.append(confidence)
        hits.append(guess == truth)
    return torch.cat(confidences), torch.cat(hits)


def gaussian_mean(prediction: object) -> Tensor:
    """Give the `target_mean` of a prediction for real targets, and refuse anything else."""
    if not isinstance(prediction, Prediction) or not has_field(prediction, "total_variance"):
        raise SubnetlapError('This needs a prediction from "regression" or "heteroscedastic".')
    return prediction.target_mean


def real_outcomes(prediction: object, targets: object, *predicted: Tensor) -> list[Tensor]:
    """Give the real targets that are not missing, then each `predicted` tensor at those: (n,)."""
    shape = predicted[0].shape
    values = _read(prediction, targets, math.nan)
    if not alike(values.shape, shape):
        raise misfit_error(values, shape)
    known = ~values.reshape(shape).isnan()
    if not known.any():
        raise SubnetlapError("Every target is NaN, so there is nothing to score.")
    tensors = [values.reshape(shape), *predicted]
    return [as_values("The prediction", tensor.to(CPU)[known]) for tensor in tensors]


def _probabilities(prediction: object) -> tuple[Tensor, torch.finfo]:
    """The probabilities, and the precision that they came in. Large ones are not copied."""
    probs = prediction
    if isinstance(prediction, Prediction):
        if not has_field(prediction, "probs"):
            raise SubnetlapError('This needs a prediction from "classification" or "bernoulli".')
        # Only those with a target are checked, as short sequences are filled up with NaN.
        return prediction.probs.detach(), _precision(prediction.probs)
    precision = _precision(probs)
    if not isinstance(probs, Tensor) or probs.numel() <= _BLOCK_ELEMENTS:
        probs = as_values(_PROBABILITIES, probs)
    _checked(torch.stack(probs.detach().aminmax()), precision)
    return probs.detach(), precision


def _precision(values: object) -> torch.finfo:
    """An array of any library names its dtype as torch does. Anything else counts as float64."""
    name = str(getattr(values, "dtype", "")).removeprefix("torch.")
    dtype = getattr(torch, name, torch.float64)
    return torch.finfo(dtype if dtype.is_floating_point else torch.float64)


def _checked(probs: Tensor, precision: torch.finfo) -> Tensor:
    probs = as_values(_PROBABILITIES, probs)
    if probs.min() < 0 or probs.max() > 1 + max(16 * precision.eps, 1e-5):
        raise SubnetlapError(
            "The probabilities lie outside 0..1; if they are logits, take their softmax or sigmoid."
        )
    return probs.clamp(max=1)


def _binary_outcomes(probs: Tensor, targets: Tensor, precision: torch.finfo) -> Outcomes:
    counted = _counted(targets)
    yes = _checked(probs[counted.to(probs.device)], precision)
    truth = targets[counted]
    if not ((truth >= 0) & (truth <= 1)).all():
        raise SubnetlapError("Targets for Bernoulli probabilities must lie in 0..1.")
    probs = torch.stack([1 - yes, yes], dim=1)
    shares = torch.stack([1 - truth, truth], dim=1)
    return Outcomes(probs, shares, is_binary=True, floor=precision.eps / 2)


def _aligned_targets(prediction: object, targets: object) -> Tensor:
    """For a prediction of next tokens, they are shifted and without padding, as in the fit."""
    followed = followed_positions(prediction) if isinstance(prediction, Prediction) else None
    labels = _read(prediction, targets, IGNORED)
    labels = labels.masked_fill(labels == target_form(prediction).ignore_index, IGNORED)
    if followed is None:
        return labels
    if labels.shape == followed.shape:
        labels = labels[:, 1:]
    elif labels.shape != followed[:, 1:].shape:
        raise SubnetlapError(
            f"A prediction of next tokens takes the labels as the fit does, shaped "
            f"{tuple(followed.shape)}, or a list with each batch's; got {tuple(labels.shape)}."
        )
    return pad(labels, (0, 1)).masked_fill(~followed.to(CPU), IGNORED)


def _read(prediction: object, targets: UserValue, missing: float) -> Tensor:
    """The targets as the fit took them, or a list of each batch's, filled up with `missing`."""
    wanted = target_form(prediction).columns
    columns = Columns({} if wanted is None else {targets_name(0): wanted})
    is_list = isinstance(targets, list | tuple) and len(targets) > 0
    batches = targets if is_list and all(axes_of(batch) > 1 for batch in targets) else [targets]
    frames = [columns.of_frame(batch, targets_name(0)) for batch in batches]
    arrays = [table_values(each, "the targets") if is_table(each) else each for each in frames]
    joined = filled([as_values("targets", each, allow_nan=math.isnan(missing)) for each in arrays])
    return joined.masked_fill(joined.isnan(), missing)


def _class_axis(prediction: object, probs: Tensor, targets: Tensor) -> int | None:
    """None for Bernoulli, whose predictions have an entropy for each probability."""
    if not isinstance(prediction, Prediction):
        return axis_of_probabilities(probs, targets, are_classes=False)
    if followed_positions(prediction) is not None:
        return 2
    if prediction.entropy.shape != probs.shape:
        return axis_of_probabilities(probs, targets, are_classes=True)
    if not alike(targets.shape, probs.shape):
        raise misfit_error(targets, probs.shape)
    return None


def _first_of_top_k(prediction: Prediction, targets: Tensor) -> tuple[Tensor, Tensor]:
    probs = prediction.probs
    positions = prediction.entropy.shape
    if probs.shape == positions:
        raise SubnetlapError("This prediction speaks of generated tokens alone; use predict.")
    if not alike(targets.shape, positions):
        raise misfit_error(targets, positions)
    axis = axis_of_top_k(probs, positions) if followed_positions(prediction) is None else 2
    counted = _counted(targets.flatten())
    confidence = probs.select(axis, 0).flatten().to(CPU)
    correct = prediction.classes.select(axis, 0).flatten().to(CPU) == targets.flatten()
    return as_values(_PROBABILITIES, confidence[counted]), correct[counted]


def _counted(targets: Tensor) -> Tensor:
    counted = targets != IGNORED
    if not counted.any():
        raise SubnetlapError(f"Every target is {IGNORED} or ignored, so there is nothing to score.")
    return counted


def _labels(values: Tensor, classes: int) -> Tensor:
    bad = (values != values.round()) | (values < 0) & (values != IGNORED) | (values >= classes)
    if bad.any():
        raise SubnetlapError(
            f"Label {values[bad][0]:g} is invalid: labels are whole numbers in 0..{classes - 1}."
        )
    return values.long()
