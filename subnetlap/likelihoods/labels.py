"""The part of a likelihood that reads a batch's targets, and the checks that all share."""

from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor

from ..data.batches import Batch, first_bad_row
from ..errors import SubnetlapError
from ..model.calling import ModelCall
from ..model.layout import OutputLayout, axes_over_tokens, real_positions
from ..support.devices import to_float64
from ..support.numbers import host_values
from ..types import Numbers
from .axes import squeezed

IGNORED = -100


class Labels:
    """Reads a likelihood's targets. This default takes one number for each output."""

    are_shifted: ClassVar[bool] = False  # whether each position predicts the label after it
    ignore_index: int = IGNORED  # the class label that stands for none
    may_be_missing: ClassVar[bool] = False  # whether NaN stands for a real target that is not known

    def configure(self, call: ModelCall) -> ModelCall:
        """The call that gives this likelihood's outputs, and reads its batches."""
        return call

    def fold(self, batch: Batch, layout: OutputLayout) -> Tensor:
        """Check the batch's targets, and fold them like the outputs. This is the y of all else."""
        if not self.may_be_missing:
            refuse_missing(batch)
        return layout.fold(to_float64(aligned(targets_of(batch), layout.shape)))

    def observed(self, y: Tensor) -> Tensor:
        """What was seen, without weights or noise, to score a prediction against.

        That is real values (batch, positions, D), with NaN for none; labels (batch, positions),
        with −1 for none; or the classes' shares (batch, positions, C), all zero for none.
        """
        return y

    def counted(self, y: Tensor, layout: OutputLayout) -> Tensor:
        """(batch, positions) booleans, false where the target is ignored."""
        return y.new_ones(len(y), layout.positions, dtype=torch.bool)

    def placeholders(self, batch: Batch, layout: OutputLayout) -> Tensor | None:
        """Made-up targets in the user's form, ignored at padding if any target can be.

        None says that the curvature may depend on the targets, so that none can be made up.
        """
        return None

    def with_placeholders(self, batch: Batch, layout: OutputLayout) -> Batch | None:
        """The batch with `placeholders` for its targets, if there are such."""
        targets = self.placeholders(batch, layout)
        return None if targets is None else replace(batch, targets=targets)


class RealLabels(Labels):
    """Real targets, of which any may be missing."""

    may_be_missing = True

    def counted(self, y: Tensor, layout: OutputLayout) -> Tensor:
        return ~self.observed(y).isnan().all(dim=2)


def residuals(values: Tensor, mean: Tensor) -> Tensor:
    """Real targets less their `mean`. A missing one gives zero, and no gradient."""
    return (values - mean).masked_fill(values.isnan(), 0)


def targets_of(batch: Batch) -> Tensor:
    """The targets of a batch that is known to have some."""
    assert batch.targets is not None
    return batch.targets


def aligned(targets: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Reshape targets to (batch, *shape). Axes of length one may differ; nothing is broadcast."""
    if squeezed(targets.shape[1:]) != squeezed(shape):
        raise SubnetlapError(
            f"The targets have shape {tuple(targets.shape)}, but the model's outputs call for "
            f"{(len(targets), *shape)}; reshape them, or check the likelihood."
        )
    return targets.reshape(len(targets), *shape)


def ignored_at_padding(
    targets: Tensor, batch: Batch, layout: OutputLayout, ignore_index: int
) -> Tensor:
    """Targets (batch, *position_shape) on the CPU, with `ignore_index` where there is padding."""
    real = real_positions(batch, layout)
    return targets if real is None else targets.masked_fill(~real, ignore_index)


def missing_at_padding(targets: Tensor, batch: Batch, layout: OutputLayout) -> Tensor:
    """Real targets on the CPU, with NaN where there is padding."""
    real = real_positions(batch, layout)
    if real is None or not axes_over_tokens(batch):  # a forecast may be as long as its input
        return targets
    is_padding = ~real.unsqueeze(layout.axis) if layout.axis else ~real
    return targets.masked_fill(is_padding, torch.nan)


def refuse_bad_target(good: Tensor, targets: Tensor, batch: Batch, rule: str) -> None:
    """Raise an error that names the first target which is not `good`, and the `rule` it breaks."""
    row = first_bad_row(good)
    if row is not None:
        value = targets[row][~good[row]].reshape(-1)[0].item()
        raise SubnetlapError(f"Label {value} in {batch.where(row)} is invalid: {rule}.")


def refuse_missing(batch: Batch) -> None:
    """Refuse NaN among the targets of a likelihood that gives it no meaning."""
    targets = targets_of(batch)
    rule = 'NaN marks a missing target only for "regression" and "heteroscedastic"'
    if targets.is_floating_point():
        refuse_bad_target(~targets.isnan(), targets, batch, rule)


def weight_tuple(name: str, value: Numbers | None) -> tuple[float, ...] | None:
    """Check the class weights of the option `name`, and make them a tuple."""
    if value is None:
        return None
    values = host_values(name, value).reshape(-1)
    if not len(values) or not (values.isfinite() & (values >= 0)).all():
        raise SubnetlapError(f"{name} must be finite and not negative; got {value!r}.")
    return tuple(values.tolist())
