"""What a batch is: one call of the model, which can be cut into examples and joined again.

A whole batch, such as a graph, keeps all its inputs however it is cut. Its examples are rows of the
model's output, and cutting it chooses among those.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import SubnetlapError
from ..support.devices import CPU, send
from ..support.torch_internals import (
    TreeSpec,
    tree_flatten_with_path,
    tree_map,
    tree_unflatten,
)
from .graphs import is_uncuttable, with_tensors_mapped
from .padding import padding_mask

Adapter = Callable[[Any], Any]

TARGETS = -1  # in place of a leaf's index; further arrays of targets count down from it
UNCOUNTED = -1  # for the rows of an output that has not been seen yet

_LISTS = (list, tuple)


@dataclass(frozen=True, eq=False)
class AsGiven:
    """What a batch's tensors no longer show of the user's own, until its roles are assigned."""

    marked: frozenset[int] = frozenset()  # leaves that came from `shared`
    arrays: frozenset[int] = frozenset()  # from NumPy or pandas, whose dtype is seldom a choice
    columns: Mapping[int, tuple[str, ...]] = field(default_factory=dict)  # by leaf, or `TARGETS`
    counted: np.ndarray | None = None  # the rows whose targets count, if not all do
    objection: str = ""  # the error to raise, unless the batch is taken whole


@dataclass(frozen=True, eq=False)
class Batch:
    """The arguments of one call of the model, with the targets if there are any."""

    leaves: tuple[Any, ...]  # of the tree (args, kwargs); a list that may be cut is one leaf
    tree: TreeSpec
    batched: tuple[bool, ...]  # which leaves have the examples on axis 0; the rest are shared
    targets: Tensor | None
    origin: np.ndarray  # (examples, 2): the user's batch and row
    # If `targets` packs several arrays side by side: one example's shape in each, and its dtype.
    target_parts: tuple[tuple[tuple[int, ...], torch.dtype], ...] = ()
    output_rows: int | None = None  # of the call on a whole batch; None for one that can be cut
    given: AsGiven = AsGiven()
    argument_names: tuple[str, ...] = ()  # of the model's positional parameters, once known

    def __len__(self) -> int:
        return len(self.origin)

    def __getitem__(self, rows: slice | list[int]) -> "Batch":
        targets = None if self.targets is None else self.targets[rows]
        pairs = zip(self.leaves, self.batched, strict=True)
        leaves = tuple(_cut(leaf, rows) if batched else leaf for leaf, batched in pairs)
        return replace(self, leaves=leaves, targets=targets, origin=self.origin[rows])

    @property
    def is_whole(self) -> bool:
        return self.output_rows is not None

    @property
    def tensors(self) -> list[Tensor]:
        """The inputs that have the examples on axis 0; of a whole batch, all."""
        if self.is_whole:
            found: list[Tensor] = []

            def note(tensor: Tensor) -> Tensor:
                found.append(tensor)
                return tensor

            self.map(note)
            return found
        return [leaf for leaf in compress(self.leaves, self.batched) if isinstance(leaf, Tensor)]

    @property
    def lists(self) -> list[Any]:
        """The other inputs with an item for each example: lists, tuples, and arrays of text."""
        batched = compress(self.leaves, self.batched)
        return [leaf for leaf in batched if not isinstance(leaf, Tensor)]

    @property
    def real(self) -> Tensor | None:
        """(examples, positions) booleans, false at padding; None if the inputs do not mark any.

        It is read from the model's own mask, so it follows every cut, join and move of the batch.
        """
        args, kwargs = self.arguments()
        mask = padding_mask(dict(zip(self.argument_names, args, strict=False)) | kwargs)
        if mask is None:
            return None
        if len(mask) == 1:
            return (mask != 0).expand(len(self), -1)
        if len(mask) == self.output_rows:
            return mask[self.origin[:, 1].tolist()] != 0
        has_examples = any(mask is leaf for leaf in compress(self.leaves, self.batched))
        return mask != 0 if has_examples else None

    @property
    def first_leaf(self) -> int:
        """The index of the tensor whose length is the number of examples."""
        return next(
            i for i, a in enumerate(self.leaves) if self.batched[i] and isinstance(a, Tensor)
        )

    def lengths(self) -> list[int | None]:
        """Of each leaf; None for one that has no length."""
        return [length_of(leaf) for leaf in self.leaves]

    def sharing(self, shared: Collection[int]) -> "Batch":
        """With the leaves at these indices never cut."""
        batched = tuple(each and i not in shared for i, each in enumerate(self.batched))
        return replace(self, batched=batched)

    def as_whole(self, output_rows: int = UNCOUNTED) -> "Batch":
        """With an example for each row of the output. Any targets must have as many."""
        origin = origin_of(self.origin[0, 0], 1 if output_rows == UNCOUNTED else output_rows)
        batched = (False,) * len(self.leaves)
        return replace(self, batched=batched, origin=origin, output_rows=output_rows)

    def with_every_row(self) -> "Batch":
        """Of a whole batch: its inputs, with no row of the output left out."""
        assert self.output_rows is not None
        return replace(self, targets=None).as_whole(self.output_rows)

    def as_one_example(self) -> "Batch":
        """The inputs, taken for one example that lacked its batch axis."""
        batched = tuple(
            isinstance(leaf, Tensor) and leaf.ndim > 0 and index not in self.given.marked
            for index, leaf in enumerate(self.leaves)
        )
        leaves = [a[None] if own else a for a, own in zip(self.leaves, batched, strict=True)]
        return Batch(tuple(leaves), self.tree, batched, None, self.origin[:1])

    def with_tensors(self, tensors: Sequence[Tensor]) -> "Batch":
        fresh = iter(tensors)
        pairs = zip(self.leaves, self.batched, strict=True)
        leaves = (next(fresh) if new and isinstance(a, Tensor) else a for a, new in pairs)
        return replace(self, leaves=tuple(leaves))

    def map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        """Apply `function` to every input tensor. Lists are made anew."""

        def apply(leaf: Any) -> Any:
            if type(leaf) in _LISTS:
                return tree_map(apply_to_one, leaf, is_leaf=is_uncuttable)
            return apply_to_one(leaf)

        def apply_to_one(leaf: Any) -> Any:
            if isinstance(leaf, Tensor):
                return function(leaf)
            opens = self.is_whole or is_uncuttable(leaf)
            return with_tensors_mapped(leaf, function) if opens else leaf

        return replace(self, leaves=tuple(map(apply, self.leaves)))

    def to(self, device: torch.device) -> "Batch":
        """Move the inputs. Targets stay, so that checking them never waits for a device."""
        return self.map(lambda tensor: send(tensor, device))

    def on_host(self) -> "Batch":
        return replace(self.to(CPU), targets=None if self.targets is None else self.targets.to(CPU))

    def clone(self) -> "Batch":
        targets = None if self.targets is None else self.targets.clone()
        return replace(self.map(Tensor.clone), targets=targets)

    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return tree_unflatten(self.leaves, self.tree)

    @property
    def form(self) -> tuple[Any, ...]:
        """A hashable summary of everything but the values and the number of examples."""
        if self.is_whole:
            return self.tree, self.output_rows, *((a.shape, a.dtype) for a in self.tensors)
        return self.tree, tuple(
            (leaf.shape[batched:], leaf.dtype, batched) if isinstance(leaf, Tensor) else batched
            for leaf, batched in zip(self.leaves, self.batched, strict=True)
        )

    @property
    def example_bytes(self) -> int:
        tensors = self.tensors if self.targets is None else [*self.tensors, self.targets]
        size = sum(tensor.nbytes for tensor in tensors if tensor.layout == torch.strided)
        return max(1, size // (self.output_rows or len(self)))

    def where(self, row: int) -> str:
        return "batch {}, row {}".format(*self.origin[row])

    def can_join(self, other: "Batch") -> bool:
        """Lists are never joined, as Python code may take one item to speak for its batch."""
        if self.is_whole or other.is_whole:
            return False
        if self.form != other.form or _target_form(self) != _target_form(other) or self.lists:
            return False
        for mine, theirs, batched in zip(self.leaves, other.leaves, self.batched, strict=True):
            if batched and mine.device != theirs.device:
                return False
            if not (batched or _same_setting(mine, theirs)):
                return False
        return True


def join(batches: Sequence[Batch]) -> Batch:
    if len(batches) == 1:
        return batches[0]
    columns = zip(*(batch.tensors for batch in batches), strict=True)
    targets = [batch.targets for batch in batches if batch.targets is not None]
    return replace(
        batches[0].with_tensors([torch.cat(column) for column in columns]),
        targets=torch.cat(targets) if targets else None,
        origin=np.concatenate([batch.origin for batch in batches]),
    )


def origin_of(number: int, examples: int) -> np.ndarray:
    return np.stack([np.full(examples, number), np.arange(examples)], axis=1)


def first_bad_row(good: Tensor) -> int | None:
    """The first example with a False anywhere in `good` (examples, ...)."""
    rows = good.reshape(len(good), -1).all(dim=1)
    return None if bool(rows.all()) else int(rows.logical_not().nonzero()[0])


def check_finite(batch: Batch) -> None:
    """Refuse NaN and infinity in training data. An additive attention mask may hold −∞."""
    named = [
        ("input" + "".join(map(str, path[1:])), batch.leaves[index])
        for index, path in enumerate(paths_of(batch.tree))
        if batch.batched[index] and isinstance(batch.leaves[index], Tensor)
    ]
    for name, tensor in [*named, ("the target", batch.targets)]:
        if tensor is None or not tensor.is_floating_point() or tensor.sum().isfinite():
            continue
        good = tensor < torch.inf if "mask" in name else tensor.isfinite()
        if (row := first_bad_row(good)) is not None:
            raise SubnetlapError(
                f"NaN or infinity in {name} of {batch.where(row)} (counting from 0); "
                "drop or repair that example."
            )


def paths_of(tree: TreeSpec) -> list[tuple[Any, ...]]:
    """For each leaf, the keys that lead to it from (args, kwargs)."""
    numbered = tree_unflatten(range(tree.num_leaves), tree)
    return [path for path, _ in tree_flatten_with_path(numbered)[0]]


def length_of(leaf: Any) -> int | None:
    if isinstance(leaf, Tensor | np.ndarray):
        return len(leaf) if leaf.ndim else None
    return len(leaf) if type(leaf) in _LISTS else None


def _cut(leaf: Any, rows: slice | list[int]) -> Any:
    if type(leaf) in _LISTS and not isinstance(rows, slice):
        return type(leaf)(leaf[row] for row in rows)
    return leaf[rows]


def _same_setting(mine: Any, theirs: Any) -> bool:
    if type(mine) is not type(theirs):
        return False
    if type(mine) in _LISTS:
        return len(mine) == len(theirs) and all(map(_same_setting, mine, theirs))
    return mine is None or (isinstance(mine, bool | int | float | str) and mine == theirs)


def _target_form(batch: Batch) -> tuple[Any, ...] | None:
    targets = batch.targets
    if targets is None:
        return None
    return targets.shape[1:], targets.dtype, targets.device, batch.target_parts
