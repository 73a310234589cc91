"""Class probabilities lined up with targets, in float64 on the CPU, for metrics and plots."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..errors import SubnetlapError
from ..likelihoods.axes import alike, axis_of_probabilities, axis_of_top_k, misfit_error
from ..likelihoods.labels import IGNORED
from ..prediction.collect import filled
from ..prediction.result import FOLLOWED, Prediction
from ..support.devices import CPU
from ..support.numbers import as_values

_BLOCK_ELEMENTS = 2**20


@dataclass(frozen=True, eq=False)
class Outcomes:
    """Class probabilities at each position that has a target. Bernoulli is (no, yes)."""

    probs: Tensor  # (positions, classes)
    targets: Tensor  # labels (positions,), or shares shaped like probs
    binary: bool
    floor: float  # the least probability that rounding leaves above zero

    @classmethod
    def of(cls, prediction: Any, targets: Any) -> Iterator["Outcomes"]:
        """A block of positions at a time, as a vocabulary's probabilities fill the memory once."""
        if isinstance(prediction, Prediction) and hasattr(prediction, "classes"):
            raise SubnetlapError("This needs every class's probability; predict without top_k.")
        probs, info = _probabilities(prediction)
        values = _aligned_targets(prediction, targets)
        axis = _class_axis(prediction, probs, values)
        if axis is None:
            kept = _kept(values.flatten())
            yes, hits = _checked(probs, info).flatten()[kept], values.flatten()[kept]
            if not ((hits >= 0) & (hits <= 1)).all():
                raise SubnetlapError("Targets for Bernoulli probabilities must lie in 0..1.")
            pairs = (torch.stack([1 - each, each], dim=1) for each in (yes, hits))
            yield cls(next(pairs), next(pairs), True, info.eps / 2)
            return
        rows, classes = probs.movedim(axis, -1), probs.shape[axis]
        if alike(values.shape, probs.shape):
            values = values.reshape(probs.shape).movedim(axis, -1)
            places = torch.ones(rows.shape[:-1], dtype=torch.bool, device=CPU).nonzero()
        else:
            values = values.reshape(rows.shape[:-1])
            places, values = _kept(values).nonzero(), _labels(values, classes)
        for some in places.split(max(1, _BLOCK_ELEMENTS // classes)):
            own = _checked(rows[some.to(rows.device).unbind(1)], info)
            yield cls(own, values[some.unbind(1)], False, info.tiny)

    @classmethod
    def top_label(cls, prediction: Any, targets: Any) -> tuple[Tensor, Tensor]:
        """The likeliest class's probability, in [0, 1), and whether it is right: (positions,)."""
        if isinstance(prediction, Prediction) and hasattr(prediction, "classes"):
            confidence, correct = _first_of_top_k(prediction, _aligned_targets(prediction, targets))
        else:
            blocks = [each._top_label() for each in cls.of(prediction, targets)]
            confidence, correct = (torch.cat(each) for each in zip(*blocks, strict=True))
        # A confidence of exactly 1 belongs in the last bin, not in one of its own.
        return confidence.clamp(max=1 - 1e-12), correct

    def _top_label(self) -> tuple[Tensor, Tensor]:
        (confidence, guess), truth = self.probs.max(dim=1), self.targets
        return confidence, guess == (truth.argmax(dim=1) if truth.is_floating_point() else truth)

    def at_target(self, values: Tensor) -> Tensor:
        """(positions, classes) -> (positions,): the label's entry, or the shares' mean."""
        if self.targets.is_floating_point():
            return (values * self.targets).sum(dim=1)
        return values.gather(1, self.targets.unsqueeze(1)).squeeze(1)


def _probabilities(prediction: Any) -> tuple[Tensor, torch.finfo]:
    """Large ones are not copied."""
    may_check = _followed(prediction) is None  # or shorter sequences are filled up with NaN
    if isinstance(prediction, Prediction):
        if not hasattr(prediction, "probs"):
            raise SubnetlapError('This needs a prediction from "classification" or "bernoulli".')
        prediction = prediction.probs
    dtype = getattr(torch, str(getattr(prediction, "dtype", "")).removeprefix("torch."), None)
    info = torch.finfo(dtype if dtype is not None and dtype.is_floating_point else torch.float64)
    if isinstance(prediction, Tensor) and prediction.numel() > _BLOCK_ELEMENTS:
        probs = prediction.detach()
    else:
        probs = as_values("The probabilities", prediction) if may_check else prediction.detach()
    if may_check:
        _checked(torch.stack(probs.aminmax()), info)
    return probs, info


def _checked(probs: Tensor, info: torch.finfo) -> Tensor:
    """In float64 on the CPU."""
    probs = as_values("The probabilities", probs)
    if probs.min() < 0 or probs.max() > 1 + max(16 * info.eps, 1e-5):
        raise SubnetlapError(
            "The probabilities lie outside 0..1; if they are logits, take their softmax or sigmoid."
        )
    return probs.clamp(max=1)


def _followed(prediction: Any) -> Tensor | None:
    return prediction._fields.get(FOLLOWED) if isinstance(prediction, Prediction) else None


def _aligned_targets(prediction: Any, targets: Any) -> Tensor:
    """For a prediction of next tokens, shifted and without padding, as in the fit."""
    if (followed := _followed(prediction)) is None:
        return as_values("targets", targets)
    if isinstance(targets, list | tuple) and all(getattr(e, "ndim", 0) == 2 for e in targets):
        targets = filled([as_values("targets", each) for each in targets]).nan_to_num(IGNORED)
    labels = as_values("targets", targets)
    if labels.shape == followed.shape:
        labels = labels[:, 1:]
    elif labels.shape != followed[:, 1:].shape:
        raise SubnetlapError(
            f"A prediction of next tokens takes the labels as the fit does, shaped "
            f"{tuple(followed.shape)}, or a list with each batch's; got {tuple(labels.shape)}."
        )
    return pad(labels, (0, 1)).masked_fill(~followed.to(CPU), IGNORED)


def _class_axis(prediction: Any, probs: Tensor, targets: Tensor) -> int | None:
    """None for Bernoulli, whose predictions have an entropy for each probability."""
    known = isinstance(prediction, Prediction)
    if _followed(prediction) is not None:
        return 2
    if not (known and prediction.entropy.shape == probs.shape):
        return axis_of_probabilities(probs, targets, are_classes=known)
    if not alike(targets.shape, probs.shape):
        raise misfit_error(targets, probs.shape)
    return None


def _first_of_top_k(prediction: Prediction, targets: Tensor) -> tuple[Tensor, Tensor]:
    probs, positions = prediction.probs, prediction.entropy.shape
    if probs.shape == positions:
        raise SubnetlapError("This prediction speaks of generated tokens alone; use predict.")
    if not alike(targets.shape, positions):
        raise misfit_error(targets, positions)
    axis = 2 if _followed(prediction) is not None else axis_of_top_k(probs, positions)
    kept = _kept(targets.flatten())
    correct = _rows(prediction.classes.to(CPU), axis)[:, 0] == targets.flatten()
    return as_values("The probabilities", _rows(probs.to(CPU), axis)[kept, 0]), correct[kept]


def _kept(targets: Tensor) -> Tensor:
    if not (kept := targets != IGNORED).any():
        raise SubnetlapError(f"Every target is {IGNORED}, so there is nothing to score.")
    return kept


def _labels(values: Tensor, classes: int) -> Tensor:
    bad = (values != values.round()) | (values < 0) & (values != IGNORED) | (values >= classes)
    if bad.any():
        raise SubnetlapError(
            f"Label {values[bad][0]:g} is invalid: labels are whole numbers in 0..{classes - 1}."
        )
    return values.long()


def _rows(values: Tensor, axis: int) -> Tensor:
    return values.movedim(axis, -1).reshape(-1, values.shape[axis])
