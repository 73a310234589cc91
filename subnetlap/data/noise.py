"""Regression data whose noise is known for each example."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, SequentialSampler

from ..errors import SubnetlapError
from .batches import Batch, first_bad_row
from .forms import were_split
from .frames import column_names, counts_rows, is_table
from .graphs import is_uncuttable
from .labelling import Labelling, packed_batch, with_packed, with_part
from .reading import labelled_batch
from .values import UserValue, as_pair, axes_of, has_items, is_array, without

_KEY = "noise_std"
_FORMS = (
    'With noise_std="per_example", a batch is (inputs, targets, noise_std), or '
    "(inputs, (targets, noise_std)), or a mapping with 'labels' and 'noise_std'."
)


@dataclass(frozen=True, eq=False)
class NoiseLabelling(Labelling):
    """Packs a batch's noise beside its targets, if it has any."""

    required: bool = False
    listed: Tensor | None = None  # for all the examples in order, in place of the batches' own
    table: UserValue = None  # `listed` as the user gave it, as a table's index must fit the data's
    # By the batch's number, so that a second reading counts nothing twice.
    _examples: dict[int, int] = field(default_factory=lambda: {-1: 0})  # up to its end
    _squares: dict[int, tuple[float, int]] = field(default_factory=dict)  # their sum and number

    def adapt(self, item: UserValue, arity: int) -> UserValue:
        if isinstance(item, Mapping) and _KEY in item:
            return without(item, _KEY) | {"labels": (item.get("labels"), item[_KEY])}
        if has_items(item, 3) and (arity != 3 or isinstance(item[0], tuple | list | Mapping)):
            return item[0], (item[1], item[2])
        return item

    def is_one_batch(self, data: UserValue) -> bool:
        if has_items(data, 3):  # a list of three arrays could also be batches of inputs
            if all(map(is_array, data)) and were_split(data):
                return False
            _, targets, noise = data
            is_triple = type(data) is tuple or self.required or targets is None
            return is_triple and is_array(noise) and (targets is None or is_array(targets))
        if not _has_noise(data):
            return False
        inputs = data[0]
        are_keywords = isinstance(inputs, Mapping) and "labels" not in inputs
        are_arguments = self.required and isinstance(inputs, tuple | list) and type(data) is tuple
        return are_keywords or are_arguments or is_uncuttable(inputs)

    def are_targets(self, labels: UserValue) -> bool:
        return labels is not None and not _is_noise_alone(labels)

    def labelled(self, item: UserValue, number: int) -> Batch:
        item = as_pair(item)
        if self.listed is not None:
            noise = self._listed_noise(len(labelled_batch(item, number)), number)
            targets = item[1]
        elif _has_noise(item):
            targets, noise = item[1]
        elif self.required:
            raise SubnetlapError(f"Batch {number} has no noise. {_FORMS}")
        else:
            return labelled_batch(item, number)
        if column_names(noise) and set(column_names(noise)) == set(column_names(targets)):
            noise = noise[targets.columns]
        return packed_batch(item[0], (targets, noise), number)

    def without_targets(self, item: UserValue, number: int, arity: int) -> Batch:
        """A batch's own noise is kept, and holds the targets' place too."""
        if self.listed is not None:
            inputs = super().without_targets(item, number, arity)
            noise = torch.as_tensor(np.asarray(self._listed_noise(len(inputs), number)))
            return with_packed(inputs, (noise, noise))
        if isinstance(item, Mapping):
            item = item, item.get("labels")
        if has_items(item, 2) and _is_noise_alone(item[1]):
            inputs, (_, noise) = item
            return packed_batch(inputs, (noise, noise), number)
        if self.required:
            raise SubnetlapError(f"Batch {number} has no noise. {_FORMS} Targets may be None.")
        return super().without_targets(item, number, arity)

    def accept(self, batch: Batch, number: int) -> None:
        if not batch.target_parts:
            return
        noise = with_part(batch, 1).targets
        assert noise is not None
        row = first_bad_row((noise > 0) & noise.isfinite()) if len(batch) else None
        if row is not None:
            raise SubnetlapError(
                f"noise_std must be positive and finite, unlike in {batch.where(row)}."
            )
        self._squares[number] = float(noise.double().square().sum()), noise.numel()

    def squares(self) -> tuple[float, int]:
        """The sum and the number of the squared noises, once the data has been read."""
        examples = max(self._examples.values())
        if self.listed is not None and examples < len(self.listed):
            raise _miscount_error(self.listed, str(examples))
        by_batch = self._squares.values()
        return sum(total for total, _ in by_batch), sum(count for _, count in by_batch)

    def _listed_noise(self, count: int, number: int) -> UserValue:
        assert self.listed is not None
        start = self._examples[number - 1]
        self._examples[number] = start + count
        if start + count > len(self.listed):
            raise _miscount_error(self.listed, "more")
        rows = slice(start, start + count)
        # A later part of an index that only counts the rows would look like labels.
        if not is_table(self.table) or (start and counts_rows(self.table.index[rows], start)):
            return self.listed[rows]
        return self.table.iloc[rows]


def require_fixed_order(data: object) -> None:
    """Refuse a loader that shuffles, for a noise that is listed in the examples' order."""
    if not isinstance(data, DataLoader) or isinstance(data.dataset, IterableDataset):
        return
    if not isinstance(getattr(data.batch_sampler, "sampler", data.sampler), SequentialSampler):
        raise SubnetlapError(
            "noise_std has a value for each example, but the loader changes their order. Turn "
            f"shuffle off, or let the batches carry the noise. {_FORMS}"
        )


def _is_noise_alone(labels: UserValue) -> bool:
    """Whether they are `(None, noise)`, as for a batch that has a known noise and no targets."""
    is_pair = isinstance(labels, tuple) and has_items(labels, 2)
    return is_pair and labels[0] is None and is_array(labels[1])


def _has_noise(item: UserValue) -> bool:
    """Whether the batch is `(inputs, (targets, noise))`."""
    return has_items(item, 2) and has_items(item[1], 2) and all(map(axes_of, item[1]))


def _miscount_error(listed: Tensor, examples: str) -> SubnetlapError:
    return SubnetlapError(
        f"noise_std has shape {tuple(listed.shape)}, which fits neither one example's "
        f"output nor the number of examples, {examples}; give one number, or one for each output, "
        "or one for each example."
    )
