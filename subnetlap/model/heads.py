"""Several heads: the tuple or dict that likelihoods, outputs, targets and predictions share.

The engines see one tensor, in which each example's heads lie side by side.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from ..data.batches import Batch
from ..data.labelling import Labelling, packed_batch
from ..data.reading import labelled_batch
from ..data.values import UserValue, as_pair, axes_of, has_items, is_array, without
from ..errors import SubnetlapError, UnsupportedModelError
from ..support.torch_internals import PASSING_NODES, nodes_behind
from .hugging_face import IGNORED_LABEL
from .results import Key, described, entries_of, items_of

SPANS = {"start_logits": "start_positions", "end_logits": "end_positions"}  # Hugging Face's


@dataclass(frozen=True)
class HeadForm:
    """Whether the heads come in a tuple or a dict, and where in it."""

    keys: tuple[Key, ...]  # of the heads that have a likelihood
    length: int | None  # of a tuple; None for a dict

    @classmethod
    def of(cls, likelihoods: Mapping[str, object] | Sequence[object]) -> Self:
        """The form of the user's likelihoods, among which None leaves a head out."""
        is_dict = isinstance(likelihoods, Mapping)
        pairs = likelihoods.items() if isinstance(likelihoods, Mapping) else enumerate(likelihoods)
        keys = tuple(key for key, likelihood in pairs if likelihood is not None)
        if not keys or (is_dict and not all(isinstance(key, str) for key in keys)):
            raise SubnetlapError(
                "Several heads need a tuple of likelihoods, or a dict of them by name, with at "
                f"least one; got {likelihoods!r}."
            )
        return cls(keys, None if is_dict else len(likelihoods))

    def __str__(self) -> str:
        if self.length is None:
            return f"a dict with {list(self.keys)}"
        return f"a tuple of {self.length}"

    def build(self, values: Sequence[object]) -> UserValue:
        """The dict or tuple of one value for each head, with None for those left out."""
        by_key = dict(zip(self.keys, values, strict=True))
        return by_key if self.length is None else tuple(map(by_key.get, range(self.length)))

    def pick(self, value: object) -> list[UserValue] | None:
        """Each head's entry, or None if `value` has another form."""
        if self.length is None:
            entries = entries_of(value)
        else:
            items = items_of(value)
            entries = dict(enumerate(items)) if has_items(items, self.length) else {}
        picked = [entries.get(key) for key in self.keys]
        return None if any(entry is None for entry in picked) else picked

    def outputs(self, result: object) -> list[Tensor]:
        """Each head's tensor in the model's result, which is refused if it lacks any."""
        heads = self.pick(result)
        if heads is None:
            raise UnsupportedModelError(
                f"The likelihood is {self}, but the output is {described(result)}. Give them the "
                "same form, with output= if need be: a function of the model's result, or a tuple "
                "or dict of its keys."
            )
        for key, head in zip(self.keys, heads, strict=True):
            if not isinstance(head, Tensor) or not head.is_floating_point():
                raise UnsupportedModelError(
                    f"The head {key!r} is {described(head)}, not a floating-point tensor; pass a "
                    "function that gives one as output=."
                )
        return heads

    def per_head(self, name: str, value: object) -> list[UserValue] | None:
        """Each head's setting of the option `name`, or None if `value` is one for all of them.

        A head that has no setting gets None.
        """
        if self.length is None and isinstance(value, Mapping) and value.keys() <= set(self.keys):
            return [value.get(key) for key in self.keys]
        if isinstance(value, tuple | list) and len(value) == self.length:
            return [value[int(key)] for key in self.keys]
        if isinstance(value, Mapping | tuple | list) or axes_of(value):
            raise SubnetlapError(
                f"The likelihood is {self}, so {name} must be one number or have that form too; "
                f"got {value!r}."
            )
        return None


class JoinedShape(tuple[int, ...]):
    """The shape (total,) of one example's joined outputs, with what it takes to part them."""

    heads: Sequence[tuple[int, ...]]
    batch: Batch
    last_operations: Mapping[int, str]  # by head, filled in once a pass has kept its graph


@dataclass(frozen=True, eq=False)
class SeenHeads:
    """Joins a model's heads, and remembers what that would lose. It holds no data."""

    shapes: dict[Hashable, list[tuple[int, ...]]] = field(default_factory=dict)  # by `Batch.form`
    last_operations: dict[int, str] = field(default_factory=dict)

    def join(self, heads: Sequence[Tensor], batch: Batch) -> Tensor:
        """The heads' outputs for the batch, side by side: (examples, total)."""
        shapes = [tuple(head.shape[1:]) for head in heads]
        if self.shapes.setdefault(batch.form, shapes) != shapes:
            raise UnsupportedModelError(
                f"The heads gave the shapes {self.shapes[batch.form]} and then {shapes} for inputs "
                "of one shape; pad them to fixed sizes with a function as output=."
            )
        for index, head in enumerate(heads):
            if not head.is_leaf and index not in self.last_operations:
                names = (name for name, _ in nodes_behind(head))
                computing = (name for name in names if not name.startswith(PASSING_NODES))
                self.last_operations[index] = next(computing, "")
        flat = [head.reshape(len(head), -1).to(heads[0].device) for head in heads]
        return torch.cat(flat, dim=1)

    def shape_for(self, batch: Batch) -> JoinedShape | None:
        """The shape that `join` gave for such a batch; None for a model without heads."""
        if not self.shapes:
            return None
        heads = self.shapes[batch.form]
        shape = JoinedShape([sum(map(math.prod, heads))])
        shape.heads = heads
        shape.batch = batch
        shape.last_operations = self.last_operations
        return shape


@dataclass(frozen=True)
class HeadLabelling(Labelling):
    """Reads batches whose targets have the heads' form, and packs those side by side."""

    form: HeadForm

    def adapt(self, item: UserValue, arity: int) -> UserValue:
        """A mapping may also hold each head's targets under the head's name, or a span's."""
        if not isinstance(item, Mapping) or self._are_targets(item.get("labels")):
            return item
        names: Sequence[Key] = self.form.keys
        if not all(name in item for name in names):
            names = [SPANS.get(str(key), key) for key in self.form.keys]
            if self.form.length == 2:
                names = list(SPANS.values())
            if "labels" in item or not all(name in item for name in names):
                return item
        targets = [_targets_named(name, item) for name in names]
        labels = tuple(targets) if self.form.length else self.form.build(targets)
        return without(item, *names) | {"labels": labels}

    def is_one_batch(self, data: UserValue) -> bool:
        if not has_items(data, 2) or not self._are_targets(data[1]):
            return False
        first = self.adapt(data[0], arity=0)
        if isinstance(first, Mapping):
            return first.get("labels") is None
        return self.form.length != 1 or type(data) is tuple  # else it is [(x1,), (x2,)]

    def labelled(self, item: UserValue, number: int) -> Batch:
        item = as_pair(item)
        if not has_items(item, 2):
            return labelled_batch(item, number)  # whose error names the forms
        targets = self.form.pick(item[1])
        if targets is None:
            raise SubnetlapError(
                f"The likelihood is {self.form}, but the targets of batch {number} are "
                f"{described(item[1])}; give each batch as (inputs, targets) with targets in the "
                "likelihood's form."
            )
        return packed_batch(item[0], targets, number)

    def _are_targets(self, value: object) -> bool:
        targets = self.form.pick(value) if isinstance(value, Mapping | tuple | list) else None
        return targets is not None and all(map(is_array, targets))


def _targets_named(name: Key, item: Mapping[Key, object]) -> object:
    """Hugging Face's loss ignores a span's end that lies beyond the input."""
    targets = item[name]
    ids = item.get("input_ids")
    if name in SPANS.values() and isinstance(ids, Tensor) and isinstance(targets, Tensor):
        return targets.masked_fill(targets >= ids.shape[-1], IGNORED_LABEL)
    return targets
