"""What a batch's shapes leave open: whether it can be cut, in which dtype, and what is shared.

The model is asked, once. A batch is taken whole only if the model cannot run on a part of it. One
that runs on parts, but mixes them, is left for the guards to refuse.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cache, partial
from inspect import Parameter

import torch
from torch import Tensor

from ..data.batches import UNCOUNTED, AsGiven, Batch, length_of
from ..data.graphs import as_arguments, attribute, is_graph, seed_rows
from ..data.reading import with_call
from ..errors import SubnetlapError, UnsupportedModelError
from .attempts import attempt
from .known_inputs import KnownInputs
from .members import refuse_mixed_members, with_one_member_changed
from .readings import Readings
from .sandbox import Call, Sandbox, sandboxed

_LARGEST_ROW = 2**24  # elements of an input that may be one example without its batch axis

_LazySandbox = Callable[[], Sandbox]


class OtherRowsError(UnsupportedModelError):
    """The output does not have a row for each example."""


@dataclass(eq=False)
class InputRoles:
    """What has been decided so far. It holds no data."""

    known: KnownInputs = field(default_factory=KnownInputs)
    readings: Readings = field(default_factory=Readings)
    cuttable: set[Hashable] = field(default_factory=set)  # trees of arguments
    casts: dict[Hashable, frozenset[int]] = field(default_factory=dict)  # to the model's dtype
    axes: dict[Hashable, int] = field(default_factory=dict)  # of a first input that the model took
    members_apart: bool = False  # whether one graph of a batch was seen to leave the others alone


@dataclass(frozen=True, eq=False)
class Examiner:
    """Settles a batch's roles, and opens a sandbox only if the model must run for that."""

    call: Call
    roles: InputRoles
    memory_limit: int
    parameters: Callable[[], Sequence[Parameter]]  # of the model's forward
    names: Callable[[Batch], list[str]]  # of a batch's leaves
    argument_names: tuple[str, ...]  # for `Batch.real`

    def assign_roles(self, batch: Batch) -> Batch:
        """Ready to be cut, or else whole and with only the rows that count."""
        if not len(batch):
            return _unless_objected(batch)
        with ExitStack() as stack:
            sandbox = cache(lambda: stack.enter_context(sandboxed(self.call)))
            batch = self.roles.known.applied(batch, self.names)
            batch = replace(batch, argument_names=self.argument_names)
            if not batch.is_whole and not self.roles.known.whole:
                batch = self._cut_if_possible(batch, sandbox)
                if not batch.is_whole:
                    return replace(_unless_objected(batch), given=AsGiven())
            return replace(self._whole(batch, sandbox), given=AsGiven())

    def note_axes(self, batch: Batch) -> None:
        if not batch.is_whole:
            self.roles.axes.setdefault(batch.tree, batch.tensors[0].ndim)

    def require_batch_axis(self, batch: Batch) -> None:
        """Or the model would fail on a part of the input, with shapes that were never passed."""
        if batch.is_whole:
            return
        x, known = batch.tensors[0], self.roles.axes.get(batch.tree)
        if x.ndim == known or not len(batch):
            return
        if self.output_shape(batch) is not None:
            self.note_axes(batch)
            return
        what = f"The model fails on an input of shape {tuple(x.shape)}"
        if x.numel() <= _LARGEST_ROW and self.output_shape(batch.as_one_example()) is not None:
            raise SubnetlapError(
                f"{what}, which looks like one example without a batch axis; pass x[None], or "
                "stack several examples."
            )
        if known is not None:
            raise SubnetlapError(
                f"{what}, and earlier ones had {known} axes; put the examples on axis 0, each "
                "shaped as in the fit."
            )

    def output_shape(self, batch: Batch) -> tuple[int, ...] | None:
        """That of one example's output, or None if the model fails on two of the batch's."""
        with sandboxed(self.call) as sandbox:
            outputs = attempt(sandbox, batch[[0, -1]]).outputs
        return None if outputs is None else tuple(outputs.shape[1:])

    def _cut_if_possible(self, batch: Batch, sandbox: _LazySandbox) -> Batch:
        roles, key, targets = self.roles, _dtypes(batch), batch.targets
        is_single = len(batch) == 1 and not batch.given.objection  # so it need never be cut
        is_settled = is_single or batch.tree in roles.cuttable
        is_settled &= key in roles.casts or not batch.given.arrays
        failures, names = [], partial(self.names, batch)
        for cast, candidate in self._casts(replace(batch, targets=None)):
            cut = roles.readings.applied(candidate, sandbox, names, self.memory_limit)
            if is_settled:
                return replace(cut, targets=targets)
            # Twice the same node makes one graph, so a pooled output shows by its rows.
            error = attempt(sandbox(), cut if is_single else cut[[0, 0]]).error
            if error is None:
                roles.casts[key] = cast
                roles.cuttable |= set() if is_single else {batch.tree}
                return replace(cut, targets=targets)
            failures.append((cast, replace(cut, targets=targets), error))
        for cast, cut, error in [] if is_single or batch.tree in roles.cuttable else failures:
            if (rows := self._rows_if_whole(cut, error, sandbox())) is not None:
                roles.casts[key] = cast
                return cut.as_whole(rows)
        cut = failures[min(1, len(failures) - 1)][1]  # whose error is not one of dtypes
        if targets is not None and len(batch.leaves) > 1:
            # Any error of the user's own call says more than that of a part of a graph.
            sandbox().run(replace(cut, targets=None).as_whole().to(sandbox().device))
        return cut

    def _rows_if_whole(self, batch: Batch, error: Exception, sandbox: Sandbox) -> int | None:
        """For a batch on a part of which the model failed with `error`."""
        x, targets = batch.tensors[0], batch.targets
        is_alone = sum(isinstance(leaf, Tensor) for leaf in batch.leaves) == 1
        wanted = length_of(targets) if targets is not None else len(x) if is_alone else UNCOUNTED
        if isinstance(error, OtherRowsError):  # with no other input to say which rows belong where
            if is_alone and not batch.given.objection:
                return None
        elif isinstance(error, SubnetlapError):
            return None
        outputs = attempt(sandbox, replace(batch, targets=None).as_whole()).outputs
        if outputs is None or wanted not in (len(outputs), UNCOUNTED):
            return None
        may_be_one = x.numel() <= _LARGEST_ROW and (x.ndim == 1 or len(outputs) != len(x))
        if may_be_one and attempt(sandbox, batch.as_one_example()[[0, 0]]).error is None:
            return None
        return len(outputs)

    def _whole(self, batch: Batch, sandbox: _LazySandbox) -> Batch:
        roles, given, numbers, seeds = self.roles, batch.given, None, None
        if not batch.is_whole:
            targets = None if batch.targets is None else torch.atleast_1d(batch.targets)
            rows = UNCOUNTED if targets is None else len(targets)
            batch = replace(batch, targets=targets).as_whole(rows)
        args, kwargs = batch.arguments()
        if len(args) == 1 and not kwargs and is_graph(graph := args[0]):
            numbers, seeds = attribute(graph, "batch"), seed_rows(graph)
            if (call := as_arguments(graph, self.parameters())) is not None:
                batch = with_call(batch, call)
        batch = self._in_dtype_that_runs(batch, sandbox)
        if batch.output_rows == UNCOUNTED:
            batch = batch.as_whole(len(sandbox().run(batch.to(sandbox().device))))
        is_trusted = roles.members_apart or 0 in given.marked  # the user's word that rows may mix
        if not is_trusted and (changed := with_one_member_changed(batch, numbers)) is not None:
            refuse_mixed_members(sandbox(), batch, changed)
            roles.members_apart = True
        if roles.known.is_open and all(_is_plain(leaf) for leaf in batch.leaves):
            roles.known.whole = True
        batch = batch if given.counted is None else batch[given.counted.tolist()]
        return batch[:seeds]

    def _in_dtype_that_runs(self, batch: Batch, sandbox: _LazySandbox) -> Batch:
        candidates = list(self._casts(batch))
        for cast, candidate in candidates if len(candidates) > 1 else ():
            if attempt(sandbox(), candidate.with_every_row()).error is None:
                self.roles.casts[_dtypes(batch)] = cast
                return candidate
        return candidates[min(1, len(candidates) - 1)][1]

    def _casts(self, batch: Batch) -> Iterator[tuple[frozenset[int], Batch]]:
        """Arrays as they are; then with floats in the model's dtype; then whole numbers too."""
        arrays = batch.given.arrays
        weights = (w for w in self.call.model.parameters() if w.is_floating_point())
        if not arrays or (weight := next(weights, None)) is None:
            yield frozenset(), batch
            return
        others = [index for index in sorted(arrays) if batch.leaves[index].dtype != weight.dtype]
        floats = frozenset(index for index in others if batch.leaves[index].is_floating_point())
        wholes = [index for index in others if not batch.leaves[index].is_complex()]
        casts = [frozenset[int](), floats, *(floats | {each} for each in wholes), frozenset(wholes)]
        known = self.roles.casts.get(_dtypes(batch))
        for cast in dict.fromkeys(casts) if known is None else [known]:
            leaves = (a.to(weight.dtype) if i in cast else a for i, a in enumerate(batch.leaves))
            yield cast, replace(batch, leaves=tuple(leaves))


def _dtypes(batch: Batch) -> Hashable:
    return batch.tree, *((i, batch.leaves[i].dtype) for i in sorted(batch.given.arrays))


def _is_plain(leaf: object) -> bool:
    return isinstance(leaf, Tensor | int | float | str | list | None)


def _unless_objected(batch: Batch) -> Batch:
    if batch.given.objection:
        raise SubnetlapError(batch.given.objection)
    return batch
