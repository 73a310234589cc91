"""What a batch is: one call of the model, which can be cut into examples and joined again.

A whole batch, such as a graph, keeps all its inputs however it is cut. Its examples are rows of the
model's output, and cutting it chooses among those.
"""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from ..errors import SubnetlapError
from ..support.devices import CPU, send
from ..support.torch_internals import TreeSpec, tree_flatten_with_path, tree_map, tree_unflatten
from .graphs import is_uncuttable, with_tensors_mapped
from .padding import padding_mask
from .values import PLAIN_SEQUENCES, Arguments, UserValue

Adapter = Callable[[UserValue], UserValue]
Origin = tuple[int, int]  # of an example: the user's batch, and its row there
TokenAxes = tuple[tuple[int, ...], ...]  # for each head, or for the one output; the batch is axis 0

TARGETS = -1  # in place of a leaf's index; further arrays of targets count down from it
UNCOUNTED = -1  # for the rows of an output that has not been seen yet


@dataclass(frozen=True, eq=False)
class Hints:
    """What parsing saw in the user's batch that its tensors do not show.

    They are used up when the model is asked how the batch can be cut.
    """

    marked: frozenset[int] = frozenset()  # leaves that came from `shared`
    arrays: frozenset[int] = frozenset()  # from NumPy or pandas, whose dtype is seldom a choice
    columns: Mapping[int, tuple[str, ...]] = field(default_factory=dict)  # by leaf, or `TARGETS`
    counted: list[int] | None = None  # the rows whose targets count, if not all do
    refusal: str = ""  # the error to raise, unless the batch is taken whole


@dataclass(frozen=True, eq=False)
class Batch:
    """The arguments of one call of the model, with the targets if there are any."""

    leaves: tuple[UserValue, ...]  # of the tree (args, kwargs); a list that may be cut is one leaf
    tree: TreeSpec
    batched: tuple[bool, ...]  # which leaves have the examples on axis 0; the rest are shared
    targets: Tensor | None
    origin: np.ndarray  # (examples, 2): the user's batch and row
    # If `targets` packs several arrays side by side: one example's shape in each, and its dtype.
    target_parts: tuple[tuple[tuple[int, ...], torch.dtype], ...] = ()
    output_rows: int | None = None  # of the call on a whole batch; None for one that can be cut
    hints: Hints = Hints()
    argument_names: tuple[str, ...] = ()  # of the model's positional parameters, once known
    token_axes: TokenAxes = ()  # of the outputs, along which they have the positions of `real`
    # (examples, positions) booleans on the CPU, false where a decoder without a mask is padded.
    decoded: Tensor | None = None
    # Where each of the user's tables has its first missing value, in case that leads to an error.
    missing: Mapping[Origin, str] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.origin)

    def __getitem__(self, rows: slice | list[int]) -> "Batch":
        # Torch reads an array several times as quickly as a list.
        index = rows if isinstance(rows, slice) else np.array(rows, dtype=np.int64)
        targets = None if self.targets is None else self.targets[index]
        pairs = zip(self.leaves, self.batched, strict=True)
        leaves = tuple(_cut(leaf, index) if batched else leaf for leaf, batched in pairs)
        decoded = None if self.decoded is None else self.decoded[index]
        origin = self.origin[index]
        return replace(self, leaves=leaves, targets=targets, origin=origin, decoded=decoded)

    @property
    def is_whole(self) -> bool:
        """Whether the model must get all its inputs, whichever examples are wanted."""
        return self.output_rows is not None

    @property
    def tensor_leaves(self) -> list[int]:
        """The indices of the leaves that are tensors with the examples on axis 0."""
        batched = compress(enumerate(self.leaves), self.batched)
        return [index for index, leaf in batched if isinstance(leaf, Tensor)]

    @property
    def tensors(self) -> list[Tensor]:
        """The inputs that have the examples on axis 0; of a whole batch, all."""
        tensors = [leaf for leaf in compress(self.leaves, self.batched) if isinstance(leaf, Tensor)]

        def collect(tensor: Tensor) -> Tensor:
            tensors.append(tensor)
            return tensor

        if self.is_whole:
            self.map(collect)
        return tensors

    @property
    def lists(self) -> list[Sequence[object]]:
        """The other inputs with an item for each example: lists, tuples, and arrays of text."""
        batched = compress(self.leaves, self.batched)
        return [leaf for leaf in batched if not isinstance(leaf, Tensor)]

    @property
    def real(self) -> Tensor | None:
        """(examples, positions) booleans, false at padding; None if the inputs do not mark any.

        It is read from the model's own mask, so it follows every cut, join and move of the batch.
        """
        mask = padding_mask(self.named_inputs())
        if mask is None:
            return None
        if len(mask) == 1:
            return (mask != 0).expand(len(self), -1)
        if len(mask) == self.output_rows:
            return mask[self.origin[:, 1].tolist()] != 0
        has_examples = any(mask is leaf for leaf in compress(self.leaves, self.batched))
        return mask != 0 if has_examples else None

    @property
    def form(self) -> Hashable:
        """A summary of everything but the values and the number of examples."""
        if self.is_whole:
            return self.tree, self.output_rows, *((x.shape, x.dtype) for x in self.tensors)
        return self.tree, tuple(
            (leaf.shape[batched:], leaf.dtype, batched) if isinstance(leaf, Tensor) else batched
            for leaf, batched in zip(self.leaves, self.batched, strict=True)
        )

    @property
    def example_bytes(self) -> int:
        """The size of one example's inputs and targets; at least 1."""
        tensors = self.tensors if self.targets is None else [*self.tensors, self.targets]
        size = sum(tensor.nbytes for tensor in tensors if tensor.layout == torch.strided)
        return max(1, size // (self.output_rows or len(self)))

    def arguments(self) -> Arguments:
        """The positional and keyword arguments to call the model with."""
        return tree_unflatten(self.leaves, self.tree)

    def named_inputs(self) -> dict[str, UserValue]:
        """The arguments whose names are known."""
        args, kwargs = self.arguments()
        return dict(zip(self.argument_names, args, strict=False)) | kwargs

    def where(self, row: int) -> str:
        """The place of an example in the user's data, for an error."""
        number, place = self.origin[row].tolist()
        missing = self.missing.get((number, place))
        note = "" if missing is None else f", with a value missing in {missing}"
        return f"batch {number}, row {place}{note}"

    def sharing(self, shared: Collection[int]) -> "Batch":
        """The batch with the leaves at these indices never cut."""
        batched = tuple(is_cut and i not in shared for i, is_cut in enumerate(self.batched))
        return replace(self, batched=batched)

    def as_whole(self, output_rows: int = UNCOUNTED) -> "Batch":
        """The batch with an example for each row of the output, or each target if it has any."""
        targets = self.targets
        if targets is not None:
            targets = torch.atleast_1d(targets)
            output_rows = len(targets)
        origin = origin_of(self.origin[0, 0], 1 if output_rows == UNCOUNTED else output_rows)
        uncut = (False,) * len(self.leaves)
        return replace(self, batched=uncut, targets=targets, origin=origin, output_rows=output_rows)

    def with_every_row(self) -> "Batch":
        """The inputs taken whole, with no row of the output left out."""
        rows = UNCOUNTED if self.output_rows is None else self.output_rows
        return replace(self, targets=None).as_whole(rows)

    def unless_refused(self) -> "Batch":
        """The batch, unless it has a fault that only a whole batch may have."""
        if self.hints.refusal and not self.is_whole:
            raise SubnetlapError(self.hints.refusal)
        return self

    def with_hints(self, **changes: UserValue) -> "Batch":
        """The batch with these fields of its `Hints` replaced."""
        return replace(self, hints=replace(self.hints, **changes))

    def with_leaves(self, changes: Mapping[int, object]) -> "Batch":
        """The batch with the leaves at some indices replaced."""
        leaves = tuple(changes.get(index, leaf) for index, leaf in enumerate(self.leaves))
        return replace(self, leaves=leaves)

    def with_tensors(self, tensors: Sequence[Tensor]) -> "Batch":
        """The batch with these in place of the inputs that have the examples on axis 0."""
        return self.with_leaves(dict(zip(self.tensor_leaves, tensors, strict=False)))

    def map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        """Apply `function` to every input tensor. Lists are made anew."""

        def apply(leaf: object) -> object:
            if type(leaf) in PLAIN_SEQUENCES:
                return tree_map(apply, leaf, is_leaf=is_uncuttable)
            if isinstance(leaf, Tensor):
                return function(leaf)
            if self.is_whole or is_uncuttable(leaf):
                return with_tensors_mapped(leaf, function)
            return leaf

        return replace(self, leaves=tuple(map(apply, self.leaves)))

    def to(self, device: torch.device) -> "Batch":
        """Move the inputs. Targets stay, so that checking them never waits for a device."""
        return self.map(lambda tensor: send(tensor, device))

    def on_host(self) -> "Batch":
        """Move the inputs and the targets to the CPU."""
        targets = None if self.targets is None else self.targets.to(CPU)
        return replace(self.to(CPU), targets=targets)

    def clone(self) -> "Batch":
        """Copy the inputs and the targets."""
        targets = None if self.targets is None else self.targets.clone()
        return replace(self.map(Tensor.clone), targets=targets)

    def can_join(self, other: "Batch") -> bool:
        """Whether `join` may make one batch of the two.

        Lists are never joined, as Python code may take one item to speak for its batch.
        """
        if self.is_whole or other.is_whole or (self.decoded is None) != (other.decoded is None):
            return False
        if self.form != other.form or _target_form(self) != _target_form(other) or self.lists:
            return False
        return all(
            mine.device == theirs.device if batched else _same_setting(mine, theirs)
            for mine, theirs, batched in zip(self.leaves, other.leaves, self.batched, strict=True)
        )


def join(batches: Sequence[Batch]) -> Batch:
    """One batch with the examples of all, which must pass `Batch.can_join`."""
    if len(batches) == 1:
        return batches[0]
    columns = zip(*(batch.tensors for batch in batches), strict=True)
    targets = [batch.targets for batch in batches if batch.targets is not None]
    decoded = [batch.decoded for batch in batches if batch.decoded is not None]
    return replace(
        batches[0].with_tensors([torch.cat(column) for column in columns]),
        targets=torch.cat(targets) if targets else None,
        decoded=torch.cat(decoded) if decoded else None,
        origin=np.concatenate([batch.origin for batch in batches]),
        missing={at: place for batch in batches for at, place in batch.missing.items()},
    )


def origin_of(number: int, examples: int) -> np.ndarray:
    """The `Batch.origin` of all the examples in the user's batch of this number."""
    return np.stack([np.full(examples, number), np.arange(examples)], axis=1)


def first_bad_row(good: Tensor) -> int | None:
    """The first example with a False anywhere in `good` (examples, ...)."""
    rows = good.reshape(len(good), -1).all(dim=1)
    return None if bool(rows.all()) else int(rows.logical_not().nonzero()[0])


def check_finite(batch: Batch) -> None:
    """Refuse infinity in training data, and NaN for an example's only target.

    An additive attention mask may hold −∞. Any other NaN is a missing value: the likelihood judges
    one among the targets, and the model's outputs show whether it handles one among the inputs.
    """
    paths = paths_of(batch.tree)
    named = [
        ("input" + "".join(map(str, paths[index][1:])), batch.leaves[index])
        for index in batch.tensor_leaves
    ]
    for name, tensor in [*named, ("the target", batch.targets)]:
        if tensor is None or not tensor.is_floating_point() or tensor.sum().isfinite():
            continue
        good = tensor != torch.inf if "mask" in name else ~tensor.isinf()
        if name == "the target" and tensor.numel() == len(tensor):
            good = tensor.isfinite()
        row = first_bad_row(good)
        if row is not None:
            raise SubnetlapError(
                f"NaN or infinity in {name} of {batch.where(row)} (counting from 0); "
                "drop or repair that example."
            )


def paths_of(tree: TreeSpec) -> list[tuple[UserValue, ...]]:
    """For each leaf, the keys that lead to it from (args, kwargs)."""
    numbered = tree_unflatten(range(tree.num_leaves), tree)
    return [path for path, _ in tree_flatten_with_path(numbered)[0]]


def _cut(leaf: UserValue, rows: slice | np.ndarray) -> object:
    if type(leaf) in PLAIN_SEQUENCES and not isinstance(rows, slice):
        return type(leaf)(leaf[row] for row in rows)
    return leaf[rows]


def _same_setting(mine: UserValue, theirs: UserValue) -> bool:
    if type(mine) is not type(theirs):
        return False
    if type(mine) in PLAIN_SEQUENCES:
        return len(mine) == len(theirs) and all(map(_same_setting, mine, theirs))
    return mine is None or (isinstance(mine, bool | int | float | str) and mine == theirs)


def _target_form(batch: Batch) -> Hashable:
    targets = batch.targets
    if targets is None:
        return None
    return targets.shape[1:], targets.dtype, targets.device, batch.target_parts
