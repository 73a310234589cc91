"""The one place that infers which axis of the outputs holds the classes.

Axes count the batch as 0. A `shape` is that of one example's output.
"""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from ..errors import SubnetlapError
from ..support.devices import to_float64

_LABEL_TOLERANCE = 1e-2  # on a sum of one; bfloat16 is this coarse
_PROBABILITY_TOLERANCE = 2e-2


def axis_of_logits(shape: tuple[int, ...], targets: Tensor | None, given: int | None) -> int:
    """The class axis: the `given` one, or the only one that fits the targets."""
    axes = _fitting_axes(shape, targets)
    if targets is not None and targets.shape[1:] == shape:
        axes = [axis for axis in _fitting_axes(shape, None) if sums_to_one(targets, axis).all()]
    per_output = targets is not None and squeezed(targets.shape[1:]) == squeezed(shape)
    if squeezed(shape) and not (per_output and not axes and 1 in shape):
        axis = _choose(shape, axes, given, "classes")
        if shape[axis - 1] > 1:
            return axis
    raise SubnetlapError(
        'The model gives one logit, but "classification" needs one for each class; '
        'use the likelihood "bernoulli".'
    )


def axis_of_pairs(shape: tuple[int, ...], targets: Tensor | None, given: int | None) -> int:
    """The axis that holds D means and then D log-variances."""
    axes = []
    if given is None:  # asking whether a length is even would fix that in an exported program
        axes = [axis for axis, size in enumerate(shape, 1) if size % 2 == 0]
    if targets is not None:
        wanted = squeezed(targets.shape[1:])
        axes = [axis for axis in axes if squeezed(halved(shape, axis)) == wanted]
    axis = _choose(shape, axes, given, "means and log-variances")
    if shape[axis - 1] % 2:
        raise SubnetlapError(
            f"Heteroscedastic needs D means and D log-variances, but the model gives "
            f"{shape[axis - 1]} outputs."
        )
    return axis


def axis_of_probabilities(probs: Tensor, targets: Tensor, are_classes: bool) -> int | None:
    """The class axis of probabilities, or None for Bernoulli's.

    Unless they are known to be of classes, their sums have to tell.
    """
    shape = tuple(probs.shape[1:])
    per_output = alike(targets.shape, probs.shape)
    axes = _fitting_axes(shape, None if per_output else targets)
    if per_output:
        shares = targets.reshape(probs.shape)
        axes = [axis for axis in axes if _sum_error(shares, axis) < _PROBABILITY_TOLERANCE]
        if are_classes and not axes:
            raise SubnetlapError("Targets shaped like the probabilities must sum to 1, as they do.")
    elif len(targets) != len(probs) or not axes:
        raise misfit_error(targets, probs.shape)
    best = min(axes, key=lambda axis: _sum_error(probs, axis), default=None)
    if best is not None and _sum_error(probs, best) < _PROBABILITY_TOLERANCE:
        return best
    if per_output:
        return None
    raise SubnetlapError("The probabilities do not sum to 1 over the classes.")


def axis_of_top_k(probs: Tensor, positions: tuple[int, ...]) -> int:
    """The class axis of the top k probabilities. Of several of length k, it is the sorted one."""
    shape = tuple(probs.shape[1:])
    axes = [axis for axis in range(1, probs.ndim) if _without(shape, axis) == positions[1:]]
    return max(axes, key=lambda axis: not (probs.diff(dim=axis) > 0).any())


def require_same_class_axis(fitted: Sequence[int], shape: Sequence[int], axis: int | None) -> None:
    """Refuse outputs in which an extra axis has pushed the `fitted` vector off its class `axis`."""
    if axis and len(fitted) == 1 and len(shape) > 1 and shape[-1] == fitted[0]:
        raise SubnetlapError(
            f"The outputs are shaped {('batch', *shape)}, but the fit's were {('batch', *fitted)}, "
            "which fixed the class axis; put the examples on axis 0, each shaped as in the fit."
        )


def squeezed(shape: Sequence[int]) -> tuple[int, ...]:
    """The shape without its axes of length one."""
    return tuple(size for size in shape if size != 1)


def alike(first: Sequence[int], second: Sequence[int]) -> bool:
    """Whether two shapes with a batch axis differ only in axes of length one after it."""
    return first[0] == second[0] and squeezed(first[1:]) == squeezed(second[1:])


def halved(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    """The shape with that axis half as long."""
    return (*shape[: axis - 1], shape[axis - 1] // 2, *shape[axis:])


def sums_to_one(values: Tensor, axis: int) -> Tensor:
    """Where the values sum to one along the axis, as nearly as labels in half precision can."""
    return (to_float64(values).sum(dim=axis) - 1).abs() < _LABEL_TOLERANCE


def misfit_error(targets: Tensor, shape: Sequence[int]) -> SubnetlapError:
    """The error for targets that do not line up with predictions of this shape."""
    return SubnetlapError(
        f"Targets of shape {tuple(targets.shape)} do not fit predictions of shape {tuple(shape)}; "
        "nothing is broadcast, so reshape them."
    )


def _fitting_axes(shape: tuple[int, ...], labels: Tensor | None) -> list[int]:
    """The axes longer than one that leave the labels' shape when they are taken away."""
    axes = [axis for axis, size in enumerate(shape, 1) if size > 1]
    if labels is None:
        return axes
    return [axis for axis in axes if squeezed(_without(shape, axis)) == squeezed(labels.shape[1:])]


def _choose(shape: tuple[int, ...], fitting: list[int], given: int | None, what: str) -> int:
    """`given` as a positive axis, or else the one axis of (batch, *shape) that fits the targets."""
    outputs = f"outputs shaped {('batch', *shape)}"
    if given is not None:
        if not isinstance(given, int | np.integer) or not 1 <= abs(given) <= len(shape):
            raise SubnetlapError(
                f"class_dim={given!r} is not an axis after the batch in {outputs}."
            )
        return int(given) % (len(shape) + 1)
    if len(shape) == 1:
        return 1
    if len(fitting) > 1:
        raise SubnetlapError(
            f"The {what} could be on any of the axes {fitting} of {outputs}; pass class_dim to fit."
        )
    if not fitting:
        raise SubnetlapError(
            f"No axis of {outputs} can hold the {what}, given the targets' shape; reshape the "
            "targets to the outputs' positions, or pass class_dim to fit."
        )
    return fitting[0]


def _without(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    return (*shape[: axis - 1], *shape[axis:])


def _sum_error(values: Tensor, axis: int) -> float:
    """NaN, with which a prediction fills up short sequences, counts for nothing."""
    return float((values.sum(dim=axis) - 1).abs().nan_to_num(0).max())
