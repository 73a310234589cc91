"""How a batch holds its targets, where that is not `(inputs, targets)` with one array of them."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..errors import SubnetlapError
from ..support.devices import CPU
from .batches import TARGETS, Batch
from .frames import require_aligned
from .reading import labelled_batch, unlabelled_batch
from .values import UserValue


class Labelling:
    """Finds the inputs and targets in batches of the usual form.

    A likelihood that takes another form has a subclass. `number` is a batch's place in the data,
    and `arity` how many positional inputs the model is expected to get.
    """

    def adapt(self, item: UserValue, arity: int) -> UserValue:
        """Put any of the user's batches, labelled or not, in a form whose inputs can be found."""
        return item

    def is_one_batch(self, data: UserValue) -> bool:
        """Whether the data is itself a labelled batch, in a form that only this labelling has."""
        return False

    def are_two_batches(self, data: UserValue) -> bool:
        """Whether the data is two batches that need no targets, though it looks like `(x, y)`."""
        return False

    def are_own_targets(self, item: UserValue) -> bool:
        """Whether the inputs of this batch can be its targets too, if it has no others."""
        return False

    def are_targets(self, labels: UserValue) -> bool:
        """Whether what a batch has in the place of its targets holds any."""
        return labels is not None

    def labelled(self, item: UserValue, number: int) -> Batch:
        """Read what `adapt` gave as a batch with targets."""
        return labelled_batch(item, number)

    def without_targets(self, item: UserValue, number: int, arity: int) -> Batch:
        """Read what `adapt` gave for a curvature that does not depend on the targets."""
        return unlabelled_batch(item, number, arity)

    def accept(self, batch: Batch, number: int) -> None:
        """Check or count a batch, once it has only the rows that count."""


def packed_batch(inputs: object, targets: Sequence[object], number: int) -> Batch:
    """A batch with several arrays of targets side by side in one, which is cut like any other."""
    require_aligned(targets, number)
    batches = [labelled_batch((inputs, part), number) for part in targets]
    arrays = [batch.targets for batch in batches if batch.targets is not None]
    hints = [batch.hints for batch in batches]
    same_rows = all(part.counted == hints[0].counted for part in hints)
    if not same_rows or len({array.shape[:1] for array in arrays}) > 1 or not arrays[0].ndim:
        refusals = (part.refusal for part in hints if part.refusal)
        raise SubnetlapError(next(refusals, f"The targets of batch {number} differ in their rows."))
    columns = dict(hints[0].columns)
    for index, part in enumerate(hints):
        if TARGETS in part.columns:
            columns[TARGETS - index] = part.columns[TARGETS]
    return with_packed(batches[0].with_hints(columns=columns), arrays)


def with_packed(batch: Batch, arrays: Sequence[Tensor]) -> Batch:
    """The batch with these arrays side by side as its targets, in float64 on the CPU."""
    columns = [y.to(CPU).double().reshape(len(y), math.prod(y.shape[1:])) for y in arrays]
    parts = tuple((tuple(y.shape[1:]), y.dtype) for y in arrays)
    return replace(batch, targets=torch.cat(columns, dim=1), target_parts=parts)


def with_part(batch: Batch, index: int) -> Batch:
    """A packed batch with just one of its arrays of targets, and with that head's axes."""
    batch = replace(batch, token_axes=batch.token_axes[index : index + 1])
    if batch.targets is None:
        return batch
    shapes, dtypes = zip(*batch.target_parts, strict=True)
    part = side_by_side(batch.targets, shapes)[index]
    return replace(batch, targets=part.to(dtypes[index]), target_parts=())


def side_by_side(values: Tensor, shapes: Sequence[tuple[int, ...]]) -> list[Tensor]:
    """Part `values` (batch, total) into a tensor (batch, *shape) for each shape."""
    parts = values.split([math.prod(shape) for shape in shapes], dim=1)
    return [part.reshape(len(part), *shape) for part, shape in zip(parts, shapes, strict=True)]
