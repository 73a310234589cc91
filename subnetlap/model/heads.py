"""Several heads: the tuple or dict that likelihoods, outputs, targets and predictions share.

The engines see one tensor, in which each example's heads lie side by side.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor

from ..data.batches import Batch
from ..data.forms import is_array
from ..data.labelling import Labelling, packed_batch
from ..data.reading import labelled_batch
from ..errors import SubnetlapError, UnsupportedModelError
from ..support.torch_internals import PASSING_NODES, nodes_behind
from .results import Key, described, entries_of

SPANS = {"start_logits": "start_positions", "end_logits": "end_positions"}  # Hugging Face's
_IGNORED = -100


@dataclass(frozen=True)
class HeadForm:
    keys: tuple[Key, ...]  # of the heads that have a likelihood
    length: int | None  # of a tuple; None for a dict

    @classmethod
    def of(cls, likelihoods: Mapping[str, Any] | Sequence[Any]) -> Self:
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
        return (
            f"a dict with {list(self.keys)}" if self.length is None else f"a tuple of {self.length}"
        )

    def build(self, values: Sequence[Any]) -> Any:
        """The dict or tuple of one value for each head, with None for those left out."""
        by_key = dict(zip(self.keys, values, strict=True))
        return by_key if self.length is None else tuple(map(by_key.get, range(self.length)))

    def pick(self, value: Any) -> list[Any] | None:
        """Each head's entry, or None if `value` has another form."""
        if self.length is None:
            entries = entries_of(value)
        else:
            items = value.to_tuple() if hasattr(value, "to_tuple") else value  # Hugging Face's
            fits = isinstance(items, tuple | list) and len(items) == self.length
            entries = dict(enumerate(items)) if fits else {}
        found = [entries.get(key) for key in self.keys]
        return None if any(each is None for each in found) else found

    def outputs(self, result: Any) -> list[Tensor]:
        if (found := self.pick(result)) is None:
            raise UnsupportedModelError(
                f"The likelihood is {self}, but the output is {described(result)}. Give them the "
                "same form, with output= if need be: a function of the model's result, or a tuple "
                "or dict of its keys."
            )
        for key, each in zip(self.keys, found, strict=True):
            if not isinstance(each, Tensor) or not each.is_floating_point():
                raise UnsupportedModelError(
                    f"The head {key!r} is {described(each)}, not a floating-point tensor; pass a "
                    "function that gives one as output=."
                )
        return found

    def per_head(self, name: str, value: Any) -> list[Any] | None:
        """A setting for each head, None where it has none. None if it is one for all of them."""
        if self.length is None and isinstance(value, Mapping) and value.keys() <= set(self.keys):
            return [value.get(key) for key in self.keys]
        if isinstance(value, tuple | list) and len(value) == self.length:
            return [value[int(key)] for key in self.keys]
        if isinstance(value, Mapping | tuple | list) or getattr(value, "ndim", 0) > 0:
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
    """What joining the heads would lose. It holds no data."""

    shapes: dict[Any, list[tuple[int, ...]]] = field(default_factory=dict)  # by the inputs' form
    last_operations: dict[int, str] = field(default_factory=dict)

    def join(self, heads: Sequence[Tensor], batch: Batch) -> Tensor:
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
        if not self.shapes:
            return None
        heads = self.shapes[batch.form]
        shape = JoinedShape([sum(map(math.prod, heads))])
        shape.heads, shape.batch, shape.last_operations = heads, batch, self.last_operations
        return shape


@dataclass(frozen=True)
class HeadLabelling(Labelling):
    form: HeadForm

    def adapt(self, item: Any, arity: int) -> Any:
        """A mapping may also hold each head's targets under the head's name."""
        if not isinstance(item, Mapping) or self._are_targets(item.get("labels")):
            return item
        spans = list(SPANS.values())
        names = spans if self.form.length == 2 else [SPANS.get(str(k), k) for k in self.form.keys]
        if all(key in item for key in self.form.keys):
            names = list(self.form.keys)
        elif "labels" in item or not all(name in item for name in names):
            return item
        found = [_within(item[name], item) if name in spans else item[name] for name in names]
        labels = tuple(found) if self.form.length else self.form.build(found)
        return {key: item[key] for key in item if key not in names} | {"labels": labels}

    def is_one_batch(self, data: Any) -> bool:
        if not isinstance(data, tuple | list) or len(data) != 2 or not self._are_targets(data[1]):
            return False
        if isinstance(first := self.adapt(data[0], 0), Mapping):
            return first.get("labels") is None
        return self.form.length != 1 or type(data) is tuple  # else it is [(x1,), (x2,)]

    def _are_targets(self, value: Any) -> bool:
        found = self.form.pick(value) if isinstance(value, Mapping | tuple | list) else None
        return found is not None and all(map(is_array, found))

    def labelled(self, item: Any, number: int) -> Batch:
        if isinstance(item, Mapping) and item.get("labels") is not None:
            item = item, item["labels"]
        if not isinstance(item, tuple | list) or len(item) != 2:
            return labelled_batch(item, number)  # which names the forms
        if (targets := self.form.pick(item[1])) is None:
            raise SubnetlapError(
                f"The likelihood is {self.form}, but the targets of batch {number} are "
                f"{described(item[1])}; give each batch as (inputs, targets) with targets in the "
                "likelihood's form."
            )
        return packed_batch(item[0], targets, number)


def _within(positions: Any, item: Mapping[str, Any]) -> Any:
    """Hugging Face's loss ignores an answer that lies beyond the input."""
    ids = item.get("input_ids")
    if not isinstance(ids, Tensor) or not isinstance(positions, Tensor):
        return positions
    return positions.masked_fill(positions >= ids.shape[-1], _IGNORED)
